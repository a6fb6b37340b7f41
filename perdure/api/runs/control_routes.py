"""Routes with which a person answers a run, or has failed ones run again."""

from pydantic import Field

from perdure.api import routing
from perdure.api.dependencies import Caller
from perdure.api.runs.shapes import RunResponse
from perdure.api.shapes import Input, Name, RunId
from perdure.control import answers

routes = routing.router("runs")


class AnswerRequest(Input):
    text: str = Field(pattern=r"\S", max_length=1_000_000)
    name: Name = Field(description="Whose answer it is. The agent is told.")


@routes.post("/runs/{run_id}/answer")
async def answer_run(caller: Caller, run_id: RunId, body: AnswerRequest) -> RunResponse:
    """Gives a queued message its reply, in the agent's place."""
    return RunResponse.of(await answers.answer(caller.database, await caller.run(run_id), body.text, body.name))

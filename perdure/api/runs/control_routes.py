"""Routes with which a person answers a run, or has failed ones run again."""

from typing import Self

from pydantic import BaseModel, Field, StrictBool, model_validator

from perdure.api import routing
from perdure.api.dependencies import Caller, Scope
from perdure.api.runs import turns
from perdure.api.runs.shapes import RunResponse
from perdure.api.shapes import MAX_INT, MAX_PAGE, Input, Name, Period, RunId
from perdure.control import answers, retries
from perdure.domain.errors import Refusal
from perdure.domain.runs.limits import MaxSteps
from perdure.domain.runs.requesters import RequestContext, RequestSecrets
from perdure.domain.runs.runs import Run
from perdure.domain.runs.stop_reasons import StopReason
from perdure.store.agents import templates
from perdure.store.runs import runs
from perdure.store.runs.runs import Failures

routes = routing.router("runs")


class AnswerRequest(Input):
    text: str = Field(pattern=r"\S", max_length=1_000_000)
    name: Name = Field(description="Whose answer it is. The agent is told.")


class RetryRequest(Input):
    secrets: RequestSecrets | None = Field(None, description="Needed if the request had any, since they are not kept.")
    context: RequestContext | None = Field(None, description="Needed only if the run no longer has its own.")
    max_steps: MaxSteps | None = Field(None, description="For the retry alone. By default, as many again.")


class RetryAllRequest(Period):
    agent_id: Name | None = None
    template: Name | None = None
    template_version: int | None = Field(None, ge=1, le=MAX_INT)
    stop_reason: StopReason | None = None
    dry_run: StrictBool = False
    limit: int = Field(MAX_PAGE, ge=1, le=MAX_PAGE)
    after: str | None = Field(None, description="The `last_id` of the answer before.")

    @model_validator(mode="after")
    def _is_bounded(self) -> Self:
        if not (self.dry_run or self.given(*Failures.model_fields)):
            raise ValueError("say which runs, with `since`, `until`, `agent_id`, `template` or `stop_reason`")
        return self


class Retried(BaseModel):
    run_id: str
    retry_id: str | None = Field(description="Null in a dry run.")


class Skipped(BaseModel):
    run_id: str
    reason: str


class RetriedAll(BaseModel):
    retried: list[Retried]
    skipped: list[Skipped]
    remaining: int = Field(description="How many more there are, after `last_id`.")
    last_id: str | None


@routes.post("/runs/{run_id}/answer")
async def answer_run(caller: Caller, run_id: RunId, body: AnswerRequest) -> RunResponse:
    """Gives a queued message its reply, in the agent's place."""
    return RunResponse.of(await answers.answer(caller.database, await caller.run(run_id), body.text, body.name))


@routes.post("/runs/{run_id}/retry")
async def retry_run(caller: Caller, run_id: RunId, body: RetryRequest | None = None) -> RunResponse:
    """Has a failed or cancelled run go on from where it stopped, as a new run. Asking again answers the same one."""
    body, failed = body or RetryRequest(), await caller.run(run_id)
    given, limit = (
        turns.requester_of(caller, [], body.context, body.secrets),
        caller.services.runtime.settings.max_inbox,
    )
    async with caller.database.transaction() as conn:
        return RunResponse.of(await retries.retry(conn, failed, given, limit=limit, max_steps=body.max_steps))


@routes.post("/runs/retry")
async def retry_runs(caller: Caller, body: RetryAllRequest) -> RetriedAll:
    """Retries the runs that failed in a period, oldest first. One that needs its secrets again is skipped."""
    async with caller.database.connection() as conn:
        found, count = await runs.not_retried(conn, caller.tenant_id, Failures(**dict(body)), body.after, body.limit)
        if body.template and not found:  # A misspelt name must not look like nothing to do.
            await templates.get(conn, caller.tenant_id, body.template)
    done = RetriedAll(retried=[], skipped=[], remaining=count - len(found), last_id=found[-1].id if found else None)
    for failed in found:
        try:
            done.retried.append(Retried(run_id=failed.id, retry_id=await _retry(caller, failed, dry_run=body.dry_run)))
        except Refusal as refusal:
            done.skipped.append(Skipped(run_id=failed.id, reason=str(refusal)))
    return done


async def _retry(scope: Scope, failed: Run, *, dry_run: bool) -> str | None:
    async with scope.database.transaction() as conn:
        if dry_run:
            await retries.requester_for(conn, failed, None)
            return None
        return (await retries.retry(conn, failed, None, limit=scope.services.runtime.settings.max_inbox)).id

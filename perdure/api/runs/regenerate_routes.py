"""The route that has an agent answer its last message afresh."""

from pydantic import Field

from perdure.api import routing
from perdure.api.dependencies import Caller
from perdure.api.messages import messaging
from perdure.api.messages.inputs import Content, SentMessage
from perdure.api.runs import turns
from perdure.api.runs.shapes import RunResponse
from perdure.api.shapes import Input, RunId
from perdure.domain.errors import Invalid
from perdure.domain.runs.attachments import SentFile
from perdure.domain.runs.messages import Message, Role
from perdure.domain.runs.requesters import RequestContext, RequestSecrets
from perdure.domain.runs.runs import RunOptions
from perdure.memory.attachments import with_files

routes = routing.router("runs")


class RegenerateRequest(Input):
    input: Content | None = Field(None, description="In place of the turn's last message.")
    files: list[SentFile] = Field([], description="Those of `input`.")
    stream_tokens: bool = Field(False, description="For whoever then streams the run.")
    context: RequestContext | None = Field(None, description="A turn that has ended keeps neither this nor `secrets`.")
    secrets: RequestSecrets | None = None


@routes.post("/runs/{run_id}/regenerate")
async def regenerate_run(caller: Caller, run_id: RunId, body: RegenerateRequest | None = None) -> RunResponse:
    """Replaces a conversation's last turn, and answers with the new run. Asking again answers the same one."""
    body, old = body or RegenerateRequest(), await caller.run(run_id)
    edited = []
    if body.input is not None or body.files:
        parts = SentMessage.model_construct(role="user", content=body.input or []).parts()
        if not (parts or body.files):
            raise Invalid("`input` is empty.")
        edited = [await with_files(old.agent_id, Message(role=Role.USER, parts=parts), body.files)]
    options = RunOptions(background=True, stream_steps=True, stream_tokens=body.stream_tokens)
    requester = turns.requester_of(caller, [], body.context, body.secrets)
    return turns.shown_run(caller, await messaging.regenerate(caller, old, edited, options, requester))

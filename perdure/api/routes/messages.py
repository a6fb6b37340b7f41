from typing import Annotated, Any, Literal

from fastapi import BackgroundTasks, Query, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from perdure.api import gate, turns
from perdure.api.agent_states import state_of
from perdure.api.history import page_of_messages
from perdure.api.services import Caller, Scope
from perdure.api.streaming import stream_run
from perdure.api.wire.agents import AgentState
from perdure.api.wire.approvals import AnswerInput
from perdure.api.wire.common import AgentId, Input, LongPageQuery, MessageId
from perdure.api.wire.inputs import MessageInput, SendRequest, StreamableRequest
from perdure.api.wire.messages import LettaMessage, View, is_output, show
from perdure.api.wire.models import CompactionInput, carried_settings, resolve_model
from perdure.api.wire.runs import RunResponse, StopReasonMessage, TurnResponse, UsageStatistics
from perdure.domain.errors import Conflict
from perdure.domain.protocol import Thread
from perdure.domain.runs import Run, RunKind, RunOptions, RunStatus
from perdure.store import agents, approvals, conversations, messages, steps

routes = gate.router("messages")

_EVENT_STREAM: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}


class MessageQuery(LongPageQuery, View):
    unsupported = ("group_id",)

    include_err: bool = False
    conversation_id: Literal["default"] | None = None


class CancelRequest(Input):
    run_ids: list[str] | None = None


class CompactRequest(Input):
    compaction_settings: CompactionInput | None = None


class CompactResponse(BaseModel):
    summary: str
    num_messages_before: int
    num_messages_after: int


class ResetRequest(Input):
    without_effect = ("add_default_initial_messages",)  # No agent type has any.


async def _accept(scope: Scope, agent_id: str, body: SendRequest, **delivery: bool) -> Run:
    agent, model = await scope.agent(agent_id), None
    if handle := body.override_model:
        model = await resolve_model(scope.services.catalog, handle, carried_settings(agent.model, handle))
    view = body.model_dump(include=set(View.model_fields), exclude_defaults=True)
    options = RunOptions(
        max_steps=body.max_steps,
        model=model,
        instructions=body.override_system,
        view=view,
        client_tools=[tool.tool() for tool in body.client_tools],
        **delivery,
    )
    if isinstance(answer := body.messages[0], AnswerInput):
        return await turns.accept_answer(scope, agent, answer, options)
    said = [message.message() for message in body.messages if isinstance(message, MessageInput)]
    return await turns.accept(scope, agent, RunKind.TURN, options, said)


@routes.post("/agents/{agent_id}/messages", response_model=TurnResponse, responses=_EVENT_STREAM)
async def send_message(
    caller: Caller, agent_id: AgentId, body: StreamableRequest, afterwards: BackgroundTasks
) -> TurnResponse | Response:
    """Waits for the turn, or streams it. It finishes even if the caller leaves."""
    if body.streaming:
        return await stream_message(caller, agent_id, body)
    run = await turns.finished(caller, await _accept(caller, agent_id, body))
    async with caller.database.connection() as conn:
        made = [message for message in await messages.of_run(conn, run.id) if is_output(message)]
        usage = UsageStatistics.of(await steps.of_run(conn, run.id))
    afterwards.add_task(turns.note_delivery, caller, run, await caller.request.is_disconnected())
    shown = [item for group in messages.grouped(made) for item in show(group, body)]
    return TurnResponse(messages=shown, stop_reason=StopReasonMessage.of(run), usage=usage)


@routes.post("/agents/{agent_id}/messages/stream", response_class=StreamingResponse, responses=_EVENT_STREAM)
async def stream_message(caller: Caller, agent_id: AgentId, body: StreamableRequest) -> Response:
    run = await _accept(caller, agent_id, body, stream_steps=True, stream_tokens=body.stream_tokens)
    events = stream_run(caller, run, body, pings=body.include_pings, tokens=body.stream_tokens)
    return StreamingResponse(
        events, media_type="text/event-stream", headers={"cache-control": "no-cache", "x-accel-buffering": "no"}
    )


@routes.post("/agents/{agent_id}/messages/async")
async def send_message_async(
    caller: Caller, agent_id: AgentId, body: SendRequest, afterwards: BackgroundTasks
) -> RunResponse:
    """Answers once the message is stored. Poll the run for its outcome."""
    run = await _accept(caller, agent_id, body, background=True)
    afterwards.add_task(turns.note_delivery, caller, run, await caller.request.is_disconnected())
    return RunResponse.of(run)


@routes.post("/agents/{agent_id}/messages/cancel")
async def cancel_runs(caller: Caller, agent_id: AgentId, body: CancelRequest | None = None) -> dict[str, RunStatus]:
    """Cancels the given runs, or all unfinished ones. They write nothing once this has answered."""
    async with caller.database.transaction() as conn:
        await agents.get(conn, caller.tenant_id, agent_id)
        cancelled = await approvals.cancel_runs_and_pause(conn, agent_id, body.run_ids if body else None)
    if not cancelled:
        raise Conflict("The agent has no such unfinished run.")
    caller.services.waker.wake(Thread.main(agent_id))
    return dict.fromkeys(cancelled, RunStatus.CANCELLED)


@routes.get("/agents/{agent_id}/messages")
async def list_messages(
    caller: Caller, agent_id: AgentId, query: Annotated[MessageQuery, Query()]
) -> list[LettaMessage]:
    """All of recall, newest first unless `order=asc`."""
    agent = await caller.agent(agent_id)
    async with caller.database.connection() as conn:
        return await page_of_messages(
            conn,
            query.page("desc"),
            query,
            instructions=agent.instructions,
            errors=query.include_err,
            agent_id=agent.id,
        )


@routes.get("/messages/{message_id}")
async def retrieve_message(caller: Caller, message_id: MessageId) -> list[LettaMessage]:
    async with caller.database.connection() as conn:
        agent = await agents.get(conn, caller.tenant_id, await messages.owner(conn, caller.tenant_id, message_id))
        message = await messages.get(conn, agent.id, message_id)
        (group,) = [[message]] if message.call_index else await messages.with_siblings(conn, [message])
    return show(group, View(include_compaction_messages=True), instructions=agent.instructions, errors=True)


@routes.post("/agents/{agent_id}/summarize")
async def compact_messages(caller: Caller, agent_id: AgentId, body: CompactRequest | None = None) -> CompactResponse:
    """Compacts the context window now, after the turns that are already queued."""
    agent, settings = await caller.agent(agent_id), None
    if body and body.compaction_settings:
        settings = await body.compaction_settings.applied_to(agent.compaction, agent.model, caller.services.catalog)
    async with caller.database.connection() as conn:
        before = await messages.ids_in_view(conn, await conversations.get(conn, agent.id))
    await turns.perform(caller, agent, RunKind.COMPACT, RunOptions(compaction=settings))
    async with caller.database.connection() as conn:
        conversation = await conversations.get(conn, agent.id)
        summary = await messages.summary_of(conn, conversation)
        after = await messages.ids_in_view(conn, conversation)
    return CompactResponse(summary=summary, num_messages_before=len(before), num_messages_after=len(after))


@routes.patch("/agents/{agent_id}/reset-messages")
async def reset_messages(caller: Caller, agent_id: AgentId, _: ResetRequest | None = None) -> AgentState:
    """Empties the context window and drops its summary. Blocks, recall and archival memory stay."""
    agent = await caller.agent(agent_id)
    await turns.perform(caller, agent, RunKind.RESET, RunOptions())
    return await state_of(caller, agent)

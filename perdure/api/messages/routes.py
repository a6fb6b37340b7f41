"""Routes that send, list, cancel, compact and erase an agent's messages."""

import asyncio
from base64 import b64decode
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import BackgroundTasks, Path, Query, Response
from fastapi.responses import StreamingResponse

from perdure.api import routing
from perdure.api.agents.agent_states import state_of
from perdure.api.agents.shapes import AgentState
from perdure.api.conversations.shapes import CompactRequest, CompactResponse, MessageQuery
from perdure.api.dependencies import Caller, Target
from perdure.api.messages import customers, messaging
from perdure.api.messages.history import page_of_messages
from perdure.api.messages.inputs import SendRequest, StreamableRequest
from perdure.api.messages.shapes import LettaMessage, View, show
from perdure.api.runs import turns
from perdure.api.runs.shapes import RunResponse, TurnResponse
from perdure.api.shapes import EVENT_STREAM, AgentId, Input, MessageId
from perdure.domain.errors import NotFound
from perdure.domain.runs.runs import RunKind, RunOptions, RunStatus
from perdure.memory.erasure import erase
from perdure.memory.erasure.cascade import Erased
from perdure.store.agents import agents
from perdure.store.runs import conversations, messages

routes = routing.router("messages")
_A_FILE: dict[int | str, dict[str, Any]] = {200: {"content": {"*/*": {}}}}


class CancelRequest(Input):
    run_ids: list[str] | None = None


class ResetRequest(Input):
    without_effect = ("add_default_initial_messages",)  # No agent type has any.


@routes.post("/agents/{agent_id}/messages", response_model=TurnResponse, responses=EVENT_STREAM)
async def send_message(
    caller: Caller, agent_id: AgentId, body: StreamableRequest, afterwards: BackgroundTasks
) -> TurnResponse | Response:
    """Waits for the turn, or streams it. It finishes even if the caller leaves."""
    return await messaging.send(caller, await messaging.addressee(caller, None, agent_id, body), body, afterwards)


@routes.post("/agents/{agent_id}/messages/stream", response_class=StreamingResponse, responses=EVENT_STREAM)
async def stream_message(caller: Caller, agent_id: AgentId, body: StreamableRequest) -> Response:
    return await messaging.stream(caller, await messaging.addressee(caller, None, agent_id, body), body)


@routes.post("/agents/{agent_id}/messages/async")
async def send_message_async(
    caller: Caller,
    agent_id: AgentId,
    body: SendRequest,
    afterwards: BackgroundTasks,
    conversation_id: str | None = None,
) -> RunResponse:
    """Answers once the message is stored. Wait for the run's outcome, or give a `callback_url`."""
    run = await messaging.accept(
        caller, await messaging.addressee(caller, conversation_id, agent_id, body), body, background=True
    )
    afterwards.add_task(turns.note_delivery, caller, run, await caller.request.is_disconnected())
    return turns.shown_run(caller, run)


@routes.post("/agents/{agent_id}/messages/cancel")
async def cancel_runs(caller: Caller, agent_id: AgentId, body: CancelRequest | None = None) -> dict[str, RunStatus]:
    """Cancels the given runs, or all unfinished ones, in any conversation. They write nothing after this."""
    agent, cancelled = await caller.agent(agent_id), dict[str, RunStatus]()
    async with caller.database.connection() as conn:
        busy = await conversations.busy(conn, agent.id, or_with_late_calls=True)
    for conversation_id in busy:
        cancelled |= await messaging.cancel(caller, Target(agent, conversation_id), body.run_ids if body else None)
    return messaging.something_cancelled(cancelled)


@routes.get("/agents/{agent_id}/messages")
async def list_messages(
    caller: Caller, agent_id: AgentId, query: Annotated[MessageQuery, Query()]
) -> list[LettaMessage]:
    """All of recall, or one conversation's part of it. Newest first, unless `order=asc`."""
    target = await caller.conversation(query.conversation_id, agent_id)
    view = await customers.view_for(caller, query)
    only_one = query.conversation_id or caller.talk_key
    owner = {"conversation_id": target.conversation_id} if only_one else {"agent_id": agent_id}
    async with caller.database.connection() as conn:
        return await page_of_messages(
            conn,
            query.page(caller.tenant_id, "desc"),
            view,
            instructions=target.agent.instructions,
            errors=query.include_err,
            period=query,
            audience=caller.audience,
            **owner,
        )


@routes.get("/messages/")
async def list_all_messages(caller: Caller, query: Annotated[MessageQuery, Query()]) -> list[LettaMessage]:
    """Of all agents, or of one conversation."""
    if query.conversation_id:
        return await list_messages(caller, (await caller.conversation(query.conversation_id)).agent.id, query)
    async with caller.database.connection() as conn:
        return await page_of_messages(
            conn,
            query.page(caller.tenant_id, "desc"),
            query,
            instructions="",
            errors=query.include_err,
            period=query,
            tenant_id=caller.tenant_id,
        )


@routes.get("/messages/{message_id}")
async def retrieve_message(caller: Caller, message_id: MessageId) -> list[LettaMessage]:
    async with caller.database.connection() as conn:
        agent = await agents.get(conn, caller.tenant_id, await messages.owner(conn, caller.tenant_id, message_id))
        message = await messages.get(conn, agent.id, message_id)
        (group,) = [[message]] if message.call_index else await messages.with_siblings(conn, [message])
    return show(group, View(include_compaction_messages=True), instructions=agent.instructions, errors=True)


@routes.get("/messages/{message_id}/files/{number}", response_class=Response, responses=_A_FILE)
async def download_file(caller: Caller, message_id: MessageId, number: Annotated[int, Path(ge=0, le=999)]) -> Response:
    """A file that came with a message, or that a tool returned. The `url` in each of `files` leads here."""
    async with caller.database.connection() as conn:
        agent_id = await messages.owner(conn, caller.tenant_id, message_id)
        message = await messages.get(conn, agent_id, message_id)
        is_closed = caller.talk_key and not caller.may_enter(await conversations.of_message(conn, message_id))
        if is_closed or not caller.sees(agent_id, message.audience):
            raise NotFound(f"Message {message_id} was not found.")
        if number >= len(message.files) or not (data := await messages.file_data(conn, message.id, number)):
            raise NotFound(f"Message {message_id} has no file {number}.")
    file = message.files[number]
    headers = {
        "content-type": file.media_type,
        # Never shown as a page of this server, whatever it holds.
        "content-disposition": f"attachment; filename*=UTF-8''{quote(file.name, safe='')}",
        "content-security-policy": "sandbox",
        "x-content-type-options": "nosniff",
    }
    return Response(await asyncio.to_thread(b64decode, data), headers=headers)


@routes.delete("/agents/{agent_id}/messages/{message_id}")
async def erase_message(caller: Caller, agent_id: AgentId, message_id: MessageId) -> Erased:
    """For good: from recall, search results, summaries and stored prompts. A marker keeps its place."""
    agent = await caller.agent(agent_id)
    async with caller.database.transaction() as conn:
        return await erase.erase_message(conn, agent, message_id)


@routes.post("/agents/{agent_id}/summarize")
async def compact_messages(caller: Caller, agent_id: AgentId, body: CompactRequest | None = None) -> CompactResponse:
    """Compacts the context window now, after the turns that are already queued."""
    return await messaging.compact(caller, await caller.main(agent_id), body.compaction_settings if body else None)


@routes.patch("/agents/{agent_id}/reset-messages")
async def reset_messages(caller: Caller, agent_id: AgentId, _: ResetRequest | None = None) -> AgentState:
    """Empties the context window and drops its summary. Blocks, recall and archival memory stay."""
    target = await caller.main(agent_id)
    await messaging.queue_save_run(caller, target, target.agent.compaction)
    await turns.perform(caller, target, RunKind.RESET, RunOptions())
    return await state_of(caller, await caller.agent(agent_id))

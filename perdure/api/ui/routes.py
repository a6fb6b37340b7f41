"""Routes for `useChat`: sending, resuming, stopping and history."""

import re
from typing import Annotated

from fastapi import Query, Response
from fastapi.responses import StreamingResponse

from perdure.api import routing
from perdure.api.approvals.shapes import AnswerInput
from perdure.api.dependencies import Caller, Scope, Target
from perdure.api.messages import customers, messaging
from perdure.api.messages.history import page_of_messages, queued_input
from perdure.api.messages.image_links import check_image_links, has_image_links
from perdure.api.messages.shapes import View
from perdure.api.runs import turns
from perdure.api.shapes import EVENT_STREAM, AgentId
from perdure.api.ui import streams
from perdure.api.ui.history import ui_messages
from perdure.api.ui.shapes import ChatId, ChatRequest, UiMessage
from perdure.domain.base import Json
from perdure.domain.errors import Conflict, NotFound
from perdure.domain.ids import id_pattern, new_id
from perdure.domain.paging import Page
from perdure.domain.runs.busy import IfBusy
from perdure.domain.runs.messages import Message
from perdure.domain.runs.requesters import Audience
from perdure.domain.runs.runs import Run, RunKind, RunOptions, RunStatus
from perdure.domain.runs.submissions import Submission
from perdure.memory.attachments import with_files
from perdure.setup import first_contact
from perdure.store.db.database import Connection
from perdure.store.runs import approvals, inbox, messages, runs
from perdure.store.runs.turns import runs_of

routes = routing.router("chat")
_CHAT = "/agents/{agent_id}/ui/{chat_id}"
_TITLE_CHARS = 60
_EARLIER_MESSAGES = 200  # Among which one that a page names is looked for.


@routes.post("/agents/{agent_id}/ui", response_class=StreamingResponse, responses=EVENT_STREAM)
async def send_chat_message(caller: Caller, agent_id: AgentId, body: ChatRequest) -> Response:
    """A new message, an edit of the last, a regeneration, or the results of the page's tools."""
    last = body.last
    options = RunOptions(background=True, stream_steps=True, stream_tokens=True, needs_reader=not body.background)
    if last.role == "assistant":
        return await _answer_calls(caller, await _existing(caller, agent_id, body.id), last, options)
    sent = last.sent() if body.trigger == "submit-message" else None
    target = await _chat(caller, agent_id, body.id) or await _new_chat(caller, agent_id, body.id, last)
    if (sent is None or body.message_id) and (old := await _turn_of(caller, target, last.id)):
        edited = [await with_files(agent_id, sent.message(), sent.files)] if sent else []
        run = await messaging.regenerate(caller, old, edited, options, turns.requester_of(caller, [], None, None))
    else:
        sent = sent or last.sent()
        run = await _send(caller, target, await with_files(agent_id, sent.message(), sent.files), options)
    return streams.response(caller, [run])


async def _chat(scope: Scope, agent_id: str, chat_id: str) -> Target | None:
    """None if it is a name that has no conversation yet."""
    if chat_id in ("default", agent_id):
        return await scope.main(agent_id)
    if re.fullmatch(id_pattern("conv"), chat_id):
        return await scope.conversation(chat_id, agent_id)
    await scope.agent(agent_id, metadata=False)
    try:
        return await scope.conversation(first_contact.conversation_id(agent_id, chat_id, scope.customer), agent_id)
    except NotFound:
        return None


async def _existing(scope: Scope, agent_id: str, chat_id: str) -> Target:
    if not (target := await _chat(scope, agent_id, chat_id)):
        raise NotFound("That chat has no messages.")
    return target


async def _new_chat(scope: Scope, agent_id: str, chat_id: str, first: UiMessage) -> Target:
    """A message that checks may block must not be kept as its title."""
    agent, text = await scope.agent(agent_id, metadata=False), first.sent().message().text
    title = "New chat" if agent.checks or not text else " ".join(text.split())[:_TITLE_CHARS]
    async with scope.database.transaction() as conn:
        conversation = await first_contact.conversation(conn, agent_id, chat_id, scope.customer, title)
    return Target(agent, conversation.id)


async def _turn_of(scope: Scope, target: Target, message_id: str) -> Run | None:
    """The latest run for the chat's last message. None if the one named never entered the conversation."""
    async with scope.database.connection() as conn:
        latest = await messages.latest_inputs(conn, target.conversation_id, scope.audience, _EARLIER_MESSAGES)
        if not (named := next((each for each in latest if message_id in (each.id, each.otid)), None)):
            return None
        if named is not latest[0] or not named.run_id:
            raise Conflict("Only the last message can be edited or answered again.")
        return next(run for run in reversed(await runs_of(conn, [named.run_id])) if run.started_at)


async def _send(scope: Scope, target: Target, message: Message, options: RunOptions) -> Run:
    """The same message again joins its run, unless that has ended without taking it in."""
    if has_image_links([message]):
        check_image_links(scope, target.agent.model, [message])
    keys = [message.otid or ""]
    async with scope.database.connection() as conn:
        first = await inbox.with_key(conn, target.conversation_id, scope.message_key(keys))
        waiting = await approvals.pending(conn, [target.conversation_id])
    if first and first.status.finished and not first.started_at:
        keys.append(new_id("try"))
    moves_on = bool(waiting) and all(each.for_client for each in waiting)  # The customer has left them unanswered.
    options = options.but(
        if_busy=IfBusy.INTERRUPT if moves_on else IfBusy.QUEUE,
        audience=Audience.CUSTOMER,
        client_tools=customers.browser_tools(target.agent),
    )
    requester = turns.requester_of(scope, [], None, None)
    asked = Submission(tenant_id=scope.tenant_id, to=target.ref, said=[message], options=options, requester=requester)
    return await turns.submit(scope, asked, keys)


async def _answer_calls(scope: Scope, target: Target, last: UiMessage, options: RunOptions) -> Response:
    async with scope.database.connection() as conn:
        waiting = await approvals.pending(conn, [target.conversation_id])
    if not (results := last.results([each.key for each in waiting if each.for_client])):
        raise Conflict("The last of `messages` is the assistant's, and has no result for which the agent waits.")
    answer, requester = AnswerInput(tool_returns=results), turns.requester_of(scope, [], None, None)
    run = await turns.accept_answer(scope, target, answer, options, None, requester)
    if run.id == waiting[0].run_id:
        raise Conflict("The results are stored, and the agent now waits for an approval.")
    return streams.response(scope, [run], [str(part["toolCallId"]) for part in last.parts if "toolCallId" in part])


async def _under_way(conn: Connection, scope: Scope, target: Target) -> Run | None:
    """The turn that a page resumes: one at work or queued, or one that waits for the page's tools."""
    found = [run for run in await runs.unfinished(conn, target.conversation_id) if run.kind is RunKind.TURN]
    for asked in await approvals.pending(conn, [target.conversation_id]):
        paused = await runs.get(conn, scope.tenant_id, asked.run_id)
        found[:0] = [paused] if asked.for_client and scope.owns(paused) else []
    return next((run for run in found if scope.sees(run.agent_id, run.shown_to) and not run.merged_into), None)


@routes.get(_CHAT + "/stream", response_class=StreamingResponse, responses=EVENT_STREAM)
async def resume_chat(caller: Caller, agent_id: AgentId, chat_id: ChatId) -> Response:
    """The reply that is under way, from its start. 204 if there is none."""
    target = await _chat(caller, agent_id, chat_id)
    async with caller.database.connection() as conn:
        if not (target and (run := await _under_way(conn, caller, target))):
            return Response(status_code=204)
        chain = [each for each in await runs_of(conn, [run.id]) if each.id in run.chain]
    return streams.response(caller, chain)


@routes.post(_CHAT + "/stop")
async def stop_chat(caller: Caller, agent_id: AgentId, chat_id: ChatId) -> dict[str, RunStatus]:
    """At once, where dropping the stream takes some seconds."""
    target = await _chat(caller, agent_id, chat_id)
    return await messaging.cancel(caller, target, None) if target else {}


@routes.get(_CHAT)
async def list_chat_messages(
    caller: Caller,
    agent_id: AgentId,
    chat_id: ChatId,
    limit: Annotated[int, Query(ge=1, le=1_000, description="Of the latest stored messages.")] = 200,
) -> list[Json]:
    """Its history, with its queued messages, and without the reply that resuming brings."""
    if not (target := await _chat(caller, agent_id, chat_id)):
        return []
    view, here = await customers.view_for(caller, View()), target.conversation_id
    async with caller.database.snapshot() as conn:
        page = Page(limit, ascending=False, tenant_id=caller.tenant_id)
        items = (await page_of_messages(conn, page, view, audience=caller.audience, conversation_id=here))[::-1]
        for run in await runs.unfinished(conn, here):
            items += await queued_input(conn, run, view) if caller.owns(run) and not run.options.regenerates else []
        under_way = await _under_way(conn, caller, target)
        in_turns = await runs_of(conn, {item.run_id for item in items if item.run_id})
    return ui_messages(items, in_turns, under_way.chain if under_way else ())

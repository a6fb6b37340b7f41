"""Routes for an agent's further conversations."""

from dataclasses import replace
from typing import Annotated

from fastapi import BackgroundTasks, Query, Response
from fastapi.responses import StreamingResponse

from perdure.api import routing
from perdure.api.conversations.shapes import (
    AnyConversationId,
    CompactResponse,
    ConversationCompactRequest,
    ConversationCreate,
    ConversationFields,
    ConversationId,
    ConversationMessageQuery,
    ConversationQuery,
    ConversationResponse,
    ConversationSendRequest,
    ConversationUpdate,
    RecompileRequest,
    ResumeRequest,
)
from perdure.api.dependencies import Caller, Scope, Target
from perdure.api.messages import customers, messaging, streaming
from perdure.api.messages.history import page_of_messages
from perdure.api.messages.shapes import LettaMessage
from perdure.api.runs.shapes import TurnResponse
from perdure.api.server.model_shapes import resolve_model
from perdure.api.shapes import EVENT_STREAM
from perdure.domain.agents import Agent
from perdure.domain.base import Json, given, now
from perdure.domain.errors import Forbidden, Invalid, NotFound
from perdure.domain.ids import new_id
from perdure.domain.runs.conversations import Conversation
from perdure.domain.runs.runs import Run, RunStatus
from perdure.store.db.database import Connection
from perdure.store.runs import conversations, deletion, forks, inbox, messages, runs

routes = routing.router("conversations")
_ONE = "/conversations/{conversation_id}"


async def _changes(scope: Scope, agent: Agent, body: ConversationFields) -> Json:
    changes = body.given("description", "context_window_limit") | given(title=body.summary)
    if body.model_settings and body.model_settings.response_format:
        raise Invalid("A conversation cannot have a `response_format` of its own. Set it on the agent.")
    if body.model or body.model_settings:
        handle = body.model or agent.model.handle
        settings, last = (body.model_settings.settings(), None) if body.model_settings else ({}, agent.model)
        changes["model"] = await resolve_model(scope.models.catalog, handle, settings, last)
    return changes


async def _shown(conn: Connection, scope: Scope, conversation: Conversation) -> ConversationResponse:
    times = await conversations.last_message_times(conn, [conversation.id])
    in_view = None if scope.talk_key else await messages.ids_in_view(conn, conversation)
    return _for_caller(scope, ConversationResponse.of(conversation, times.get(conversation.id), in_view))


def _for_caller(scope: Scope, shown: ConversationResponse) -> ConversationResponse:
    settings = ("description", "model", "model_settings", "context_window_limit")
    return shown.model_copy(update=dict.fromkeys(settings)) if scope.talk_key else shown


async def _own(scope: Scope, conversation_id: str) -> Target:
    """A talk key can talk in a conversation that it was only told of, but cannot manage it."""
    target = await scope.conversation(conversation_id)
    if scope.talk_key:
        async with scope.database.connection() as conn:
            if (await conversations.get(conn, conversation_id)).holder != scope.customer:
                raise Forbidden("This API key can manage only the conversations that its holder has started.")
    return target


@routes.post("/conversations/")
async def create_conversation(
    caller: Caller, agent_id: str, body: ConversationCreate | None = None
) -> ConversationResponse:
    """A further conversation, with a window of its own and the agent's memory. It runs beside the others."""
    agent, body = await caller.agent(agent_id), body or ConversationCreate()
    fields = await _changes(caller, agent, body)
    conversation = Conversation(
        id=new_id("conv"),
        tenant_id=agent.tenant_id,
        agent_id=agent.id,
        hidden=body.hidden,
        holder=caller.customer,
        **fields,
    )
    async with caller.database.transaction() as conn:
        await conversations.get(conn, agent.id, lock=True)  # Against the deletion of the agent.
        await conversations.create(conn, conversation)
        return await _shown(conn, caller, conversation)


@routes.get("/conversations/")
async def list_conversations(
    caller: Caller, query: Annotated[ConversationQuery, Query()]
) -> list[ConversationResponse]:
    wanted = query.filter()
    if key := caller.talk_key:
        agent = await caller.agent(query.agent_id or key.agent_id or "", metadata=False)
        wanted = replace(wanted, agent_id=agent.id, holder=key.customer)
    async with caller.database.connection() as conn:
        found = await conversations.search(
            conn, caller.tenant_id, wanted, query.page(caller.tenant_id, "desc"), query.order_by
        )
        times = await conversations.last_message_times(conn, [each.id for each in found])
    return [_for_caller(caller, ConversationResponse.of(each, times.get(each.id))) for each in found]


@routes.get(_ONE)
async def retrieve_conversation(caller: Caller, conversation_id: ConversationId) -> ConversationResponse:
    target = await _own(caller, conversation_id)
    async with caller.database.connection() as conn:
        return await _shown(conn, caller, await conversations.get(conn, target.conversation_id))


@routes.patch(_ONE)
async def update_conversation(
    caller: Caller, conversation_id: ConversationId, body: ConversationUpdate
) -> ConversationResponse:
    changes = await _changes(caller, (await _own(caller, conversation_id)).agent, body)
    async with caller.database.transaction() as conn:
        conversation = await conversations.get(conn, conversation_id, lock=True)
        if body.archived is not None:
            changes["archived_at"] = (conversation.archived_at or now()) if body.archived else None
        if "model" in changes:
            changes["window"] = conversation.window.with_nothing_withheld()
        await conversations.change(conn, conversation, **changes, updated_at=now())
        return await _shown(conn, caller, conversation)


@routes.delete(_ONE)
async def delete_conversation(caller: Caller, conversation_id: ConversationId) -> dict[str, str]:
    """Its messages leave recall too. To put it away and keep them, archive it."""
    target = await _own(caller, conversation_id)
    async with caller.database.large_transaction(caller.tenant_id) as conn:
        await deletion.remove_conversation(conn, caller.tenant_id, target.conversation_id)
    return {"message": f"Conversation {conversation_id} was deleted."}


@routes.post(_ONE + "/fork")
async def fork_conversation(
    caller: Caller,
    conversation_id: AnyConversationId,
    agent_id: str | None = None,
    hidden: bool = False,
    message_id: str | None = None,
) -> ConversationResponse:
    """A new conversation that starts with this one's window and summary, as they are or as they were at a message."""
    target = await caller.conversation(conversation_id, agent_id)
    async with caller.database.transaction() as conn:
        source = await conversations.get(conn, target.conversation_id, lock=True)
        inherited = {"tenant_id", "agent_id", "title", "description", "model", "context_window_limit"}
        new = Conversation(id=new_id("conv"), hidden=hidden, **source.model_dump(include=inherited))
        await conversations.create(conn, new)
        await forks.fork(conn, source, new, message_id)
        return await _shown(conn, caller, new)


@routes.post(_ONE + "/messages", response_model=TurnResponse, responses=EVENT_STREAM)
async def send_conversation_message(
    caller: Caller, conversation_id: AnyConversationId, body: ConversationSendRequest, afterwards: BackgroundTasks
) -> TurnResponse | Response:
    """Streams, unless `streaming` is false."""
    return await messaging.send(
        caller, await messaging.addressee(caller, conversation_id, body.agent_id, body), body, afterwards
    )


@routes.get(_ONE + "/messages")
async def list_conversation_messages(
    caller: Caller, conversation_id: AnyConversationId, query: Annotated[ConversationMessageQuery, Query()]
) -> list[LettaMessage]:
    target = await caller.conversation(conversation_id, query.agent_id)
    view = await customers.view_for(caller, query)
    async with caller.database.connection() as conn:
        return await page_of_messages(
            conn,
            query.page(caller.tenant_id, "desc"),
            view,
            instructions=target.agent.instructions,
            errors=query.include_err,
            period=query,
            audience=caller.audience,
            conversation_id=target.conversation_id,
        )


@routes.post(_ONE + "/stream", response_class=StreamingResponse, responses=EVENT_STREAM)
async def resume_conversation_stream(
    caller: Caller, conversation_id: AnyConversationId, body: ResumeRequest | None = None
) -> Response:
    """Streams the run with this `run_id` or `otid`, or else the one in progress, or else the latest."""
    body = body or ResumeRequest()
    here = (await caller.conversation(conversation_id, body.agent_id)).conversation_id
    if body.starting_after and not (body.run_id or body.otid):
        raise Invalid("A `seq_id` counts within one run, so `starting_after` needs `run_id` or `otid`.")
    async with caller.database.connection() as conn:
        if body.run_id:
            run: Run | None = await runs.get(conn, caller.tenant_id, body.run_id)
        elif body.otid:
            run = await inbox.with_key(conn, here, caller.message_key([body.otid]))
        else:
            run = await runs.current(conn, here, caller.audience)
    if run is None or run.conversation_id != here or not caller.sees(run.agent_id, run.shown_to):
        raise NotFound("The conversation has no such run.")
    return streaming.resumable(caller, run, after=body.starting_after, pings=body.include_pings)


@routes.post(_ONE + "/cancel")
async def cancel_conversation(
    caller: Caller, conversation_id: AnyConversationId, agent_id: str | None = None
) -> dict[str, RunStatus]:
    """Cancels this conversation's unfinished runs, and no other's."""
    return messaging.something_cancelled(
        await messaging.cancel(caller, await caller.conversation(conversation_id, agent_id), None)
    )


@routes.post(_ONE + "/compact")
async def compact_conversation(
    caller: Caller, conversation_id: AnyConversationId, body: ConversationCompactRequest | None = None
) -> CompactResponse:
    body = body or ConversationCompactRequest()
    return await messaging.compact(caller, await caller.conversation(conversation_id, body.agent_id), body.settings())


@routes.post(_ONE + "/recompile")
async def recompile_conversation(
    caller: Caller, conversation_id: AnyConversationId, dry_run: bool = False, body: RecompileRequest | None = None
) -> str:
    return await messaging.recompile(
        caller, await caller.conversation(conversation_id, body.agent_id if body else None), dry_run
    )

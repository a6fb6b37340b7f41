"""Reads and writes conversations and their snapshots, and appends their messages."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from sqlalchemy import Column, ColumnElement, bindparam, func, select
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.base import Json
from perdure.domain.errors import NotFound, OverLimit
from perdure.domain.models.prompts import Snapshot
from perdure.domain.paging import Page
from perdure.domain.runs.conversations import Conversation, Window
from perdure.domain.runs.messages import Message, Role
from perdure.domain.runs.runs import RunKind
from perdure.store.db.database import Connection, columns, load
from perdure.store.db.paging import fetch_page
from perdure.store.db.schema import UNFINISHED, conversations, messages, runs, snapshots
from perdure.store.db.writes import RowWrite
from perdure.store.runs import waits

ConversationOrder = Literal["created_at", "last_run_completion", "last_message_at"]

MAX_HELD = 1_000
_CONVERSATIONS = select(*columns(conversations, Conversation))
_GET = _CONVERSATIONS.where(conversations.c.id == bindparam("id"))
_LOCK = _GET.with_for_update(key_share=True)
_UPDATE = RowWrite.update(conversations, "id")
_APPEND = RowWrite.insert(messages)
_SNAPSHOT = select(snapshots.c.content).where(snapshots.c.id == bindparam("id"))


@dataclass(frozen=True)
class ConversationFilter:
    """Which conversations to list."""

    agent_id: str | None
    archived: bool | None
    title_contains: str | None
    holder: str | None = None


async def create(conn: Connection, conversation: Conversation, opening: Sequence[Message] = ()) -> None:
    if conversation.holder:
        held = select(conversations.c.id).filter_by(agent_id=conversation.agent_id, holder=conversation.holder)
        if await conn.scalar(held.offset(MAX_HELD - 1).limit(1)):
            raise OverLimit(f"A customer can have {MAX_HELD:,} conversations. Delete some.")
    await conn.execute(insert(conversations), dict(conversation))
    await append(conn, conversation, [Message(role=Role.INSTRUCTIONS, parts=[]), *opening])


async def get(conn: Connection, conversation_id: str, *, lock: bool = False) -> Conversation:
    row = (await conn.execute(_LOCK if lock else _GET, {"id": conversation_id})).first()
    if row is None:
        raise not_found(conversation_id)
    return load(Conversation, row)


async def of_message(conn: Connection, message_id: str) -> Conversation:
    return await get(conn, await conn.scalar(select(messages.c.conversation_id).filter_by(id=message_id)) or "")


def not_found(conversation_id: str) -> NotFound:
    """An agent's main conversation has the agent's id, and goes only with the agent."""
    if conversation_id.startswith("agent-"):
        return NotFound(f"Agent {conversation_id} was not found. It may have been deleted.")
    return NotFound(f"Conversation {conversation_id} was not found.")


async def hold(conn: Connection, conversation_id: str) -> None:
    """Keeps a conversation from being deleted until the transaction ends."""
    await conn.execute(
        select(conversations.c.id).filter_by(id=conversation_id).with_for_update(read=True, key_share=True)
    )


async def change(conn: Connection, conversation: Conversation, **changes: Any) -> None:
    await conn.write_later(_UPDATE, id=conversation.id, **changes)
    vars(conversation).update(changes)


async def append(conn: Connection, conversation: Conversation, new: Sequence[Message], **changes: Any) -> list[Message]:
    """Gives messages the next places in a locked conversation, and applies `changes` to it."""
    placed = [message.but(position=place) for place, message in enumerate(new, conversation.next_position)]
    await put(conn, conversation, placed)
    await change(conn, conversation, next_position=conversation.next_position + len(placed), **changes)
    return placed


async def put(conn: Connection, conversation: Conversation, placed: Sequence[Message]) -> None:
    """Stores messages at the positions that they have."""
    if len(placed) == 1:
        await conn.write_later(_APPEND, **_row(placed[0], conversation))
    elif placed:
        await conn.execute(insert(messages), [_row(message, conversation) for message in placed])


def _row(message: Message, conversation: Conversation) -> Json:
    return {**vars(message), "agent_id": conversation.agent_id, "conversation_id": conversation.id}


async def clear_window(conn: Connection, conversation: Conversation) -> None:
    """Empties the window of all but what is pinned. The messages stay in recall."""
    window = Window(start=conversation.next_position, pinned=conversation.window.pinned)
    await change(conn, conversation, window=window, summary_id=None, token_ratio=1.0)


async def of_agent(conn: Connection, agent_id: str) -> list[Conversation]:
    """Locks an agent's conversations and returns them, the main one first."""
    query = _CONVERSATIONS.filter_by(agent_id=agent_id).order_by(conversations.c.ordinal)
    return [load(Conversation, row) for row in await conn.execute(query.with_for_update(key_share=True))]


async def offer_withheld_again(conn: Connection, agent_id: str) -> None:
    """Shows an agent's new model what the last one refused. A conversation that another writer holds is passed over."""
    query = _CONVERSATIONS.filter_by(agent_id=agent_id).with_for_update(key_share=True, skip_locked=True)
    for conversation in [load(Conversation, row) for row in await conn.execute(query)]:
        if (fresh := conversation.window.with_nothing_withheld()) != conversation.window:
            await change(conn, conversation, window=fresh)


async def is_working(conn: Connection, agent_id: str) -> bool:
    own = select(conversations.c.id).filter_by(agent_id=agent_id)
    return bool(await conn.scalar(select(runs.c.id).where(runs.c.conversation_id.in_(own), UNFINISHED).limit(1)))


async def busy(conn: Connection, agent_id: str, *, or_with_late_calls: bool = False) -> list[str]:
    """An agent's conversations that are paused, or have an unfinished run."""
    working = select(runs.c.id).where(runs.c.conversation_id == conversations.c.id, UNFINISHED).exists()
    is_busy = working | waits.is_paused(conversations.c.id)
    if or_with_late_calls:
        is_busy |= waits.has_late_calls(conversations.c.id)
    return list(await conn.scalars(select(conversations.c.id).filter_by(agent_id=agent_id).where(is_busy)))


async def search(
    conn: Connection, tenant_id: str, wanted: ConversationFilter, page: Page, order_by: ConversationOrder
) -> list[Conversation]:
    """Leaves out agents' main conversations, and hidden ones."""
    table = conversations.c
    query = _CONVERSATIONS.where(table.tenant_id == tenant_id, table.id != table.agent_id, ~table.hidden)
    if wanted.agent_id:
        query = query.where(table.agent_id == wanted.agent_id)
    if wanted.holder:
        query = query.where(table.holder == wanted.holder)
    if wanted.archived is not None:
        query = query.where(table.archived_at.is_not(None) == wanted.archived)
    if wanted.title_contains:
        query = query.where(table.title.icontains(wanted.title_contains, autoescape=True))
    moment = {"created_at": None, "last_message_at": runs.c.created_at, "last_run_completion": runs.c.completed_at}[
        order_by
    ]
    sort_key = None if moment is None else func.coalesce(_last(moment), func.to_timestamp(0))
    return [load(Conversation, row) for row in await fetch_page(conn, query, conversations, page, sort_key)]


async def last_message_times(conn: Connection, ids: Sequence[str]) -> dict[str, datetime | None]:
    query = select(conversations.c.id, _last(runs.c.created_at)).where(conversations.c.id.in_(ids))
    return {conversation_id: moment for conversation_id, moment in await conn.execute(query)}  # noqa: C416


def _last(moment: Column[datetime]) -> ColumnElement[datetime]:
    turns = select(moment).where(runs.c.conversation_id == conversations.c.id, runs.c.kind == RunKind.TURN)
    return (
        turns.where(moment.is_not(None))
        .order_by(runs.c.ordinal.desc())
        .limit(1)
        .correlate(conversations)
        .scalar_subquery()
    )


async def get_snapshot(conn: Connection, snapshot_id: str) -> Snapshot:
    return Snapshot.model_validate(await conn.scalar(_SNAPSHOT, {"id": snapshot_id}))


async def add_snapshot(conn: Connection, conversation: Conversation, snapshot: Snapshot) -> None:
    row = {"id": snapshot.id, "conversation_id": conversation.id, "content": snapshot}
    await conn.execute(insert(snapshots).on_conflict_do_nothing(), row)

"""Recall memory: every message, until a user erases it. This is how messages get into the index."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from sqlalchemy import func, select, update
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.agents import Agent
from perdure.domain.base import now
from perdure.domain.ids import derived_id
from perdure.domain.runs.conversations import Conversation
from perdure.domain.runs.messages import Message, Role
from perdure.memory.index import corpora
from perdure.memory.index.corpora import Document
from perdure.store.db.database import Connection, load
from perdure.store.db.schema import UNFINISHED, agents, conversations, entries, messages, runs
from perdure.store.runs import conversations as stored_conversations
from perdure.store.runs.messages import MESSAGES

BATCH = 500
_QUIET_TIME = timedelta(seconds=1)  # Until then, the next message of a burst may be on its way.
LEAST_BUSY_BATCH = 16
SESSION_GAP = timedelta(minutes=30)
RESULT_CHARS = 20_000


def tools_key(agent_id: str) -> str:
    """The key of the corpus of an agent's tool results, which is searched only on request, and by words."""
    return f"{agent_id}/tools"


async def create(conn: Connection, agent: Agent) -> None:
    await corpora.create(conn, agent.id, agent.embedding, agent_id=agent.id)
    await corpora.create(conn, tools_key(agent.id), None, agent_id=agent.id)


async def behind(conn: Connection, agent_id: str | None, limit: int, but: Sequence[str] = ()) -> list[str]:
    """The conversations that have messages to index.

    For the background, a busy conversation waits until it has a batch, which costs little more than one message.
    """
    unread = conversations.c.next_position - conversations.c.indexed_until
    query = select(conversations.c.id).where(conversations.c.indexed_until < conversations.c.next_position)
    if agent_id:
        query = query.filter_by(agent_id=agent_id)
    else:
        is_working = select(runs).where(runs.c.conversation_id == conversations.c.id, UNFINISHED).exists()
        has_just_replied = func.coalesce(conversations.c.last_reply_at > now() - _QUIET_TIME, False)
        query = query.where((unread >= LEAST_BUSY_BATCH) | ~(is_working | has_just_replied)).order_by(func.random())
    return list(await conn.scalars(query.where(conversations.c.id.not_in(but)).limit(limit)))


async def index(conn: Connection, conversation_id: str) -> bool:
    """Indexes a batch of a conversation's new messages. Returns whether it has more."""
    cursor = select(
        conversations.c.agent_id,
        conversations.c.indexed_until,
        conversations.c.next_position,
        agents.c.serves_id.is_not(None) | conversations.c.side.is_not(None),
    ).join(agents)
    locked = cursor.where(conversations.c.id == conversation_id).with_for_update(of=conversations, key_share=True)
    if not (row := (await conn.execute(locked)).first()):
        return False
    agent_id, first, end, is_backstage = row
    inherited = select(entries).where(entries.c.message_id == messages.c.id).exists()  # From a deleted original.
    batch = MESSAGES.where(messages.c.conversation_id == conversation_id, messages.c.position >= first, ~inherited)
    # What is said in a pass or a delegated task is working, and not the agent's past.
    rows = () if is_backstage else await conn.execute(batch.order_by(messages.c.position).limit(BATCH))
    new = [load(Message, row) for row in rows]
    until = new[-1].position + 1 if len(new) == BATCH else end
    await add(conn, agent_id, conversation_id, new)
    await conn.execute(update(conversations).filter_by(id=conversation_id).values(indexed_until=until))
    return bool(until < end)


async def add(conn: Connection, agent_id: str, conversation_id: str, new: Sequence[Message]) -> None:
    # What only quotes other things is left out, or a search would mostly find earlier searches.
    worthwhile = [m for m in new if m.spoken.strip() and not m.is_erased and not m.cites and not m.copy_of]
    results = [
        Document(
            m.spoken[:RESULT_CHARS], m.created_at, None, m.id, conversation_id, role=Role.TOOL, audience=m.audience
        )
        for m in worthwhile
        if m.voice is Role.TOOL
    ]
    said = []
    if spoken := [message for message in worthwhile if message.voice is not Role.TOOL]:
        session, last_at = await _last_session(conn, conversation_id, spoken[0].position)
        for message in spoken:
            if last_at is None or abs(message.created_at - last_at) > SESSION_GAP:
                session = message.position
            last_at = message.created_at
            said.append(
                Document(
                    message.spoken,
                    last_at,
                    None,
                    message.id,
                    conversation_id,
                    session,
                    message.voice,
                    message.name,
                    message.audience,
                )
            )
    await corpora.add(conn, agent_id, said)
    await corpora.add(conn, tools_key(agent_id), results)


async def _last_session(conn: Connection, conversation_id: str, before: int) -> tuple[int | None, datetime | None]:
    earlier = select(entries.c.session, entries.c.created_at).join(messages).where(entries.c.session.is_not(None))
    earlier = earlier.where(
        messages.c.conversation_id == conversation_id, messages.c.position.between(before - BATCH, before - 1)
    )
    row = (await conn.execute(earlier.order_by(messages.c.position.desc()).limit(1))).first()
    return (row.session, row.created_at) if row else (None, None)


def imports_id(agent_id: str) -> str:
    return derived_id("conv", agent_id, "imports")


def remembered_id(agent_id: str) -> str:
    """Transcripts that are to be learned from stand apart from those that are only imported."""
    return derived_id("conv", agent_id, "remembered")


async def shelve(conn: Connection, agent: Agent, shelf_id: str, new: Sequence[Message]) -> int | None:
    """Adds messages to recall, and returns the position of the first.

    They go to a hidden conversation, which no run takes part in. The same ids again add nothing, and give None.
    """
    main = await stored_conversations.get(conn, agent.id, lock=True)
    if await conn.scalar(select(messages.c.id).filter_by(id=new[0].id)):
        return None
    shelf = Conversation(
        id=shelf_id,
        tenant_id=agent.tenant_id,
        agent_id=agent.id,
        title="Imported",
        hidden=True,
        next_position=1,
    )
    await conn.execute(insert(conversations).on_conflict_do_nothing(), dict(shelf))
    shelf = await stored_conversations.get(conn, shelf.id, lock=True)
    first, *_ = await stored_conversations.append(conn, shelf, new)
    await stored_conversations.clear_window(conn, shelf)
    await stored_conversations.change(conn, main, outdated=True)  # Its prompt counts what recall holds.
    return first.position


async def imported_count(conn: Connection, agent_id: str) -> int:
    shelves = conversations.c.id.in_([imports_id(agent_id), remembered_id(agent_id)])
    return await conn.scalar(select(func.sum(conversations.c.next_position - 1)).where(shelves)) or 0

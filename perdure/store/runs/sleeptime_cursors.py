"""How far a sleep-time agent has read each conversation, and when it is next due to read on."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from sqlalchemy import bindparam, case, delete, func, literal, select, update
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.agents import Agent
from perdure.domain.backoff import backoff
from perdure.domain.base import Record, now
from perdure.domain.runs.calls import Outcome
from perdure.domain.runs.conversations import Conversation
from perdure.domain.runs.runs import Run, SleepTimePass
from perdure.domain.tools.tools import FINISH_EDITS, ToolKind
from perdure.store.db.database import Connection, columns, load
from perdure.store.db.schema import agents, erasure_jobs, reflections
from perdure.store.runs import steps

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 60, 24 * 3600  # Between passes that fail.
_ROW = reflections.c
# A pass waits for an erasure, or it would copy into memory what is about to be erased.
_IS_BEING_ERASED = select(erasure_jobs.c.id).where(
    erasure_jobs.c.agent_id == _ROW.agent_id, erasure_jobs.c.before.is_not(None), erasure_jobs.c.completed_at.is_(None)
)
_IS_DUE = (_ROW.due_at <= bindparam("now", callable_=now), _ROW.run_id.is_(None), ~_IS_BEING_ERASED.exists())


class Cursor(Record):
    """How far a sleep-time agent has read in one conversation."""

    conversation_id: str
    agent_id: str
    read_until: int
    remembered: bool
    failures: int  # Of the passes since it last moved.


async def note_run(conn: Connection, agent: Agent, conversation: Conversation) -> None:
    if settings := agent.sleeptime:
        when_idle = now() + timedelta(seconds=settings.idle_seconds)
        due_at = case(
            (_ROW.runs + 1 >= settings.frequency, now()), (_ROW.due_at <= now(), _ROW.due_at), else_=when_idle
        )
        await _upsert(conn, conversation, 1, now() if settings.frequency == 1 else when_idle, due_at)


async def note_eviction(conn: Connection, agent: Agent, conversation: Conversation) -> None:
    """The messages stay in recall, so nothing need wait for the pass."""
    if agent.sleeptime:
        await _upsert(conn, conversation, 0, now(), now())


async def _upsert(conn: Connection, conversation: Conversation, runs: int, first_due: datetime, due: object) -> None:
    # The caller's copy of the agent may be from before its sleep-time agent was turned off.
    values = (conversation.id, conversation.agent_id, conversation.window.start, runs, first_due)
    if_served = select(*map(literal, values)).where(agents.c.serves_id == conversation.agent_id)
    row = insert(reflections).from_select(["conversation_id", "agent_id", "read_until", "runs", "due_at"], if_served)
    await conn.execute(
        row.on_conflict_do_update(index_elements=["conversation_id"], set_={"runs": _ROW.runs + runs, "due_at": due})
    )


async def offer(conn: Connection, agent_id: str, conversation_id: str, first: int) -> None:
    """Has a transcript that was sent to be remembered read at once, after any that are still unread."""
    row = insert(reflections).values(
        conversation_id=conversation_id, agent_id=agent_id, read_until=first, due_at=now(), remembered=True
    )
    await conn.execute(row.on_conflict_do_update(index_elements=["conversation_id"], set_={"due_at": now()}))


async def read_until(conn: Connection, conversation_id: str) -> int | None:
    position: int | None = await conn.scalar(select(_ROW.read_until).filter_by(conversation_id=conversation_id))
    return position


async def due(conn: Connection, limit: int, but: Sequence[str]) -> list[str]:
    """Conversations that are due a pass, the longest overdue first."""
    query = select(_ROW.conversation_id).where(*_IS_DUE, _ROW.conversation_id.not_in(but))
    return list(await conn.scalars(query.order_by(_ROW.due_at).limit(limit)))


async def take(conn: Connection, conversation_id: str) -> Cursor | None:
    """Locks a conversation's cursor, if it is still due and free."""
    query = select(*columns(reflections, Cursor)).filter_by(conversation_id=conversation_id).where(*_IS_DUE)
    row = (await conn.execute(query.with_for_update(skip_locked=True))).first()
    return load(Cursor, row) if row else None


async def remove(conn: Connection, agent_id: str) -> None:
    """Removes the cursors that only a sleep-time agent would move."""
    await conn.execute(delete(reflections).filter_by(agent_id=agent_id, remembered=False))


async def begin(conn: Connection, cursor: Cursor, run: Run) -> None:
    await conn.execute(
        update(reflections).filter_by(conversation_id=cursor.conversation_id).values(run_id=run.id, runs=0, due_at=None)
    )


async def all_edits_failed(conn: Connection, run: Run) -> bool:
    harmless = {tool.name for tool in run.plan.tools if tool.kind is ToolKind.LOOKUP} if run.plan else set()
    calls = [call for reply in await steps.replies(conn, run.chain) for call in reply.calls]
    edits = [call for call in calls if call.tool not in {*harmless, FINISH_EDITS}]
    return bool(edits) and all(call.outcome is not Outcome.SUCCESS for call in edits)


async def move_on(conn: Connection, read: SleepTimePass) -> None:
    done = update(reflections).filter_by(conversation_id=read.conversation_id)
    await conn.execute(
        done.values(read_until=read.end, run_id=None, failures=0, due_at=now() if read.more else _ROW.due_at)
    )


async def offer_again(conn: Connection, read: SleepTimePass) -> None:
    """Has a failed pass repeated, after a pause that doubles or with the next that falls due anyway."""
    cursor = _ROW.conversation_id == read.conversation_id
    failures = (await conn.scalar(select(_ROW.failures).where(cursor)) or 0) + 1
    pause = timedelta(seconds=backoff(failures, FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS))
    due_at = func.least(_ROW.due_at, func.now() + pause)
    await conn.execute(update(reflections).where(cursor).values(run_id=None, failures=failures, due_at=due_at))


async def skip(conn: Connection, read: SleepTimePass) -> None:
    """Moves a cursor past messages in which nothing was said."""
    done = update(reflections).filter_by(conversation_id=read.conversation_id)
    await conn.execute(done.values(read_until=read.end, runs=0, due_at=now() if read.more else None))

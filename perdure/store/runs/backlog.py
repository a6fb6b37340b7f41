"""What waits, across the whole deployment or for one agent."""

from typing import NamedTuple

from sqlalchemy import Table, extract, func, select, true

from perdure.domain.runs.runs import Run
from perdure.domain.runs.waits import WaitKind
from perdure.store.agents import graveyard
from perdure.store.db.database import Connection, load
from perdure.store.db.paging import Condition
from perdure.store.db.schema import UNFINISHED, conversations, outbox, runs, tombstones, waits
from perdure.store.runs.runs import RUNS
from perdure.store.runs.waits import IS_APPROVAL, PENDING, of_kind


class Backlog(NamedTuple):
    """How much work is waiting."""

    size: int
    oldest_seconds: float


_MOST_COUNTED = 10_000
_KINDS: dict[str, tuple[Table, Condition]] = {
    "runs": (runs, true() & UNFINISHED),
    "runs_waiting_for_provider": (waits, of_kind(WaitKind.PROVIDER)),
    "approvals": (waits, IS_APPROVAL & PENDING),
    "deliveries": (outbox, true()),
}


async def measure(conn: Connection) -> dict[str, Backlog]:
    found = {}
    for kind, (table, is_waiting) in _KINDS.items():
        age = extract("epoch", func.now() - func.min(table.c.created_at))
        size, seconds = (await conn.execute(select(func.count(), age).where(is_waiting))).one()
        found[kind] = Backlog(size, float(seconds or 0))
    buried = select(func.count(), extract("epoch", func.now() - func.min(tombstones.c.deleted_at))).where(
        tombstones.c.id.in_(await graveyard.buried(conn, _MOST_COUNTED))
    )
    size, seconds = (await conn.execute(buried)).one()
    found["deletions"] = Backlog(size, float(seconds or 0))
    return found


async def of_agent(conn: Connection, agent_id: str, limit: int) -> list[Run]:
    """An agent's unfinished runs of every kind: those that are running first, and then the oldest."""
    own = select(conversations.c.id).filter_by(agent_id=agent_id)
    unfinished = RUNS.where(runs.c.conversation_id.in_(own), UNFINISHED)
    rows = await conn.execute(unfinished.order_by(runs.c.started_at, runs.c.ordinal).limit(limit))
    return [load(Run, row) for row in rows]

"""What waits, across the whole deployment."""

from typing import NamedTuple

from sqlalchemy import Table, extract, func, select, true

from perdure.store import graveyard
from perdure.store.database import Connection
from perdure.store.paging import Condition
from perdure.store.schema import UNFINISHED, approvals, outbox, runs, tombstones


class Backlog(NamedTuple):
    """How much work is waiting."""

    size: int
    oldest_seconds: float


_MOST_COUNTED = 10_000
_KINDS: dict[str, tuple[Table, Condition]] = {
    "runs": (runs, true() & UNFINISHED),
    "runs_waiting_for_provider": (runs, runs.c.waiting.is_not(None) & UNFINISHED & (runs.c.status == "running")),
    "approvals": (approvals, approvals.c.status == "pending"),
    "deliveries": (outbox, true()),
}


async def measure(conn: Connection) -> dict[str, Backlog]:
    found = {}
    for kind, (table, waits) in _KINDS.items():
        age = extract("epoch", func.now() - func.min(table.c.created_at))
        size, seconds = (await conn.execute(select(func.count(), age).where(waits))).one()
        found[kind] = Backlog(size, float(seconds or 0))
    buried = select(func.count(), extract("epoch", func.now() - func.min(tombstones.c.deleted_at))).where(
        tombstones.c.id.in_(await graveyard.buried(conn, _MOST_COUNTED, ()))
    )
    size, seconds = (await conn.execute(buried)).one()
    found["deletions"] = Backlog(size, float(seconds or 0))
    return found

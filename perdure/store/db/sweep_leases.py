"""Lets one worker at a time do a sweep that all of them could do."""

from datetime import timedelta

from sqlalchemy import func, or_, update
from sqlalchemy.dialects.postgresql import insert

from perdure.store.db.database import Connection
from perdure.store.db.schema import sweep_leases

_LEASE = sweep_leases.c


async def take(conn: Connection, sweep: str, holder: str, seconds: float) -> str | None:
    """Takes or renews a lease. Returns how far the sweep has come, or None if it is another's or not yet due."""
    held = {"holder": holder, "free_at": func.now() + timedelta(seconds=seconds)}
    row = insert(sweep_leases).values(id=sweep, position="", **held)
    may_take = or_(_LEASE.holder == holder, _LEASE.free_at <= func.now())
    taken = row.on_conflict_do_update(index_elements=["id"], set_=held, where=may_take)
    position: str | None = await conn.scalar(taken.returning(_LEASE.position))
    return position


async def advance(conn: Connection, sweep: str, holder: str, position: str) -> None:
    await conn.execute(update(sweep_leases).filter_by(id=sweep, holder=holder).values(position=position))


async def finish(conn: Connection, sweep: str, holder: str, rest_seconds: float) -> None:
    """Ends a round. Nobody can begin the next for that long."""
    rested = {"holder": None, "position": "", "free_at": func.now() + timedelta(seconds=rest_seconds)}
    await conn.execute(update(sweep_leases).filter_by(id=sweep, holder=holder).values(rested))


async def start_over(conn: Connection, sweep: str) -> None:
    """Makes a whole round due now, whoever is in the middle of one."""
    await conn.execute(update(sweep_leases).filter_by(id=sweep).values(holder=None, position="", free_at=func.now()))

"""What runs have cost in dollars, and what has been spent today."""

from collections.abc import Sequence

from sqlalchemy import UpdateBase, delete, func, select, text
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.base import now
from perdure.domain.runs.runs import Run
from perdure.store.db.database import Connection
from perdure.store.db.schema import daily_costs, runs, usage
from perdure.store.db.writes import Parameters, RowWrite
from perdure.store.runs.turns import in_turns_of


def _added(values: Parameters) -> UpdateBase:
    new = insert(daily_costs).values(values)
    return new.on_conflict_do_update(
        index_elements=daily_costs.primary_key, set_={"cost": daily_costs.c.cost + new.excluded.cost}
    )


_ADD = RowWrite(daily_costs, _added)


async def add_for_today(conn: Connection, tenant_id: str, agent_id: str, holder: str, cost: float) -> None:
    await conn.write_later(_ADD, tenant_id=tenant_id, day=now().date(), agent_id=agent_id, holder=holder, cost=cost)


async def today(conn: Connection, tenant_id: str, **spender: str) -> float:
    """A tenant's, or that of one `agent_id` or `holder` in it."""
    spent = select(func.sum(daily_costs.c.cost)).filter_by(tenant_id=tenant_id, day=now().date(), **spender)
    if "holder" in spender:
        spent = spent.where(text("holder <> ''"))  # As a literal, for the partial index.
    return await conn.scalar(spent) or 0


async def of_turn(conn: Connection, run: Run) -> float:
    """That of the turn which a run is part of, or was caused by, with all else that it has caused."""
    ids = [run.id, *await conn.scalars(select(runs.c.id).where(in_turns_of([run.options.cause_id or run.id])))]
    return (
        await conn.scalar(select(func.sum(usage.c.cost)).where(usage.c.run_id.in_(ids) | usage.c.cause_id.in_(ids)))
        or 0
    )


async def of_runs(conn: Connection, run_ids: Sequence[str]) -> dict[str, float | None]:
    """Each one's, with its tasks and passes. None where a model has no price."""
    found: dict[str, float | None] = dict.fromkeys(run_ids, 0)
    parts = select(usage.c.run_id, usage.c.cause_id, usage.c.cost)
    for *payers, cost in await conn.execute(parts.where(usage.c.run_id.in_(run_ids) | usage.c.cause_id.in_(run_ids))):
        for run_id in found.keys() & payers:
            so_far = found[run_id]
            found[run_id] = None if so_far is None or cost is None else so_far + cost
    return found


async def forget_old(conn: Connection) -> None:
    await conn.execute(delete(daily_costs).where(daily_costs.c.day < now().date()))

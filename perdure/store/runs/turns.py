"""Reads the runs of a turn."""

from collections.abc import Collection

from sqlalchemy import Select, select, union

from perdure.domain.errors import NotFound
from perdure.domain.runs.approvals import Approval
from perdure.domain.runs.runs import Run
from perdure.domain.runs.turns import Turn
from perdure.domain.runs.waits import LateCall
from perdure.store.db import schema
from perdure.store.db.database import Connection, load
from perdure.store.db.paging import Condition
from perdure.store.db.schema import runs
from perdure.store.runs import waits
from perdure.store.runs.runs import RUNS


def in_turns_of(run_ids: Collection[str] | Select[str]) -> Condition:
    """Whether a run belongs to the same turn as any of these."""
    named, later = runs.alias(), runs.alias()
    turn_ids = select(named.c.turn_id).where(named.c.id.in_(run_ids))
    later_ids = select(later.c.id).where(later.c.turn_id.in_(turn_ids), later.c.turn_id != later.c.id)
    return runs.c.id.in_(union(turn_ids, later_ids))


async def runs_of(conn: Connection, run_ids: Collection[str]) -> list[Run]:
    """All the runs in the turns of these."""
    return [load(Run, row) for row in await conn.execute(RUNS.where(in_turns_of(run_ids)).order_by(runs.c.ordinal))]


async def of_run(conn: Connection, run_id: str) -> Turn:
    if not (found := await runs_of(conn, [run_id])):
        raise NotFound(f"Run {run_id} was not found.")
    asked_in_it = schema.waits.c.run_id.in_([run.id for run in found])
    return Turn(found, await waits.find(conn, Approval, waits.IS_APPROVAL, asked_in_it))


async def with_late_call(conn: Connection, turn: Turn) -> Run | None:
    """A run of the turn that has set a call aside, whose result is yet to come."""
    by_id = {run.id: run for run in turn.runs}
    late = await waits.find(conn, LateCall, waits.IS_LATE, schema.waits.c.run_id.in_(by_id))
    return by_id[late[0].run_id] if late else None


async def late_results_elsewhere(conn: Connection, turn: Turn) -> list[Run]:
    """The runs of its late results that have joined other turns, each followed across that turn's pauses."""
    first = turn.runs[0]
    since = select(runs.c.ordinal).filter_by(id=first.id).scalar_subquery().correlate(None)
    joined = select(runs.c.id).where(
        runs.c.conversation_id == first.conversation_id,
        runs.c.ordinal > since,
        runs.c.turn_id != first.turn_id,
        runs.c.options["late_result_of"].as_string() == first.turn_id,
    )
    return [(await of_run(conn, run_id)).latest(run_id) for run_id in await conn.scalars(joined)]

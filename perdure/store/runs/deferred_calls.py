"""A call whose approval was deferred. Its approval's row holds its fence and its receipt, as `calls` does others'."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import any_, bindparam, select, update

from perdure.domain.runs.approvals import Approval, Deferral
from perdure.domain.runs.runs import Run
from perdure.store.db.database import Connection, columns, load
from perdure.store.db.schema import approvals, steps
from perdure.store.runs.steps import StoredCall

APPROVALS = select(*columns(approvals, Approval))
IS_DEFERRED = approvals.c.deferral.is_not(None)
_OF_RUNS = APPROVALS.where(approvals.c.run_id == any_(bindparam("runs"))).order_by(approvals.c.ordinal)
_WITH_STEP = APPROVALS.add_columns(steps.c.run_id, steps.c.snapshot_id).join(steps, steps.c.id == approvals.c.step_id)


async def of_verdict(conn: Connection, run: Run) -> StoredCall | None:
    """The call that a run was started for, if a verdict started it."""
    if not (verdict := run.options.verdict):
        return None
    row = (await conn.execute(_WITH_STEP.where(approvals.c.id == verdict.approval_id))).one()
    asked = load(Approval, row)
    assert asked.deferral, "only a deferred call has a verdict"
    call = asked.deferral.call.but(consent=asked.status)
    run_id, snapshot_id = row[-2:]  # The step's: a pause may have come between the reply and this call.
    return StoredCall(call, run_id, asked.step_id, asked.call_index, snapshot_id, asked.deferral.started_by)


async def change(conn: Connection, run: Run, *, started_by: str | None = None, **of_call: Any) -> None:
    """Changes the call that a locked run was started for."""
    assert run.options.verdict
    which = approvals.c.id == run.options.verdict.approval_id
    old = Deferral.model_validate(await conn.scalar(select(approvals.c.deferral).where(which)))
    new = old.but(call=old.call.but(**of_call), started_by=started_by or old.started_by)
    await conn.execute(update(approvals).where(which).values(deferral=new))


async def following(conn: Connection, run_ids: Sequence[str]) -> list[Approval]:
    """Those that these runs asked for, or any run that has come of them."""
    found, seen = list[Approval](), set(run_ids)
    while run_ids:
        asked = [load(Approval, row) for row in await conn.execute(_OF_RUNS, {"runs": list(run_ids)})]
        found += [each for each in asked if each.deferral]
        run_ids = [*{each.next_run_id for each in asked if each.next_run_id} - seen]
        seen.update(run_ids)
    return found

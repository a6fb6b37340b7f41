"""A call whose approval was deferred. Its wait holds its fence and its receipt, as `calls` does others'."""

from typing import Any

from sqlalchemy import select

from perdure.domain.runs.approvals import Approval
from perdure.domain.runs.runs import Run
from perdure.store.db.database import Connection
from perdure.store.db.schema import steps
from perdure.store.runs import waits
from perdure.store.runs.steps import StoredCall


async def of_verdict(conn: Connection, run: Run) -> StoredCall | None:
    """The call that a run was started for, if a verdict started it."""
    if not (verdict := run.options.verdict):
        return None
    (asked,) = await waits.find(conn, Approval, id=verdict.approval_id)
    assert asked.deferral, "only a deferred call has a verdict"
    call = asked.deferral.call.but(consent=asked.status)
    # The step's run, since a pause may have come between the reply and this call.
    step = (await conn.execute(select(steps.c.run_id, steps.c.snapshot_id).filter_by(id=asked.step_id))).one()
    return StoredCall(call, step.run_id, asked.step_id, asked.call_index, step.snapshot_id, asked.deferral.started_by)


async def change(conn: Connection, run: Run, *, started_by: str | None = None, **of_call: Any) -> None:
    """Changes the call that a locked run was started for."""
    assert run.options.verdict
    (asked,) = await waits.find(conn, Approval, id=run.options.verdict.approval_id)
    old = asked.deferral
    assert old
    new = old.but(call=old.call.but(**of_call), started_by=started_by or old.started_by)
    await waits.save(conn, asked.but(deferral=new))

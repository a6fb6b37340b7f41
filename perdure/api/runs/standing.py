"""What a run waits for, in one form."""

from collections.abc import Sequence

from sqlalchemy import func, select

from perdure.api.runs.shapes import RunWait
from perdure.domain.runs.approvals import Approval
from perdure.domain.runs.runs import Run
from perdure.domain.runs.waits import Delay, Hold, Question, WaitKind, wait_id
from perdure.store.db import schema
from perdure.store.db.database import AnyRow, Connection
from perdure.store.runs import holds, run_lifecycle, runs, steps, waits


async def waits_of(conn: Connection, run: Run) -> list[RunWait]:
    """Its pending waits, oldest first. If none of them holds it up, what it is busy with comes before them."""
    if run.merged_into and not run.status.finished:
        run = await runs.get(conn, run.tenant_id, run.merged_into)
    table = schema.waits.c
    its_own = table.run_id == run.id
    if not run.status.finished:
        its_own |= (table.conversation_id == run.conversation_id) & (waits.PAUSES | holds.IS_HOLD)
    is_outage = table.id == wait_id(run.id)  # Which lasts while the provider is asked again.
    rows = await conn.execute(
        waits.WAITS.where(its_own, waits.PENDING | is_outage, waits.IS_LATE | ~waits.IS_OF_LATE_CALL).order_by(
            table.ordinal
        )
    )
    found = [*map(shown_wait, rows)]
    if run.status.finished or not all(each.deferred for each in found):
        return found
    return [await _work(conn, run), *found]


def in_words(found: Sequence[RunWait], *, with_deferred: bool = False) -> str | None:
    return "; ".join(each.description for each in found if with_deferred or not each.deferred) or None


def shown_wait(row: AnyRow) -> RunWait:
    shown = RunWait(kind=row.kind, id=row.id, description="", since=row.created_at, due_at=row.due_at)
    match row.kind:
        case WaitKind.APPROVAL | WaitKind.CLIENT:
            approval = waits.load_wait(Approval, row)
            return shown.but(description=f"an answer about {approval.tool}", deferred=approval.deferral is not None)
        case WaitKind.AGENT | WaitKind.TASK:
            return shown.but(description=f"a reply from {waits.load_wait(Question, row).recipient_name}")
        case WaitKind.CALLBACK:
            return shown.but(description=f"the result of {row.key}, for {row.call_key}")
        case WaitKind.WORKFLOW:
            return shown.but(description=f"the workflow {row.call_key}, for {row.key}")
        case WaitKind.CHECK:
            return shown.but(description="the checks on its reply")
        case WaitKind.SLEEP:
            return shown.but(description="the time that the agent has asked to wait")
        case WaitKind.WORKER | WaitKind.TOOL:
            return shown.but(description=f"the tool {row.key}")
        case WaitKind.LATE:
            return shown.but(description=f"the result of {row.key}, for {row.call_key}", due_at=None, deferred=True)
        case WaitKind.HOLD | WaitKind.BUDGET:
            return shown.but(description=waits.load_wait(Hold, row).reason)
        case WaitKind.PROVIDER:
            outage = waits.load_wait(Delay, row).waiting
            return shown.but(description=f"its provider, which has failed {outage.faults} times: {outage.message}")
        case _:
            return shown.but(description=waits.load_wait(Delay, row).waiting.message)


async def _work(conn: Connection, run: Run) -> RunWait:
    if run.started_at is None:
        is_next = (await run_lifecycle.upcoming(conn, run.conversation_id)).run_id == run.id
        return RunWait(kind="queue", description="a worker" if is_next else "the runs before it", since=run.created_at)
    last_written = await conn.scalar(select(func.max(schema.messages.c.created_at)).filter_by(run_id=run.id))
    since = max(run.started_at, last_written or run.started_at)
    for each in await steps.open_calls(conn, run.chain):
        return RunWait(kind="tool", description=f"the tool {each.call.tool}", since=since)
    return RunWait(kind="model", description="the model", since=since)

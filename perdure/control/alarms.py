"""What happens to each kind of wait when its time has come."""

from sqlalchemy import select

from perdure import tracing
from perdure.control import admission, late_results
from perdure.domain.base import now
from perdure.domain.ids import new_id
from perdure.domain.runs.approvals import Approval
from perdure.domain.runs.busy import Busy, IfBusy
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.reports import Webhook
from perdure.domain.runs.runs import RunStatus
from perdure.domain.runs.schedules import Schedule, next_match
from perdure.domain.runs.submissions import Submission
from perdure.domain.runs.waits import Question, StartedCall, WaitKind
from perdure.store.db import schema
from perdure.store.db.database import Connection
from perdure.store.runs import approvals, conversations, holds, refusals, schedules, started_calls, waits
from perdure.store.runs.refusals import Refused


async def resolve_due(conn: Connection, conversation_id: str) -> None:
    """A claim calls this when its workflow's timer fires, and a sweep does if the workflow is busy or lost."""
    await conversations.get(conn, conversation_id, lock=True)
    table = schema.waits.c
    due = waits.WAITS.filter_by(conversation_id=conversation_id).where(waits.PENDING, table.due_at <= now())
    # Schedules come last, since one that interrupts a turn settles that turn's waits.
    in_order = due.order_by(table.kind == WaitKind.TIMER, table.due_at, table.ordinal)
    for row in await conn.execute(in_order.with_for_update()):
        match row.kind:
            case WaitKind.TIMER:
                await _fire(conn, waits.load_wait(Schedule, row))
            case WaitKind.APPROVAL | WaitKind.CLIENT:
                await approvals.expire(conn, waits.load_wait(Approval, row))
            case WaitKind.LATE:
                pass  # After the rest, which may be what it waits for.
            case WaitKind.BUDGET:
                await waits.drop(conn, row.id)
            case WaitKind.TASK if await holds.is_held(conn, row.key):  # Its time is not for standing still.
                task = waits.load_wait(Question, row)
                await waits.save(conn, task.but(due_at=now() + (row.due_at - row.created_at), created_at=now()))
            case WaitKind.CALLBACK | WaitKind.WORKFLOW:
                await started_calls.unfollow(conn, waits.load_wait(StartedCall, row))
                await waits.resolve(conn, row.id, None)
            case _:
                await waits.resolve(conn, row.id, None)
    await late_results.collect(conn, conversation_id)


async def _fire(conn: Connection, schedule: Schedule) -> None:
    """Queues a schedule's run, once, however many times it has fallen due since it last fired."""
    run_id = schedule.last_run_id
    last_status = await conn.scalar(select(schema.runs.c.status).filter_by(id=run_id))
    if last_status != RunStatus.CREATED:  # Firings must not pile up behind a pause or an outage.
        try:
            with tracing.apart():
                run_id = (await admission.submit(conn, _submission(schedule), limit=None, wake=False)).id
        except Busy as busy:
            await refusals.record(
                conn, Refused(agent_id=schedule.agent_id, what=f"schedule {schedule.id}", reason=str(busy))
            )
    if schedule.cron:
        zone = (await conn.execute(select(schema.agents.c.timezone).filter_by(id=schedule.agent_id))).scalar_one()
        await waits.save(conn, schedule.but(due_at=next_match(schedule.cron, zone, now()), last_run_id=run_id))
    else:
        await schedules.remove(conn, schedule)


def _submission(schedule: Schedule) -> Submission:
    return Submission(
        tenant_id=schedule.tenant_id,
        to=ConversationRef(agent_id=schedule.agent_id, conversation_id=schedule.conversation_id),
        said=[message.but(id=new_id("message"), created_at=now()) for message in schedule.messages],
        # An agent's note to itself must neither cancel its work nor be dropped.
        options=schedule.options.but(if_busy=IfBusy.QUEUE) if schedule.by_agent else schedule.options,
        listeners=[Webhook(url=schedule.callback_url)] if schedule.callback_url else [],
    )

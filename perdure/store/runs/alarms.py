"""What happens to each kind of wait when its time has come."""

from perdure.domain.base import now
from perdure.domain.runs.approvals import Approval
from perdure.domain.runs.schedules import Schedule
from perdure.domain.runs.waits import Question, WaitKind
from perdure.store.db import schema
from perdure.store.db.database import Connection
from perdure.store.runs import approvals, conversations, holds, schedules, waits


async def resolve_due(conn: Connection, conversation_id: str) -> None:
    """A claim calls this when its workflow's timer fires, and a sweep does if the workflow is busy or lost."""
    await conversations.get(conn, conversation_id, lock=True)
    table = schema.waits.c
    due = waits.WAITS.filter_by(conversation_id=conversation_id).where(waits.PENDING, table.due_at <= now())
    for row in await conn.execute(due.order_by(table.due_at, table.ordinal).with_for_update()):
        match row.kind:
            case WaitKind.TIMER:
                await schedules.fire(conn, waits.load_wait(Schedule, row))
            case WaitKind.APPROVAL | WaitKind.CLIENT:
                await approvals.expire(conn, waits.load_wait(Approval, row))
            case WaitKind.BUDGET:
                await waits.drop(conn, row.id)
            case WaitKind.TASK if await holds.is_held(conn, row.key):  # Its time is not for standing still.
                task = waits.load_wait(Question, row)
                await waits.save(conn, task.but(due_at=now() + (row.due_at - row.created_at), created_at=now()))
            case _:
                await waits.resolve(conn, row.id, None)

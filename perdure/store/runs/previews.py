"""Token deltas of a background stream, kept for a while so that any process can number them the same way."""

from datetime import timedelta

from sqlalchemy import delete, func, insert, select

from perdure.domain.runs.messages import Preview
from perdure.store.db import notifications
from perdure.store.db.database import Connection
from perdure.store.db.schema import previews, runs
from perdure.store.runs.run_lifecycle import LockedRun

LIFETIME = timedelta(days=1)  # After the run's end.


async def add(locked: LockedRun, preview: Preview) -> None:
    """Stores a preview under the run's lock, so that its place among the run's messages is settled for good."""
    row = {"run_id": locked.run.id, "position": locked.conversation.next_position, "content": preview}
    await locked.conn.execute(insert(previews), row)
    notifications.announce(locked.conn, locked.run.id)


async def of_run(conn: Connection, run_id: str, skip: int) -> list[tuple[int, Preview]]:
    """Each with the position of the message that it comes before."""
    query = select(previews.c.position, previews.c.content).filter_by(run_id=run_id).order_by(previews.c.ordinal)
    return [(position, Preview.model_validate(content)) for position, content in await conn.execute(query.offset(skip))]


async def forget_old(conn: Connection) -> None:
    # An hour late, so that a stream that was let in at the last moment still finds them.
    expired = runs.c.completed_at < func.now() - (LIFETIME + timedelta(hours=1))
    await conn.execute(delete(previews).where(previews.c.run_id == runs.c.id, expired))

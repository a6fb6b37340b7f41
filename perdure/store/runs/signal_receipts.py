"""Which signals have been stored. A receipt commits with its signal's effect, so a repeat has none."""

from datetime import timedelta

from sqlalchemy import delete, func, select
from sqlalchemy.dialects.postgresql import insert

from perdure.store.db.database import Connection
from perdure.store.db.schema import signal_receipts

LIFETIME = timedelta(days=30)


async def take(conn: Connection, signal_id: str) -> bool:
    """Whether this is the first time."""
    receipt = insert(signal_receipts).values(id=signal_id).on_conflict_do_nothing()
    return await conn.scalar(receipt.returning(signal_receipts.c.id)) is not None


async def is_taken(conn: Connection, signal_id: str) -> bool:
    return await conn.scalar(select(signal_receipts.c.id).filter_by(id=signal_id)) is not None


async def forget_old(conn: Connection) -> None:
    await conn.execute(delete(signal_receipts).where(signal_receipts.c.created_at < func.now() - LIFETIME))

"""Finds the asides that outlived their request, because the process that would have deleted them was killed."""

from collections.abc import Sequence
from datetime import timedelta

from sqlalchemy import func, select

from perdure.store.db.database import Connection
from perdure.store.db.schema import conversations, runs
from perdure.store.db.schema.erasure_tables import IS_ASIDE
from perdure.store.runs import deletion


async def abandoned(conn: Connection, grace: timedelta, limit: int, but: Sequence[str]) -> list[str]:
    """Those whose caller has had that long to read the answer, or that never got their run."""
    lately = func.now() - grace
    in_use = select(runs.c.id).where(
        runs.c.conversation_id == conversations.c.id, func.coalesce(runs.c.completed_at, func.now()) > lately
    )
    old = select(conversations.c.id).where(IS_ASIDE, conversations.c.created_at < lately, ~in_use.exists())
    return list(await conn.scalars(old.where(conversations.c.id.not_in(but)).limit(limit)))


async def remove(conn: Connection, conversation_id: str) -> None:
    if tenant_id := await conn.scalar(select(conversations.c.tenant_id).filter_by(id=conversation_id)):
        await deletion.remove_conversation(conn, tenant_id, conversation_id)

"""Deletes agents and archives. A large one passes to a tenant with no keys, and is removed from there in batches."""

from typing import Any

from sqlalchemy import ColumnElement, Table, delete, select, union_all, update

from perdure.domain.ids import DELETED_TENANT
from perdure.store.db import schema
from perdure.store.db.database import Connection
from perdure.store.db.paging import Condition, delete_rows, leave_tombstone
from perdure.store.db.schema import agents, archives
from perdure.store.runs import outbox

Parts = list[tuple[Table, Condition]]  # A thing's rows that can be many, in the order in which they are removed.

BATCH = 200
_FEW = 1_000  # With no more rows than this in any table, a thing is deleted on the spot.
_BURIED = agents.alias("buried")


def is_live(agent_id: ColumnElement[str]) -> Condition:
    """For rows that name their own tenant, and so do not follow their agent to the graveyard."""
    return agent_id.not_in(select(_BURIED.c.id).where(_BURIED.c.tenant_id == DELETED_TENANT))


def parts_of_archive(archive_id: str) -> Parts:
    passages, files = schema.passages, schema.files
    return [(passages, passages.c.archive_id == archive_id), (files, files.c.folder_id == archive_id)]


async def is_large(conn: Connection, parts: Parts) -> bool:
    many = [select(table.c.id).where(mine).offset(_FEW).exists() for table, mine in parts]
    return any((await conn.execute(select(*many))).one())


async def bury(conn: Connection, table: Table, row_id: str, **changes: Any) -> None:
    """Hides an agent or an archive, and starts the workflow that removes it."""
    await leave_tombstone(conn, table, row_id)
    await conn.execute(update(table).filter_by(id=row_id).values(tenant_id=DELETED_TENANT, **changes))
    await outbox.start_forgetting(conn, DELETED_TENANT, row_id)


async def remove_archive(conn: Connection, archive_id: str) -> None:
    if not await is_large(conn, parts_of_archive(archive_id)):
        await delete_rows(conn, archives, archives.c.id == archive_id)
        return
    await bury(conn, archives, archive_id, name=archive_id)
    await conn.execute(delete(schema.agent_archives).filter_by(archive_id=archive_id))
    its_files = select(schema.files.c.id).filter_by(folder_id=archive_id)
    await conn.execute(delete(schema.open_files).where(schema.open_files.c.file_id.in_(its_files)))


async def buried(conn: Connection, limit: int) -> list[str]:
    each = [select(t.c.id).where(t.c.tenant_id == DELETED_TENANT) for t in (agents, archives)]
    return list(await conn.scalars(union_all(*each).limit(limit)))


async def remove_batch(conn: Connection, owners: Table, owner_id: str, parts: Parts) -> bool:
    """Removes some of what is left of a buried thing. Returns whether any is left."""
    mine = select(owners.c.id).filter_by(id=owner_id, tenant_id=DELETED_TENANT)
    if not await conn.scalar(mine.with_for_update(key_share=True)):
        return False
    for table, which in parts:
        if some := list(await conn.scalars(select(table.c.id).where(which).limit(BATCH))):
            await conn.execute(delete(table).where(table.c.id.in_(some)))
            return True
    await conn.execute(delete(owners).filter_by(id=owner_id))
    return False

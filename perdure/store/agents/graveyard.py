"""Deletes agents and archives. A large one passes to a tenant with no keys, and is removed from there in batches."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, Table, delete, select, union_all, update

from perdure.domain.ids import DELETED_TENANT
from perdure.store.db import schema
from perdure.store.db.database import Connection
from perdure.store.db.paging import Condition, delete_rows, leave_tombstone
from perdure.store.db.schema import agents, archives, conversations

BATCH = 200
_FEW = 1_000  # With no more rows than this in any table, a thing is deleted on the spot.
_BURIED = agents.alias("buried")


def is_live(agent_id: ColumnElement[str]) -> Condition:
    """For rows that name their own tenant, and so do not follow their agent to the graveyard."""
    return agent_id.not_in(select(_BURIED.c.id).where(_BURIED.c.tenant_id == DELETED_TENANT))


def _bulk(owner_id: str) -> list[tuple[Table, Condition]]:
    """The rows of an agent or an archive that can be many, in the order in which they are removed."""
    its_conversations = select(conversations.c.id).filter_by(agent_id=owner_id)
    if owner_id.startswith("agent-"):
        own = (schema.messages, schema.runs, schema.facts, schema.claims, schema.refusals)
        return [
            *((table, table.c.agent_id == owner_id) for table in own),
            (schema.snapshots, schema.snapshots.c.conversation_id.in_(its_conversations)),
            (conversations, conversations.c.agent_id == owner_id),
        ]
    return [
        (schema.passages, schema.passages.c.archive_id == owner_id),
        (schema.files, schema.files.c.folder_id == owner_id),
    ]


async def _is_large(conn: Connection, owner_id: str) -> bool:
    many = [select(table.c.id).where(mine).offset(_FEW).exists() for table, mine in _bulk(owner_id)]
    return any((await conn.execute(select(*many))).one())


async def remove_agent(conn: Connection, agent_id: str) -> None:
    """Its conversations must be locked, and their runs ended."""
    if not await _is_large(conn, agent_id):
        await delete_rows(conn, agents, agents.c.id == agent_id)
        return
    await leave_tombstone(conn, agents, agent_id)
    links = (schema.agent_blocks, schema.agent_archives, schema.agent_tools, schema.agent_secrets, schema.open_files)
    for table in (*links, schema.agent_skills, schema.waits, schema.reflections):
        await conn.execute(delete(table).filter_by(agent_id=agent_id))
    its_conversations = update(conversations).filter_by(agent_id=agent_id)
    await conn.execute(its_conversations.values(tenant_id=DELETED_TENANT, indexed_until=conversations.c.next_position))
    unlinked = dict.fromkeys(["key", "serves_id", "template", "retention"])
    await conn.execute(update(agents).filter_by(id=agent_id).values(tenant_id=DELETED_TENANT, **unlinked))


async def remove_archive(conn: Connection, archive_id: str) -> None:
    if not await _is_large(conn, archive_id):
        await delete_rows(conn, archives, archives.c.id == archive_id)
        return
    await leave_tombstone(conn, archives, archive_id)
    await conn.execute(update(archives).filter_by(id=archive_id).values(tenant_id=DELETED_TENANT, name=archive_id))
    await conn.execute(delete(schema.agent_archives).filter_by(archive_id=archive_id))
    its_files = select(schema.files.c.id).filter_by(folder_id=archive_id)
    await conn.execute(delete(schema.open_files).where(schema.open_files.c.file_id.in_(its_files)))


async def buried(conn: Connection, limit: int, but: Sequence[str]) -> list[str]:
    each = [select(t.c.id).where(t.c.tenant_id == DELETED_TENANT, t.c.id.not_in(but)) for t in (agents, archives)]
    return list(await conn.scalars(union_all(*each).limit(limit)))


async def remove_batch(conn: Connection, owner_id: str) -> bool:
    """Removes some of what is left of a buried agent or archive. Returns whether to go on with it."""
    owners = agents if owner_id.startswith("agent-") else archives
    mine = select(owners.c.id).filter_by(id=owner_id, tenant_id=DELETED_TENANT)
    if not await conn.scalar(mine.with_for_update(key_share=True, skip_locked=True)):
        return False  # Another worker is at it.
    for table, which in _bulk(owner_id):
        if some := list(await conn.scalars(select(table.c.id).where(which).limit(BATCH))):
            await conn.execute(delete(table).where(table.c.id.in_(some)))
            return True
    await conn.execute(delete(owners).filter_by(id=owner_id))
    return False

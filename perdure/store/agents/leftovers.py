"""The ids of what an agent leaves behind when it, or a part of it, is deleted. A later purge goes by them."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from enum import StrEnum

from sqlalchemy import delete, select
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.ids import digest
from perdure.store.db.database import Connection
from perdure.store.db.schema.erasure_tables import leftovers


class Leftover(StrEnum):
    """What an id stands for."""

    AGENT = "agent"  # The agent itself, once it is deleted, and each sleep-time agent that it has lost.
    KEY = "key"  # A hash of the key that it had.
    FORK = "fork"  # A fork of it, or of one of its forks, that was deleted.
    WORKFLOW = "workflow"  # One that stood behind a Nexus `ask`, and holds its message and the reply.
    ARCHIVE = "archive"
    BLOCK = "block"
    SKILL = "skill"


async def note(conn: Connection, tenant_id: str, agent_id: str, kind: Leftover, item_ids: Iterable[str]) -> None:
    rows = [{"tenant_id": tenant_id, "agent_id": agent_id, "kind": kind, "item_id": each} for each in item_ids]
    if rows:
        await conn.execute(insert(leftovers).on_conflict_do_nothing(), rows)


async def note_key(conn: Connection, tenant_id: str, agent_id: str, key: str) -> None:
    await note(conn, tenant_id, agent_id, Leftover.KEY, [digest(tenant_id, key)])


async def last_with_key(conn: Connection, tenant_id: str, key: str) -> str | None:
    """The id of the deleted agent that last had a key."""
    had_it = select(leftovers.c.agent_id).filter_by(
        tenant_id=tenant_id, kind=Leftover.KEY, item_id=digest(tenant_id, key)
    )
    agent_id: str | None = await conn.scalar(had_it.order_by(leftovers.c.created_at.desc()).limit(1))
    return agent_id


async def was_deleted(conn: Connection, tenant_id: str, agent_id: str) -> bool:
    """Whether an agent has been deleted and not purged. Of two purges at once, this is true for one."""
    itself = select(leftovers.c.item_id).filter_by(
        tenant_id=tenant_id, agent_id=agent_id, kind=Leftover.AGENT, item_id=agent_id
    )
    return await conn.scalar(itself.with_for_update()) is not None


async def take(conn: Connection, tenant_id: str, agent_ids: Collection[str]) -> defaultdict[Leftover, set[str]]:
    """Removes the record of what these agents and their deleted forks have left, and returns it."""
    found = defaultdict[Leftover, set[str]](set)
    while agent_ids:
        theirs = delete(leftovers).where(leftovers.c.tenant_id == tenant_id, leftovers.c.agent_id.in_(agent_ids))
        rows = list(await conn.execute(theirs.returning(leftovers.c.kind, leftovers.c.item_id)))
        for kind, item_id in rows:
            found[Leftover(kind)].add(item_id)
        agent_ids = [item_id for kind, item_id in rows if kind in (Leftover.AGENT, Leftover.FORK)]
    return found


async def tenant_of(conn: Connection, agent_id: str) -> str | None:
    """The tenant of an agent that has been deleted and not purged."""
    itself = select(leftovers.c.tenant_id).filter_by(agent_id=agent_id, kind=Leftover.AGENT, item_id=agent_id)
    tenant_id: str | None = await conn.scalar(itself.limit(1))
    return tenant_id

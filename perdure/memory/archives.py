"""Archives and folders, and which agents have them."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Select, delete, exc, select, update
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.agents import Agent
from perdure.domain.base import now
from perdure.domain.errors import Conflict, NotFound
from perdure.domain.ids import new_id
from perdure.domain.memory.passages import Archive, ArchiveKind
from perdure.domain.paging import Page
from perdure.memory.index import corpora
from perdure.store.agents import graveyard
from perdure.store.db.database import Connection, columns, load
from perdure.store.db.paging import fetch_page
from perdure.store.db.schema import agent_archives, archives

_ARCHIVES = select(*columns(archives, Archive))


async def create(conn: Connection, archive: Archive, embedding: str) -> None:
    if not await conn.scalar(insert(archives).values(dict(archive)).on_conflict_do_nothing().returning(archives.c.id)):
        raise Conflict(f"Another folder is already named {archive.name!r}.")
    await corpora.create(conn, archive.id, embedding, archive_id=archive.id)


async def get(conn: Connection, tenant_id: str, kind: ArchiveKind, archive_id: str) -> Archive:
    """Reads an archive. In a transaction, it cannot be deleted before the end."""
    query = _ARCHIVES.filter_by(id=archive_id, tenant_id=tenant_id, kind=kind).with_for_update(
        read=True, key_share=True
    )
    if row := (await conn.execute(query)).first():
        return load(Archive, row)
    raise NotFound(f"{kind.capitalize()} {archive_id} was not found.")


async def change(conn: Connection, archive_id: str, **changes: Any) -> None:
    """Agents that have it see the change in their next run."""
    try:
        await conn.execute(
            update(archives)
            .filter_by(id=archive_id)
            .values(**changes, version=archives.c.version + 1, updated_at=now())
        )
    except exc.IntegrityError:
        raise Conflict(f"Another folder is already named {changes['name']!r}.") from None


async def remove(conn: Connection, archive: Archive) -> None:
    await graveyard.remove_archive(conn, archive.id)


async def page_of(
    conn: Connection,
    tenant_id: str,
    kind: ArchiveKind,
    page: Page,
    name: str | None = None,
    agent_id: str | None = None,
) -> list[Archive]:
    query = _ARCHIVES.filter_by(tenant_id=tenant_id, kind=kind)
    if name is not None:
        query = query.filter_by(name=name)
    if agent_id:
        query = query.where(archives.c.id.in_(select(agent_archives.c.archive_id).filter_by(agent_id=agent_id)))
    return [load(Archive, row) for row in await fetch_page(conn, query, archives, page)]


async def ids_of_tenant(conn: Connection, tenant_id: str) -> list[str]:
    return list(await conn.scalars(select(archives.c.id).filter_by(tenant_id=tenant_id, kind=ArchiveKind.ARCHIVE)))


async def of_agents(conn: Connection, agent_ids: Sequence[str], kind: ArchiveKind) -> dict[str, list[Archive]]:
    """Each agent's archives, in the order in which they were attached."""
    query = _ARCHIVES.add_columns(agent_archives.c.agent_id).join(agent_archives).order_by(agent_archives.c.ordinal)
    attached: dict[str, list[Archive]] = {agent_id: [] for agent_id in agent_ids}
    for row in await conn.execute(query.where(agent_archives.c.agent_id.in_(agent_ids), archives.c.kind == kind)):
        attached[row.agent_id].append(load(Archive, row))
    return attached


async def of_agent(conn: Connection, agent: Agent, kind: ArchiveKind = ArchiveKind.ARCHIVE) -> list[Archive]:
    return (await of_agents(conn, [agent.memory_id], kind))[agent.memory_id]


async def ids_of_agent(conn: Connection, agent: Agent, kind: ArchiveKind = ArchiveKind.ARCHIVE) -> list[str]:
    return [archive.id for archive in await of_agent(conn, agent, kind)]


def unshared_ids(agent_ids: Sequence[str]) -> Select[str]:
    """The archives and folders that these agents have, or that were made for them, and that no other agent has."""
    link = agent_archives.c
    theirs = select(link.archive_id).where(link.agent_id.in_(agent_ids)).correlate(None)
    made = select(archives.c.id).where(archives.c.created_with.in_(agent_ids)).correlate(None)
    others = select(agent_archives).where(link.archive_id == archives.c.id, link.agent_id.not_in(agent_ids))
    return (
        select(archives.c.id)
        .where(archives.c.id.in_(theirs.union_all(made)), ~others.correlate(archives).exists())
        .correlate(None)
    )


async def agent_ids(conn: Connection, archive_id: str) -> list[str]:
    return list(await conn.scalars(select(agent_archives.c.agent_id).filter_by(archive_id=archive_id)))


async def for_writing(conn: Connection, agent: Agent) -> str:
    """The archive that was attached last. An agent that has none gets one of its own."""
    if attached := await ids_of_agent(conn, agent):
        return attached[-1]
    await corpora.lock(conn, agent.memory_id)  # So that two conversations do not make one each.
    if attached := await ids_of_agent(conn, agent):
        return attached[-1]
    own = Archive(
        id=new_id("archive"),
        tenant_id=agent.tenant_id,
        kind=ArchiveKind.ARCHIVE,
        name=f"Notes of {agent.name}",
        created_with=agent.memory_id,
    )
    await create(conn, own, (await corpora.spaces_of(conn, [agent.memory_id]))[agent.memory_id][-1].model)
    await attach(conn, agent, own)
    return own.id


async def attach(conn: Connection, agent: Agent, archive: Archive) -> None:
    await conn.execute(
        insert(agent_archives).values(agent_id=agent.memory_id, archive_id=archive.id).on_conflict_do_nothing()
    )


async def detach(conn: Connection, agent: Agent, archive: Archive) -> None:
    await conn.execute(delete(agent_archives).filter_by(agent_id=agent.memory_id, archive_id=archive.id))

"""An agent's archives and folders, and the files that it has open."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import count
from types import MappingProxyType

from sqlalchemy import insert, select

from perdure.domain.agents import Agent
from perdure.domain.base import Json
from perdure.domain.errors import NotFound
from perdure.domain.memory.bundles import AgentCopy, ArchiveCopy, Bundle, FileCopy
from perdure.domain.memory.files import File
from perdure.domain.memory.passages import Archive, ArchiveKind, Passage
from perdure.domain.paging import Page
from perdure.memory import archival, archives, files
from perdure.memory.context import open_files
from perdure.memory.erasure.batch import BATCH, Batch, Counts, Cutoffs
from perdure.memory.erasure.erase import remove_passages
from perdure.memory.index import corpora
from perdure.memory.owned.base import Moment, each_agent, owner_of
from perdure.memory.owned.ids import NewIds
from perdure.memory.owned.shared import Shared
from perdure.memory.owned.spool import Spool, batches
from perdure.store.agents import graveyard
from perdure.store.agents.leftovers import Leftover
from perdure.store.db import schema
from perdure.store.db.database import Connection, load
from perdure.store.db.paging import Condition


async def _erase_passages(batch: Batch) -> Counts | None:
    if not batch.cutoffs.learned:
        return None
    own = archives.unshared_ids(batch.agent.with_helper).where(schema.archives.c.kind == ArchiveKind.ARCHIVE)
    old = archival.PASSAGES.where(
        schema.passages.c.archive_id.in_(own), schema.passages.c.created_at < batch.cutoffs.learned
    )
    if not (found := [load(Passage, row) for row in await batch.conn.execute(old.limit(BATCH))]):
        return None
    await remove_passages(batch.erasure, found)
    await batch.spread([passage.id for passage in found])
    return {"passages": len(found)}


class Archives(Shared):
    """An import shares one whose id the tenant already has. A fork has those of today, less their later passages."""

    tables = (schema.agent_archives, schema.open_files)
    table, link = schema.archives, schema.agent_archives.c.archive_id
    leftover, name = Leftover.ARCHIVE, "archives_and_folders"
    erasers = MappingProxyType({"passages": _erase_passages})

    async def pack(self, conn: Connection, agent: Agent) -> Json:
        attached = [] if agent.serves_id else await _attached(conn, agent)
        return {"archive_ids": [each.id for each in attached], "open_files": await open_files.of_agent(conn, agent)}

    async def pack_shared(self, conn: Connection, copies: list[AgentCopy], *, with_files: bool) -> Json:
        attached = await _attached(conn, copies[0].agent)
        return {"archives": [await _pack(conn, a) for a in attached if with_files or a.kind is ArchiveKind.ARCHIVE]}

    async def unpack_shared(self, conn: Connection, tenant_id: str, bundle: Bundle, notes: list[str]) -> None:
        for copy in bundle.archives:
            await _unpack(conn, tenant_id, copy, owner_of(bundle, copy.archive.id), notes)

    async def unpack(self, conn: Connection, agent: Agent, copy: AgentCopy) -> None:
        of_tenant = select(self.table.c.id).filter_by(tenant_id=agent.tenant_id)
        own = set(await conn.scalars(of_tenant.where(self.table.c.id.in_(copy.archive_ids))))
        archive_ids = [each for each in dict.fromkeys(copy.archive_ids) if each in own]
        for archive_id in archive_ids:
            await conn.execute(insert(schema.agent_archives), {"agent_id": agent.id, "archive_id": archive_id})
        lines = {file.id: file.lines for file in await files.readable(conn, archive_ids)}
        for view in copy.open_files:
            if 0 < view.first_line <= lines.get(view.file_id, 0):
                await conn.execute(insert(schema.open_files), {"agent_id": agent.id, **dict(view)})

    def ids(self, bundle: Bundle) -> Iterator[tuple[str, str]]:
        yield from (("file", view.file_id) for copy in bundle.agents for view in copy.open_files)
        for each in bundle.archives:
            yield each.archive.kind.id_prefix, each.archive.id
            yield from (("passage", passage.id) for passage in each.passages)
            yield from (("file", stored.file.id) for stored in each.files)

    def renumbered(self, bundle: Bundle, new: NewIds) -> Bundle:
        ids = {each.archive.id: new(each.archive.id, each.archive.kind.id_prefix) for each in bundle.archives}

        def links(copy: AgentCopy) -> Json:
            views = [view.but(file_id=new(view.file_id, "file")) for view in copy.open_files]
            return {"archive_ids": [ids.get(old, old) for old in copy.archive_ids], "open_files": views}

        copies = [_renumbered(each, ids[each.archive.id], new) for each in bundle.archives]
        return each_agent(bundle, links).but(archives=copies)

    async def at_step(self, conn: Connection, fork: Bundle, moment: Moment) -> Bundle:
        then = [await asyncio.to_thread(_archive_at, each, moment.step.created_at) for each in fork.archives]
        return each_agent(fork, lambda _: {"archive_ids": moment.today.agents[0].archive_ids}).but(archives=then)

    async def kept(self, conn: Connection, agent: Agent, cutoffs: Cutoffs) -> dict[str, list[str]]:
        emptied = set(await conn.scalars(archives.unshared_ids(agent.with_helper))) if cutoffs.learned else set()
        return {"archives": [each for each in await archives.ids_of_agent(conn, agent) if each not in emptied]}

    async def remove(self, conn: Connection, *which: Condition) -> None:
        for archive_id in await conn.scalars(select(self.table.c.id).where(*which)):
            await graveyard.remove_archive(conn, archive_id)


async def _attached(conn: Connection, agent: Agent) -> list[Archive]:
    return [each for kind in ArchiveKind for each in await archives.of_agent(conn, agent, kind)]


async def _pack(conn: Connection, archive: Archive) -> ArchiveCopy:
    copy = ArchiveCopy(archive=archive, embedding=(await corpora.spaces_of(conn, [archive.id]))[archive.id][-1].model)
    if archive.kind is ArchiveKind.ARCHIVE:
        in_order = archival.PASSAGES.order_by(schema.passages.c.created_at, schema.passages.c.ordinal)
        return copy.but(passages=await Spool.of_rows(conn, Passage, in_order.filter_by(archive_id=archive.id)))
    pages = select(schema.file_pages.c.text).order_by(schema.file_pages.c.number)
    readable = reversed(await files.readable(conn, [archive.id]))
    return copy.but(
        files=[
            FileCopy(file=file, pages=list(await conn.scalars(pages.filter_by(file_id=file.id)))) for file in readable
        ]
    )


async def _unpack(conn: Connection, tenant_id: str, copy: ArchiveCopy, owner: str | None, notes: list[str]) -> None:
    archive = copy.archive.but(tenant_id=tenant_id, created_with=owner)
    with suppress(NotFound):
        await archives.get(conn, tenant_id, archive.kind, archive.id)
        return
    numbers = count(2)
    while archive.kind.has_unique_names and await archives.page_of(
        conn, tenant_id, archive.kind, Page(1, ascending=True), archive.name
    ):
        archive = archive.but(name=f"{copy.archive.name} ({next(numbers)})")
    if archive.name != copy.archive.name:
        notes.append(f"The folder {copy.archive.name!r} is named {archive.name!r}, since its name is taken.")
    await archives.create(conn, archive, copy.embedding)
    first_with_key: dict[str | None, str] = {}
    for batch in batches(copy.passages):
        keys = [key if first_with_key.setdefault(key := archival.text_key(p), p.id) == p.id else None for p in batch]
        await archival.store(
            conn,
            archive.id,
            [(p.but(archive_id=archive.id, file_id=None), key) for p, key in zip(batch, keys, strict=True)],
        )
    for each in copy.files:
        file = File(
            **each.file.model_dump(include={"id", "name", "original_name", "media_type", "size", "created_at"}),
            folder_id=archive.id,
        )
        await conn.execute(insert(schema.files), dict(file))
        for number, page in enumerate(each.pages):
            await files.add_page(conn, file.id, number, len(each.pages), page)
        await files.end_reading(conn, file.id, None)


def _renumbered(copy: ArchiveCopy, archive_id: str, new: NewIds) -> ArchiveCopy:
    return copy.but(
        archive=copy.archive.but(id=archive_id),
        passages=Spool(Passage, (passage.but(id=new(passage.id, "passage")) for passage in copy.passages)),
        files=[each.but(file=each.file.but(id=new(each.file.id, "file"))) for each in copy.files],
    )


def _archive_at(copy: ArchiveCopy, moment: datetime) -> ArchiveCopy:
    return copy.but(passages=Spool(Passage, (passage for passage in copy.passages if passage.created_at <= moment)))

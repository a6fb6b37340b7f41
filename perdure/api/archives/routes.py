"""Routes for archives, and for attaching them to agents."""

from typing import Annotated

from fastapi import Query

from perdure.api import routing
from perdure.api.archives import archive_setup
from perdure.api.archives.shapes import (
    ArchiveCreate,
    ArchiveId,
    ArchiveQuery,
    ArchiveResponse,
    ArchiveUpdate,
    PassageBatch,
    PassageCreate,
    PassageResponse,
    show_archives,
    show_passages,
)
from perdure.api.dependencies import Caller
from perdure.api.shapes import AgentId, PassageId
from perdure.domain.memory.passages import ArchiveKind
from perdure.memory import archival, archives
from perdure.memory.erasure import erase

routes = routing.router("archives")
_ONE, _KIND = "/archives/{archive_id}", ArchiveKind.ARCHIVE


@routes.post("/archives/")
async def create_archive(caller: Caller, body: ArchiveCreate) -> ArchiveResponse:
    return await archive_setup.create(caller, _KIND, body)


@routes.get("/archives/")
async def list_archives(caller: Caller, query: Annotated[ArchiveQuery, Query()]) -> list[ArchiveResponse]:
    async with caller.database.connection() as conn:
        return await show_archives(
            conn,
            await archives.page_of(
                conn, caller.tenant_id, _KIND, query.page(caller.tenant_id, "desc"), query.name, query.agent_id
            ),
        )


@routes.get(_ONE)
async def retrieve_archive(caller: Caller, archive_id: ArchiveId) -> ArchiveResponse:
    return await archive_setup.retrieve(caller, _KIND, archive_id)


@routes.patch(_ONE)
async def update_archive(caller: Caller, archive_id: ArchiveId, body: ArchiveUpdate) -> ArchiveResponse:
    """With another `embedding`, it is embedded again, and the old vectors serve until that is done."""
    return await archive_setup.update(caller, _KIND, archive_id, body)


@routes.delete(_ONE, status_code=204)
async def delete_archive(caller: Caller, archive_id: ArchiveId) -> None:
    async with caller.database.transaction() as conn:
        await archives.remove(conn, await archives.get(conn, caller.tenant_id, _KIND, archive_id))


@routes.post(_ONE + "/passages")
async def create_archive_passage(caller: Caller, archive_id: ArchiveId, body: PassageCreate) -> PassageResponse:
    return (await create_archive_passages(caller, archive_id, PassageBatch(passages=[body])))[0]


@routes.post(_ONE + "/passages/batch")
async def create_archive_passages(caller: Caller, archive_id: ArchiveId, body: PassageBatch) -> list[PassageResponse]:
    """All are stored, or none is."""
    async with caller.database.transaction() as conn:
        archive = await archives.get(conn, caller.tenant_id, _KIND, archive_id)
        stored = await archival.add(conn, archive.id, [each.passage(archive.id) for each in body.passages])
    await caller.services.runtime.indexer.embed_latest(archive.id, len(stored))
    async with caller.database.connection() as conn:
        return await show_passages(conn, stored)


@routes.delete(_ONE + "/passages/{passage_id}", status_code=204)
async def erase_archive_passage(caller: Caller, archive_id: ArchiveId, passage_id: PassageId) -> None:
    async with caller.database.transaction() as conn:
        archive = await archives.get(conn, caller.tenant_id, _KIND, archive_id)
        await erase.erase_passage(conn, await archival.get(conn, [archive.id], passage_id))


@routes.patch("/agents/{agent_id}/archives/attach/{archive_id}")
async def attach_archive(caller: Caller, agent_id: AgentId, archive_id: ArchiveId) -> None:
    """The agent searches all its archives, and writes to the one that was attached last."""
    async with caller.database.transaction() as conn:
        agent = await caller.locked_agent(conn, agent_id)
        await archives.attach(conn, agent, await archives.get(conn, caller.tenant_id, _KIND, archive_id))


@routes.patch("/agents/{agent_id}/archives/detach/{archive_id}")
async def detach_archive(caller: Caller, agent_id: AgentId, archive_id: ArchiveId) -> None:
    async with caller.database.transaction() as conn:
        agent = await caller.locked_agent(conn, agent_id)
        await archives.detach(conn, agent, await archives.get(conn, caller.tenant_id, _KIND, archive_id))

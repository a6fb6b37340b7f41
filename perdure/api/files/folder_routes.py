"""Routes for folders, and for attaching them to agents."""

from typing import Annotated

from fastapi import Query

from perdure.api import routing
from perdure.api.agents.agent_states import state_of
from perdure.api.agents.shapes import AgentState
from perdure.api.archives import archive_setup
from perdure.api.archives.shapes import (
    ArchiveResponse,
    FolderCreate,
    FolderId,
    FolderQuery,
    FolderUpdate,
    show_archives,
)
from perdure.api.dependencies import Caller
from perdure.api.shapes import AgentId, LongPageQuery
from perdure.domain.memory.passages import ArchiveKind
from perdure.memory import archives
from perdure.setup.folders import other_folders, set_folders
from perdure.store.agents import agents
from perdure.store.agents.agents import AgentFilter

routes = routing.router("folders")
_ONE, _KIND = "/folders/{folder_id}", ArchiveKind.FOLDER


@routes.post("/folders/")
async def create_folder(caller: Caller, body: FolderCreate) -> ArchiveResponse:
    return await archive_setup.create(caller, _KIND, body)


@routes.get("/folders/")
async def list_folders(caller: Caller, query: Annotated[FolderQuery, Query()]) -> list[ArchiveResponse]:
    async with caller.database.connection() as conn:
        return await show_archives(
            conn, await archives.page_of(conn, caller.tenant_id, _KIND, query.page(caller.tenant_id, "asc"), query.name)
        )


@routes.get(_ONE)
async def retrieve_folder(caller: Caller, folder_id: FolderId) -> ArchiveResponse:
    return await archive_setup.retrieve(caller, _KIND, folder_id)


@routes.patch(_ONE)
async def update_folder(caller: Caller, folder_id: FolderId, body: FolderUpdate) -> ArchiveResponse:
    return await archive_setup.update(caller, _KIND, folder_id, body)


@routes.delete(_ONE)
async def delete_folder(caller: Caller, folder_id: FolderId) -> dict[str, str]:
    async with caller.database.transaction() as conn:
        folder = await archives.get(conn, caller.tenant_id, _KIND, folder_id)
        for agent_id in sorted(await archives.agent_ids(conn, folder.id)):
            agent = await caller.locked_agent(conn, agent_id)
            await set_folders(conn, agent, await other_folders(conn, agent, folder.id))
        await archives.remove(conn, folder)
    return {"message": f"Folder {folder_id} was deleted."}


@routes.get(_ONE + "/agents")
async def list_folder_agents(
    caller: Caller, folder_id: FolderId, query: Annotated[LongPageQuery, Query()]
) -> list[str]:
    async with caller.database.connection() as conn:
        users = AgentFilter(archive_id=(await archives.get(conn, caller.tenant_id, _KIND, folder_id)).id)
        return [
            agent.id
            for agent in await agents.search(conn, caller.tenant_id, users, query.page(caller.tenant_id, "desc"))
        ]


@routes.get("/agents/{agent_id}/folders")
async def list_agent_folders(
    caller: Caller, agent_id: AgentId, query: Annotated[LongPageQuery, Query()]
) -> list[ArchiveResponse]:
    agent = await caller.agent(agent_id)
    async with caller.database.connection() as conn:
        return await show_archives(
            conn,
            await archives.page_of(
                conn, caller.tenant_id, _KIND, query.page(caller.tenant_id, "desc"), agent_id=agent.id
            ),
        )


@routes.patch("/agents/{agent_id}/folders/attach/{folder_id}")
async def attach_folder(caller: Caller, agent_id: AgentId, folder_id: FolderId) -> AgentState:
    """The first folder brings the tools open_files, grep_files and semantic_search_files."""
    async with caller.database.transaction() as conn:
        agent = await caller.locked_agent(conn, agent_id)
        await set_folders(conn, agent, [*await other_folders(conn, agent, folder_id), folder_id])
    return await state_of(caller, agent)


@routes.patch("/agents/{agent_id}/folders/detach/{folder_id}")
async def detach_folder(caller: Caller, agent_id: AgentId, folder_id: FolderId) -> AgentState:
    async with caller.database.transaction() as conn:
        agent = await caller.locked_agent(conn, agent_id)
        folder = await archives.get(conn, caller.tenant_id, _KIND, folder_id)
        await set_folders(conn, agent, await other_folders(conn, agent, folder.id))
    return await state_of(caller, agent)

"""Routes for the files in folders, and those that an agent has open."""

from dataclasses import replace
from typing import Annotated

from fastapi import Query, UploadFile

from perdure.api import routing
from perdure.api.archives.shapes import FolderId
from perdure.api.dependencies import Caller, Scope
from perdure.api.files import uploads
from perdure.api.files.shapes import AgentFile, AgentFilePage, AgentFileQuery, FileId, FileQuery, FileResponse
from perdure.api.shapes import AgentId
from perdure.domain.memory.files import File, OpenFile
from perdure.domain.memory.passages import ArchiveKind
from perdure.memory import archives, files
from perdure.memory.context import open_files
from perdure.store.db import schema
from perdure.store.db.database import Connection

routes = routing.router("folders")
_FOLDER, _OF_AGENT = "/folders/{folder_id}", "/agents/{agent_id}/files"


async def _folder_ids(conn: Connection, scope: Scope, folder_id: str) -> list[str]:
    return [(await archives.get(conn, scope.tenant_id, ArchiveKind.FOLDER, folder_id)).id]


async def _shown(conn: Connection, file: File, with_content: bool) -> FileResponse:
    return FileResponse.of(file, "\n".join(await files.lines(conn, file.id, 1, None)) if with_content else None)


@routes.post(_FOLDER + "/upload")
async def upload_file(
    caller: Caller,
    folder_id: FolderId,
    file: UploadFile,
    duplicate_handling: uploads.Duplicates = "suffix",
    name: str | None = None,
) -> FileResponse:
    """Answers once the file is stored. Poll it for progress."""
    duplicates = "skip" if caller.is_resent and duplicate_handling == "suffix" else duplicate_handling
    return FileResponse.of(await uploads.receive(caller, folder_id, file, name, duplicates))


@routes.get(_FOLDER + "/files")
async def list_files(caller: Caller, folder_id: FolderId, query: Annotated[FileQuery, Query()]) -> list[FileResponse]:
    async with caller.database.connection() as conn:
        found = await files.page_of(
            conn, await _folder_ids(conn, caller, folder_id), query.page(caller.tenant_id, "desc")
        )
        return [await _shown(conn, file, query.include_content) for file in found]


@routes.get(_FOLDER + "/files/{file_id}")
async def retrieve_file(
    caller: Caller, folder_id: FolderId, file_id: FileId, include_content: bool = False
) -> FileResponse:
    async with caller.database.connection() as conn:
        return await _shown(
            conn, await files.get(conn, file_id, await _folder_ids(conn, caller, folder_id)), include_content
        )


@routes.delete(_FOLDER + "/{file_id}", status_code=204)
async def delete_file(caller: Caller, folder_id: FolderId, file_id: FileId) -> None:
    async with caller.database.large_transaction(caller.tenant_id) as conn:
        await files.remove(conn, await files.get(conn, file_id, await _folder_ids(conn, caller, folder_id)))


@routes.get(_OF_AGENT)
async def list_agent_files(
    caller: Caller, agent_id: AgentId, query: Annotated[AgentFileQuery, Query()]
) -> AgentFilePage:
    agent, shown = await caller.agent(agent_id), []
    page = replace(query.page(caller.tenant_id, "desc"), after=query.after or query.cursor, limit=query.limit + 1)
    async with caller.database.connection() as conn:
        folders = {folder.id: folder.name for folder in await archives.of_agent(conn, agent, ArchiveKind.FOLDER)}
        views = {view.file_id: view for view in await open_files.of_agent(conn, agent)}
        wanted = [] if query.is_open is None else [schema.files.c.id.in_(views) == query.is_open]
        found = await files.page_of(conn, [*folders], page, *wanted)
        for file in found[-query.limit :] if query.before else found[: query.limit]:
            entry = AgentFile(
                id=file.id,
                file_id=file.id,
                file_name=file.name,
                folder_id=file.folder_id,
                folder_name=folders[file.folder_id],
                is_open=file.id in views,
            )
            if view := views.get(file.id):
                lines = await open_files.visible_lines(conn, agent, view)
                entry.start_line, entry.end_line = view.first_line, view.first_line + len(lines) - 1
                entry.last_accessed_at, entry.visible_content = view.opened_at, "\n".join(lines)
            shown.append(entry)
    more = len(found) > query.limit
    return AgentFilePage(files=shown, next_cursor=shown[-1].id if more else None, has_more=more)


@routes.patch(_OF_AGENT + "/close-all")
async def close_all_files(caller: Caller, agent_id: AgentId) -> list[str]:
    async with caller.database.transaction() as conn:
        return await open_files.close(conn, await caller.locked_agent(conn, agent_id))


@routes.patch(_OF_AGENT + "/{file_id}/open")
async def open_file(caller: Caller, agent_id: AgentId, file_id: FileId) -> list[str]:
    """Puts it in the agent's prompt from its next run. Returns the names of files that were closed to make room."""
    async with caller.database.transaction() as conn:
        agent = await caller.locked_agent(conn, agent_id)
        file = await files.get(conn, file_id, await archives.ids_of_agent(conn, agent, ArchiveKind.FOLDER))
        return await open_files.open_file(conn, agent, file, OpenFile(file_id=file.id))


@routes.patch(_OF_AGENT + "/{file_id}/close")
async def close_file(caller: Caller, agent_id: AgentId, file_id: FileId) -> dict[str, str]:
    async with caller.database.transaction() as conn:
        agent = await caller.locked_agent(conn, agent_id)
        file = await files.get(conn, file_id, await archives.ids_of_agent(conn, agent, ArchiveKind.FOLDER))
        await open_files.close(conn, agent, [file.id])
    return {"message": f"{file.name} is closed."}

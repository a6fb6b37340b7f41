"""Creating and changing, which is the same for archives and folders."""

from perdure.api.archives.shapes import ArchiveResponse, ArchiveUpdate, show_archives
from perdure.api.dependencies import Scope
from perdure.domain.ids import new_id
from perdure.domain.memory.passages import Archive, ArchiveKind
from perdure.memory import archives
from perdure.memory.index import corpora


async def create(scope: Scope, kind: ArchiveKind, body: ArchiveUpdate) -> ArchiveResponse:
    runtime = scope.services.runtime
    await scope.models.embedder.check(handle := body.embedding_handle() or runtime.settings.embedding)
    archive = Archive(id=new_id(kind.id_prefix), tenant_id=scope.tenant_id, kind=kind, **body.changes())
    async with scope.database.transaction() as conn:
        await archives.create(conn, archive, handle)
        return (await show_archives(conn, [archive]))[0]


async def retrieve(scope: Scope, kind: ArchiveKind, archive_id: str) -> ArchiveResponse:
    async with scope.database.transaction() as conn:
        return (await show_archives(conn, [await archives.get(conn, scope.tenant_id, kind, archive_id)]))[0]


async def update(scope: Scope, kind: ArchiveKind, archive_id: str, body: ArchiveUpdate) -> ArchiveResponse:
    if handle := body.embedding_handle():
        await scope.models.embedder.check(handle)
    async with scope.database.transaction() as conn:
        archive = await archives.get(conn, scope.tenant_id, kind, archive_id)
        if handle:
            await corpora.switch_model(conn, archive.id, handle)
        await archives.change(conn, archive.id, **body.changes())
    return await retrieve(scope, kind, archive_id)

"""Takes a file into a folder. Once it is stored, it will be read, whatever is killed."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from itertools import count
from pathlib import PurePosixPath
from typing import Literal

from fastapi import UploadFile
from temporalio.service import RPCError

from perdure.api.dependencies import START_SECONDS, Scope
from perdure.domain.errors import Conflict, Invalid
from perdure.domain.memory.files import File, FileStatus
from perdure.domain.memory.passages import ArchiveKind
from perdure.domain.runs.protocol import Upload
from perdure.domain.text import clean_text
from perdure.memory import archives, file_reader, files
from perdure.store.db.database import Connection

Duplicates = Literal["skip", "error", "suffix", "replace"]
MAX_NAME_CHARS = 512


async def receive(scope: Scope, folder_id: str, upload: UploadFile, name: str | None, duplicates: Duplicates) -> File:
    original = clean_text(upload.filename or "upload")
    if len(name := " ".join((name or original).split())) > MAX_NAME_CHARS or not name:
        raise Invalid(f"A file's name must have between 1 and {MAX_NAME_CHARS} characters.")
    if not upload.size:
        raise Invalid(f"{name} is empty.")
    file = File(
        folder_id=folder_id,
        name=name,
        original_name=original[:MAX_NAME_CHARS],
        media_type=await _media_type(upload, name),
        size=upload.size,
    )
    async with scope.database.transaction() as conn:
        await archives.get(conn, scope.tenant_id, ArchiveKind.FOLDER, folder_id)
        await files.lock_name(conn, folder_id, name)
        if old := await files.named(conn, folder_id, name):
            if duplicates == "error":
                raise Conflict(f"The folder already has a file named {name}.")
            if duplicates == "skip" and old.status is not FileStatus.ERROR:
                return old
            if duplicates == "suffix":
                file = file.but(name=await _free_name(conn, file))
            else:
                await files.remove(conn, old)
        await files.create(conn, file, _pieces(upload))
    runtime = scope.services.runtime
    with suppress(RPCError, TimeoutError):  # A sweep will start it.
        async with asyncio.timeout(START_SECONDS):
            await runtime.workflows.ingest(
                Upload(file_id=file.id, heartbeat_seconds=runtime.settings.heartbeat_seconds)
            )
    return file


async def _media_type(upload: UploadFile, name: str) -> str:
    start = await upload.read(1024)
    await upload.seek(0)
    return file_reader.media_type_of(start, [name, upload.filename or ""], upload.content_type)


async def _free_name(conn: Connection, file: File) -> str:
    suffix = PurePosixPath(file.name).suffix
    for number in count(2):
        if not await files.named(conn, file.folder_id, name := f"{file.name.removesuffix(suffix)} ({number}){suffix}"):
            break
    return name


async def _pieces(upload: UploadFile) -> AsyncIterator[bytes]:
    while piece := await upload.read(files.PIECE_BYTES):
        yield piece

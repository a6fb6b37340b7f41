"""Reads an uploaded file, and embeds it. Progress is in Postgres, so either goes on from where it stopped."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from tempfile import TemporaryFile

from temporalio import activity

from perdure.activities.definition import implements
from perdure.activities.interceptor import TryAgain
from perdure.domain.errors import Invalid, NotFound
from perdure.domain.memory.files import File, FileStatus
from perdure.domain.runs import activities
from perdure.domain.text import clean_text
from perdure.llm.faults import ProviderFault
from perdure.memory import files, reader_process
from perdure.memory.index import corpora
from perdure.memory.search.indexer import REST_SECONDS, Indexer
from perdure.store.db.database import Database

PAGE_SECONDS = 300
REST_PER_WORK = 2  # Storing a page takes the event loop that turns run on.
READERS = 2  # At once, in one worker.


class Ingestion:
    """The activities that read an uploaded file into passages, and embed them."""

    def __init__(self, database: Database, indexer: Indexer) -> None:
        self._database = database
        self._indexer = indexer
        self._readers = asyncio.Semaphore(READERS)

    @implements(activities.READ_FILE)
    async def read_file(self, file_id: str) -> bool:
        with suppress(NotFound):  # It was deleted meanwhile.
            async with self._readers:
                async with self._database.connection() as conn:
                    file = await files.get(conn, file_id)
                if file.status in (FileStatus.PENDING, FileStatus.PARSING):
                    error = await self._read(file)
                    async with self._database.transaction() as conn:
                        await files.end_reading(conn, file.id, error)
        return True

    async def _read(self, file: File) -> str | None:
        """Returns why the file cannot be read, if it cannot."""
        number = file.pages_read
        try:
            async with self._reader(file) as pages:
                while page := await asyncio.wait_for(anext(pages, None), PAGE_SECONDS):
                    started = time.monotonic()
                    async with self._database.transaction() as conn:
                        await files.add_page(conn, file.id, number, *page)
                    await asyncio.sleep((time.monotonic() - started) * REST_PER_WORK)
                    number += 1
        except Invalid as error:
            return clean_text(str(error))
        except TimeoutError:
            return f"Page {number + 1} took more than {PAGE_SECONDS} seconds to read."
        except reader_process.Crashed:
            if activity.info().attempt < 5:
                raise TryAgain(1) from None  # A deploy may have killed it.
            return f"The reader crashed on page {number + 1}."
        return None

    @asynccontextmanager
    async def _reader(self, file: File) -> AsyncIterator[AsyncIterator[tuple[int, str]]]:
        # Unnamed, so that a killed worker leaves no copy behind.
        with TemporaryFile() as copy:
            async for piece in files.upload_of(self._database, file):
                await asyncio.to_thread(copy.write, piece)
            async with reader_process.reading(copy, file.media_type, file.pages_read) as pages:
                yield pages

    @implements(activities.EMBED_FILE)
    async def embed_file(self, file_id: str) -> bool:
        with suppress(NotFound):
            while space_id := await self._note_progress(file_id):
                try:
                    await self._indexer.embed_batch(space_id, background=True)
                except ProviderFault as fault:
                    async with self._database.connection() as conn:
                        await files.change(
                            conn, file_id, error=f"It is found by words, and waits for its embedding model. {fault}"
                        )
                    raise TryAgain(REST_SECONDS + 1) from None
        return True

    async def _note_progress(self, file_id: str) -> int | None:
        """Returns the space that has yet to embed some of the file."""
        async with self._database.connection() as conn:
            if (file := await files.get(conn, file_id)).status is not FileStatus.EMBEDDING:
                return None
            for space, *_ in (await corpora.spaces_of(conn, [file.folder_id])).values():
                done = await files.embedded_count(conn, file.id, space.embedded_until)
                if done < file.chunks and space.backlog:
                    await files.change(conn, file.id, chunks_embedded=done)
                    return space.id
            await files.change(conn, file.id, chunks_embedded=file.chunks, status=FileStatus.COMPLETED, error=None)
            return None

"""Files in folders: their uploads, their text by the page, and the passages that are cut from it."""

from collections.abc import AsyncIterator, Iterable, Sequence
from datetime import timedelta
from typing import Any

from semantic_text_splitter import TextSplitter
from sqlalchemy import delete, func, insert, select, update

from perdure.domain.base import now
from perdure.domain.errors import NotFound
from perdure.domain.memory.files import File, FileStatus
from perdure.domain.memory.passages import Passage
from perdure.domain.paging import Page
from perdure.memory import archival, archives
from perdure.memory.file_reader import CSV, PDF, tables
from perdure.store.db import schema
from perdure.store.db.database import Connection, Database, columns, load
from perdure.store.db.paging import delete_rows, fetch_page
from perdure.store.db.schema import entries, file_pages, files, passages, uploads

PIECE_BYTES = 2**20
_CHARS_PER_TOKEN = 4
_PAGES_AT_ONCE = 20
_UNDER_WAY = (FileStatus.PENDING, FileStatus.PARSING, FileStatus.EMBEDDING)

FILES = select(*columns(files, File))


async def create(conn: Connection, file: File, pieces: AsyncIterator[bytes]) -> None:
    await conn.execute(insert(files), dict(file))
    number = 0
    async for piece in pieces:
        await conn.execute(insert(uploads), {"file_id": file.id, "number": (number := number + 1), "data": piece})


async def upload_of(database: Database, file: File) -> AsyncIterator[bytes]:
    for number in range(1, -(-file.size // PIECE_BYTES) + 1):
        async with database.connection() as conn:
            yield await conn.scalar(select(uploads.c.data).filter_by(file_id=file.id, number=number)) or b""


async def get(conn: Connection, file_id: str, folder_ids: Sequence[str] | None = None, *, lock: bool = False) -> File:
    query = (
        FILES.filter_by(id=file_id)
        if folder_ids is None
        else FILES.where(files.c.id == file_id, files.c.folder_id.in_(folder_ids))
    )
    if row := (await conn.execute(query.with_for_update(key_share=True) if lock else query)).first():
        return load(File, row)
    raise NotFound(f"File {file_id} was not found.")


async def with_ids(conn: Connection, ids: Iterable[str | None]) -> dict[str, File]:
    return {row.id: load(File, row) for row in await conn.execute(FILES.where(files.c.id.in_(set(filter(None, ids)))))}


async def lock_name(conn: Connection, folder_id: str, name: str) -> None:
    await conn.execute(select(func.pg_advisory_xact_lock(func.hashtext(f"file {name} in {folder_id}"))))


async def named(conn: Connection, folder_id: str, name: str) -> File | None:
    row = (await conn.execute(FILES.filter_by(folder_id=folder_id, name=name))).first()
    return load(File, row) if row else None


async def readable(conn: Connection, folder_ids: Sequence[str], limit: int | None = None) -> list[File]:
    query = FILES.where(
        files.c.folder_id.in_(folder_ids), files.c.status.in_([FileStatus.EMBEDDING, FileStatus.COMPLETED])
    )
    return [load(File, row) for row in await conn.execute(query.order_by(files.c.ordinal.desc()).limit(limit))]


async def page_of(conn: Connection, folder_ids: Sequence[str], page: Page, *conditions: Any) -> list[File]:
    return [
        load(File, row)
        for row in await fetch_page(conn, FILES.where(files.c.folder_id.in_(folder_ids), *conditions), files, page)
    ]


async def change(conn: Connection, file_id: str, **changes: Any) -> None:
    await conn.execute(update(files).filter_by(id=file_id).values(**changes, updated_at=now()))


async def remove(conn: Connection, file: File) -> None:
    await delete_rows(conn, files, files.c.id == file.id)
    await archives.change(conn, file.folder_id)


async def stalled(conn: Connection, silent_for: timedelta) -> list[str]:
    return list(
        await conn.scalars(
            select(files.c.id).where(files.c.status.in_(_UNDER_WAY), files.c.updated_at < now() - silent_for)
        )
    )


async def add_page(conn: Connection, file_id: str, number: int, pages: int, text: str) -> None:
    """A page commits with its passages and the count of pages read, so reading resumes just after it."""
    file = await get(conn, file_id, lock=True)
    if file.pages_read != number or file.status not in _UNDER_WAY:
        return
    await conn.execute(
        insert(file_pages).values(file_id=file.id, number=number + 1, first_line=file.lines + 1, text=text)
    )
    size = (
        _CHARS_PER_TOKEN
        * (await conn.execute(select(schema.archives.c.chunk_tokens).filter_by(id=file.folder_id))).scalar_one()
    )
    headers = await _headers(conn, file, text)
    cut = []
    for start, chunk in TextSplitter(size, overlap=size // 8).chunk_indices(text):
        line = text.count("\n", 0, start)
        cut.append(
            Passage(
                archive_id=file.folder_id,
                file_id=file.id,
                line=file.lines + 1 + line,
                text=f"{headers[line]}\n{chunk}" if headers[line] else chunk,  # Rows mean little without it.
                metadata={"page": number + 1} if file.media_type == PDF else None,
            )
        )
    await archival.store(conn, file.folder_id, [(passage, None) for passage in cut])
    await change(
        conn,
        file.id,
        status=FileStatus.PARSING,
        pages=pages,
        pages_read=number + 1,
        empty_pages=file.empty_pages + (not cut),
        lines=file.lines + text.count("\n") + 1,
        chunks=file.chunks + len(cut),
    )


async def _headers(conn: Connection, file: File, page: str) -> list[str]:
    """For each line of the file's next page, the names of its columns if it is a row of a table."""
    on_page = page.split("\n")
    if file.media_type != CSV:
        return tables.markdown_headers(on_page)
    header, last_line = tables.csv_header(await lines(conn, file.id, 1, tables.HEADER_WITHIN))
    return [header if file.lines + index >= last_line else "" for index in range(len(on_page))]


async def end_reading(conn: Connection, file_id: str, error: str | None) -> None:
    file = await get(conn, file_id, lock=True)
    if file.status not in (FileStatus.PENDING, FileStatus.PARSING):
        return
    if not error and not file.chunks:
        error = (
            "The PDF has no text, so it is probably a scan. Run OCR on it first."
            if file.media_type == PDF
            else "It has no text."
        )
    await conn.execute(delete(uploads).filter_by(file_id=file.id))
    if error:  # Half a file would answer searches as if it were whole.
        for table in (passages, file_pages):
            await conn.execute(delete(table).filter_by(file_id=file.id))
        await change(conn, file.id, status=FileStatus.ERROR, error=error, chunks=0, lines=0)
    else:
        await change(conn, file.id, status=FileStatus.EMBEDDING)
        await archives.change(conn, file.folder_id)


async def embedded_count(conn: Connection, file_id: str, until: int) -> int:
    query = (
        select(func.count())
        .select_from(entries.join(passages))
        .where(passages.c.file_id == file_id, entries.c.number < until)
    )
    return (await conn.execute(query)).scalar_one()


async def pages(conn: Connection, file_id: str, from_line: int = 1) -> list[tuple[int, list[str]]]:
    """Some pages, from the one that holds a line: where each starts, and its lines."""
    of_file = select(file_pages.c.first_line, file_pages.c.text).filter_by(file_id=file_id)
    start = select(func.max(file_pages.c.first_line)).where(
        file_pages.c.file_id == file_id, file_pages.c.first_line <= from_line
    )
    query = of_file.where(file_pages.c.first_line >= start.correlate(None).scalar_subquery()).order_by(
        file_pages.c.first_line
    )
    found = [(first, text.split("\n")) for first, text in await conn.execute(query.limit(_PAGES_AT_ONCE))]
    return [(first, on_page) for first, on_page in found if first + len(on_page) > from_line]


async def lines(conn: Connection, file_id: str, first: int, last: int | None, chars: float = float("inf")) -> list[str]:
    """Reads a file's lines, up to `last` or until there are more than `chars` characters."""
    found: list[str] = []
    while chars >= 0 and (some := await pages(conn, file_id, first + len(found))):
        for line in [line for _, on_page in some for line in on_page][first + len(found) - some[0][0] :]:
            if chars < 0 or (last is not None and first + len(found) > last):
                return found
            found.append(line)
            chars -= len(line) + 1
    return found

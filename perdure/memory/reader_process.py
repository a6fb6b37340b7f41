"""Runs `file_reader`: as a process of its own or, for a small text that can do no harm, in a thread."""

import asyncio
import io
import json
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import IO

from perdure.domain.errors import Invalid
from perdure.memory import file_reader
from perdure.memory.file_reader import formats, text

_SMALL_BYTES = 64_000
_SMALL_NESTED_BYTES = 2_000  # The work on these grows faster than their size.


class Crashed(Exception):
    """The reader's process ended before the file did."""


def is_small(start: bytes, size: int, media_type: str) -> bool:
    """Whether reading a file costs far less than starting a process."""
    if formats.is_packed(start, media_type):
        return False
    return size <= (_SMALL_NESTED_BYTES if media_type in (formats.HTML, formats.JSON) else _SMALL_BYTES)


@asynccontextmanager
async def reading(file: IO[bytes], media_type: str, skip: int = 0) -> AsyncIterator[AsyncIterator[tuple[int, str]]]:
    """Yields the pages after the first `skip`, each with the count of all. They raise Invalid or Crashed."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    start = file.read(_SMALL_BYTES)
    if is_small(start, size, media_type):
        yield _from_thread(start, media_type, skip)
        return
    file.flush()
    os.lseek(file.fileno(), 0, os.SEEK_SET)  # The process reads the descriptor, which a buffered seek may not move.
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", file_reader.__name__, media_type, str(skip)),
        stdin=file,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
        limit=file_reader.MAX_PAGE_CHARS * 13,
    )
    try:
        yield _from_process(process)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


async def _from_thread(content: bytes, media_type: str, skip: int) -> AsyncIterator[tuple[int, str]]:
    def read() -> list[str]:
        with formats.parsing("It"):
            return file_reader.paged(text.text_of(content, media_type))

    pages = await asyncio.to_thread(read)
    for page in pages[skip:]:
        yield len(pages), page


async def _from_process(process: asyncio.subprocess.Process) -> AsyncIterator[tuple[int, str]]:
    assert process.stdout
    while line := await process.stdout.readline():
        if "error" in (page := json.loads(line)):
            raise Invalid(page["error"])
        yield page["pages"], page["text"]
    if await process.wait():
        raise Crashed

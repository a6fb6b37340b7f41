"""Runs `file_reader` as a process of its own."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import IO

from perdure.memory import file_reader


@asynccontextmanager
async def reading(file: IO[bytes], media_type: str, skip: int = 0) -> AsyncIterator[asyncio.subprocess.Process]:
    file.seek(0)
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", file_reader.__name__, media_type, str(skip)),
        stdin=file,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
        limit=file_reader.MAX_PAGE_CHARS * 13,
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()

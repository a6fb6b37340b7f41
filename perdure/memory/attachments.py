"""Makes files into parts of a message. One that a user sends is read first, so that any model can be shown it."""

import asyncio
import re
import time
from base64 import b64encode
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from tempfile import TemporaryFile
from weakref import WeakValueDictionary

from perdure.domain.errors import Invalid
from perdure.domain.runs import attachments
from perdure.domain.runs.attachments import PDF, SentFile
from perdure.domain.runs.messages import File, Image, Message
from perdure.memory import file_reader, reader_process

READING_SECONDS = 45  # For all of a message's files. Under a local activity's timeout, since signals bring them too.
MAX_TEXT_CHARS = 2_000_000  # Of all of them. A small file can unpack to far more than its size.
_TO_A_FOLDER = "Upload large documents to a folder."
_READERS = asyncio.Semaphore(4)
_SMALL_READERS = asyncio.Semaphore(2)  # They share the interpreter with turns.
_TURNS = WeakValueDictionary[tuple[str, bool], asyncio.Lock]()  # One agent's senders take only one of the readers.
_IMAGE = re.compile(rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)", re.DOTALL)


async def with_files(agent_id: str, message: Message, files: Sequence[SentFile]) -> Message:
    """Adds a user's files to their message. Raises Invalid, which names the file, if one cannot be read."""
    if not files:
        return message
    parts, kept, room = list(message.parts), list[str](), MAX_TEXT_CHARS
    contents = await asyncio.to_thread(attachments.decoded, files)
    seconds_left: float = READING_SECONDS
    for file, content in zip(files, contents, strict=True):
        if image := _IMAGE.match(content):
            parts.append(Image(url=f"data:image/{image.lastgroup};base64,{b64encode(content).decode()}"))
            continue
        media_type = file_reader.media_type_of(content[:1024], [file.name], file.media_type)
        async with _turn_to_read(agent_id, content, media_type):
            started = time.monotonic()
            parts.append(read := await _read(file, content, media_type, room, seconds_left))
            seconds_left -= time.monotonic() - started
        kept.append(b64encode(content).decode())
        room -= len(read.text)
    return message.but(parts=parts, file_data=kept or None)


@asynccontextmanager
async def _turn_to_read(agent_id: str, content: bytes, media_type: str) -> AsyncIterator[None]:
    """A reader is held for one file at a time, and a small file never waits behind a large one."""
    is_small = reader_process.is_small(content, len(content), media_type)
    readers = _SMALL_READERS if is_small else _READERS
    async with _TURNS.setdefault((agent_id, is_small), asyncio.Lock()), readers:
        yield


async def _read(file: SentFile, content: bytes, media_type: str, room: int, seconds: float) -> File:
    pages = list[str]()
    try:
        with TemporaryFile() as copy:
            await asyncio.to_thread(copy.write, content)
            async with asyncio.timeout(seconds), reader_process.reading(copy, media_type) as read:
                async for _, page in read:
                    if (room := room - len(page)) < 0:
                        break
                    pages.append(page)
    except TimeoutError:
        raise Invalid(f"`files`: reading them took over {READING_SECONDS} seconds. {_TO_A_FOLDER}") from None
    except Invalid as error:
        hint = " A message can also carry PNG, JPEG, GIF and WebP." if "not text" in str(error) else ""
        raise Invalid(f"`files`: {file.name} cannot be read. {error}{hint}") from None
    except reader_process.Crashed:
        raise Invalid(f"`files`: {file.name} cannot be read. The reader crashed on page {len(pages) + 1}.") from None
    if room < 0:
        raise Invalid(f"`files`: with {file.name}, their text is over {MAX_TEXT_CHARS:,} characters. {_TO_A_FOLDER}")
    text = ("\n\n" if media_type == PDF else "\n").join(pages).strip()
    count = len(pages) if media_type == PDF else None
    return File(name=_one_line(file.name), media_type=media_type, size=len(content), text=text, pages=count)


def returned_by_a_tool(files: Sequence[SentFile]) -> list[tuple[File, str]]:
    """Each file's part, with its data. They are for the caller, so they are not read, and can be of any format."""
    return [
        (File(name=_one_line(file.name), media_type=file.guessed_type, size=len(content)), b64encode(content).decode())
        for file, content in zip(files, attachments.decoded(files), strict=True)
    ]


def _one_line(name: str) -> str:
    return " ".join(name.split())

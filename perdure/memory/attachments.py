"""Makes files into parts of a message. One that a user sends is read first, so that any model can be shown it."""

import asyncio
import json
import re
from base64 import b64encode
from collections.abc import Sequence
from tempfile import TemporaryFile

from perdure.domain import attachments
from perdure.domain.attachments import PDF, SentFile
from perdure.domain.errors import Invalid
from perdure.domain.messages import File, Image, Message
from perdure.memory import file_reader, reader_process

READING_SECONDS = 45  # For all of a message's files. Under a local activity's timeout, since signals bring them too.
_READERS = asyncio.Semaphore(4)
_IMAGE = re.compile(rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)", re.DOTALL)


async def with_files(message: Message, files: Sequence[SentFile]) -> Message:
    """Adds a user's files to their message. Raises Invalid, which names the file, if one cannot be read."""
    if not files:
        return message
    parts, kept = list(message.parts), list[str]()
    contents = await asyncio.to_thread(attachments.decoded, files)
    try:
        async with asyncio.timeout(READING_SECONDS):
            for file, content in zip(files, contents, strict=True):
                if image := _IMAGE.match(content):
                    parts.append(Image(url=f"data:image/{image.lastgroup};base64,{b64encode(content).decode()}"))
                else:
                    parts.append(await _read(file, content))
                    kept.append(b64encode(content).decode())
    except TimeoutError:
        raise Invalid(f"`files`: reading them took over {READING_SECONDS} seconds. Upload them to a folder.") from None
    return message.but(parts=parts, file_data=kept or None)


async def _read(file: SentFile, content: bytes) -> File:
    media_type, pages = file_reader.media_type_of(content[:1024], [file.name], file.media_type), []
    with TemporaryFile() as copy:
        await asyncio.to_thread(copy.write, content)
        async with _READERS, reader_process.reading(copy, media_type) as process:
            assert process.stdout
            while line := await process.stdout.readline():
                if "error" in (page := json.loads(line)):
                    raise Invalid(f"`files`: {file.name} cannot be read. {page['error']}")
                pages.append(page["text"])
            if await process.wait():
                raise Invalid(f"`files`: {file.name} cannot be read. The reader crashed on page {len(pages) + 1}.")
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

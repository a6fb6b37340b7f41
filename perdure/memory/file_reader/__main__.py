"""The reader's process. It is one of its own, so that no file can stall or swell a worker.

The file is its standard input, and its arguments are the media type and how many pages to skip. It prints JSON lines.
"""

import json
import logging
import os
import resource
import sys
from collections.abc import Iterator
from io import BytesIO
from typing import BinaryIO

from perdure.domain.errors import Invalid
from perdure.domain.text import clean_text
from perdure.memory.file_reader import emails, formats, office, text
from perdure.memory.file_reader.pages import paged

MEMORY_BYTES = 2 * 2**30


def read(file: BinaryIO, media_type: str, skip: int = 0) -> Iterator[tuple[int, str]]:
    """Yields each page after the first `skip`, with the count of all pages. Raises Invalid with the cause."""
    if media_type == formats.PDF:
        from perdure.memory.file_reader import pdf

        return pdf.pages_of(file, skip)
    data = file.read()
    pages = paged(_text_of(data, media_type), repeat_headers=formats.is_packed(data, media_type))
    return ((len(pages), page) for page in pages[skip:])


def _text_of(data: bytes, media_type: str) -> str:
    if media_type == formats.PDF:
        return "\n\n".join(page for _, page in read(BytesIO(data), media_type)).strip()
    if data.startswith(formats.OFFICE_STARTS):
        return office.markdown_in(data)
    if media_type == formats.EMAIL:
        return emails.markdown_in(data, _text_of)
    return text.text_of(data, media_type)


def main(media_type: str, skip: str) -> None:
    os.nice(19)
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    logging.disable()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Parsers import numpy, which reserves memory for a thread on each core.
    try:
        for total, page in read(sys.stdin.buffer, media_type, int(skip)):
            print(json.dumps({"pages": total, "text": page}), flush=True)
    except Invalid as error:
        print(json.dumps({"error": clean_text(str(error))}))
    except MemoryError:
        print(json.dumps({"error": f"Reading it takes more than {MEMORY_BYTES // 2**30} GB of memory. Split it."}))


if __name__ == "__main__":
    main(*sys.argv[1:])

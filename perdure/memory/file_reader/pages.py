"""Cuts text into lines and pages of a bounded size."""

import unicodedata
from collections.abc import Iterator

from perdure.domain.text import clean_text
from perdure.memory.file_reader.tables import markdown_headers

PAGE_CHARS = 20_000  # For formats that have no pages.
MAX_PAGE_CHARS = 1_000_000
LINE_CHARS = 2_000  # A longer line is broken, since files are opened and quoted by the line.


def lines_of(text: str) -> Iterator[str]:
    """A text's lines, with accents and spaces as a keyboard makes them, and without soft hyphens."""
    for line in clean_text(text).splitlines():
        line = unicodedata.normalize("NFC", line).replace("\xa0", " ").replace("\u202f", " ").replace("\xad", "")
        start = 0
        while len(line) - start > LINE_CHARS:
            end = line.rfind(" ", start + LINE_CHARS // 2, start + LINE_CHARS) + 1 or start + LINE_CHARS
            yield line[start:end]
            start = end
        yield line[start:]


def paged(text: str, *, repeat_headers: bool = False) -> list[str]:
    """Cuts text into pages. With `repeat_headers`, a Markdown table has its header again on each of its pages."""
    pages: list[list[str]] = [[]]
    size, lines = 0, list(lines_of(text))
    headers = markdown_headers(lines) if repeat_headers else None
    for index, line in enumerate(lines):
        if size > PAGE_CHARS:
            pages.append([headers[index]] if headers and headers[index] else [])
            size = 0
        pages[-1].append(line)
        size += len(line) + 1
    return ["\n".join(page) for page in pages]

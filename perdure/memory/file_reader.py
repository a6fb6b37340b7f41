"""Reads a file's text, a page at a time. It runs as a process of its own, so no file can stall or swell a worker.

The file is its standard input, and its arguments are the media type and how many pages to skip. It prints JSON lines.
"""

import json
import logging
import os
import re
import resource
import sys
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import BinaryIO

from perdure.domain.errors import Invalid
from perdure.domain.text import clean_text

PDF, HTML, JSON, CSV = "application/pdf", "text/html", "application/json", "text/csv"
MEMORY_BYTES = 2 * 2**30
PAGE_CHARS = 20_000  # For formats that have no pages.
MAX_PAGE_CHARS = 1_000_000
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")  # Not whitespace, nor the escape that colours logs.
_SAMPLE_CHARS = 100_000
LINE_CHARS = 2_000  # A longer line is broken, since files are opened and quoted by the line.
_READ_AS = {
    ".pdf": PDF,
    ".html": HTML,
    ".htm": HTML,
    ".json": JSON,
    ".csv": CSV,
    ".tsv": CSV,
    ".md": "text/markdown",
    ".txt": "text/plain",
}


def media_type_of(start: bytes, names: Sequence[str], declared: str | None) -> str:
    """What a file is read as: by its first bytes, or else by a name, or else as its sender says."""
    if start.lstrip().startswith(b"%PDF-"):
        return PDF
    suffixes, declared = [PurePosixPath(name).suffix.lower() for name in names], (declared or "").partition(";")[0]
    return next(
        (_READ_AS[suffix] for suffix in suffixes if suffix in _READ_AS),
        declared if declared in _READ_AS.values() else "text/plain",
    )


def markdown_of(html: bytes, encoding: str | None = None) -> str:
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    page = BeautifulSoup(html, "html.parser", from_encoding=encoding)
    converter = MarkdownConverter(heading_style="ATX", strip=["img"], escape_underscores=False, escape_asterisks=False)
    try:
        return str(converter.convert_soup(page)).strip()
    except RecursionError:
        return page.get_text(" ", strip=True)


def decoded(data: bytes, encoding: str | None = None) -> str:
    from bs4 import UnicodeDammit

    return UnicodeDammit(data, user_encodings=[encoding or "utf-8", "windows-1252"]).unicode_markup or ""


def _text(data: bytes, media_type: str) -> str:
    text = markdown_of(data) if media_type == HTML else decoded(data)
    if len(_CONTROL.findall(text[:_SAMPLE_CHARS])) > len(text[:_SAMPLE_CHARS]) // 100 + 1:
        raise Invalid("It is not text. Perdure reads PDF, Markdown, text, HTML, CSV and JSON.")
    if media_type == CSV:
        return re.sub(r"\Asep=.\r?\n", "", text)  # Excel's hint would be taken for the header.
    if media_type != JSON or not text.strip():
        return text
    try:
        value = json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise Invalid(f"It is not valid JSON: {error}. To have it taken as it is, name it .txt.") from None
    is_minified = any(len(line) > LINE_CHARS for line in text.splitlines()) or "\\u" in text
    return json.dumps(value, indent=1, ensure_ascii=False) if is_minified else text


def _lines(text: str) -> Iterator[str]:
    for line in clean_text(text).splitlines():
        start = 0
        while len(line) - start > LINE_CHARS:
            end = line.rfind(" ", start + LINE_CHARS // 2, start + LINE_CHARS) + 1 or start + LINE_CHARS
            yield line[start:end]
            start = end
        yield line[start:]


def paged(text: str) -> list[str]:
    pages: list[list[str]] = [[]]
    size = 0
    for line in _lines(text):
        if size > PAGE_CHARS:
            pages.append([])
            size = 0
        pages[-1].append(line)
        size += len(line) + 1
    return ["\n".join(page) for page in pages]


def _text_pages(stream: BinaryIO, media_type: str, skip: int) -> Iterator[tuple[int, str]]:
    pages = paged(_text(stream.read(), media_type))
    return ((len(pages), page) for page in pages[skip:])


def _pdf_pages(stream: BinaryIO, skip: int) -> Iterator[tuple[int, str]]:
    from pypdf import PdfReader

    where = "The PDF"
    try:
        reader = PdfReader(stream)
        if reader.is_encrypted and not reader.decrypt(""):
            raise Invalid("The PDF is encrypted. Upload a copy that opens without a password.")
        for number in range(skip, total := len(reader.pages)):
            where = f"Page {number + 1} of the PDF"
            if len(text := reader.pages[number].extract_text()) > MAX_PAGE_CHARS:
                raise Invalid(f"{where} has over {MAX_PAGE_CHARS} characters.")
            reader.resolved_objects.clear()  # Or every page's content would stay in memory.
            yield total, "\n".join(_lines(text))
    except (Invalid, MemoryError):
        raise
    except Exception as error:  # noqa: BLE001 A damaged file can raise anything.
        raise Invalid(f"{where} is broken: {str(error)[:200] or type(error).__name__}") from None


def main(media_type: str, skip: str) -> None:
    os.nice(19)
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    logging.disable()
    try:
        file = sys.stdin.buffer
        for total, text in (
            _pdf_pages(file, int(skip)) if media_type == PDF else _text_pages(file, media_type, int(skip))
        ):
            print(json.dumps({"pages": total, "text": text}), flush=True)
    except Invalid as error:
        print(json.dumps({"error": clean_text(str(error))}))
    except MemoryError:
        print(json.dumps({"error": f"Reading it takes more than {MEMORY_BYTES // 2**30} GB of memory. Split it."}))


if __name__ == "__main__":
    main(*sys.argv[1:])

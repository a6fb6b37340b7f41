"""Reads the formats that are text already: HTML, CSV, JSON and plain text."""

import json
import re
from contextlib import suppress

from perdure.domain.errors import Invalid
from perdure.memory.file_reader.formats import CSV, HTML, JSON, NOT_TEXT
from perdure.memory.file_reader.pages import LINE_CHARS

_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")  # Not whitespace, nor the escape that colours logs.
_SAMPLE_CHARS = 100_000


def decoded(data: bytes, encoding: str | None = None) -> str:
    """Turns bytes into text, in the encoding that their sender names, or else the one that they seem to be in."""
    import chardet

    if encoding:
        with suppress(LookupError, ValueError):  # A server can name anything.
            return data.decode(encoding, "replace")
    # Left to choose among DOS's and old Macs' code pages too, it takes "£5" for Greek.
    found = chardet.detect(
        data, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(data) + 1, prefer_superset=True
    )
    return data.decode(found["encoding"] or "utf-8", "replace")


def markdown_of(html: bytes, encoding: str | None = None) -> str:
    """Turns a web page into Markdown, without its scripts and images."""
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    page = BeautifulSoup(html, "html.parser", from_encoding=encoding)  # It asks chardet about one that names none.
    for raised in page.find_all("sup"):
        if raised.get_text()[:1].isdigit():  # Or a footnote's mark would join the number before it.
            raised.insert(0, "^")
    converter = MarkdownConverter(
        heading_style="ATX", strip=["img"], escape_underscores=False, escape_asterisks=False, table_infer_header=True
    )
    try:
        return str(converter.convert_soup(page)).strip()
    except RecursionError:
        return page.get_text(" ", strip=True)


def text_of(data: bytes, media_type: str) -> str:
    """A file's text. Raises Invalid if it is binary, or is not the JSON that it is said to be."""
    text = markdown_of(data) if media_type == HTML else decoded(data)
    if len(_CONTROL.findall(text[:_SAMPLE_CHARS])) > len(text[:_SAMPLE_CHARS]) // 100 + 1:
        raise Invalid(NOT_TEXT)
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

"""Reads a file's text, a page at a time. Parsers are imported late, since only the reader's process needs them."""

from perdure.memory.file_reader.formats import CSV, PDF, media_type_of
from perdure.memory.file_reader.pages import MAX_PAGE_CHARS, paged
from perdure.memory.file_reader.text import decoded, markdown_of

__all__ = ["CSV", "MAX_PAGE_CHARS", "PDF", "decoded", "markdown_of", "media_type_of", "paged"]

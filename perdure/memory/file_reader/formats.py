"""Which format a file is in, and what to say of one that cannot be read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePosixPath

from perdure.domain.errors import Invalid

PDF, HTML, JSON, CSV = "application/pdf", "text/html", "application/json", "text/csv"
ZIP_START = b"PK\x03\x04"
EMAIL = "message/rfc822"
RTF_START = rb"{\rtf"
OFFICE_STARTS = (ZIP_START, RTF_START, b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1")  # The last is of Office's old formats.
NOT_TEXT = (
    "It is not text. Perdure reads PDF, Word, Excel, PowerPoint, OpenDocument, RTF, EPUB, .eml, Markdown, text, HTML, "
    "CSV and JSON."
)
_OPEN = "application/vnd.oasis.opendocument"
_OFFICE = "application/vnd.openxmlformats-officedocument"
_READ_AS = {
    ".pdf": PDF,
    ".html": HTML,
    ".htm": HTML,
    ".json": JSON,
    ".csv": CSV,
    ".tsv": CSV,
    ".md": "text/markdown",
    ".txt": "text/plain",
    ".docx": f"{_OFFICE}.wordprocessingml.document",
    ".xlsx": f"{_OFFICE}.spreadsheetml.sheet",
    ".pptx": f"{_OFFICE}.presentationml.presentation",
    ".doc": "application/msword",
    ".xls": "application/vnd.ms-excel",
    ".ppt": "application/vnd.ms-powerpoint",
    ".odt": f"{_OPEN}.text",
    ".ods": f"{_OPEN}.spreadsheet",
    ".odp": f"{_OPEN}.presentation",
    ".rtf": "application/rtf",
    ".epub": "application/epub+zip",
    ".eml": EMAIL,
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


def is_packed(start: bytes, media_type: str) -> bool:
    """Whether a file can hold far more than its size."""
    return media_type in (PDF, EMAIL) or start.startswith(OFFICE_STARTS)


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Turns a parser's failure into Invalid, which says that `what` is broken."""
    try:
        yield
    except (Invalid, MemoryError):
        raise
    except Exception as error:  # noqa: BLE001 A damaged file can raise anything.
        raise Invalid(f"{what} is broken: {str(error)[:200] or type(error).__name__}") from None

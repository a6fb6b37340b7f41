"""Which format a file is in, and what to say of one that cannot be read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePosixPath

from perdure.domain.errors import Invalid

PDF, HTML, JSON, CSV = "application/pdf", "text/html", "application/json", "text/csv"
ZIP_START = b"PK\x03\x04"
NOT_TEXT = "It is not text. Perdure reads PDF, .docx, .xlsx, .pptx, Markdown, text, HTML, CSV and JSON."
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
}
_COMPOUND_START = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"  # Holds both Office's old formats and its encrypted new ones.


def media_type_of(start: bytes, names: Sequence[str], declared: str | None) -> str:
    """What a file is read as: by its first bytes, or else by a name, or else as its sender says."""
    if start.lstrip().startswith(b"%PDF-"):
        return PDF
    suffixes, declared = [PurePosixPath(name).suffix.lower() for name in names], (declared or "").partition(";")[0]
    return next(
        (_READ_AS[suffix] for suffix in suffixes if suffix in _READ_AS),
        declared if declared in _READ_AS.values() else "text/plain",
    )


def refuse_known(data: bytes) -> None:
    """Raises Invalid, with what to do, for a format that Perdure can name and does not read."""
    if data.startswith(rb"{\rtf"):
        raise Invalid("It is RTF, which Perdure does not read. Save it as .docx or PDF.")
    if not data.startswith(_COMPOUND_START):
        return
    if "EncryptedPackage".encode("utf-16-le") in data:
        raise Invalid("It is a password-protected Office file. Upload a copy that opens without a password.")
    raise Invalid("It is in an old binary Office format, such as .doc, .xls or .ppt. Save it as .docx, .xlsx or .pptx.")


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Turns a parser's failure into Invalid, which says that `what` is broken."""
    try:
        yield
    except (Invalid, MemoryError):
        raise
    except Exception as error:  # noqa: BLE001 A damaged file can raise anything.
        raise Invalid(f"{what} is broken: {str(error)[:200] or type(error).__name__}") from None

"""Reads documents, workbooks, slides and books, which `anydoc` parses. Its OCR, a hosted service, is never used."""

import re
from collections.abc import Iterator
from io import BytesIO
from xml.etree import ElementTree
from zipfile import ZipFile

from perdure.domain.errors import Invalid
from perdure.memory.file_reader.formats import NOT_TEXT, RTF_START, ZIP_START, parsing
from perdure.memory.file_reader.mending import mended, mended_rtf

MAX_UNPACKED_BYTES = 256 * 2**20
MAX_XML_BYTES = 64 * 2**20  # Pictures are passed over, but XML is parsed.
_MARGINS = re.compile(r"word/(comment|header|footer)s?\d*\.xml")


def markdown_in(data: bytes) -> str:
    """Goes by what the file holds, whatever its name."""
    import anydoc

    from perdure.memory.file_reader import blocks

    with parsing("The Office file"):
        data, margins = _prepared(data) if data.startswith(ZIP_START) else (data, [])
        if data.startswith(RTF_START):
            data = mended_rtf(data)
        try:
            document = anydoc.to_document(data)
        except anydoc.EncryptedError:
            raise Invalid("It is password-protected. Upload a copy that opens without a password.") from None
        except anydoc.ResourceLimitError as error:
            raise Invalid(f"It is too large to read: {error}. Split it.") from None
        except anydoc.UnsupportedError:
            if "EncryptedPackage".encode("utf-16-le") in data:
                raise Invalid("It is password-protected. Upload a copy that opens without a password.") from None
            raise Invalid(NOT_TEXT) from None
        return "\n\n".join([blocks.markdown_of(document), *dict.fromkeys(margins)]).strip()


def _prepared(data: bytes) -> tuple[bytes, list[str]]:
    """Checks an archive, and mends what would be lost. Returns it, with Word's comments, headers and footers."""
    with ZipFile(BytesIO(data)) as archive, ZipFile(rewritten := BytesIO(), "w") as copy:
        parts = archive.infolist()
        # These are the sizes that the archive declares, and zipfile gives no more of a part than that.
        xml = [part for part in parts if part.filename.endswith((".xml", ".rels", "html"))]
        for what, some, limit in (("It", parts, MAX_UNPACKED_BYTES), ("Its XML", xml, MAX_XML_BYTES)):
            if (size := sum(part.file_size for part in some)) > limit:
                raise Invalid(f"{what} unpacks to {size:,} bytes, and the limit is {limit // 2**20} MiB. Split it.")
        margins = list[str]()
        for part in parts:
            name, content = part.filename, archive.read(part)
            if found := _MARGINS.fullmatch(name):
                margins += _paragraphs(found[1], content)
            copy.writestr(name, mended(name, content))
    return rewritten.getvalue(), margins


def _paragraphs(kind: str, xml: bytes) -> Iterator[str]:
    for paragraph in ElementTree.fromstring(xml).iterfind(".//{*}p"):
        if text := "".join(run.text or "" for run in paragraph.iterfind(".//{*}t")).strip():
            yield f"[{kind.title()}: {text}]"

"""Reads Word, Excel and PowerPoint files as Markdown."""

import re
from collections.abc import Iterator
from copy import copy
from datetime import datetime, time
from decimal import Decimal
from typing import TYPE_CHECKING, BinaryIO
from zipfile import ZipFile

from perdure.domain.errors import Invalid
from perdure.memory.file_reader.formats import NOT_TEXT, parsing
from perdure.memory.file_reader.tables import HEADER_WITHIN, header_index, markdown_table
from perdure.memory.file_reader.text import markdown_of_page

if TYPE_CHECKING:
    from bs4 import BeautifulSoup, Tag

MAX_UNPACKED_BYTES = 256 * 2**20
# Pictures are passed over, but XML is parsed. Word's takes some fifty times its size in memory.
MAX_XML_BYTES, MAX_WORD_XML_BYTES = 64 * 2**20, 32 * 2**20
MAX_CELL_CHARS = 64 * 2**20  # A workbook stores a text once, however many cells show it.
_LITERALS = re.compile(r'"[^"]*"|\\.')  # In a cell's number format.


def markdown_in(file: BinaryIO) -> str:
    """Reads a zip archive as the kind of Office file that it holds, whatever its name."""
    with parsing("The Office file"):
        with ZipFile(file) as archive:
            parts = archive.infolist()
        folders = {part.filename.partition("/")[0] for part in parts}
        readers = {"word": _document, "xl": _workbook, "ppt": _presentation}
        if not (reader := next((readers[folder] for folder in readers if folder in folders), None)):
            raise Invalid(NOT_TEXT)
        # These are the sizes that the archive declares, and zipfile gives no more of a part than that.
        xml = [part for part in parts if part.filename.endswith((".xml", ".rels"))]
        xml_limit = MAX_WORD_XML_BYTES if reader is _document else MAX_XML_BYTES
        for what, some, limit in (("It", parts, MAX_UNPACKED_BYTES), ("Its XML", xml, xml_limit)):
            if (size := sum(part.file_size for part in some)) > limit:
                raise Invalid(f"{what} unpacks to {size:,} bytes, and the limit is {limit // 2**20} MiB. Split it.")
        return "\n".join(reader(file)).strip()


def _document(file: BinaryIO) -> Iterator[str]:
    import mammoth
    from bs4 import BeautifulSoup

    # Bold and italics are left out, since their asterisks would break up the phrases that people search for.
    styles = "b =>\ni =>\nr[style-name='Strong'] =>\np[style-name='Title'] => h1:fresh"
    html = mammoth.convert_to_html(file, convert_image=lambda _: [], style_map=styles, include_embedded_style_map=False)
    page = BeautifulSoup(html.value, "html.parser")
    for link in page.select("a[href^='#']"):  # To and from footnotes and headings, which have no anchors in text.
        link.decompose() if link.get_text() == "↑" else link.unwrap()
    for text in page.find_all(string=re.compile(r"\|")):
        if text.find_parent("table"):  # Or it would end its cell.
            text.replace_with(text.replace("|", r"\|"))
    _unmerge_rows(page)
    yield markdown_of_page(page)


def _unmerge_rows(page: "BeautifulSoup") -> None:
    """Repeats a cell in each row that it spans, since Markdown cannot merge them and later columns would shift."""
    for table in page.find_all("table"):
        rows = [row for row in table.find_all("tr") if row.find_parent("table") is table]
        spanning: dict[tuple[int, int], Tag] = {}  # By row and column.
        for number, row in enumerate(rows):
            own, column = row.find_all(["td", "th"], recursive=False), 0
            while cell := spanning.pop((number, column), None) or (own.pop(0) if own else None):
                row.append(cell)
                if (height := int(str(cell.attrs.pop("rowspan", 1)))) > 1:
                    spanning[number + 1, column] = below = copy(cell)
                    below["rowspan"] = str(height - 1)
                column += int(str(cell.get("colspan", "1")))


def _workbook(file: BinaryIO) -> Iterator[str]:
    from openpyxl import load_workbook

    room = MAX_CELL_CHARS
    for sheet in load_workbook(file, read_only=True, data_only=True, keep_links=False).worksheets:
        sheet.reset_dimensions()  # Many programs declare them wrongly.
        rows = []
        for cells in sheet.iter_rows():
            row = [_shown(cell.value, cell.number_format or "") for cell in cells]
            while row and not row[-1]:
                row.pop()
            if (room := room - len(row) * 3 - sum(map(len, row))) < 0:
                raise Invalid(f"Its cells hold over {MAX_CELL_CHARS:,} characters, which is the limit. Split it.")
            if row:
                rows.append(row)
        if rows:
            header = header_index(rows[:HEADER_WITHIN])
            yield from (f"# {sheet.title}", "")
            for row in rows[:header]:
                yield from (" ".join(filter(None, row)), "")
            yield from (*markdown_table(rows[header:]), "")


def _shown(value: object, number_format: str) -> str:
    """A cell's value as text. Of its format, this keeps what changes the meaning: a percentage, and leading zeros."""
    if isinstance(value, datetime):
        return str(value.date() if value.time() == time() else value)
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return "" if value is None else str(value).strip()
    number = Decimal(f"{value:.15g}" if isinstance(value, float) else value)  # Excel shows no more digits either.
    if "%" in _LITERALS.sub("", number_format):
        return f"{number.scaleb(2):f}%"
    return f"{number:f}".zfill(len(number_format) if set(number_format) == {"0"} else 0)


def _presentation(file: BinaryIO) -> Iterator[str]:
    import anydoc

    file.seek(0)
    yield anydoc.to_markdown_bytes(file.read(), "pptx", ocr="reject")  # Its OCR would send the file to a service.

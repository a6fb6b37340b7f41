"""The smallest Word, Excel and PowerPoint files that hold what a test needs."""

from io import BytesIO
from zipfile import ZIP_DEFLATED, ZipFile

from openpyxl import Workbook

SCHEMAS = "http://schemas.openxmlformats.org"
RELATIONS = f"{SCHEMAS}/officeDocument/2006/relationships"
NAMESPACES = (
    f'xmlns:w="{SCHEMAS}/wordprocessingml/2006/main" xmlns:p="{SCHEMAS}/presentationml/2006/main" '
    f'xmlns:a="{SCHEMAS}/drawingml/2006/main" xmlns:r="{RELATIONS}" '
    f'xmlns:m="{SCHEMAS}/officeDocument/2006/math" xmlns:w14="http://schemas.microsoft.com/office/word/2010/wordml"'
)


def zipped(parts):
    with ZipFile(data := BytesIO(), "w", ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return data.getvalue()


def _relation(kind, target):
    link = f'<Relationship Id="one" Type="{RELATIONS}/{kind}" Target="{target}"/>'
    return f'<Relationships xmlns="{SCHEMAS}/package/2006/relationships">{link}</Relationships>'


def run(text, style=""):
    return f'<w:r><w:rPr>{style}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def paragraph(text, more=""):
    return f"<w:p>{run(text)}{more}</w:p>"


def table(*rows):
    """A Word table. A cell is its text, or its text and its properties."""

    def cell(text, properties=""):
        return f"<w:tc><w:tcPr>{properties}</w:tcPr>{paragraph(text)}</w:tc>"

    cells = ("".join(cell(each) if isinstance(each, str) else cell(*each) for each in row) for row in rows)
    return "<w:tbl>" + "".join(f"<w:tr>{row}</w:tr>" for row in cells) + "</w:tbl>"


def docx(body, footnote="", **parts):
    """`parts` has the content of further ones, such as `numbering`."""
    note = f'<w:footnote w:id="1">{paragraph(footnote)}</w:footnote>'
    return zipped(
        {
            "_rels/.rels": _relation("officeDocument", "word/document.xml"),
            "word/document.xml": f"<w:document {NAMESPACES}><w:body>{body}</w:body></w:document>",
            "word/footnotes.xml": f"<w:footnotes {NAMESPACES}>{note}</w:footnotes>",
            **{f"word/{name}.xml": f"<w:{name} {NAMESPACES}>{xml}</w:{name}>" for name, xml in parts.items()},
        }
    )


def xlsx(**sheets):
    """A workbook with these sheets of rows. A cell is its value, or its value and its number format."""
    book = Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for number, row in enumerate(rows, 1):
            for column, cell in enumerate(row, 1):
                value, number_format = cell if isinstance(cell, tuple) else (cell, None)
                written = sheet.cell(number, column, value)
                written.number_format = number_format or written.number_format
    book.save(data := BytesIO())
    return data.getvalue()


def pptx(title, rows=()):
    """One slide, with a title and perhaps a table."""

    def body(prefix, text):
        return f"<{prefix}:txBody><a:p><a:r><a:t>{text}</a:t></a:r></a:p></{prefix}:txBody>"

    shapes = f'<p:sp><p:nvSpPr><p:nvPr><p:ph type="title"/></p:nvPr></p:nvSpPr>{body("p", title)}</p:sp>'
    if rows:
        grid = "".join(
            "<a:tr>" + "".join(f"<a:tc>{body('a', text)}</a:tc>" for text in row) + "</a:tr>" for row in rows
        )
        shapes += (
            f'<p:graphicFrame><a:graphic><a:graphicData uri="{SCHEMAS}/drawingml/2006/table">'
            f'<a:tbl><a:tblPr firstRow="1"/>{grid}</a:tbl></a:graphicData></a:graphic></p:graphicFrame>'
        )
    slides = '<p:sldIdLst><p:sldId id="256" r:id="one"/></p:sldIdLst>'
    return zipped(
        {
            "_rels/.rels": _relation("officeDocument", "ppt/presentation.xml"),
            "ppt/presentation.xml": f"<p:presentation {NAMESPACES}>{slides}</p:presentation>",
            "ppt/_rels/presentation.xml.rels": _relation("slide", "slides/slide1.xml"),
            "ppt/slides/slide1.xml": f"<p:sld {NAMESPACES}><p:cSld><p:spTree>{shapes}</p:spTree></p:cSld></p:sld>",
        }
    )

"""What the reader makes of files as people have them."""

from datetime import date, datetime
from email.message import EmailMessage
from io import BytesIO
from zipfile import ZIP_DEFLATED, ZipFile

import pytest
from openpyxl import load_workbook

from perdure.domain.errors import Invalid
from perdure.memory.file_reader import PDF, decoded, markdown_of, media_type_of, tables
from perdure.memory.file_reader.__main__ import read
from tests.support.office import docx, paragraph, pptx, run, table, xlsx, zipped
from tests.support.pdfs import drawn, pdf

COMPOUND = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(504)


def text_of(name, data):
    return "\n".join(page for _, page in read(BytesIO(data), media_type_of(data, [name], None)))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("名称,数量", "gbk"),
        ("名前,数量\nりんご,3", "cp932"),
        ("Имя;Фамилия\nИван;Кузнецов", "cp1251"),  # noqa: RUF001
        ("Imię;Miasto\nMałgorzata;Łódź", "cp1250"),
        ("Price £5", "cp1252"),
        ("name;town\nZoë;Köln", "utf-16-le"),
        pytest.param("a,b\n" * 60_000 + "été,très", "utf-8", id="one late accent"),
    ],
)
def test_text_is_read_in_its_own_encoding(text, encoding):
    assert text_of("a.csv", text.encode(encoding)) == text


def test_accents_and_spaces_are_as_a_keyboard_makes_them():
    assert text_of("a.txt", "Cafe\u0301 for 1\xa0200 cus\xadtomers".encode()) == "Café for 1 200 customers"


def test_a_web_page_is_read_in_its_encoding_whether_or_not_that_is_named():
    assert text_of("a.html", "<p>L'été était très chaud</p>".encode("cp1252")) == "L'été était très chaud"
    assert markdown_of('<meta charset="iso-8859-2"><p>Łódź'.encode("iso-8859-2")) == "Łódź"
    assert (decoded("Ł5".encode("cp1250"), "windows-1250"), decoded("é".encode(), "no such")) == ("Ł5", "é")


@pytest.mark.parametrize(
    ("operators", "text"),
    [
        (r"(certi\001cate, ba\002ed) Tj", "certificate, baffled"),
        ("(on termi-) Tj T* (nation of it) Tj", "on termination of it"),
        ("(a third-party tool for third-) Tj T* (party use) Tj", "a third-party tool for third-party use"),
        ("(an Anglo-) Tj T* (Saxon state-of-) Tj T* (the-art) Tj", "an Anglo-Saxon state-of-the-art"),
        ("(2011) Tj .3 0 Td (2011) Tj 0 .3 Td (2011) Tj -.3 0 Td (2011) Tj", "2011"),
        ("[(2) 530 (2) (0) 530 (0) (1) 530 (1) (1) 530 (1)] TJ", "2011"),
        ("(1,234) Tj /F 6 Tf 4 Ts (12) Tj /F 10 Tf 0 Ts ( 56) Tj /F 6 Tf 4 Ts (a) Tj", "1,234^12 56^a"),
        ("(21) Tj /F 6 Tf 4 Ts (st) Tj /F 10 Tf 0 Ts ( CO) Tj /F 6 Tf -2 Ts (2) Tj", "21st CO2"),
        ("0 1 -1 0 300 300 Tm (W1,234.51) Tj", "W1,234.51"),
    ],
    ids=["ligature", "hyphen", "compound", "compounds", "bold", "bold letters", "marks", "no marks", "sideways"],
)
def test_a_pdf_s_words_are_as_a_person_would_type_them(operators, text):
    assert text_of("a.pdf", drawn(operators)) == text


def test_a_filled_form_gives_its_labels_and_its_answers():
    field, box = "/Subtype /Widget /FT", "/Rect [40 600 50 610] /AP << /N << /Yes 4 0 R >> >>"
    form = drawn(
        "(Name:) Tj 200 0 Td (Town:) Tj -200 -30 Td (Date:) Tj",
        rf"{field} /Tx /T (Text1) /V (Zo\353) /Rect [80 695 200 712]",
        f"{field} /Tx /T (Text2) /V (York) /Rect [280 695 400 712]",
        f"{field} /Ch /T (Choice1) /TU (Your plan) /V (Yearly) /Rect [80 500 200 512]",
        f"{field} /Tx /T (unanswered) /Rect [80 400 200 412]",
        f"{field} /Btn /T (agrees) /V /Yes /AS /Yes {box}",
        f"{field} /Btn /T (subscribes) /V /Off /AS /Off {box}",
        "/Subtype /FreeText /Contents (1 May) /Rect [80 665 200 682]",
    )
    answers = ["Name: Zoë", "Town: York", "Your plan: Yearly", "agrees: Yes", "Date: 1 May"]
    assert text_of("a.pdf", form).splitlines() == ["Name: Town:", "Date:", *answers]


def test_a_long_pdf_is_read_on_from_any_page():
    pages = [f"Page {number}" for number in range(120)]
    assert list(read(BytesIO(pdf(pages)), PDF, skip=7)) == [(120, page) for page in pages[7:]]


@pytest.mark.parametrize(
    ("above", "header", "row"),
    [
        ("", "part,shelf", "P-1,4"),
        ("", "part", "P-1"),
        ("", ",count", "0,4"),
        ("", "part, shelf", "P-1, 4"),
        ("", "part,shelf,note", "P-1,4,"),
        ("", '"part\nnumber",shelf', "P-1,4"),
        ("", '"part,shelf', "P-1,4"),
        ("Stock\n\n", "part,shelf", "P-1,4"),
        ("Stock, March\n", "part,shelf", "P-1,4"),
        ("Stock,,\nMade on:,1 May,\n,,\n", "part,shelf,price", "P-1,4,2"),
        ("Stock, March\n", "part;price", "P-1;4,50"),
        ("Stock\n", "part\tshelf", "P-1\t4"),
    ],
)
def test_a_csv_s_header_is_found_below_any_title(above, header, row):
    start = (above + header).split("\n")
    assert tables.csv_header(start + [row] * 5) == (header, len(start))


def test_a_word_document_is_read_with_its_tables_and_footnotes():
    raised, note = '<w:vertAlign w:val="superscript"/>', '<w:r><w:footnoteReference w:id="1"/></w:r>'
    changes = f"<w:del><w:r><w:delText> never</w:delText></w:r></w:del><w:ins>{run(' soon')}</w:ins>"
    body = paragraph("Pay ", run("in full", "<w:b/>") + changes + run(" 10") + run("6", raised) + note) + table(
        ["Region", "Town", "Sales"],
        [("North", '<w:vMerge w:val="restart"/>'), "York", "1|2"],
        [("", "<w:vMerge/>"), "Leeds", "3"],
        [("Total", '<w:gridSpan w:val="2"/>'), "4"],
    )
    assert [line for line in text_of("a.docx", docx(body, "Before tax.")).splitlines() if line] == [
        "Pay in full soon 10^6[^fn1]",
        "| Region | Town | Sales |",
        "| --- | --- | --- |",
        r"| North | York | 1\|2 |",
        "| North | Leeds | 3 |",
        "| Total |  | 4 |",
        "[^fn1]: Before tax.",
    ]


def test_a_workbook_is_read_sheet_by_sheet_with_values_as_they_are_meant():
    book = xlsx(
        Stock=[["Stock in March"], [], ["part", "code", "share"], ["a|b\nc", (42, "00000"), (0.075, "0.0%")]],
        Days=[
            ["day", "open", "sum"],
            [date(2024, 3, 14), True, 0.1 + 0.2],
            [datetime.fromisoformat("2024-03-15 09:30")],
        ],
    )
    assert [line for line in text_of("unnamed", book).splitlines() if line and "---" not in line] == [
        "## Stock",
        "Stock in March",
        "| part | code | share |",
        r"| a\|b c | 00042 | 7.5% |",
        "## Days",
        "| day | open | sum |",
        "| 2024-03-14 | TRUE | 0.3 |",
        "| 2024-03-15 09:30:00 |  |  |",
    ]


def lines_of(name, data):
    return [line for line in text_of(name, data).splitlines() if line and "---" not in line]


def test_a_word_form_says_which_boxes_are_ticked_and_drops_nothing_without_a_mark():
    def box(is_ticked, shown):
        control = f'<w14:checkbox><w14:checked w14:val="{is_ticked}"/></w14:checkbox>'
        return f"<w:sdt><w:sdtPr>{control}</w:sdtPr><w:sdtContent>{run(shown)}</w:sdtContent></w:sdt>"

    old_box = '<w:fldChar w:fldCharType="begin"><w:ffData><w:checkBox><w:checked/></w:checkBox></w:ffData></w:fldChar>'
    field = [old_box, "<w:instrText> FORMCHECKBOX </w:instrText>", '<w:fldChar w:fldCharType="end"/>']
    half = "<m:f><m:num><m:r><m:t>1</m:t></m:r></m:num><m:den><m:r><m:t>2</m:t></m:r></m:den></m:f>"
    body = (
        paragraph("Smoker ", box(1, "☒") + run(" Diabetic ") + box(0, "☐"))
        + paragraph("Insured ", "".join(f"<w:r>{each}</w:r>" for each in field))
        + paragraph(
            "Retired ", '<w:r><w:sym w:font="Wingdings" w:char="F0A8"/><w:sym w:font="Symbol" w:char="F061"/></w:r>'
        )
        + paragraph("Give ", f"<m:oMath>{half}</m:oMath>" + run(" each day"))
        + paragraph("snake_case 5*3 ", run("withdrawn", "<w:strike/>"))
    )
    assert lines_of("a.docx", docx(body, comments=paragraph("Check this."), header1=paragraph("Draft"))) == [
        "Smoker ☒ Diabetic ☐",
        "Insured ☒",
        "Retired ☐[Symbol]",
        r"Give $\frac{1}{2}$ each day",
        "snake_case 5*3 ~~withdrawn~~",
        "[Comment: Check this.]",
        "[Header: Draft]",
    ]


def test_clauses_and_headings_are_numbered_as_word_shows_them():
    def numbered(text, level, more=""):
        place = f'<w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="1"/></w:numPr>'
        return f"<w:p><w:pPr>{more}{place}</w:pPr>{run(text)}</w:p>"

    levels = "".join(
        f'<w:lvl w:ilvl="{at}"><w:start w:val="1"/><w:numFmt w:val="{kind}"/><w:lvlText w:val="{text}"/></w:lvl>'
        for at, (kind, text) in enumerate([("decimal", "%1."), ("decimal", "%1.%2"), ("lowerRoman", "%3.")])
    )
    numbering = f'<w:abstractNum w:abstractNumId="0">{levels}</w:abstractNum>'
    numbering += '<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>'
    body = numbered("Term", 0) + paragraph("A year.") + numbered("Fees", 0) + numbered("Late", 1) + numbered("Once", 2)
    body += numbered("Ending", 0, '<w:outlineLvl w:val="0"/>')
    read = [line.strip() for line in lines_of("a.docx", docx(body, numbering=numbering))]
    assert read == ["1. Term", "A year.", "2. Fees", "2.1 Late", "i. Once", "# 3. Ending"]


def test_each_table_of_a_sheet_keeps_its_columns_and_its_own_heading():
    owed = [["who", "paid", "owed"], ["Ada", 40, None], ["Bo", None, 40]]
    book = xlsx(A=[["item", 2023], ["tea", 1], [], ["item", 2022], ["tea", 2], [], *owed])
    lines = text_of("a.xlsx", book).splitlines()
    headed = {
        line: header.partition("\n")[0] for line, header in zip(lines, tables.markdown_headers(lines), strict=True)
    }
    assert {line: header for line, header in headed.items() if header} == {
        "| tea | 1 |": "| item | 2023 |",
        "| tea | 2 |": "| item | 2022 |",
        "| Ada | 40 |  |": "| who | paid | owed |",
        "| Bo |  | 40 |": "| who | paid | owed |",
    }


def test_a_gap_within_a_table_leaves_its_rows_under_its_header():
    book = xlsx(A=[["who", "paid", "owed"], [], ["Ada", 1, 2], [], [None, 40, None], [], [None, None, 40]])
    assert lines_of("a.xlsx", book)[1:] == ["| who | paid | owed |", "| Ada | 1 | 2 |", "|  | 40 |  |", "|  |  | 40 |"]


def test_a_raised_digit_in_rtf_does_not_join_its_number():
    assert text_of("a.rtf", rb"{\rtf1\ansi 10{\super 6} units}") == "10^6 units"


def test_an_email_s_text_is_kept_beside_a_page_of_pictures_and_an_invitation():
    mail = EmailMessage()
    mail.set_content("Come to the café.".encode(), "text", "plain", params={"charset": "us-ascii"})
    mail.add_alternative('<img src="a.png">', subtype="html")
    mail.add_alternative("DTSTART:20270105", subtype="calendar")
    assert lines_of("a.eml", mail.as_bytes()) == [
        "Come to the café.",
        "# Attachment: text/calendar",
        "DTSTART:20270105",
    ]


def test_hidden_sheets_rows_and_columns_are_read():
    book = load_workbook(BytesIO(plain := xlsx(A=[["a", "b"], [1, 2], [3, 4]], B=[["c", "d"], [5, 6]])))
    book["A"].row_dimensions[2].hidden = book["A"].column_dimensions["B"].hidden = True
    book["B"].sheet_state = "hidden"
    book.save(hidden := BytesIO())
    assert text_of("a.xlsx", hidden.getvalue()) == text_of("a.xlsx", plain)


def test_rtf_and_opendocument_are_read_whatever_their_names():
    urn = "urn:oasis:names:tc:opendocument:xmlns"
    content = f'<office:document-content xmlns:office="{urn}:office:1.0" xmlns:text="{urn}:text:1.0"><office:body>'
    content += "<office:text><text:p>Café</text:p></office:text></office:body></office:document-content>"
    odt = zipped({"mimetype": "application/vnd.oasis.opendocument.text", "content.xml": content})
    assert [text_of("a.doc", data) for data in (rb"{\rtf1\ansi\ansicpg1252 Caf\'e9}", odt)] == ["Café"] * 2


def test_an_email_is_read_with_its_attachments():
    mail, forwarded = EmailMessage(), EmailMessage()
    mail["From"], mail["Subject"], forwarded["Subject"] = "ada@example.com", "Café", "Earlier"
    forwarded.set_content("Łódź", charset="iso-8859-2", cte="quoted-printable")
    mail.set_content("View this in a browser.")
    mail.add_alternative("<p>Pay £5.</p>", subtype="html", cte="base64")
    for name, data in (
        ("a.pdf", pdf(["Invoice 7"])),
        ("b.docx", docx(paragraph("Terms"))),
        ("c.bin", bytes(range(32))),
    ):
        mail.add_attachment(data, "application", "octet-stream", filename=name)
    mail.add_attachment(forwarded)
    assert lines_of("a.eml", mail.as_bytes()) == [
        *("From: ada@example.com", "Subject: Café", "Pay £5."),
        *("# Attachment: a.pdf", "Invoice 7", "# Attachment: b.docx", "Terms"),
        "[The attachment c.bin was not read. It is not text.]",
        *("# Attached e-mail", "Subject: Earlier", "Łódź"),
    ]


@pytest.mark.parametrize(
    ("letters", "text"),
    [(["م", "لا", "س"], "سلام"), (["\ufee1", "\ufefc", "\ufeb3"], "سلام"), (["\u2f42", "\u2ed1", "\u2f08"], "文長人")],
    ids=["lam-alef", "shaped", "radicals"],
)
def test_a_pdf_s_letters_are_those_that_a_person_would_type(letters, text):
    assert text_of("a.pdf", drawn("(abc) Tj", letters=letters)) == text


def test_slides_are_read_with_their_tables():
    slides = pptx("Plan", [["year", "sales"], ["2024", "7"]])
    assert text_of("a.pptx", slides) == "## Plan\n\n| year | sales |\n| --- | --- |\n| 2024 | 7 |"


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.xls", COMPOUND + "Workbook".encode("utf-16-le"), "not text"),
        ("a.docx", docx(paragraph("Kept") + paragraph("1<2") + paragraph("Lost")), "Office file is broken"),
        ("a.xlsx", COMPOUND + "EncryptedPackage".encode("utf-16-le"), "password-protected"),
        ("a.zip", zipped({"a.txt": "Hello"}), "not text"),
        ("a.docx", docx(paragraph("Hello"))[:200], "Office file is broken"),
        ("a.docx", docx("<w:p>"), "Office file is broken"),
        ("a.pptx", zipped({"ppt/presentation.xml": "?"}), "Office file is broken"),
    ],
    ids=range(7),
)
def test_a_file_that_is_not_read_is_refused_with_the_cause(name, data, cause):
    with pytest.raises(Invalid, match=cause):
        text_of(name, data)


@pytest.mark.parametrize(("part", "limit"), [("xl/workbook.xml", 64), ("ppt/media/film.mp4", 256)])
def test_an_archive_that_unpacks_to_too_much_is_refused_unopened(monkeypatch, part, limit):
    with ZipFile(data := BytesIO(), "w", ZIP_DEFLATED, compresslevel=1) as archive, archive.open(part, "w") as content:
        for _ in range(limit + 1):
            content.write(bytes(2**20))
    monkeypatch.delattr(ZipFile, "open")
    with pytest.raises(Invalid, match=f"unpacks to {(limit + 1) * 2**20:,} bytes, and the limit is {limit} MiB"):
        text_of("a.docx", data.getvalue())

from io import BytesIO

from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject


def pdf(pages, password=None):
    """A PDF with these texts as its pages."""
    writer = PdfWriter()
    font = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}
    fonts = DictionaryObject(
        {NameObject("/F"): DictionaryObject({NameObject(k): NameObject(v) for k, v in font.items()})}
    )
    for text in pages:
        page, content = writer.add_blank_page(600, 800), DecodedStreamObject()
        content.set_data(
            (
                "BT /F 10 Tf 12 TL 40 760 Td " + " ".join(f"({line}) Tj T*" for line in text.splitlines()) + " ET"
            ).encode()
        )
        page[NameObject("/Resources")] = DictionaryObject({NameObject("/Font"): fonts})
        page.replace_contents(content)
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-256")
    writer.write(data := BytesIO())
    return data.getvalue()


def drawn(operators, *annotations, letters=()):
    """A PDF of one page, from its text operators and its annotations' entries. Bytes 1 and 2 are "ﬁ" and "ﬄ".

    With `letters`, the glyphs from "a" on stand for those texts.
    """
    pairs = "".join(f"<{code:02x}> <{text.encode('utf-16-be').hex()}> " for code, text in enumerate(letters, ord("a")))
    meanings = f"1 begincodespacerange <00> <ff> endcodespacerange {len(letters)} beginbfchar {pairs}endbfchar"
    to_unicode = f"/ToUnicode {6 + len(annotations)} 0 R" if letters else ""
    content = f"BT /F 10 Tf 12 TL 40 700 Td {operators} ET"
    encoding = "<< /BaseEncoding /WinAnsiEncoding /Differences [1 /fi /ffl] >>"
    fields = " ".join(f"{number} 0 R" for number, _ in enumerate(annotations, 6))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R /AcroForm << /Fields [{fields}] >> >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 600 800] /Contents 4 0 R /Annots [{fields}]"
        " /Resources << /Font << /F 5 0 R >> >> >>",
        f"<< /Length {len(content)} >>\nstream\n{content}\nendstream",
        f"<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding {encoding} {to_unicode} >>",
        *(f"<< /Type /Annot {entries} >>" for entries in annotations),
        f"<< /Length {len(meanings)} >>\nstream\n{meanings}\nendstream",
    ]
    data, table = "%PDF-1.7\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, each in enumerate(objects, 1):
        table += f"{len(data):010} 00000 n \n"
        data += f"{number} 0 obj\n{each}\nendobj\n"
    trailer = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R >>\nstartxref\n{len(data)}\n%%EOF"
    return (data + table + trailer).encode("latin-1")

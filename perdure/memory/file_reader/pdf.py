"""Reads a PDF's pages, with words as a person would type them, and with the answers in its forms."""

import ctypes
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import groupby
from typing import Any, BinaryIO

import pypdfium2 as pdfium
from pypdfium2 import raw

from perdure.domain.errors import Invalid
from perdure.domain.text import as_typed
from perdure.memory.file_reader.formats import parsing
from perdure.memory.file_reader.pages import MAX_PAGE_CHARS, lines_of

_PAGES_PER_OPENING = 50  # PDFium keeps all that it has parsed until the document is closed.
# Ligatures, Arabic letters in their shapes, and the radicals that fonts put for Chinese characters.
_LIGATURE = re.compile("[\ufb00-\ufdff\ufe70-\ufefc\u2e80-\u2fd5]")
_ALEF_LAM = re.compile("[\u0622\u0623\u0625\u0627]\u0644")
_ARABIC = re.compile("[\u0620-\u06ff]{2,}")
_LINE_END_HYPHEN = "\x02"  # PDFium puts this for the hyphen, and drops the line break.
_BROKEN_WORD = re.compile(rf"(?<![\w-])([\w-]*+){_LINE_END_HYPHEN}\s*([\w-]*)")
_MAY_BE_A_MARK = re.compile(r"(?<=\S)\d|(?<=\d)(?!(?:st|nd|rd|th|er?)\b)[a-z]")
_BOXES = (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON)
_LABEL_REACH = 150  # How far left of a field its label may end, in points.


def pages_of(file: BinaryIO, skip: int) -> Iterator[tuple[int, str]]:
    """Yields each page's text after the first `skip`, with the count of all pages."""
    with closing(_opened(file)) as document:
        total = len(document)
    for first in range(skip, total, _PAGES_PER_OPENING):
        with closing(_opened(file)) as document:
            for number in range(first, min(first + _PAGES_PER_OPENING, total)):
                where = f"Page {number + 1} of the PDF"
                with parsing(where), closing(document[number]) as page:
                    text = _text(page, where)
                yield total, "\n".join(lines_of(text))


def _opened(file: BinaryIO) -> pdfium.PdfDocument:
    with parsing("The PDF"):
        try:
            document = pdfium.PdfDocument(file)
        except pdfium.PdfiumError as error:
            if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
                raise Invalid("The PDF is encrypted. Upload a copy that opens without a password.") from None
            raise
        document.init_forms()
        return document


def _text(page: pdfium.PdfPage, where: str) -> str:
    too_long = Invalid(f"{where} has over {MAX_PAGE_CHARS} characters.")
    printed = page.get_textpage()
    if (count := printed.count_chars()) > MAX_PAGE_CHARS:
        raise too_long
    # One at a time, since the page's whole text leaves some out, and so would not line up with their boxes.
    text = "".join(chr(raw.FPDFText_GetUnicode(printed, index)) for index in range(count))
    text = _in_reading_order(printed, text)
    text = _MAY_BE_A_MARK.sub(lambda found: "^" * _is_raised(printed, found.start()) + found[0], text)
    text = _LIGATURE.sub(lambda found: as_typed(found[0]), text)
    text = "\n".join([_unbroken(text).replace("\xad", "-"), *dict.fromkeys(_answers(page, printed))])
    if len(text) > MAX_PAGE_CHARS:
        raise too_long
    return text


def _in_reading_order(printed: pdfium.PdfTextPage, text: str) -> str:
    """Where a font says that one glyph is several Arabic letters, PDFium reverses them along with the line.

    It gets those right that Unicode has a ligature for. Lam-alef, which nearly every line has, tells which a page uses.
    """

    def glyphs(word: re.Match[str]) -> list[str]:
        same_box = groupby(enumerate(word[0], word.start()), lambda letter: printed.get_charbox(letter[0]))
        return ["".join(letter for _, letter in letters) for _, letters in same_box]

    if not any(_ALEF_LAM.fullmatch(glyph) for word in _ARABIC.finditer(text) for glyph in glyphs(word)):
        return text
    return _ARABIC.sub(lambda word: "".join(glyph[::-1] for glyph in glyphs(word)), text)


def _is_raised(printed: pdfium.PdfTextPage, index: int) -> bool:
    """Whether a character is smaller than the one to its left, and above that one's line."""
    left, bottom, _, top = printed.get_charbox(index, loose=True)
    _, line_bottom, line_right, line_top = printed.get_charbox(index - 1, loose=True)
    height = line_top - line_bottom
    return bool(top - bottom < height * 0.9 and bottom > line_bottom + height * 0.2 and left > line_right - height / 4)


def _unbroken(text: str) -> str:
    """Joins the words that are broken over two lines. The hyphen stays where the page shows that it belongs."""
    words = set(re.findall(r"[\w-]+", _BROKEN_WORD.sub(" ", text).casefold()))

    def joined(found: re.Match[str]) -> str:
        start, end = found.groups()
        is_compound = (
            f"{start}-{end}".casefold() in words
            or not (start + end).isalpha()
            or (end[:1].isupper() and not start.isupper())
            or {start.casefold(), end.casefold()} <= words
        )
        return f"{start}-{end}" if is_compound and (start + end).casefold() not in words else start + end

    return _BROKEN_WORD.sub(joined, text).replace(_LINE_END_HYPHEN, "")


def _answers(page: pdfium.PdfPage, printed: pdfium.PdfTextPage) -> Iterator[str]:
    """A line for each field of a form that is filled in, and for each text that was typed onto the page."""
    form = page.formenv
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        field = raw.FPDFPage_GetAnnot(page, index)
        kind = raw.FPDFAnnot_GetSubtype(field)
        if kind == raw.FPDF_ANNOT_FREETEXT and (answer := _string(raw.FPDFAnnot_GetStringValue, field, b"Contents")):
            yield f"{label}: {answer}" if (label := _printed_label(printed, field)) else answer
        elif kind == raw.FPDF_ANNOT_WIDGET and form:
            answer = _string(raw.FPDFAnnot_GetFormFieldValue, form, field)
            is_box = raw.FPDFAnnot_GetFormFieldType(form, field) in _BOXES
            if answer and (not is_box or raw.FPDFAnnot_IsChecked(form, field)):
                label = (
                    _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, field)
                    or ("" if is_box else _printed_label(printed, field))  # A box's label may be on either side.
                    or _string(raw.FPDFAnnot_GetFormFieldName, form, field)
                )
                yield f"{label.rstrip(': ')}: {answer}"
        raw.FPDFPage_CloseAnnot(field)


def _printed_label(printed: pdfium.PdfTextPage, field: Any) -> str:
    """The nearest run of text to the left of a field."""
    raw.FPDFAnnot_GetRect(field, box := raw.FS_RECTF())
    runs = (printed.get_rect(index) for index in range(printed.count_rects()))
    beside = [
        (left, bottom, right, top)
        for left, bottom, right, top in runs
        if box.bottom <= (bottom + top) / 2 <= box.top and left < box.left < right + _LABEL_REACH
    ]
    if not beside:
        return ""
    left, bottom, _, top = max(beside)
    return str(printed.get_text_bounded(left, bottom, box.left, top)).strip(" :._\r\n")


def _string(getter: Callable[..., int], *arguments: Any) -> str:
    """Calls one of PDFium's getters twice: for the size of its text, and then for the text."""
    buffer = ctypes.create_string_buffer(size := getter(*arguments, None, 0))
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return buffer.raw.decode("utf-16-le", "replace").rstrip("\0").strip()

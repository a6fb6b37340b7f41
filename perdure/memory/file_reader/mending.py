"""Rewrites the XML of an Office file where anydoc would drop something without a word."""

import re
from xml.parsers import expat

_HIDDEN_IN_EXCEL = re.compile(r'(<(?:\w+:)?(?:sheet|row|col) [^<>]*?)\b(?:hidden|state)="\w+"')
_HIDDEN_IN_OPENDOCUMENT = re.compile(r' table:(?:visibility="\w+"|display="false")(?=[^<>]{0,500}>)')
_RAISED_DIGIT = re.compile(
    r'<w:(?:vertAlign w:val="superscript"|position w:val="[1-9]\d*") ?/>(?:<[^<>]*>){0,12}?<w:t(?: [^<>]*)?>(?=[-\d])'
)
_FORM_BOX = re.compile(r"<w:fldChar [^<>]*><w:ffData>(?:<[^<>]*>){0,12}?<w:checkBox>((?:<[^<>]*>){0,6}?)</w:checkBox>")
_RAISED_STYLE = re.compile(r'style:name="([^"]*)"[^<>]*><style:text-properties [^<>]*text-position="(?:super|[1-9])')
_SPAN_OF_DIGITS = re.compile(r'<text:span text:style-name="([^"]*)">(?=[-\d])')
_COMMENT_START = re.compile(r"<office:annotation[ >]")
_RAISED_IN_RTF = re.compile(rb"(?<!\\)\\(?:super|up[1-9]\d*+)(?:\s*+\\[a-z]++-?\d*+){0,20}+\s++(?=[-\d])")
_SYMBOL = re.compile(r"<w:sym ([^<>]*)/>")
_TICKS = {
    "Wingdings": {"FE": "☒", "FD": "☒", "78": "☒", "A8": "☐", "6F": "☐", "71": "☐", "FC": "✓", "FB": "✗"},
    "Wingdings 2": {"52": "☒", "53": "☒", "54": "☒", "A3": "☐", "2A": "☐", "50": "✓", "4F": "✗"},
}


def mended(name: str, content: bytes) -> bytes:
    """Raises an error for XML with a flaw, where anydoc would stop and keep only what came before."""
    if not (content and name.endswith(".xml") and name.startswith(("word/", "xl/", "ppt/", "content.xml"))):
        return content
    expat.ParserCreate().Parse(content, True)
    xml = content.decode(errors="surrogateescape")
    if name.startswith("word/"):
        xml = _RAISED_DIGIT.sub(r"\g<0>^", xml)  # Or ten to the sixth would read as 106.
        xml = _SYMBOL.sub(_symbol, _FORM_BOX.sub(_form_box, xml))
    elif name.startswith("xl/"):
        xml = _HIDDEN_IN_EXCEL.sub(r"\1", xml)
    else:
        raised = set(_RAISED_STYLE.findall(xml))
        xml = _SPAN_OF_DIGITS.sub(lambda span: span[0] + "^" if span[1] in raised else span[0], xml)
        xml = _HIDDEN_IN_OPENDOCUMENT.sub("", xml)
        xml = _COMMENT_START.sub(r" [Comment: \g<0>", xml).replace("</office:annotation>", "</office:annotation>] ")
    return xml.encode(errors="surrogateescape")


def mended_rtf(content: bytes) -> bytes:
    return _RAISED_IN_RTF.sub(rb"\g<0>^", content)


def _form_box(field: re.Match[str]) -> str:
    states = dict(re.findall(r'<w:(checked|default)(?: w:val="(\w+)")?', field[1]))
    is_ticked = states.get("checked", states.get("default", "0")) in ("", "1", "true", "on")
    return f"<w:t>{'☒' if is_ticked else '☐'}</w:t>{field[0]}"


def _symbol(symbol: re.Match[str]) -> str:
    given = dict(re.findall(r'w:(font|char)="([^"]*)"', symbol[1]))
    shown = _TICKS.get(given.get("font", ""), {}).get(given.get("char", "")[-2:].upper(), "[Symbol]")
    return f"<w:t>{shown}</w:t>"

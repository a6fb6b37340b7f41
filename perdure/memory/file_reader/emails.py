"""Reads an e-mail, with its attachments."""

from collections.abc import Callable, Iterator
from email import message_from_bytes, policy
from email.message import MIMEPart

from perdure.domain.errors import Invalid
from perdure.memory.file_reader import text
from perdure.memory.file_reader.formats import media_type_of, parsing

_HEADERS = ("From", "To", "Cc", "Date", "Subject")

# Mail programs name the first, and write the second.
_SUPERSETS = {"us-ascii": "utf-8", "iso-8859-1": "cp1252", "gb2312": "gb18030", "shift_jis": "cp932", "euc-kr": "cp949"}

ReadFile = Callable[[bytes, str], str]  # Is given a file and its media type.


def markdown_in(data: bytes, read_file: ReadFile) -> str:
    with parsing("The e-mail"):
        message = message_from_bytes(data.removeprefix(b"\xef\xbb\xbf").lstrip(), policy=policy.default)
        return "\n\n".join(filter(None, _message(message, read_file)))


def _message(message: MIMEPart, read_file: ReadFile) -> Iterator[str]:
    yield "\n".join(f"{name}: {value}" for name in _HEADERS for value in message.get_all(name, ()))
    yield from _part(message, read_file)


def _part(part: MIMEPart, read_file: ReadFile) -> Iterator[str]:
    kind, name = part.get_content_type(), part.get_filename()
    if kind == "message/rfc822":
        yield "# Attached e-mail"
        yield from _message(part.get_content(), read_file)
    elif kind == "multipart/alternative":  # The last is the fullest. The first may only say "view this in a browser".
        invitations = [each for each in part.iter_parts() if each.get_content_type() == "text/calendar"]
        bodies = (
            "\n\n".join(_part(each, read_file)) for each in reversed([*part.iter_parts()]) if each not in invitations
        )
        yield next(filter(str.strip, bodies), "")
        for each in invitations:
            yield from _part(each, read_file)
    elif part.is_multipart():
        for each in part.iter_parts():
            yield from _part(each, read_file)
    elif isinstance(content := part.get_payload(decode=True), bytes):
        if not name and kind in ("text/plain", "text/html"):
            as_text = text.markdown_of if kind == "text/html" else text.decoded
            yield as_text(content, _SUPERSETS.get(charset := part.get_content_charset(""), charset)).strip()
            return
        try:
            attached = read_file(content, media_type_of(content[:1024], [name or ""], kind))
            yield f"# Attachment: {name or kind}\n\n{attached or '[It has no text.]'}"
        except Invalid as refusal:
            yield f"[The attachment {name or kind} was not read. {str(refusal).partition('. ')[0].rstrip('.')}.]"

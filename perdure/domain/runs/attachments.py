"""Files that come with a message, or that a tool returns."""

import binascii
import mimetypes
from base64 import b64decode
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from perdure.domain.base import Record
from perdure.domain.errors import Invalid

MAX_FILES = 20
MAX_BYTES = 20 * 2**20  # Of all of a message's files together.
PDF = "application/pdf"
# With two likely slips, which then get an error. Anything with other fields is just data that speaks of a file.
_FIELDS = {"type", "name", "media_type", "data", "filename", "mime_type"}

MediaType = Annotated[str, Field(pattern=r"^[A-Za-z0-9.+_-]{1,127}/[A-Za-z0-9.+_-]{1,127}$")]


def _bare(media_type: Any) -> Any:
    """Browsers add a charset, and give an empty one for what they do not know."""
    return media_type.partition(";")[0].strip() or None if isinstance(media_type, str) else media_type


class SentFile(BaseModel, extra="forbid"):
    """A file as it travels."""

    name: str = Field(pattern=r"\S", max_length=512)
    media_type: Annotated[MediaType | None, BeforeValidator(_bare)] = Field(
        None, description="By default, as its content and name say."
    )
    data: str = Field(description="Base64.")

    @property
    def guessed_type(self) -> str:
        return self.media_type or mimetypes.guess_type(self.name)[0] or "application/octet-stream"


class FileLink(Record):
    """Where a stored file can be downloaded, with the same API key."""

    name: str
    media_type: str
    size: int
    url: str  # A path on the server.


def decoded(files: Sequence[SentFile]) -> list[bytes]:
    """Raises Invalid for files that are too many, too large, empty or not in base64."""
    if len(files) > MAX_FILES:
        raise Invalid(f"`files`: there are {len(files)}, and the limit for one message is {MAX_FILES}.")
    contents = [*map(_content, files)]
    if (size := sum(map(len, contents))) > MAX_BYTES:
        raise Invalid(f"`files`: they take {size:,} bytes, and the limit for one message is {MAX_BYTES:,}.")
    return contents


def _content(file: SentFile) -> bytes:
    text = file.data.partition(";base64,")[2] if file.data.startswith("data:") else file.data
    try:
        content = b64decode("".join(text.split()), validate=True)
    except (binascii.Error, ValueError):
        raise Invalid(f"`files`: the `data` of {file.name} is not base64.") from None
    if not content:
        raise Invalid(f"`files`: {file.name} is empty.")
    return content


def taken_out(returned: Any) -> tuple[Any, list[dict[str, Any]]]:
    """A tool's result with each file's name in its place, and the files."""
    files: list[dict[str, Any]] = []

    def named(item: Any) -> Any:
        if not isinstance(item, dict):
            return [*map(named, item)] if isinstance(item, list) else item
        if not (item.get("type") == "file" and isinstance(item.get("data"), str) and set(item) <= _FIELDS):
            return {name: named(value) for name, value in item.items()}
        files.append({name: value for name, value in item.items() if name != "type"})
        return item.get("name")

    return named(returned), files

"""Uploaded files, and their progress through ingestion."""

from datetime import datetime
from enum import StrEnum

from pydantic import Field

from perdure.domain.base import Record, now
from perdure.domain.ids import new_id


class FileStatus(StrEnum):
    """How far a file's ingestion has come."""

    PENDING = "pending"
    PARSING = "parsing"
    EMBEDDING = "embedding"
    COMPLETED = "completed"
    ERROR = "error"


class File(Record):
    """An uploaded file, less its content."""

    id: str = Field(default_factory=lambda: new_id("file"))
    folder_id: str
    name: str
    original_name: str
    media_type: str
    size: int
    status: FileStatus = FileStatus.PENDING
    error: str | None = None  # Why it failed or, while it is being embedded, why it waits.
    pages: int | None = None  # A PDF's own, or else pieces of about twenty thousand characters.
    pages_read: int = 0
    empty_pages: int = 0
    lines: int = 0
    chunks: int = 0
    chunks_embedded: int = 0
    created_at: datetime = Field(default_factory=now)
    updated_at: datetime = Field(default_factory=now)


class OpenFile(Record):
    """The lines of a file that an agent has in view, counted from 1."""

    file_id: str
    first_line: int = 1
    last_line: int | None = None
    opened_at: datetime = Field(default_factory=now)

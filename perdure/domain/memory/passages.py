"""Archival memory: archives, and the passages in them."""

from datetime import datetime
from enum import StrEnum

from pydantic import Field

from perdure.domain.base import Json, Record, now
from perdure.domain.ids import new_id

CHUNK_TOKENS = 300


class ArchiveKind(StrEnum):
    """Whether an archive holds notes or files."""

    ARCHIVE = "archive"  # Its passages are notes.
    FOLDER = "folder"  # Its passages are cut from files.

    @property
    def id_prefix(self) -> str:
        return "source" if self is ArchiveKind.FOLDER else "archive"

    @property
    def has_unique_names(self) -> bool:
        return self is ArchiveKind.FOLDER


class Archive(Record):
    """Passages that any number of agents can share."""

    id: str
    tenant_id: str
    kind: ArchiveKind
    name: str
    description: str | None = None
    instructions: str | None = None
    metadata: Json | None = None
    chunk_tokens: int = CHUNK_TOKENS
    created_with: str | None = None  # The agent that it was made for, if any.
    created_at: datetime = Field(default_factory=now)
    updated_at: datetime = Field(default_factory=now)


class Passage(Record):
    """A note, or a piece of a file, that an agent finds by searching."""

    id: str = Field(default_factory=lambda: new_id("passage"))
    archive_id: str
    text: str
    tags: list[str] = Field(default_factory=list)
    metadata: Json | None = None
    file_id: str | None = None
    line: int | None = None  # Where it starts in its file's text.
    created_at: datetime = Field(default_factory=now)

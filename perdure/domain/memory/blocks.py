"""Core memory: blocks, and the history of their values."""

from datetime import datetime

from pydantic import Field

from perdure.domain.base import Json, Record, now
from perdure.domain.ids import new_id

DEFAULT_BLOCK_LIMIT = 100_000
API_AUTHOR = "api"


class Block(Record):
    """A labelled text that is always in an agent's view."""

    id: str = Field(default_factory=lambda: new_id("block"))
    label: str
    value: str
    description: str | None = None
    limit: int = DEFAULT_BLOCK_LIMIT  # Characters.
    read_only: bool = False  # For agents. Read through an agent, it includes that agent's own restriction.
    tags: list[str] = Field(default_factory=list)
    metadata: Json | None = None
    version: int = 1


class Author(Record):
    """Who changed a block."""

    name: str = API_AUTHOR  # Or an agent's id.
    step_id: str | None = None


class Revision(Record):
    """A block as one change left it."""

    block_id: str
    version: int
    label: str
    value: str
    description: str | None
    limit: int
    read_only: bool
    author: str
    step_id: str | None
    created_at: datetime = Field(default_factory=now)

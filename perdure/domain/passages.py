from datetime import datetime

from pydantic import Field

from perdure.domain.base import Record, now
from perdure.domain.ids import new_id


class Archive(Record):
    id: str
    embedding_model: str
    embedding_width: int | None = None  # Known once the model has embedded something.


class Passage(Record):
    id: str = Field(default_factory=lambda: new_id("passage"))
    archive_id: str
    text: str
    tags: list[str] = Field(default_factory=list)
    created_at: datetime = Field(default_factory=now)

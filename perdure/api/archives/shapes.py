"""Archives, folders and their passages."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Literal

from fastapi import Path
from pydantic import BaseModel, Field

from perdure.api.server.model_shapes import EmbeddingConfig, EmbeddingConfigInput, Handle
from perdure.api.shapes import MAX_INT, MAX_PAGE, Document, Input, Moment, Name, PageQuery, Tags
from perdure.domain.base import Json, now
from perdure.domain.dates import in_zone
from perdure.domain.ids import id_pattern
from perdure.domain.memory.passages import CHUNK_TOKENS, Archive, Passage
from perdure.memory import archival
from perdure.memory.index import corpora
from perdure.memory.search.hybrid import MAX_QUERY_CHARS
from perdure.store.db.database import Connection

ArchiveId = Annotated[str, Path(pattern=id_pattern("archive"))]
FolderId = Annotated[str, Path(pattern=id_pattern("source"))]


class ChoosesEmbedding(Input):
    embedding: Handle | None = None
    embedding_config: EmbeddingConfigInput | None = None

    def embedding_handle(self) -> str | None:
        return self.embedding or (self.embedding_config.full_handle() if self.embedding_config else None)


class ArchiveUpdate(ChoosesEmbedding):
    name: Name | None = None
    description: str | None = Field(None, max_length=10_000)

    def changes(self) -> Json:
        return self.given("name", "description")


class ArchiveCreate(ArchiveUpdate):
    name: Name


class FolderUpdate(ArchiveUpdate):
    instructions: str | None = Field(None, max_length=10_000)
    metadata: Document | None = None

    def changes(self) -> Json:
        return self.given("name", "description", "instructions", "metadata")


class FolderCreate(FolderUpdate):
    name: Name
    embedding_chunk_size: int = Field(CHUNK_TOKENS, ge=20, le=2_000, description="In tokens, roughly.")

    def changes(self) -> Json:
        return {**super().changes(), "chunk_tokens": self.embedding_chunk_size}


class FolderQuery(PageQuery):
    name: str | None = None


class ArchiveQuery(FolderQuery):
    agent_id: str | None = None


class EmbeddingProgress(BaseModel):
    serving: str = Field(description="The model that searches use. After a change, the old one, until the new is done.")
    remaining: int = Field(description="How many passages the latest model has yet to embed.")


class ArchiveResponse(BaseModel):
    id: str
    name: str
    description: str | None
    instructions: str | None
    metadata: Json | None
    embedding_config: EmbeddingConfig
    embedding_progress: EmbeddingProgress
    created_at: datetime
    updated_at: datetime


async def show_archives(conn: Connection, found: Sequence[Archive]) -> list[ArchiveResponse]:
    spaces = await corpora.spaces_of(conn, [archive.id for archive in found])
    return [
        ArchiveResponse(
            **dict(archive),
            embedding_config=EmbeddingConfig.of(own[-1].model, own[-1].width),
            embedding_progress=EmbeddingProgress(serving=own[0].model, remaining=own[-1].backlog),
        )
        for archive in found
        if (own := spaces.get(archive.id))
    ]


class PassageCreate(Input):
    text: str
    tags: Tags = []
    metadata: Document | None = None
    created_at: Moment | None = None

    def passage(self, archive_id: str, timezone: str = "UTC") -> Passage:
        created_at = in_zone(self.created_at, timezone) if self.created_at else now()
        return Passage(archive_id=archive_id, created_at=created_at, **self.given("text", "tags", "metadata"))


class PassageBatch(Input):
    passages: list[PassageCreate] = Field(max_length=MAX_PAGE)


class SearchInput(Input):
    query: str = Field("", max_length=MAX_QUERY_CHARS)
    offset: int = Field(0, ge=0, le=MAX_INT, description="Ours. Results to skip.")


class TaggedSearchInput(SearchInput):
    tags: list[str] = []
    tag_match_mode: Literal["any", "all"] = "any"


class PassageResponse(BaseModel):
    id: str
    archive_id: str
    text: str
    tags: list[str]
    metadata: Json | None
    file_id: str | None
    created_at: datetime
    embedding: list[float] | None = Field(
        description="Of length 1, in half precision. Null until it has been embedded."
    )
    embedding_config: EmbeddingConfig


async def show_passages(conn: Connection, found: Sequence[Passage]) -> list[PassageResponse]:
    spaces = await corpora.spaces_of(conn, [*{passage.archive_id for passage in found}])
    vectors = await archival.embeddings(conn, [passage.id for passage in found])
    return [
        PassageResponse(
            **dict(p), embedding=vectors.get(p.id), embedding_config=EmbeddingConfig.of(own[0].model, own[0].width)
        )
        for p in found
        if (own := spaces.get(p.archive_id))
    ]

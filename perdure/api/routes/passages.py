from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from fastapi import Query
from pydantic import BaseModel, Field

from perdure.api import gate
from perdure.api.services import Caller
from perdure.api.wire.common import (
    MAX_INT,
    MAX_PAGE,
    AgentId,
    Input,
    LongPageQuery,
    Moment,
    PassageId,
    Tags,
    order_from,
)
from perdure.api.wire.models import EmbeddingConfig
from perdure.domain.agents import Agent
from perdure.domain.base import now
from perdure.domain.moments import in_zone
from perdure.domain.passages import Passage
from perdure.memory import archival, search
from perdure.store.database import Connection

routes = gate.router("passages")

_ARCHIVE = "/agents/{agent_id}/archival-memory"


class PassageCreate(Input):
    text: str
    tags: Tags = []
    created_at: Moment | None = None


class PassageQuery(LongPageQuery):
    search: str | None = Field(None, description="Part of the text.")
    ascending: bool = True


class SearchQuery(Input):
    query: str = Field(max_length=search.MAX_QUERY_CHARS)
    tags: list[str] = []
    tag_match_mode: Literal["any", "all"] = "any"
    top_k: int = Field(5, ge=1, le=MAX_PAGE)
    offset: int = Field(0, ge=0, le=MAX_INT, description="Results to skip.")
    start_datetime: Moment | None = None
    end_datetime: Moment | None = None


class PassageResponse(BaseModel):
    id: str
    archive_id: str
    text: str
    tags: list[str]
    created_at: datetime
    embedding: list[float] | None = Field(description="Null until it has been embedded.")
    embedding_config: EmbeddingConfig


class SearchResult(BaseModel):
    id: str
    content: str
    tags: list[str]
    timestamp: str


class SearchResponse(BaseModel):
    results: list[SearchResult]
    count: int


def _in_zone(moment: datetime | None, agent: Agent) -> datetime | None:
    return moment and in_zone(moment, agent.timezone)


async def _responses(conn: Connection, agent: Agent, found: Sequence[Passage]) -> list[PassageResponse]:
    config = EmbeddingConfig.of_archive(await archival.get_archive(conn, agent.archive_id))
    vectors = await archival.vectors(conn, [passage.id for passage in found])
    return [PassageResponse(**dict(p), embedding=vectors.get(p.id), embedding_config=config) for p in found]


@routes.post(_ARCHIVE)
async def create_passage(caller: Caller, agent_id: AgentId, body: PassageCreate) -> list[PassageResponse]:
    """The passage is stored even if the embedding model is down, and is embedded when it is back."""
    agent = await caller.agent(agent_id)
    created_at = _in_zone(body.created_at, agent) or now()
    passage = Passage(archive_id=agent.archive_id, text=body.text, tags=body.tags, created_at=created_at)
    async with caller.database.connection() as conn:
        await archival.add(conn, passage)
    await caller.services.runtime.indexer.catch_up(agent)
    async with caller.database.connection() as conn:
        return await _responses(conn, agent, [passage])


@routes.get(_ARCHIVE)
async def list_passages(
    caller: Caller, agent_id: AgentId, query: Annotated[PassageQuery, Query()]
) -> list[PassageResponse]:
    agent, page = await caller.agent(agent_id), query.page(order_from(query.ascending))
    async with caller.database.connection() as conn:
        return await _responses(conn, agent, await archival.page_of(conn, agent.archive_id, query.search, page))


@routes.get(_ARCHIVE + "/search")
async def search_passages(caller: Caller, agent_id: AgentId, query: Annotated[SearchQuery, Query()]) -> SearchResponse:
    agent = await caller.agent(agent_id)
    vector = await caller.services.runtime.indexer.catch_up(agent, query.query)
    since, until = _in_zone(query.start_datetime, agent), _in_zone(query.end_datetime, agent)
    wanted = search.Query(query.query, vector, since, until, query.top_k, query.offset)
    async with caller.database.connection() as conn:
        found = await archival.search(conn, agent.archive_id, wanted, query.tags, query.tag_match_mode == "all")
    zone = ZoneInfo(agent.timezone)
    results = [
        SearchResult(id=p.id, content=p.text, tags=p.tags, timestamp=p.created_at.astimezone(zone).isoformat())
        for p in found
    ]
    return SearchResponse(results=results, count=len(results))


@routes.delete(_ARCHIVE + "/{passage_id}")
async def delete_passage(caller: Caller, agent_id: AgentId, passage_id: PassageId) -> dict[str, str]:
    agent = await caller.agent(agent_id)
    async with caller.database.connection() as conn:
        await archival.remove(conn, agent.archive_id, passage_id)
    return {"message": f"Passage {passage_id} was deleted."}

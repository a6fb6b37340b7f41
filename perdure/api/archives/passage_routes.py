"""Archival memory, as one agent has it."""

from typing import Annotated
from zoneinfo import ZoneInfo

from fastapi import Query
from pydantic import BaseModel, Field

from perdure.api import routing
from perdure.api.archives.shapes import PassageCreate, PassageResponse, TaggedSearchInput, show_passages
from perdure.api.dependencies import Caller
from perdure.api.shapes import MAX_PAGE, AgentId, LongPageQuery, Moment, PassageId, order_from
from perdure.domain.dates import in_zone
from perdure.memory import archival, archives
from perdure.memory.erasure import erase
from perdure.memory.erasure.cascade import Erased
from perdure.memory.search import hybrid, queries

routes = routing.router("passages")
_ARCHIVE = "/agents/{agent_id}/archival-memory"


class PassageQuery(LongPageQuery):
    search: str | None = Field(None, description="Part of the text.")
    ascending: bool = True


class SearchQuery(TaggedSearchInput):
    top_k: int = Field(5, ge=1, le=MAX_PAGE)
    start_datetime: Moment | None = None
    end_datetime: Moment | None = None


class SearchResult(BaseModel):
    id: str
    content: str
    tags: list[str]
    timestamp: str


class SearchResponse(BaseModel):
    results: list[SearchResult]
    count: int


@routes.post(_ARCHIVE)
async def create_passage(caller: Caller, agent_id: AgentId, body: PassageCreate) -> list[PassageResponse]:
    """A duplicate gives the passage that is there. It is stored even if the embedding model is down."""
    agent = await caller.agent(agent_id)
    async with caller.database.transaction() as conn:
        archive_id = await archives.for_writing(conn, agent)
        stored = await archival.add(conn, archive_id, [body.passage(archive_id, agent.timezone)])
    await caller.services.runtime.indexer.embed_latest(archive_id, len(stored))
    async with caller.database.connection() as conn:
        return await show_passages(conn, stored)


@routes.get(_ARCHIVE)
async def list_passages(
    caller: Caller, agent_id: AgentId, query: Annotated[PassageQuery, Query()]
) -> list[PassageResponse]:
    agent, page = await caller.agent(agent_id), query.page(caller.tenant_id, order_from(query.ascending))
    async with caller.database.connection() as conn:
        return await show_passages(
            conn, await archival.page_of(conn, await archives.ids_of_agent(conn, agent), query.search, page)
        )


@routes.get(_ARCHIVE + "/search")
async def search_agent_passages(
    caller: Caller, agent_id: AgentId, query: Annotated[SearchQuery, Query()]
) -> SearchResponse:
    agent = await caller.agent(agent_id)
    since, until = (moment and in_zone(moment, agent.timezone) for moment in (query.start_datetime, query.end_datetime))
    wanted = hybrid.Query(query.query, since, until, query.top_k, query.offset, agent.timezone)
    async with caller.database.connection() as conn:
        archive_ids = await archives.ids_of_agent(conn, agent)
    found = await queries.find_passages(
        caller.services.runtime.indexer, archive_ids, wanted, query.tags, query.tag_match_mode == "all"
    )
    zone = ZoneInfo(agent.timezone)
    results = [
        SearchResult(id=p.id, content=p.text, tags=p.tags, timestamp=p.created_at.astimezone(zone).isoformat())
        for p, _ in found.scored
    ]
    return SearchResponse(results=results, count=len(results))


@routes.delete(_ARCHIVE + "/{passage_id}")
async def erase_passage(caller: Caller, agent_id: AgentId, passage_id: PassageId) -> Erased:
    """For good: from the archive, and from the search results and prompts of every agent that has it."""
    agent = await caller.agent(agent_id)
    async with caller.database.transaction() as conn:
        return await erase.erase_passage(
            conn, await archival.get(conn, await archives.ids_of_agent(conn, agent), passage_id)
        )

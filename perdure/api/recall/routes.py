"""Searching recall and archives, and bringing a past into recall."""

import asyncio
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from perdure.api import routing
from perdure.api.archives.shapes import PassageResponse, SearchInput, TaggedSearchInput, show_passages
from perdure.api.dependencies import Caller
from perdure.api.recall import transcripts
from perdure.api.recall.shapes import ImportRequest
from perdure.api.shapes import MAX_PAGE, AgentId, Moment
from perdure.domain.agents import Agent
from perdure.domain.dates import in_zone
from perdure.domain.errors import NotFound
from perdure.domain.memory.passages import ArchiveKind
from perdure.domain.runs.messages import Role
from perdure.memory import archives, recall
from perdure.memory.search import queries
from perdure.memory.search.excerpts import excerpt
from perdure.memory.search.hybrid import Mode, Query
from perdure.store.agents import agents

routes = routing.router("search")
EXCERPT_TOKENS = 200


class DatedSearch(SearchInput):
    agent_id: str | None = None
    limit: int = Field(50, ge=1, le=MAX_PAGE)
    start_date: Moment | None = None
    end_date: Moment | None = None

    def wanted(self, agent: Agent | None, mode: Mode = "hybrid") -> Query:
        zone = agent.timezone if agent else "UTC"
        since, until = (moment and in_zone(moment, zone) for moment in (self.start_date, self.end_date))
        return Query(self.query, since, until, self.limit, self.offset, zone, mode)


class MessageSearch(DatedSearch):
    conversation_id: str | None = None
    search_mode: Mode = "hybrid"


class PassageSearch(DatedSearch, TaggedSearchInput):
    archive_id: str | None = Field(None, description="Or a folder's id.")


class FoundMessage(BaseModel):
    message_type: Literal["user_message", "assistant_message", "system_message"]
    message_id: str
    agent_id: str
    conversation_id: str | None
    content: str
    excerpt: str = Field(description="Ours. Of a long message, the part that matched.")
    name: str | None = Field(description="Ours. The speaker.")
    created_at: datetime
    score: float


class FoundPassage(BaseModel):
    passage: PassageResponse
    score: float


@routes.post("/messages/search")
async def search_messages(caller: Caller, body: MessageSearch) -> list[FoundMessage]:
    """Best first, with the ranking that `conversation_search` has."""
    target = (
        await caller.conversation(body.conversation_id, body.agent_id)
        if body.conversation_id or body.agent_id
        else None
    )
    async with caller.database.connection() as conn:
        agent_ids = [target.agent.memory_id] if target else await agents.ids_of_tenant(conn, caller.tenant_id)
    found = await queries.find_messages(
        caller.services.runtime.indexer,
        agent_ids,
        body.wanted(target.agent if target else None, body.search_mode),
        conversation_id=target.conversation_id if target and body.conversation_id else None,
    )
    excerpts = await asyncio.to_thread(
        lambda: [excerpt(hit.message.spoken, body.query, EXCERPT_TOKENS) for hit, _ in found.scored]
    )
    return [
        FoundMessage(
            message_type="user_message"
            if m.voice is Role.USER
            else "assistant_message"
            if m.voice is Role.ASSISTANT
            else "system_message",
            message_id=m.id,
            agent_id=agent_id,
            conversation_id=None if conversation_id == agent_id else conversation_id,
            content=m.spoken,
            excerpt=shown,
            name=m.name,
            created_at=m.created_at,
            score=score,
        )
        for ((m, agent_id, conversation_id), score), shown in zip(found.scored, excerpts, strict=True)
    ]


@routes.post("/passages/search")
async def search_passages(caller: Caller, body: PassageSearch) -> list[FoundPassage]:
    """In one archive or folder, or in an agent's archives, or in all archives."""
    agent = await caller.agent(body.agent_id) if body.agent_id else None
    kind = (
        ArchiveKind.FOLDER if (body.archive_id or "").startswith(ArchiveKind.FOLDER.id_prefix) else ArchiveKind.ARCHIVE
    )
    async with caller.database.connection() as conn:
        attached = await archives.ids_of_agent(conn, agent, kind) if agent else None
        if not body.archive_id:
            archive_ids = await archives.ids_of_tenant(conn, caller.tenant_id) if attached is None else attached
        elif attached is None or body.archive_id in attached:
            archive_ids = [(await archives.get(conn, caller.tenant_id, kind, body.archive_id)).id]
        else:
            raise NotFound(f"{body.archive_id} is not attached to that agent.")
    found = await queries.find_passages(
        caller.services.runtime.indexer, archive_ids, body.wanted(agent), body.tags, body.tag_match_mode == "all"
    )
    scores = {passage.id: score for passage, score in found.scored}
    async with caller.database.connection() as conn:
        return [
            FoundPassage(passage=each, score=scores[each.id])
            for each in await show_passages(conn, [p for p, _ in found.scored])
        ]


@routes.post("/agents/{agent_id}/messages/import")
async def import_messages(caller: Caller, agent_id: AgentId, body: ImportRequest) -> dict[str, list[str]]:
    """Adds messages to recall, not to the window, and answers once they are searchable. It calls no chat model."""
    agent, indexer = await caller.agent(agent_id), caller.services.runtime.indexer
    new = await transcripts.messages_of(caller, agent, body, "import")
    if new:
        async with caller.database.transaction() as conn:
            await recall.shelve(conn, agent, recall.imports_id(agent.id), new)
        await indexer.index_all(agent.id)
        await indexer.embed_all(agent.id)
    return {"message_ids": [message.id for message in new]}

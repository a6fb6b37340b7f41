"""The tools that reach what is outside the context: recall and archival memory."""

from dataclasses import replace
from itertools import zip_longest
from typing import Annotated, Literal

from pydantic import Field

from perdure.domain.agents import AgentType
from perdure.domain.base import Json
from perdure.domain.errors import NotFound
from perdure.domain.memory.passages import Passage
from perdure.domain.runs.messages import Message, Role
from perdure.domain.tools.tools import ARCHIVAL_INSERT, CONVERSATION_SEARCH, Occasion, Trait
from perdure.llm import tokens
from perdure.memory import archival, archives
from perdure.memory.context import rendering
from perdure.memory.search import queries
from perdure.memory.search.hybrid import Query
from perdure.store.runs import messages
from perdure.tools.builtin.base import Edit, EditScope, Lookup, LookupScope
from perdure.tools.builtin.result_pages import NOTE_TOKENS, Count, Offset, after_earlier_pages, page, query_of
from perdure.tools.results import Result


class ConversationSearch(Lookup):
    """Search all past messages. Use it when asked about something that was said before and is not in view."""

    name = CONVERSATION_SEARCH
    default_for = (AgentType.LETTA_V1, AgentType.MEMGPT_V2, AgentType.MEMGPT, AgentType.SLEEPTIME)
    occasion = Occasion(
        when="The user asks about their past or their things, and the blocks do not say",
        examples={
            "Which film did we talk about?": {"query": "film"},
            "How much did I say my rent was?": {"query": "rent"},
        },
    )
    advanced_arguments = ("queries", "roles", "limit", "start_date", "end_date", "message_id", "around", "offset")

    query: str = Field("", description="Key words, or a question.")
    queries: list[str] = Field(default_factory=list, max_length=5, description="More, if the answer has several parts.")
    roles: list[Literal["user", "assistant", "system", "agent", "tool"]] = Field(default_factory=list)
    limit: Count = 5
    start_date: str = Field("", description="YYYY-MM-DD or ISO time. Both ends are inclusive.")
    end_date: str = ""
    message_id: str = Field("", description="Read this message instead of searching.")
    around: int = Field(0, ge=0, le=10, description="With message_id: neighbours to show on each side.")
    offset: Offset = Field(0, description="Results to skip; with message_id, characters.")

    async def find(self, scope: LookupScope) -> Result:
        if self.message_id:
            return await (self._read_around(scope) if self.around else self._read(scope))
        texts = [*dict.fromkeys(filter(None, [self.query, *self.queries]))] or [""]
        query = query_of(scope, " ".join(texts), self.limit, self.offset, self.start_date, self.end_date)
        query = await after_earlier_pages(scope, self, query)
        roles, end = [Role(role) for role in self.roles], query.offset + query.limit
        found = [
            await queries.find_messages(
                scope.indexer,
                [scope.agent.memory_id],
                replace(query, text=text, offset=0, limit=end),
                roles=roles,
                asking_run_id=scope.run_id,
                audience=scope.audience,
            )
            for text in texts
        ]
        # Each query's best comes before any one's second, so that no part of the answer crowds out another.
        ranks = zip_longest(*([recalled.message for recalled, _ in each.scored] for each in found))
        merged = {message.id: message for rank in ranks for message in rank if message}
        hits = [_hit(message, query.timezone) for message in [*merged.values()][query.offset : end]]
        return page(hits, query, scope.result_tokens, words_only=any(each.words_only for each in found))

    async def _message(self, scope: LookupScope) -> Message:
        async with scope.database.connection() as conn:
            try:
                message = await messages.get(conn, scope.agent.id, self.message_id)
            except NotFound:
                message = await messages.get(conn, scope.agent.memory_id, self.message_id)
        if message.replaced_at:
            raise NotFound(f"Message {message.id} was not found.")
        return message

    async def _read_around(self, scope: LookupScope) -> Result:
        message = await self._message(scope)
        await scope.indexer.index_all(scope.agent.memory_id)
        async with scope.database.connection() as conn:
            near = await queries.neighbours(conn, message.id, self.around, scope.audience)
        hits = [_hit(each, scope.agent.timezone) for each in near[self.offset :]]
        return page(hits, Query(self.query, limit=len(hits) + 1, offset=self.offset), scope.result_tokens)

    async def _read(self, scope: LookupScope) -> Result:
        message = await self._message(scope)
        text = tokens.head(message.written[self.offset :], max(scope.result_tokens - NOTE_TOKENS, 20))
        end = self.offset + len(text)
        rest = len(message.written) - end
        note = f"[{rest} more characters, from offset={end}]" if rest > 0 else "[End of message]"
        return Result(f"{text}\n{note}", cites=[message.id])


def _hit(message: Message, timezone: str) -> tuple[str, Json]:
    time = rendering.local_time(message.created_at, timezone)
    shown = {"time": time, "role": message.voice, "name": message.name, "text": message.spoken}
    return message.id, {**shown, "message_id": message.id}


class ArchivalMemoryInsert(Edit):
    """Store a self-contained note in archival memory, which is unlimited but out of view until searched."""

    name = ARCHIVAL_INSERT
    traits = (Trait.WRITES_MEMORY, Trait.SAVES, Trait.QUOTES_MEMORY)
    default_for = (AgentType.SLEEPTIME,)
    advanced_arguments = ("tags",)

    content: str
    tags: list[Annotated[str, Field(max_length=256)]] = Field(default_factory=list, max_length=100)

    async def apply(self, scope: EditScope) -> Result:
        passage = Passage(
            archive_id=await archives.for_writing(scope.conn, scope.agent), text=self.content, tags=self.tags
        )
        (stored,) = await archival.add(scope.conn, passage.archive_id, [passage])
        said = "Stored in archival memory." if stored.id == passage.id else "That is already in archival memory."
        return Result(said, cites=[stored.id])


class ArchivalMemorySearch(Lookup):
    """Search the notes in archival memory. Use it for knowledge that is not in view."""

    name = "archival_memory_search"
    default_with_sleeptime = True
    occasion = Occasion(
        when="You need something that is in your archival notes",
        examples={"What do your notes say about the ferry?": {"query": "ferry"}},
    )
    advanced_arguments = ("tags", "tag_match_mode", "top_k", "start_datetime", "end_datetime", "offset")

    query: str
    tags: list[str] = Field(default_factory=list)
    tag_match_mode: Literal["any", "all"] = "any"
    top_k: Count = 5
    start_datetime: str = Field("", description="YYYY-MM-DD or ISO time. Both ends are inclusive.")
    end_datetime: str = ""
    offset: Offset = Field(0, description="Results to skip.")

    async def find(self, scope: LookupScope) -> Result:
        query = query_of(scope, self.query, self.top_k, self.offset, self.start_datetime, self.end_datetime)
        query = await after_earlier_pages(scope, self, query)
        async with scope.database.connection() as conn:
            archive_ids = await archives.ids_of_agent(conn, scope.agent)
        found = await queries.find_passages(scope.indexer, archive_ids, query, self.tags, self.tag_match_mode == "all")
        hits = [
            (p.id, {"time": rendering.local_time(p.created_at, query.timezone), "tags": p.tags, "text": p.text})
            for p, _ in found.scored
        ]
        return page(hits, query, scope.result_tokens, words_only=found.words_only)

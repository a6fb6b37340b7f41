"""The tools that reach what is outside the context: recall and archival memory."""

from collections.abc import Sequence
from datetime import time
from typing import Annotated, Literal

from pydantic import Field

from perdure.domain.base import Json
from perdure.domain.messages import Role
from perdure.domain.moments import parse_moment
from perdure.domain.passages import Passage
from perdure.domain.text import to_json_text
from perdure.llm import tokens
from perdure.memory import archival, recall, window
from perdure.memory.search import Query
from perdure.store import messages
from perdure.tools.builtin import Edit, EditScope, Lookup, LookupScope

MAX_RESULTS = 50
_NOTE_TOKENS = 50
_LEAST_HIT_TOKENS = 120

Count = Annotated[int, Field(ge=1)]
Offset = Annotated[int, Field(ge=0, le=10**8)]


class ConversationSearch(Lookup):
    """Search all past messages by words and meaning, or read on in a clipped one."""

    name = "conversation_search"

    query: str = ""
    roles: list[Literal["user", "assistant", "system", "agent", "tool"]] = Field(default_factory=list)
    limit: Count = 5
    start_date: str = Field("", description="YYYY-MM-DD or ISO time. Both ends are inclusive.")
    end_date: str = ""
    message_id: str = Field("", description="Read this message instead of searching.")
    offset: Offset = Field(0, description="Results to skip; with message_id, characters.")

    async def find(self, scope: LookupScope) -> str:
        if self.message_id:
            return await self._read(scope)
        query = await _query(scope, self.query, self.start_date, self.end_date, self.limit, self.offset)
        async with scope.database.connection() as conn:
            found = await recall.search(conn, scope.agent.id, query, [Role(role) for role in self.roles], scope.run_id)
        zone = scope.agent.timezone
        hits = [
            {
                "time": window.local_time(m.created_at, zone),
                "role": m.role,
                "name": m.name,
                "text": m.spoken,
                "message_id": m.id,
            }
            for m in found
        ]
        return _page(hits, query, scope.result_tokens)

    async def _read(self, scope: LookupScope) -> str:
        async with scope.database.connection() as conn:
            message = await messages.get(conn, scope.agent.id, self.message_id)
        text = tokens.head(message.written[self.offset :], max(scope.result_tokens - _NOTE_TOKENS, 20))
        end = self.offset + len(text)
        rest = len(message.written) - end
        return f"{text}\n[{rest} more characters, from offset={end}]" if rest > 0 else f"{text}\n[End of message]"


class ArchivalMemoryInsert(Edit):
    """Store a self-contained note in archival memory, which is unlimited but out of view until searched."""

    name = "archival_memory_insert"

    content: str
    tags: list[Annotated[str, Field(max_length=256)]] = Field(default_factory=list, max_length=100)

    async def apply(self, scope: EditScope) -> str:
        passage = Passage(archive_id=scope.agent.archive_id, text=self.content, tags=list(dict.fromkeys(self.tags)))
        await archival.add(scope.conn, passage)
        return "Stored in archival memory."


class ArchivalMemorySearch(Lookup):
    """Search archival memory by words and meaning."""

    name = "archival_memory_search"

    query: str
    tags: list[str] = Field(default_factory=list)
    tag_match_mode: Literal["any", "all"] = "any"
    top_k: Count = 5
    start_datetime: str = Field("", description="YYYY-MM-DD or ISO time. Both ends are inclusive.")
    end_datetime: str = ""
    offset: Offset = Field(0, description="Results to skip.")

    async def find(self, scope: LookupScope) -> str:
        query = await _query(scope, self.query, self.start_datetime, self.end_datetime, self.top_k, self.offset)
        async with scope.database.connection() as conn:
            found = await archival.search(conn, scope.agent.archive_id, query, self.tags, self.tag_match_mode == "all")
        hits = [
            {"time": window.local_time(p.created_at, scope.agent.timezone), "tags": p.tags, "text": p.text}
            for p in found
        ]
        return _page(hits, query, scope.result_tokens)


async def _query(scope: LookupScope, text: str, start: str, end: str, limit: int, offset: int) -> Query:
    since, until = parse_moment(start, scope.agent.timezone), parse_moment(end, scope.agent.timezone, time.max)
    vector = await scope.indexer.catch_up(scope.agent, text)
    # One more than is shown, to know whether there is a next page.
    return Query(text, vector, since, until, min(limit, MAX_RESULTS) + 1, offset)


def _page(hits: Sequence[Json], query: Query, room: int) -> str:
    """One JSON object a line, as many as fit. Asking for fewer results shows more of each."""
    wanted = hits[: query.limit - 1]
    room -= _NOTE_TOKENS
    share = max(room // max(len(wanted), 1) - _NOTE_TOKENS, _LEAST_HIT_TOKENS)
    lines: list[str] = []
    for hit in wanted:
        text = tokens.head(hit["text"], share)
        shown = {**hit, "text": text, "clipped": True} if text != hit["text"] else {**hit, "message_id": None}
        line = to_json_text({key: value for key, value in shown.items() if value})
        room -= tokens.count(line)
        if lines and room < 0:
            break
        lines.append(line)
    notes = [] if lines else ["Nothing was found."]
    if len(hits) > len(lines):
        notes.append(f"More results: offset={query.offset + len(lines)}.")
    if query.text.strip() and query.vector is None:
        notes.append("Only words were matched: search by meaning is not available right now.")
    return "\n".join([*lines, *notes])

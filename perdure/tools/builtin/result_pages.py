"""A page of search results: one JSON object a line, as many as fit."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import time
from typing import Annotated

from pydantic import Field

from perdure.domain.base import Json
from perdure.domain.dates import parse_moment
from perdure.domain.errors import Refusal
from perdure.domain.runs.messages import Role
from perdure.domain.text import to_json_text
from perdure.llm import tokens
from perdure.memory.search.excerpts import excerpt
from perdure.memory.search.hybrid import Query
from perdure.store.runs import conversations, messages
from perdure.tools.builtin.base import Builtin, LookupScope
from perdure.tools.results import Result

MAX_RESULTS = 50
NOTE_TOKENS = 50
_LEAST_HIT_TOKENS = 120
_RECENT_MESSAGES = 200
_OF_A_PAGE = {"offset", "limit", "top_k"}

Count = Annotated[int, Field(ge=1)]
Offset = Annotated[int, Field(ge=0, le=10**8)]


def query_of(scope: LookupScope, text: str, limit: int, offset: int, start: str = "", end: str = "") -> Query:
    zone = scope.agent.timezone
    # One more than is shown, to know whether there is a next page.
    return Query(
        text,
        parse_moment(start, zone),
        parse_moment(end, zone, time.max),
        min(limit, MAX_RESULTS) + 1,
        offset,
        zone,
        run_id=scope.run_id,
    )


async def after_earlier_pages(scope: LookupScope, search: Builtin, query: Query) -> Query:
    """Leaves out what a search's earlier pages have shown, since new messages may have shifted its ranks."""
    if not (query.offset and scope.conversation_id):
        return query
    async with scope.database.connection() as conn:
        recent = await messages.latest(conn, await conversations.get(conn, scope.conversation_id), _RECENT_MESSAGES)
    cited = {(each.step_id, each.call_index): each.cites for each in recent if each.role is Role.TOOL}
    calls = [(call, cited.get((each.step_id, index))) for each in recent for index, call in enumerate(each.calls)]
    shown = set[str]()
    for call, hits in reversed(calls):
        if call.name != search.name or not hits:
            continue
        with suppress(Refusal):
            earlier = search.parse(call.parsed()).model_dump()
            is_the_same = all(earlier[name] == value for name, value in search.model_dump(exclude=_OF_A_PAGE).items())
            if is_the_same and earlier["offset"] < query.offset:
                shown.update(hits)
                if not earlier["offset"]:
                    break
    return replace(query, but_for=frozenset(shown), offset=max(query.offset - len(shown), 0))


def page(hits: Sequence[tuple[str, Json]], query: Query, room: int, *, words_only: bool = False) -> Result:
    """Each hit is an id, and what to show. Asking for fewer shows more of each."""
    wanted = hits[: query.limit - 1]
    room -= NOTE_TOKENS
    share = max(room // max(len(wanted), 1) - NOTE_TOKENS, _LEAST_HIT_TOKENS)
    lines: list[str] = []
    for _, hit in wanted:
        text = excerpt(hit["text"], query.text, share)
        shown = {**hit, "text": text, "clipped": True} if text != hit["text"] else hit
        line = to_json_text({key: value for key, value in shown.items() if value})
        room -= tokens.count(line)
        if lines and room < 0:
            break
        lines.append(line)
    notes = [] if lines else ["Nothing was found."]
    if len(hits) > len(lines):
        notes.append(f"More results: offset={query.offset + len(query.but_for) + len(lines)}.")
    if words_only:
        notes.append("Only words were matched: search by meaning is not available right now.")
    return Result("\n".join([*lines, *notes]), cites=[item_id for item_id, _ in wanted[: len(lines)]])

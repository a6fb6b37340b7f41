"""A page of search results: one JSON object a line, as many as fit."""

from collections.abc import Sequence
from datetime import time
from typing import Annotated

from pydantic import Field

from perdure.domain.base import Json
from perdure.domain.dates import parse_moment
from perdure.domain.text import to_json_text
from perdure.llm import tokens
from perdure.memory.search.excerpts import excerpt
from perdure.memory.search.hybrid import Query
from perdure.tools.builtin.base import LookupScope
from perdure.tools.results import Result

MAX_RESULTS = 50
NOTE_TOKENS = 50
_LEAST_HIT_TOKENS = 120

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


def page(hits: Sequence[tuple[str, Json]], query: Query, room: int, *, words_only: bool = False) -> Result:
    """Each hit is an id, and what to show. Asking for fewer shows more of each."""
    wanted = hits[: query.limit - 1]
    room -= NOTE_TOKENS
    share = max(room // max(len(wanted), 1) - NOTE_TOKENS, _LEAST_HIT_TOKENS)
    lines: list[str] = []
    for _, hit in wanted:
        text = excerpt(hit["text"], query.text, share)
        shown = {**hit, "text": text, "clipped": True} if text != hit["text"] else {**hit, "message_id": None}
        line = to_json_text({key: value for key, value in shown.items() if value})
        room -= tokens.count(line)
        if lines and room < 0:
            break
        lines.append(line)
    notes = [] if lines else ["Nothing was found."]
    if len(hits) > len(lines):
        notes.append(f"More results: offset={query.offset + len(lines)}.")
    if words_only:
        notes.append("Only words were matched: search by meaning is not available right now.")
    return Result("\n".join([*lines, *notes]), cites=[item_id for item_id, _ in wanted[: len(lines)]])

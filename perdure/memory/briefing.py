"""What an agent remembers about a question, as text for another framework's prompt. It calls no chat model."""

import asyncio
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import chain, zip_longest
from typing import Literal

from pydantic import Field

from perdure.domain.agents import Agent
from perdure.domain.base import Record, given, now
from perdure.domain.memory.blocks import Block
from perdure.domain.memory.facts import Fact
from perdure.domain.memory.passages import ArchiveKind, Passage
from perdure.domain.paging import Page
from perdure.domain.runs.messages import Message
from perdure.domain.text import to_json_text
from perdure.llm import tokens
from perdure.memory import archives, blocks, facts
from perdure.memory.context import markup, rendering
from perdure.memory.index.terms import terms_of
from perdure.memory.search import queries
from perdure.memory.search.excerpts import excerpt
from perdure.memory.search.hybrid import Query
from perdure.memory.search.indexer import Indexer
from perdure.memory.search.queries import Recalled, Results

_BLOCKS_SHARE, _FACTS_SHARE = 0.5, 0.4  # Each of what is left.
_MOST_FACTS, _MOST_HITS = 200, 100
_LEAST_TOKENS = 20  # Less of a text than this says nothing.
_TAGS = {"fact": "current_facts", "message": "transcript", "passage": "external_memory"}


class Item(Record):
    """One thing that a briefing holds."""

    kind: Literal["block", "fact", "message", "passage"]
    id: str
    text: str  # As much of it as is shown.
    score: float | None  # Comparable within a kind. A block has none, since it is shown whatever is asked.
    source: str | None  # A block's label, a fact's message, a message's conversation, or a passage's archive.
    created_at: datetime | None = None
    line: str = Field("", exclude=True)  # As the text shows it.
    position: int = Field(0, exclude=True)  # A transcript's messages can share one time.


class Briefing(Record):
    """A text within a budget of tokens, and what it is made of."""

    text: str
    items: list[Item]
    tokens: int


async def briefing(indexer: Indexer, agent: Agent, question: str, budget: int) -> Briefing:
    """Blocks come first, then the facts that hold, and then the best messages and passages with the rest."""
    async with indexer.database.connection() as conn:
        attached = [block for block in await blocks.of_agent(conn, agent.id) if block.value.strip()]
        matching = await facts.search(conn, agent.memory_id, question, now(), _MOST_FACTS, 0)
        latest = await facts.page_of(conn, agent.memory_id, now(), Page(_MOST_FACTS, ascending=False))
        archive_ids = [each for kind in ArchiveKind for each in await archives.ids_of_agent(conn, agent, kind)]
    query = Query(question, limit=min(budget // 40 + 5, _MOST_HITS), timezone=agent.timezone)
    said = await queries.find_messages(indexer, [agent.memory_id], query)
    noted = await queries.find_passages(indexer, archive_ids, query)

    def compose() -> Briefing:
        chosen = _fitting(_block_items(attached, question, int(budget * _BLOCKS_SHARE)), budget)
        held = _fact_items({fact.id: fact for fact in (*matching, *latest)}.values(), question, agent.timezone)
        chosen += _fitting(held, int((budget - tokens.count(_text(chosen))) * _FACTS_SHARE))
        room = budget - tokens.count(_text(chosen))
        chosen += _fitting(_hit_items(said, noted, question, agent.timezone, max(room // 8, _LEAST_TOKENS * 2)), room)
        while tokens.count(text := _text(chosen)) > budget:  # Texts that are joined can count a little more.
            chosen.pop()
        return Briefing(text=text, items=chosen, tokens=tokens.count(text))

    return await asyncio.to_thread(compose)


def _block_items(attached: list[Block], question: str, room: int) -> Iterator[Item]:
    """Short blocks whole, and long ones with an equal share of the rest."""
    shown = {}
    for left, block in zip(
        range(len(attached), 0, -1), sorted(attached, key=lambda each: len(each.value)), strict=True
    ):
        frame = tokens.count(markup.element("memory_block", "", label=block.label))
        if text := excerpt(block.value, question, room // left - frame):
            shown[block.id] = text
            room -= tokens.count(text) + frame
    for block in (each for each in attached if each.id in shown):
        line = markup.element("memory_block", shown[block.id], label=block.label)
        yield Item(kind="block", id=block.id, text=shown[block.id], score=None, source=block.label, line=line)


def _fact_items(held: Iterable[Fact], question: str, timezone: str) -> Iterator[Item]:
    """Each is scored by the share of the question's terms that it has."""
    asked = terms_of(question).keys()
    for fact in held:
        text = f"{fact.subject} {fact.predicate} {fact.object}"
        score = len(asked & terms_of(text).keys()) / max(len(asked), 1)
        yield Item(
            kind="fact",
            id=fact.id,
            text=text,
            score=score,
            source=fact.message_id,
            created_at=fact.valid_from,
            line=facts.line(fact, timezone),
        )


def _hit_items(
    said: Results[Recalled], noted: Results[Passage], question: str, timezone: str, most: int
) -> Iterator[Item]:
    """Messages and passages in turn, each kind best first, since their scores are not on one scale."""

    def item(
        kind: Literal["message", "passage"],
        hit: Message | Passage,
        whole: str,
        score: float,
        source: str,
        **by: str | None,
    ) -> Item:
        text = excerpt(whole, question, most)
        line = to_json_text(given(time=rendering.local_time(hit.created_at, timezone), **by, text=text))
        found = Item(kind=kind, id=hit.id, text=text, score=score, source=source, created_at=hit.created_at, line=line)
        return found.but(position=hit.position) if isinstance(hit, Message) else found

    of_messages = (
        item("message", m, m.spoken, score, where, role=m.voice, name=m.name) for (m, _, where), score in said.scored
    )
    of_passages = (item("passage", p, p.text, score, p.archive_id) for p, score in noted.scored)
    return filter(None, chain.from_iterable(zip_longest(of_messages, of_passages)))


def _fitting(items: Iterable[Item], room: int) -> list[Item]:
    """As many as fit, in their order."""
    chosen, opened = [], {"block"}
    for item in items:
        frame = 0 if item.kind in opened else tokens.count(markup.element(_TAGS[item.kind], "")) + 1
        if (size := tokens.count(item.line) + 1 + frame) <= room:
            chosen.append(item)
            opened.add(item.kind)
            room -= size
        elif room < _LEAST_TOKENS:
            break
    return chosen


def _text(items: list[Item]) -> str:
    """Within a kind, oldest first, so that what has changed reads in its order."""
    sections = [item.line for item in items if item.kind == "block"]
    in_order = sorted(items, key=lambda item: (item.created_at or now(), item.position))
    for kind, tag in _TAGS.items():
        if lines := [item.line for item in in_order if item.kind == kind]:
            sections.append(markup.element(tag, "\n".join(lines)))
    return "\n".join(sections)

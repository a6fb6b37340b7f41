"""Searching recall and archives, with the filters that each has."""

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from sqlalchemy import select

from perdure.domain.memory.passages import Passage
from perdure.domain.runs.messages import Message, Role
from perdure.domain.runs.requesters import Audience
from perdure.memory import recall
from perdure.memory.archival import PASSAGES
from perdure.memory.search import second_look
from perdure.memory.search.hybrid import Query, search
from perdure.memory.search.indexer import Indexer
from perdure.memory.search.second_look import MESSAGES_READ
from perdure.store.db.database import Connection, load
from perdure.store.db.paging import Condition, tagged
from perdure.store.db.schema import entries, messages, passages
from perdure.store.runs.messages import MESSAGES

T = TypeVar("T")


class Recalled(NamedTuple):
    """A message that a search found."""

    message: Message
    agent_id: str
    conversation_id: str


@dataclass(frozen=True)
class Results(Generic[T]):
    """One page of what a search found."""

    scored: list[tuple[T, float]]
    words_only: bool


async def find_messages(
    indexer: Indexer,
    agent_ids: Sequence[str],
    query: Query,
    *,
    roles: Collection[Role] = (),
    conversation_id: str | None = None,
    asking_run_id: str | None = None,
    audience: Audience = Audience.INTERNAL,
) -> Results[Recalled]:
    """Leaves out the asking run's own input, which would match best and tell the agent nothing.

    A customer's turn finds no internal ones, since the model might repeat what it finds.
    """
    await (indexer.index_all(agent_ids[0]) if len(agent_ids) == 1 else indexer.index_some())
    keys = [*agent_ids, *(map(recall.tools_key, agent_ids) if Role.TOOL in roles else ())]
    conditions: list[Condition] = [entries.c.role.in_(roles)] if roles else []
    conditions += [entries.c.conversation_id == conversation_id] if conversation_id else []
    if audience is Audience.CUSTOMER:
        conditions.append(entries.c.audience.is_distinct_from(Audience.INTERNAL))
    async with indexer.database.connection() as conn:
        own_input = select(messages.c.id).filter_by(run_id=asking_run_id, role=Role.USER)
        but_for = set(await conn.scalars(own_input)) if asking_run_id else set()
    end = query.offset + query.limit
    found = await search(indexer, keys, replace(query, offset=0, limit=max(end, MESSAGES_READ)), conditions, but_for)
    ranked = [*found.scores]
    # Every page reads the same messages, so that pages neither overlap nor leave one out.
    read = ranked[:MESSAGES_READ] if found.question and query.offset < MESSAGES_READ else []
    async with indexer.database.connection() as conn:
        wanted = MESSAGES.where(messages.c.id.in_({*read, *ranked[query.offset : end]}))
        rows = await conn.execute(wanted.add_columns(messages.c.agent_id, messages.c.conversation_id))
    by_id = {row.id: Recalled(load(Message, row), row.agent_id, row.conversation_id) for row in rows}
    scores = dict(found.scores)
    if found.question:
        said = [by_id[each].message for each in read if each in by_id]
        texts, speakers = [message.spoken for message in said], {message.name for message in said if message.name}
        corrections = await asyncio.to_thread(second_look.corrections, texts, found.question, speakers)
        for message, correction in zip(said, corrections, strict=True):
            scores[message.id] += correction
        ranked[: len(read)] = sorted(read, key=lambda each: -scores[each])
    page = ranked[query.offset : end]
    return Results([(by_id[each], scores[each]) for each in page if each in by_id], found.words_only)


async def neighbours(conn: Connection, message_id: str, count: int, audience: Audience) -> list[Message]:
    """A message with those on each side of it in its conversation, as far as a search could find them."""
    place = select(messages.c.conversation_id, messages.c.position).filter_by(id=message_id)
    conversation_id, position = (await conn.execute(place)).one()
    is_found = select(entries.c.number).where(entries.c.message_id == messages.c.id, entries.c.role != Role.TOOL)
    if audience is Audience.CUSTOMER:
        is_found = is_found.where(entries.c.audience.is_distinct_from(Audience.INTERNAL))
    near = MESSAGES.where(messages.c.conversation_id == conversation_id, is_found.exists())
    before = near.where(messages.c.position < position).order_by(messages.c.position.desc()).limit(count)
    after = near.where(messages.c.position >= position).order_by(messages.c.position).limit(count + 1)
    rows = [*reversed((await conn.execute(before)).all()), *await conn.execute(after)]
    return [load(Message, row) for row in rows]


async def find_passages(
    indexer: Indexer, archive_ids: Sequence[str], query: Query, tags: Sequence[str] = (), match_all: bool = False
) -> Results[Passage]:
    with_tags = select(passages.c.id).where(
        passages.c.archive_id.in_(archive_ids), tagged(passages.c.tags, list(tags), match_all)
    )
    found = await search(indexer, archive_ids, query, [entries.c.passage_id.in_(with_tags)] if tags else [])
    async with indexer.database.connection() as conn:
        by_id = {
            row.id: load(Passage, row) for row in await conn.execute(PASSAGES.where(passages.c.id.in_(found.scores)))
        }
    return Results([(by_id[each], score) for each, score in found.scores.items() if each in by_id], found.words_only)

"""The search index. A corpus is one agent's recall or one archive, with its entries numbered as they came.

Each entry has postings, for words, and a vector in each of the corpus's spaces, for meaning. A corpus has a second
space while it is being embedded with another model, and the older one serves until that is done.

Postings are a table of ours, and not Postgres's full-text search: BM25 needs each agent's own term frequencies, and a
B-tree can stop after a term's newest 3,000, where GIN must collect every match.
"""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import ARRAY, Integer, Text, any_, cast, delete, func, insert, literal, select, text, true, update
from sqlalchemy.dialects.postgresql import insert as upsert

from perdure.domain.base import Record
from perdure.domain.errors import NotFound
from perdure.memory.index.terms import other_forms, terms_of
from perdure.store.db.database import Connection, columns, load
from perdure.store.db.schema import corpora, entries, postings, spaces

SEARCHED_CHARS = 100_000
MAX_SPEAKERS = 200
_REFRESHED_AT_ONCE = 200


class Corpus(Record):
    """The texts that are searched together: an agent's recall, or one archive."""

    id: int
    key: str
    size: int  # How many entries it has ever had.
    total_length: int
    speakers: list[str]
    agent_id: str | None

    @property
    def is_recall(self) -> bool:
        return self.key == self.agent_id


class Space(Record):
    """A corpus's vectors under one embedding model."""

    id: int
    corpus_id: int
    model: str
    width: int | None  # Known once the model has embedded something.
    embedded_until: int
    size: int
    indexed: bool

    @property
    def backlog(self) -> int:
        return self.size - self.embedded_until


@dataclass(frozen=True)
class Document:
    """A text to add to a corpus."""

    text: str
    created_at: datetime
    passage_id: str | None = None
    message_id: str | None = None
    conversation_id: str | None = None
    session: int | None = None  # The same for messages that follow each other closely.
    role: str | None = None
    speaker: str | None = None
    audience: str | None = None


SPACES = select(*columns(spaces, Space)).order_by(spaces.c.id)
_CORPORA = select(*columns(corpora, Corpus))


async def create(conn: Connection, key: str, model: str | None, **owner: str) -> None:
    """Makes a corpus. Without a model, it is searched by words alone."""
    corpus_id = await conn.scalar(insert(corpora).values(key=key, **owner).returning(corpora.c.id))
    if model:
        await conn.execute(insert(spaces).values(corpus_id=corpus_id, model=model))


async def with_keys(conn: Connection, keys: Sequence[str]) -> list[Corpus]:
    return [
        load(Corpus, row)
        for row in await conn.execute(_CORPORA.where(corpora.c.key == any_(literal(list(keys), ARRAY(Text)))))
    ]


async def lock(conn: Connection, key: str) -> Corpus:
    if row := (await conn.execute(_CORPORA.filter_by(key=key).with_for_update(key_share=True))).first():
        return load(Corpus, row)
    raise NotFound(f"{key} has been deleted.")


async def hold(conn: Connection, corpus_id: int) -> None:
    """Locks a corpus. Whoever changes a corpus's spaces takes this lock first."""
    await conn.execute(select(corpora.c.id).filter_by(id=corpus_id).with_for_update(key_share=True))


async def forget_speaker(conn: Connection, key: str, name: str) -> None:
    """Removes a speaker's name from a corpus, if nothing that they said is left."""
    spoke = select(entries).where(entries.c.corpus_id == corpora.c.id, entries.c.speaker == name).exists()
    without = func.array_remove(corpora.c.speakers, name)
    await conn.execute(update(corpora).where(corpora.c.key == key, ~spoke).values(speakers=without))


async def spaces_of(conn: Connection, keys: Sequence[str]) -> dict[str, list[Space]]:
    """The one that serves comes first, and the one that was asked for last."""
    found: dict[str, list[Space]] = {}
    query = (
        SPACES.add_columns(corpora.c.key).join(corpora).where(corpora.c.key == any_(literal(list(keys), ARRAY(Text))))
    )
    for row in await conn.execute(query):
        found.setdefault(row.key, []).append(load(Space, row))
    return found


async def add(conn: Connection, key: str, documents: Sequence[Document]) -> None:
    if not documents:
        return
    counted = await asyncio.to_thread(lambda: [terms_of(each.text[:SEARCHED_CHARS]) for each in documents])
    corpus = await lock(conn, key)
    rows = [
        {name: value for name, value in vars(document).items() if name != "text"}
        | {"corpus_id": corpus.id, "number": number, "terms": dict(terms), "length": terms.total()}
        for number, (document, terms) in enumerate(zip(documents, counted, strict=True), corpus.size)
    ]
    await conn.execute(insert(entries), rows)
    term = func.jsonb_each_text(entries.c.terms).table_valued("key", "value")
    new = select(entries.c.corpus_id, cast(term.c.key, Text), entries.c.number, cast(term.c.value, Integer))
    new = new.join(term, true()).where(entries.c.corpus_id == corpus.id, entries.c.number >= corpus.size)
    await conn.execute(insert(postings).from_select(["corpus_id", "term", "number", "count"], new))
    speakers = [*dict.fromkeys([*corpus.speakers, *(each.speaker for each in documents if each.speaker)])]
    size, total_length = corpus.size + len(rows), corpus.total_length + sum(terms.total() for terms in counted)
    grown = update(corpora).filter_by(id=corpus.id)
    await conn.execute(grown.values(size=size, total_length=total_length, speakers=speakers[-MAX_SPEAKERS:]))
    await conn.execute(update(spaces).filter_by(corpus_id=corpus.id).values(size=size))


async def stale(conn: Connection, limit: int, but: Sequence[int]) -> list[int]:
    behind = select(corpora.c.id).where(text("stale_until > 0"), corpora.c.id.not_in(but))
    return list(await conn.scalars(behind.limit(limit)))


async def add_other_forms(conn: Connection, corpus_id: int) -> bool:
    """Brings a corpus's newest stale entries up to date. Returns whether it has more."""
    locked = select(corpora.c.stale_until).filter_by(id=corpus_id).with_for_update(key_share=True)
    end = await conn.scalar(locked) or 0
    first = max(end - _REFRESHED_AT_ONCE, 0)
    own = (entries.c.corpus_id == corpus_id, entries.c.number >= first, entries.c.number < end)
    for number, terms in await conn.execute(select(entries.c.number, entries.c.terms).where(*own)):
        if not (added := other_forms(terms)):
            continue
        whole = Counter(terms) + added
        changed = update(entries).filter_by(corpus_id=corpus_id, number=number).values(terms=dict(whole))
        if (await conn.execute(changed)).rowcount:  # Unless it has just been erased.
            rows = [{"corpus_id": corpus_id, "number": number, "term": term, "count": whole[term]} for term in added]
            new = upsert(postings).values(rows)
            await conn.execute(
                new.on_conflict_do_update(
                    index_elements=["corpus_id", "term", "number"], set_={"count": new.excluded["count"]}
                )
            )
    await conn.execute(update(corpora).filter_by(id=corpus_id).values(stale_until=first))
    return first > 0


async def start_over(conn: Connection, space: Space) -> None:
    """Replaces a space with an empty one of the same model, unless a switch to another is under way."""
    locked = select(corpora.c.size).filter_by(id=space.corpus_id).with_for_update(key_share=True)
    size = await conn.scalar(locked)
    gone = (await conn.execute(delete(spaces).filter_by(id=space.id))).rowcount
    later = select(spaces.c.id).where(spaces.c.corpus_id == space.corpus_id, spaces.c.id > space.id)
    if gone and not await conn.scalar(later):
        await conn.execute(insert(spaces).values(corpus_id=space.corpus_id, model=space.model, size=size))


async def switch_model(conn: Connection, key: str, model: str) -> None:
    corpus = await lock(conn, key)
    serving, *coming = (await spaces_of(conn, [key]))[key]
    if model == [serving, *coming][-1].model:
        return
    useless = [*coming, *([serving] if not serving.embedded_until and model != serving.model else [])]
    await conn.execute(delete(spaces).where(spaces.c.id.in_([space.id for space in useless])))
    if model != serving.model:
        await conn.execute(insert(spaces).values(corpus_id=corpus.id, model=model, size=corpus.size))

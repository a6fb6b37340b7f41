"""What Postgres finds in one corpus, by words and by meaning. The work for each term is bounded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from pgvector.sqlalchemy import HALFVEC
from sqlalchemy import (
    ARRAY,
    ColumnElement,
    Double,
    Integer,
    Text,
    and_,
    any_,
    cast,
    func,
    literal,
    null,
    select,
    text,
    true,
)

from perdure.llm.embeddings import Vector
from perdure.memory.index.corpora import Corpus, Space
from perdure.memory.search.ranking import SATURATION, Entry, rarity
from perdure.store.db.database import Connection
from perdure.store.db.paging import AnySelect, Condition
from perdure.store.db.schema import corpora, entries, postings, vectors

POSTINGS_READ = 3_000  # The newest of each term. A commoner term says little, and still counts in the ranking.
SCANNED_EXACTLY = 10_000  # A filter that leaves no more than this does better without an index.
_USE_THE_INDEX = select(
    func.set_config("hnsw.ef_search", "400", True),
    func.set_config("hnsw.iterative_scan", "relaxed_order", True),
    func.set_config("enable_sort", "off", True),
)


@dataclass(frozen=True)
class Selection:
    """The entries of a corpus that a search may return."""

    corpus: Corpus
    conditions: tuple[Condition, ...] = ()
    first: int = 0
    last: int = 2**31 - 1

    async def between(self, conn: Connection, since: datetime | None, until: datetime | None) -> "Selection":
        """Limits a selection to a time.

        Also narrows the range of numbers, so that a common term's newest postings are those of that time.
        """
        times = [
            *([entries.c.created_at >= since] if since else []),
            *([entries.c.created_at <= until] if until else []),
        ]
        if not times:
            return self
        bounds = select(func.min(entries.c.number + 0), func.max(entries.c.number + 0)).filter_by(
            corpus_id=self.corpus.id
        )
        first, last = (await conn.execute(bounds.where(*times))).one()
        return replace(self, conditions=(*self.conditions, *times), first=first or 0, last=-1 if last is None else last)

    @property
    def numbers(self) -> AnySelect:
        return select(entries.c.number).where(entries.c.corpus_id == self.corpus.id, *self.conditions)


def _newest_postings(selection: Selection, term: ColumnElement[Any]) -> AnySelect:
    of_term = select(postings.c.number, postings.c["count"]).where(
        postings.c.corpus_id == selection.corpus.id, postings.c.term == term
    )
    in_range = of_term.where(postings.c.number.between(selection.first, selection.last))
    return in_range.order_by(postings.c.number.desc()).limit(POSTINGS_READ)


async def frequencies(conn: Connection, corpus: Corpus, terms: Sequence[str]) -> dict[str, float]:
    """How many entries hold each term. For a common one, this is estimated from how close its newest stand."""
    asked = func.unnest(literal(list(terms), ARRAY(Text))).table_valued("term").render_derived()
    newest = _newest_postings(Selection(corpus), asked.c.term).lateral()
    query = (
        select(asked.c.term, func.count(), func.min(newest.c.number))
        .select_from(asked)
        .join(newest, true())
        .group_by(asked.c.term)
    )
    return {
        term: count if count < POSTINGS_READ else count * corpus.size / max(corpus.size - oldest, count)
        for term, count, oldest in await conn.execute(query)
    }


async def by_words(conn: Connection, selection: Selection, weights: Mapping[str, float], limit: int) -> list[int]:
    if not weights:
        return []
    pairs = func.unnest(literal([*weights], ARRAY(Text)), literal([*weights.values()], ARRAY(Double)))
    asked = pairs.table_valued("term", "weight").render_derived()
    found = _newest_postings(selection, asked.c.term).lateral()
    count = cast(found.c["count"], Double)
    query = select(found.c.number).select_from(asked).join(found, true()).group_by(found.c.number)
    if selection.conditions:
        query = query.where(found.c.number.in_(selection.numbers))
    best = func.sum(asked.c.weight * count / (count + SATURATION)).desc()
    return list(await conn.scalars(query.order_by(best, found.c.number.desc()).limit(limit)))


def _distance(embedding: ColumnElement[Any], vector: Vector) -> ColumnElement[float]:
    """Vectors have length 1, so this is the cosine, negated."""
    return embedding.op("<#>", return_type=Double)(cast(literal(vector, HALFVEC()), HALFVEC()))


async def by_meaning(conn: Connection, selection: Selection, space: Space, vector: Vector, limit: int) -> list[int]:
    if space.width != len(vector):
        return []
    if not space.indexed or (selection.conditions and await _is_small(conn, selection)):
        exact = select(vectors.c.number).filter_by(space_id=space.id)
        exact = exact.where(vectors.c.number.in_(selection.numbers)) if selection.conditions else exact
        return list(await conn.scalars(exact.order_by(_distance(vectors.c.embedding, vector)).limit(limit)))
    # As a literal, which is how the planner knows that the space's own index applies.
    query = select(vectors.c.number).where(vectors.c.space_id == literal(space.id, literal_execute=True))
    if selection.conditions:
        query = query.where(
            selection.numbers.where(entries.c.number == vectors.c.number).scalar_subquery().is_not(None)
        )
    query = query.order_by(_distance(cast(vectors.c.embedding, HALFVEC(space.width)), vector)).limit(limit)
    await conn.execute(_USE_THE_INDEX)
    found = list(await conn.scalars(query))
    await conn.execute(text("SET LOCAL enable_sort = on"))
    return found


async def _is_small(conn: Connection, selection: Selection) -> bool:
    return await conn.scalar(selection.numbers.offset(SCANNED_EXACTLY).limit(1)) is None


async def described(
    conn: Connection,
    selection: Selection,
    numbers: Sequence[int],
    terms: Sequence[str],
    meaning: tuple[Space, Vector] | None,
) -> list[Entry]:
    term = func.unnest(literal(list(terms), ARRAY(Text))).column_valued("term")
    counts = func.array(
        select(func.coalesce(cast(entries.c.terms.op("->>")(term), Integer), 0)).correlate(entries).scalar_subquery()
    )
    similarity: ColumnElement[Any] = null()
    if meaning and meaning[0].width == len(meaning[1]):
        own = (vectors.c.space_id == meaning[0].id, vectors.c.number == entries.c.number)
        similarity = select(-_distance(vectors.c.embedding, meaning[1])).where(*own).scalar_subquery()
    query = select(
        func.coalesce(entries.c.message_id, entries.c.passage_id),
        *entries.c["corpus_id", "number", "conversation_id", "session", "role", "speaker", "created_at", "length"],
        counts,
        similarity,
        and_(true(), *selection.conditions),
    )
    wanted = query.where(
        entries.c.corpus_id == selection.corpus.id, entries.c.number == any_(literal(list(numbers), ARRAY(Integer)))
    )
    return [Entry._make(row) for row in await conn.execute(wanted)]


async def likeness(
    conn: Connection, spaces: Mapping[int, Space], leaders: Sequence[Entry], others: Sequence[Entry]
) -> list[float | None]:
    """How close each of `others` is in meaning to the leaders, or None where their vectors cannot be compared."""
    embedded = [leader for leader in leaders if leader.similarity is not None]
    if not embedded:
        return [None] * len(others)
    first = spaces[embedded[0].corpus_id]
    comparable = {corpus: s.id for corpus, s in spaces.items() if (s.model, s.width) == (first.model, first.width)}

    def places(of: Sequence[Entry]) -> AnySelect:
        known = [entry for entry in of if entry.corpus_id in comparable]
        columns = [comparable[entry.corpus_id] for entry in known], [entry.number for entry in known]
        rows = func.unnest(*(literal(column, ARRAY(Integer)) for column in columns))
        wanted = rows.table_valued("space_id", "number").render_derived()
        own = vectors.c.space_id == wanted.c.space_id, vectors.c.number == wanted.c.number
        return select(wanted, select(vectors.c.embedding).where(*own).scalar_subquery().label("embedding"))

    centre = select(func.avg(places(embedded).subquery().c.embedding)).scalar_subquery()
    found = places(others).subquery()
    query = select(found.c.space_id, found.c.number, -found.c.embedding.op("<#>", return_type=Double)(centre))
    close = {(space_id, number): value for space_id, number, value in await conn.execute(query)}
    return [close.get((comparable.get(entry.corpus_id), entry.number)) for entry in others]


async def newest(conn: Connection, selection: Selection, limit: int) -> list[tuple[datetime, int, str]]:
    item_id = func.coalesce(entries.c.message_id, entries.c.passage_id)
    query = selection.numbers.with_only_columns(entries.c.created_at, entries.c.number, item_id)
    rows = await conn.execute(query.order_by(entries.c.created_at.desc(), entries.c.number.desc()).limit(limit))
    return [(moment, number, found) for moment, number, found in rows]


async def holding_most(conn: Connection, among: Sequence[Corpus], terms: Sequence[str], limit: int) -> list[Corpus]:
    """A term counts for more the fewer of them hold it."""
    asked = func.unnest(literal(list(terms), ARRAY(Text))).table_valued("term").render_derived()
    one = (
        select(postings.c.number)
        .where(postings.c.corpus_id == corpora.c.id, postings.c.term == asked.c.term)
        .limit(1)
        .lateral()
    )
    holders = select(asked.c.term, func.array_agg(corpora.c.id)).select_from(
        corpora.join(asked, true()).join(one, true())
    )
    holders = holders.where(corpora.c.id == any_(literal([corpus.id for corpus in among], ARRAY(Integer)))).group_by(
        asked.c.term
    )
    held = {corpus.id: 0.0 for corpus in among}
    for _, ids in await conn.execute(holders):
        for each in ids:
            held[each] += rarity(len(ids), len(among))
    return sorted(among, key=lambda corpus: (held[corpus.id], corpus.id), reverse=True)[:limit]

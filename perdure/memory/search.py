"""One ranking, by words and by meaning, for messages and passages."""

from dataclasses import dataclass
from datetime import datetime
from statistics import fmean, pstdev
from typing import Any

from sqlalchemy import ColumnElement, Double, Table, Text, case, cast, func, literal_column, null, select, union
from sqlalchemy.dialects.postgresql import TSQUERY

from perdure.llm.embeddings import Vector
from perdure.store.database import Connection
from perdure.store.paging import AnySelect

MAX_QUERY_CHARS = 2_000
CANDIDATES = 100  # From each of the two channels.
MEANING_WEIGHT = 0.8  # Below the words' 1, so that a word match wins a tie.


@dataclass(frozen=True)
class Query:
    text: str = ""  # Without one, the newest come first.
    vector: Vector | None = None
    since: datetime | None = None
    until: datetime | None = None
    limit: int = 10
    offset: int = 0


async def rank(
    conn: Connection, scope: AnySelect, table: Table, embedding: ColumnElement[Any], query: Query
) -> list[str]:
    """The ids on the query's page, best first. `scope` selects the ids of the rows that may match."""
    if query.since:
        scope = scope.where(table.c.created_at >= query.since)
    if query.until:
        scope = scope.where(table.c.created_at <= query.until)
    newest = table.c.ordinal.desc()
    if not query.text.strip():
        return list(await conn.scalars(scope.order_by(newest).offset(query.offset).limit(query.limit)))

    all_words = cast(func.plainto_tsquery(literal_column("'english'"), query.text[:MAX_QUERY_CHARS]), Text)
    any_word = cast(func.replace(all_words, " & ", " | "), TSQUERY)
    by_words = func.ts_rank(table.c.words, any_word)
    depth = max(CANDIDATES, query.offset + query.limit)
    channels = [scope.where(table.c.words.bool_op("@@")(any_word)).order_by(by_words.desc(), newest).limit(depth)]
    by_meaning: ColumnElement[Any] = null()
    if query.vector:
        comparable = func.vector_dims(embedding) == len(query.vector)
        distance = embedding.op("<=>", return_type=Double)(query.vector)
        # A zero vector has no direction, and its distance is NaN.
        by_meaning = case((comparable, -func.nullif(distance, float("nan"))))
        channels.append(scope.where(comparable).order_by(distance, newest).limit(depth))
    scored = scope.add_columns(by_words, by_meaning).where(table.c.id.in_(select(union(*channels).subquery())))
    rows = list(await conn.execute(scored.order_by(newest)))
    words, meaning = _standardized([row[1] for row in rows]), _standardized([row[2] for row in rows])
    order = sorted(range(len(rows)), key=lambda i: -(words[i] + MEANING_WEIGHT * meaning[i]))
    return [rows[i][0] for i in order[query.offset : query.offset + query.limit]]


def _standardized(scores: list[float | None]) -> list[float]:
    """Puts both channels on one scale. A row that has no embedding yet counts as average."""
    known = [score for score in scores if score is not None]
    mean, spread = (fmean(known), pstdev(known)) if known else (0.0, 0.0)
    return [(score - mean) / spread if score is not None and spread else 0.0 for score in scores]

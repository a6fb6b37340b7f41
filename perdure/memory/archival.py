"""Archival memory: passages that an agent sees only when it searches for them."""

import re
from collections.abc import Sequence

from sqlalchemy import ARRAY, Text, any_, func, insert, literal, select, update

from perdure.domain.errors import Invalid, NotFound
from perdure.domain.ids import digest
from perdure.domain.memory.passages import Passage
from perdure.domain.paging import Page
from perdure.domain.text import as_typed, canonical
from perdure.llm import tokens
from perdure.llm.embeddings import Vector
from perdure.memory.index import corpora
from perdure.memory.index.corpora import Document
from perdure.store.db.database import Connection, columns, load
from perdure.store.db.paging import fetch_page
from perdure.store.db.schema import entries, passages, spaces, vectors

MAX_PASSAGE_TOKENS = 8_192
# An overview goes into every snapshot, so its cost must not grow with the archive.
_COUNTED, _TAGS_FROM_LATEST, _TAGS_SHOWN, _TAG_CHARS = 10_000, 1_000, 12, 30
_BACKTICK = re.compile(r"(?<=\w)`(?=\w)")  # Many keyboards offer it for an apostrophe.
_FINAL_MARKS = " .!?,;:\u3002\u3001\u0964\u061f"
_USUAL_ENDINGS = ("", ".", "!", "?", "...", "\u3002")

PASSAGES = select(*columns(passages, Passage))


async def add(conn: Connection, archive_id: str, new: Sequence[Passage]) -> list[Passage]:
    """Stores passages, and returns them as stored.

    One that differs from an earlier one only in case, spacing, final punctuation or the kind of apostrophe adds its
    tags and metadata to that.
    """
    for passage in new:
        _check(passage)
    await corpora.lock(conn, archive_id)
    possible = [*map(_possible_keys, new)]
    alike = PASSAGES.add_columns(passages.c.text_key).where(
        passages.c.archive_id == archive_id,
        passages.c.text_key == any_(literal([key for each in possible for key in each], ARRAY(Text))),
    )
    before = {row.text_key: load(Passage, row) for row in await conn.execute(alike)}
    found = {text_key(passage): key for key, passage in before.items()}
    keys = [
        each[0] if each[0] in before else found.get(key, key)
        for key, each in zip(map(text_key, new), possible, strict=True)
    ]
    after = dict(before)
    for key, passage in zip(keys, new, strict=True):
        first = after.setdefault(key, passage)
        metadata = {**(first.metadata or {}), **(passage.metadata or {})} or first.metadata
        after[key] = first.but(tags=[*dict.fromkeys([*first.tags, *passage.tags])], metadata=metadata)
    for key in (key for key in before if after[key] != before[key]):
        await conn.execute(
            update(passages).filter_by(id=after[key].id).values(tags=after[key].tags, metadata=after[key].metadata)
        )
    await store(conn, archive_id, [(passage, key) for key, passage in after.items() if key not in before])
    return [after[key] for key in keys]


def text_key(passage: Passage) -> str:
    """The key that a passage is stored under, which its duplicates share."""
    return _key(_wording(passage.text))


def _possible_keys(passage: Passage) -> list[str]:
    """The keys that a duplicate may be stored under, with that of this very spelling first.

    Released databases hold keys that kept the punctuation. A key is a hash, so each usual spelling is looked up.
    """
    wording = _wording(passage.text)
    spellings = [text + ending for text in {wording, wording.replace("'", "\u2019")} for ending in _USUAL_ENDINGS]
    return [*map(_key, [canonical(passage.text), *spellings])]


def _wording(text: str) -> str:
    text = _BACKTICK.sub("'", canonical(as_typed(text)))
    return text.rstrip(_FINAL_MARKS) or text


def _key(text: str) -> str:
    return digest(text)[:32]


def _check(passage: Passage) -> None:
    if not passage.text.strip():
        raise Invalid("A passage cannot be empty.")
    if len(passage.text.encode()) > MAX_PASSAGE_TOKENS and (size := tokens.count(passage.text)) > MAX_PASSAGE_TOKENS:
        raise Invalid(f"The passage has {size} tokens, and the limit is {MAX_PASSAGE_TOKENS}. Split it.")


async def store(conn: Connection, archive_id: str, keyed: Sequence[tuple[Passage, str | None]]) -> None:
    """A file's passages have no key, since a file may repeat itself."""
    if keyed:
        await conn.execute(insert(passages), [{**dict(passage), "text_key": key} for passage, key in keyed])
        await corpora.add(conn, archive_id, [Document(p.text, p.created_at, p.id) for p, _ in keyed])


async def get(conn: Connection, archive_ids: Sequence[str], passage_id: str) -> Passage:
    if row := (
        await conn.execute(PASSAGES.where(passages.c.id == passage_id, passages.c.archive_id.in_(archive_ids)))
    ).first():
        return load(Passage, row)
    raise NotFound(f"Passage {passage_id} was not found.")


async def page_of(conn: Connection, archive_ids: Sequence[str], containing: str | None, page: Page) -> list[Passage]:
    query = PASSAGES.where(passages.c.archive_id.in_(archive_ids))
    if containing:
        query = query.where(passages.c.text.icontains(containing, autoescape=True))
    return [load(Passage, row) for row in await fetch_page(conn, query, passages, page, passages.c.created_at)]


async def embeddings(conn: Connection, ids: Sequence[str]) -> dict[str, Vector]:
    """Passages' vectors, under the model that searches use."""
    serving = (
        select(func.min(spaces.c.id))
        .where(spaces.c.corpus_id == entries.c.corpus_id)
        .correlate(entries)
        .scalar_subquery()
    )
    query = select(entries.c.passage_id, vectors.c.embedding).join_from(
        entries, vectors, (vectors.c.space_id == serving) & (vectors.c.number == entries.c.number)
    )
    return {
        passage_id: [*map(float, vector)]
        for passage_id, vector in await conn.execute(query.where(entries.c.passage_id.in_(ids)))
    }


async def count(conn: Connection, archive_ids: Sequence[str], at_most: int | None = None) -> int:
    some = select(passages.c.id).where(passages.c.archive_id.in_(archive_ids)).limit(at_most)
    return (await conn.execute(select(func.count()).select_from(some.subquery()))).scalar_one()


async def overview(conn: Connection, archive_ids: Sequence[str]) -> tuple[str, list[str]]:
    """How many passages there are, and the commonest tags of the latest ones."""
    if not archive_ids or not (total := await count(conn, archive_ids, _COUNTED + 1)):
        return "0", []
    tags: list[str] = []
    for archive_id in reversed(archive_ids):
        latest = select(passages.c.tags).filter_by(archive_id=archive_id).order_by(passages.c.created_at.desc())
        tag = select(func.unnest(latest.limit(_TAGS_FROM_LATEST).subquery().c.tags).label("tag")).subquery().c.tag
        common = select(tag).where(func.length(tag) <= _TAG_CHARS).group_by(tag).order_by(func.count().desc(), tag)
        tags += await conn.scalars(common.limit(_TAGS_SHOWN))
    return f"over {_COUNTED}" if total > _COUNTED else str(total), [*dict.fromkeys(tags)][:_TAGS_SHOWN]

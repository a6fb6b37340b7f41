"""Archival memory: passages that an agent sees only when it searches for them."""

from collections.abc import Sequence

from sqlalchemy import delete, func, insert, select, update

from perdure.domain.errors import Invalid, NotFound
from perdure.domain.paging import Page
from perdure.domain.passages import Archive, Passage
from perdure.llm import tokens
from perdure.llm.embeddings import Vector
from perdure.memory.search import Query, rank
from perdure.store.database import Connection, columns, load
from perdure.store.paging import delete_rows, fetch_page, tagged
from perdure.store.schema import archives, conversations, message_embeddings, passages

MAX_PASSAGE_TOKENS = 8_192
# An overview goes into every snapshot, so its cost must not grow with the archive.
_COUNTED, _TAGS_FROM_LATEST, _TAGS_SHOWN, _TAG_CHARS = 10_000, 1_000, 12, 30

_PASSAGES = select(*columns(passages, Passage))


async def create_archive(conn: Connection, tenant_id: str, archive: Archive) -> None:
    await conn.execute(insert(archives), {**dict(archive), "tenant_id": tenant_id})


async def archives_by_id(conn: Connection, ids: Sequence[str]) -> dict[str, Archive]:
    rows = await conn.execute(select(*columns(archives, Archive)).where(archives.c.id.in_(ids)))
    return {row.id: load(Archive, row) for row in rows}


async def get_archive(conn: Connection, archive_id: str) -> Archive:
    if archive := (await archives_by_id(conn, [archive_id])).get(archive_id):
        return archive
    raise NotFound(f"Archive {archive_id} was not found.")


async def switch_model(conn: Connection, agent_id: str, archive_id: str, handle: str) -> None:
    """Drops an agent's vectors. The indexer makes new ones, and search by words goes on meanwhile."""
    if (await get_archive(conn, archive_id)).embedding_model != handle:
        await conn.execute(update(conversations).where(conversations.c.agent_id == agent_id).values(embedded_until=1))
        await conn.execute(
            update(archives).where(archives.c.id == archive_id).values(embedding_model=handle, embedding_width=None)
        )
        await conn.execute(update(passages).where(passages.c.archive_id == archive_id).values(embedding=None))
        await conn.execute(delete(message_embeddings).where(message_embeddings.c.agent_id == agent_id))


async def add(conn: Connection, passage: Passage) -> None:
    if not passage.text.strip():
        raise Invalid("A passage cannot be empty.")
    if (size := tokens.count(passage.text)) > MAX_PASSAGE_TOKENS:
        raise Invalid(f"The passage has {size} tokens, and the limit is {MAX_PASSAGE_TOKENS}. Split it.")
    await conn.execute(insert(passages), dict(passage))


async def remove(conn: Connection, archive_id: str, passage_id: str) -> None:
    if not await delete_rows(conn, passages, passages.c.id == passage_id, passages.c.archive_id == archive_id):
        raise NotFound(f"Passage {passage_id} was not found.")


async def page_of(conn: Connection, archive_id: str, containing: str | None, page: Page) -> list[Passage]:
    query = _PASSAGES.where(passages.c.archive_id == archive_id)
    if containing:
        query = query.where(passages.c.text.icontains(containing, autoescape=True))
    return [load(Passage, row) for row in await fetch_page(conn, query, passages, page, passages.c.created_at)]


async def vectors(conn: Connection, ids: Sequence[str]) -> dict[str, Vector]:
    query = select(passages.c.id, passages.c.embedding).where(passages.c.id.in_(ids), passages.c.embedding.is_not(None))
    return {passage_id: list(map(float, vector)) for passage_id, vector in await conn.execute(query)}


async def search(conn: Connection, archive_id: str, query: Query, tags: list[str], match_all: bool) -> list[Passage]:
    scope = select(passages.c.id).where(passages.c.archive_id == archive_id)
    if tags:
        scope = scope.where(tagged(passages.c.tags, tags, match_all))
    ids = await rank(conn, scope, passages, passages.c.embedding, query)
    found = {row.id: load(Passage, row) for row in await conn.execute(_PASSAGES.where(passages.c.id.in_(ids)))}
    return [found[passage_id] for passage_id in ids if passage_id in found]


async def count(conn: Connection, archive_id: str, at_most: int | None = None) -> int:
    some = select(passages.c.id).where(passages.c.archive_id == archive_id).limit(at_most)
    return (await conn.execute(select(func.count()).select_from(some.subquery()))).scalar_one()


async def overview(conn: Connection, archive_id: str) -> tuple[str, list[str]]:
    """How many passages there are, and the commonest tags of the latest ones."""
    total = await count(conn, archive_id, _COUNTED + 1)
    if not total:
        return "0", []
    latest = select(passages.c.tags).where(passages.c.archive_id == archive_id).order_by(passages.c.created_at.desc())
    tag = select(func.unnest(latest.limit(_TAGS_FROM_LATEST).subquery().c.tags).label("tag")).subquery().c.tag
    common = select(tag).where(func.length(tag) <= _TAG_CHARS).group_by(tag).order_by(func.count().desc(), tag)
    return f"over {_COUNTED}" if total > _COUNTED else str(total), list(await conn.scalars(common.limit(_TAGS_SHOWN)))

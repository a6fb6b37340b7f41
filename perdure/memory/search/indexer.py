"""Indexes and embeds text after it is stored. What is still to do is in Postgres, so a crash loses none."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn
from weakref import WeakValueDictionary

from sqlalchemy import bindparam, case, delete, func, select, tuple_, update
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.errors import NotFound
from perdure.domain.ids import DELETED_TENANT
from perdure.domain.runs.messages import Message
from perdure.llm.embeddings import Embedder, Vector
from perdure.llm.faults import FaultKind, ProviderFault
from perdure.llm.prices import Prices
from perdure.logs import log
from perdure.memory import recall
from perdure.memory.index import corpora
from perdure.memory.index.corpora import SPACES, Space
from perdure.memory.search import embedding_costs
from perdure.settings import LOCAL_EMBEDDING
from perdure.store.db import schema
from perdure.store.db.database import Connection, Database, load
from perdure.store.db.schema import agents, archives, entries, messages, passages, spaces, vectors
from perdure.store.runs.messages import MESSAGES

BATCH = 128
LOCAL_BATCH = 16  # So that a search never waits long behind one.
REST_SECONDS = 15  # For a model that has failed.
WAIT_SECONDS = 20  # How long a search waits for embeddings before it goes by words alone.
_SHORT_BACKLOG = 64  # A search embeds this many first. More than that is left to the background.
_SOME = 64

_TEXTS = (
    MESSAGES.add_columns(entries.c.number, passages.c.text)
    .select_from(entries.outerjoin(messages).outerjoin(passages))
    .where(entries.c.corpus_id == bindparam("corpus"), entries.c.number.between(bindparam("first"), bindparam("last")))
)
_OWNER = (
    select(func.coalesce(agents.c.tenant_id, archives.c.tenant_id))
    .select_from(schema.corpora)
    .outerjoin(agents, agents.c.id == schema.corpora.c.agent_id)
    .outerjoin(archives, archives.c.id == schema.corpora.c.archive_id)
    .where(schema.corpora.c.id == spaces.c.corpus_id)
)
_TENANT = case((spaces.c.model == LOCAL_EMBEDDING, ""), else_=_OWNER.correlate(spaces).scalar_subquery())


class Indexer:
    """Brings the word index and the vectors up to date."""

    def __init__(self, database: Database, embedder_of: Callable[[str], Embedder], prices: Prices) -> None:
        self.database = database
        self._embedder_of = embedder_of
        self._prices = prices
        self._resting_until: dict[tuple[str, str], float] = {}  # By tenant and model.
        self._busy: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()

    async def index_batch(self, conversation_id: str) -> bool:
        """Indexes some of a conversation's new messages. Returns whether there may be more."""
        with suppress(NotFound):
            async with self.database.transaction() as conn:
                return await recall.index(conn, conversation_id)
        return False

    async def index_some(self, agent_id: str | None = None) -> bool:
        """Indexes a batch in each of some conversations. Returns whether there may be more."""
        async with self.database.connection() as conn:
            behind = await recall.behind(conn, agent_id, _SOME)
        return any([await self.index_batch(each) for each in behind]) or len(behind) == _SOME

    async def index_all(self, agent_id: str) -> None:
        while await self.index_some(agent_id):
            pass

    async def spaces_behind(self, conn: Connection, limit: int, but: Sequence[int]) -> list[int]:
        """Some spaces that have texts to embed: at random, so that several workers seldom embed the same batch."""
        behind = select(spaces.c.id).where(spaces.c.embedded_until < spaces.c.size, spaces.c.id.not_in(but))
        if resting := [each for each in self._resting_until if self._rests(*each)]:
            behind = behind.where(tuple_(_TENANT, spaces.c.model).not_in(resting))
        return list(await conn.scalars(behind.order_by(func.random()).limit(limit)))

    async def embed_all(self, key: str) -> None:
        """Gives up quietly if the model fails. Words find the rest until it is back."""
        async with self.database.connection() as conn:
            serving = (await corpora.spaces_of(conn, [key])).get(key, [])[:1]
        with suppress(ProviderFault):
            while serving and await self.embed_batch(serving[0].id):
                pass

    async def embed_latest(self, key: str, count: int) -> None:
        """Embeds the passages that a caller has just added, unless many others are ahead of them."""
        async with self.database.connection() as conn:
            serving = (await corpora.spaces_of(conn, [key])).get(key, [])[:1]
        if serving and serving[0].backlog <= count + _SHORT_BACKLOG:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.embed_all(key), WAIT_SECONDS)

    async def embed_query(self, text: str, serving: Sequence[Space], run_id: str | None) -> dict[str, Vector]:
        """Embeds a query with each model that answers.

        By model, for those that answer. The latest additions are embedded first, so that the query finds them.
        """
        found: dict[str, Vector] = {}
        with suppress(TimeoutError):
            async with asyncio.timeout(WAIT_SECONDS):
                for space in serving:
                    with suppress(ProviderFault):
                        while 0 < space.backlog <= _SHORT_BACKLOG and await self.embed_batch(space.id):
                            pass
                        if space.model not in found:
                            (found[space.model],) = await self._embed(space, [text], background=False)
                            if self._is_paid(space):
                                async with self.database.connection() as conn:
                                    await embedding_costs.of_query(conn, self._prices, space, text, run_id)
                        if space.width not in (None, len(found[space.model])):
                            await self._start_over(space, len(found.pop(space.model)))
        return found

    async def embed_batch(self, space_id: int, *, background: bool = False) -> bool:
        """Returns whether the space has more to embed. Raises ProviderFault."""
        async with self._busy.setdefault(space_id, asyncio.Lock()):
            async with self.database.connection() as conn:
                row = (await conn.execute(SPACES.filter_by(id=space_id))).first()
                if row is None or not (space := load(Space, row)).backlog:
                    return False
                until = min(
                    space.embedded_until + (LOCAL_BATCH if space.model == LOCAL_EMBEDDING else BATCH), space.size
                )
                rows = await conn.execute(
                    _TEXTS, {"corpus": space.corpus_id, "first": space.embedded_until, "last": until - 1}
                )
            texts = {row.number: row.text or load(Message, row).spoken for row in rows}
            embedded = await self._embed(space, [*texts.values()], background=background) if texts else []
            if embedded and space.width not in (None, len(embedded[0])):
                await self._start_over(space, len(embedded[0]))
            async with self.database.transaction() as conn:
                await _store(conn, space, dict(zip(texts, embedded, strict=True)), until)
                if self._is_paid(space):
                    await embedding_costs.of_entries(conn, self._prices, space, texts)
            return until < space.size

    async def _start_over(self, space: Space, width: int) -> NoReturn:
        """Drops a space's vectors.

        Another model now answers to the handle, and its vectors cannot be compared with the stored ones.
        """
        async with self.database.transaction() as conn:
            await corpora.start_over(conn, space)
        said = f"{space.model} gives {width} dimensions, and gave {space.width} before. Its texts are embedded again."
        log.warning(said)
        raise ProviderFault(FaultKind.PASSING, said)

    def _is_paid(self, space: Space) -> bool:
        return space.model != LOCAL_EMBEDDING and self._prices.knows(space.model)

    async def _tenant_of(self, space: Space) -> str:
        """Whose provider embeds it. The local model is everyone's."""
        if space.model == LOCAL_EMBEDDING:
            return ""
        async with self.database.connection() as conn:
            return (
                await conn.scalar(select(_TENANT).select_from(spaces).where(spaces.c.id == space.id)) or DELETED_TENANT
            )

    def _rests(self, tenant_id: str, model: str) -> bool:
        return self._resting_until.get((tenant_id, model), 0) > time.monotonic()

    async def _embed(self, space: Space, texts: list[str], *, background: bool) -> list[Vector]:
        tenant_id, model = await self._tenant_of(space), space.model
        if tenant_id == DELETED_TENANT:
            raise ProviderFault(FaultKind.PASSING, "These texts are being deleted.")
        if self._rests(tenant_id, model):
            raise ProviderFault(FaultKind.PASSING, f"{model} failed a moment ago.")
        try:
            return await self._embedder_of(tenant_id).embed(model, texts, background=background)
        except ProviderFault as fault:
            self._resting_until[tenant_id, model] = time.monotonic() + REST_SECONDS
            log.warning(
                "embedding failed; search goes by words meanwhile",
                model=model,
                kind=fault.kind.name,
                status=fault.status,
                cause=str(fault) if fault.kind in (FaultKind.MISCONFIGURED, FaultKind.QUOTA) else None,
            )
            raise


async def _store(conn: Connection, space: Space, embedded: dict[int, Vector], until: int) -> None:
    width = next((len(vector) for vector in embedded.values()), space.width)
    await corpora.hold(conn, space.corpus_id)
    # An entry that was erased meanwhile must not get its vector back.
    still_there = select(entries.c.number).where(entries.c.corpus_id == space.corpus_id, entries.c.number.in_(embedded))
    numbers = list(await conn.scalars(still_there.with_for_update(read=True, key_share=True)))
    moved = update(spaces).filter_by(id=space.id, embedded_until=space.embedded_until)
    if not (await conn.execute(moved.values(embedded_until=until, width=width))).rowcount:
        return
    if numbers:
        await conn.execute(
            insert(vectors), [{"space_id": space.id, "number": n, "embedding": embedded[n]} for n in numbers]
        )
    if until == space.size:
        await conn.execute(delete(spaces).where(spaces.c.corpus_id == space.corpus_id, spaces.c.id < space.id))

"""Embeds messages and passages after they are stored. What is still to do is in Postgres, so a crash loses none."""

import asyncio
import time
from contextlib import suppress

from sqlalchemy import bindparam, func, select, union, update
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.agents import Agent
from perdure.domain.messages import Message
from perdure.llm.embeddings import Embedder, Vector
from perdure.llm.faults import FaultKind, ProviderFault
from perdure.logs import log
from perdure.memory import archival
from perdure.memory.recall import CONVERSATION_ROLES
from perdure.memory.search import MAX_QUERY_CHARS
from perdure.store.database import Connection, Database, load
from perdure.store.messages import MESSAGES
from perdure.store.schema import agents, archives, conversations, message_embeddings, messages, passages

BATCH = 64
REST_SECONDS = 15  # For a model that has failed.
WAIT_SECONDS = 20  # How long a search waits for embeddings before it goes by words alone.
_CATCH_UP_BATCHES = 4

_BEHIND = conversations.c.embedded_until < conversations.c.next_position


class Indexer:
    def __init__(self, database: Database, embedder: Embedder) -> None:
        self._database = database
        self._embedder = embedder
        self._resting_until: dict[str, float] = {}

    async def work_off(self) -> bool:
        """Embeds a batch for each of some agents that are behind. Returns whether any has more."""
        waiting = union(
            select(conversations.c.agent_id).where(_BEHIND),
            select(agents.c.id)
            .join(passages, passages.c.archive_id == agents.c.archive_id)
            .where(passages.c.embedding.is_(None)),
        )
        resting = [model for model in self._resting_until if self._rests(model)]
        query = select(agents.c.id, archives.c.id, archives.c.embedding_model).join(archives)
        query = query.where(agents.c.id.in_(waiting), archives.c.embedding_model.not_in(resting))
        async with self._database.connection() as conn:
            # At random, so that several workers seldom embed the same batch.
            behind = list(await conn.execute(query.order_by(func.random()).limit(BATCH)))
        more = len(behind) == BATCH
        for agent_id, archive_id, model in behind:
            with suppress(ProviderFault):
                more |= await self._embed_passages(archive_id, model)
                more |= await self._embed_messages(agent_id, archive_id, model)
        return more

    async def catch_up(self, agent: Agent, query: str = "") -> Vector | None:
        """Embeds an agent's latest additions, so that a search finds them by meaning, and then the query."""
        async with self._database.connection() as conn:
            model = (await archival.get_archive(conn, agent.archive_id)).embedding_model
        with suppress(ProviderFault, TimeoutError):
            async with asyncio.timeout(WAIT_SECONDS):
                for _ in range(_CATCH_UP_BATCHES):
                    more = await self._embed_passages(agent.archive_id, model)
                    if not (await self._embed_messages(agent.id, agent.archive_id, model) or more):
                        break
                if query.strip():
                    return (await self._embed(model, [query[:MAX_QUERY_CHARS]]))[0]
        return None

    def _rests(self, model: str) -> bool:
        return self._resting_until.get(model, 0) > time.monotonic()

    async def _embed(self, model: str, texts: list[str]) -> list[Vector]:
        if self._rests(model):
            raise ProviderFault(FaultKind.PASSING, f"{model} failed a moment ago.")
        try:
            return await self._embedder.embed(model, texts)
        except ProviderFault as fault:
            self._resting_until[model] = time.monotonic() + REST_SECONDS
            log.warning(
                "embedding failed; search goes by words meanwhile",
                model=model,
                kind=fault.kind.name,
                status=fault.status,
            )
            raise

    async def _embed_passages(self, archive_id: str, model: str) -> bool:
        query = select(passages.c.id, passages.c.text).where(
            passages.c.archive_id == archive_id, passages.c.embedding.is_(None)
        )
        async with self._database.connection() as conn:
            batch = list(await conn.execute(query.order_by(passages.c.ordinal.desc()).limit(BATCH)))
        if batch:
            vectors = await self._embed(model, [row.text for row in batch])
            async with self._database.transaction() as conn:
                if await _still_uses(conn, archive_id, model, vectors):
                    rows = [
                        {"passage": row.id, "embedding": vector} for row, vector in zip(batch, vectors, strict=True)
                    ]
                    await conn.execute(update(passages).where(passages.c.id == bindparam("passage")), rows)
        return len(batch) == BATCH

    async def _embed_messages(self, agent_id: str, archive_id: str, model: str) -> bool:
        cursors = select(conversations.c.id, conversations.c.embedded_until, conversations.c.next_position)
        async with self._database.connection() as conn:
            behind = (await conn.execute(cursors.where(conversations.c.agent_id == agent_id, _BEHIND).limit(1))).first()
            if behind is None:
                return False
            conversation_id, first, end = behind
            until = min(first + BATCH, end)
            query = MESSAGES.where(
                messages.c.conversation_id == conversation_id, messages.c.position.between(first, until - 1)
            )
            stored = [
                load(Message, row) for row in await conn.execute(query.where(messages.c.role.in_(CONVERSATION_ROLES)))
            ]
        batch = [message for message in stored if message.spoken.strip()]
        vectors = await self._embed(model, [message.spoken for message in batch]) if batch else []
        async with self._database.transaction() as conn:
            cursor = update(conversations).where(
                conversations.c.id == conversation_id, conversations.c.embedded_until == first
            )
            moved = (await conn.execute(cursor.values(embedded_until=until))).rowcount
            if not moved or not await _still_uses(conn, archive_id, model, vectors):
                await conn.rollback()
            elif batch:
                rows = [
                    {"message_id": m.id, "agent_id": agent_id, "embedding": v}
                    for m, v in zip(batch, vectors, strict=True)
                ]
                await conn.execute(insert(message_embeddings).on_conflict_do_nothing(), rows)
        return bool(until < end)


async def _still_uses(conn: Connection, archive_id: str, model: str, vectors: list[Vector]) -> bool:
    """Locks the archive against a change of model, and records the model's width."""
    width = len(vectors[0]) if vectors else archives.c.embedding_width
    unchanged = update(archives).where(archives.c.id == archive_id, archives.c.embedding_model == model)
    return bool((await conn.execute(unchanged.values(embedding_width=width))).rowcount)

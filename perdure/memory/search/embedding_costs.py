"""Counts what a provider's embeddings cost, by our own count of their tokens. A model with no price costs nothing."""

from collections import Counter
from collections.abc import Mapping

from sqlalchemy import func, select, text
from sqlalchemy.dialects.postgresql import array

from perdure.domain.base import now
from perdure.domain.runs.runs import Run
from perdure.domain.runs.steps import Usage
from perdure.llm import tokens
from perdure.llm.embeddings import EMBEDDED_TOKENS
from perdure.llm.prices import Prices
from perdure.memory.index.corpora import Space
from perdure.store.db.database import Connection, load
from perdure.store.db.schema import agents, archives, corpora, entries, messages, runs
from perdure.store.runs import costs, usage
from perdure.store.runs.runs import RUNS
from perdure.store.runs.usage import Totals


async def of_entries(conn: Connection, prices: Prices, space: Space, texts: Mapping[int, str]) -> None:
    """Each text is charged to the run that said or stored it."""
    said_in = select(messages.c.run_id).where(messages.c.id == entries.c.message_id)
    citing = select(messages.c.run_id).where(
        text("messages.cites <> '{}'"), messages.c.cites.contains(array([entries.c.passage_id]))
    )
    stored_in = citing.where(entries.c.passage_id.is_not(None)).order_by(messages.c.ordinal).limit(1)
    causes = select(entries.c.number, func.coalesce(said_in.scalar_subquery(), stored_in.scalar_subquery()))
    by_run = Counter[str | None]()
    for number, run_id in await conn.execute(
        causes.where(entries.c.corpus_id == space.corpus_id, entries.c.number.in_(texts))
    ):
        by_run[run_id] += _size(texts[number])
    for run_id, size in by_run.items():
        await _charge(conn, prices, space, run_id, size)


async def of_query(conn: Connection, prices: Prices, space: Space, query: str, run_id: str | None) -> None:
    await _charge(conn, prices, space, run_id, _size(query))


def _size(embedded: str) -> int:
    return tokens.count(tokens.head(embedded, EMBEDDED_TOKENS))


async def _charge(conn: Connection, prices: Prices, space: Space, run_id: str | None, size: int) -> None:
    used = Usage(prompt_tokens=size)
    totals = Totals.of_call(used, prices.cost(space.model, used, now()), is_reply=False)
    payer = select(func.coalesce(agents.c.serves_id, agents.c.id)).where(agents.c.id == runs.c.agent_id)
    if row := (await conn.execute(RUNS.add_columns(payer.scalar_subquery()).where(runs.c.id == run_id))).first():
        await usage.add(conn, load(Run, row), row[-1], space.model, totals)
        return
    owners = corpora.outerjoin(agents, agents.c.id == corpora.c.agent_id).outerjoin(
        archives, archives.c.id == corpora.c.archive_id
    )
    owner = select(
        func.coalesce(agents.c.tenant_id, archives.c.tenant_id), func.coalesce(agents.c.id, archives.c.created_with, "")
    )
    for tenant_id, agent_id in await conn.execute(owner.select_from(owners).where(corpora.c.id == space.corpus_id)):
        await costs.add_for_today(conn, tenant_id, agent_id, "", totals.cost or 0)

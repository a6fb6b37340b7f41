"""An agent's facts, as the claims that they derive from."""

from collections.abc import Iterator
from types import MappingProxyType

from sqlalchemy import select

from perdure.domain.agents import Agent
from perdure.domain.base import Json
from perdure.domain.memory.bundles import AgentCopy, Bundle
from perdure.domain.memory.facts import Declared, FactClaim
from perdure.memory import facts
from perdure.memory.erasure.batch import BATCH, Batch, Counts
from perdure.memory.owned.base import Moment, Owned, each_agent
from perdure.memory.owned.ids import NewIds
from perdure.store.db import schema
from perdure.store.db.database import Connection, columns, load


async def _erase_facts(batch: Batch) -> Counts | None:
    if not (
        batch.cutoffs.learned
        and (ids := await facts.remove_before(batch.conn, batch.agent.id, batch.cutoffs.learned, BATCH))
    ):
        return None
    await batch.erasure.scrub_snapshots(batch.erasure.locked, "fact_ids", ids)
    await batch.spread(ids)
    return {"facts": len(ids)}


class Facts(Owned):
    """A sleep-time agent has none of its own."""

    tables = (schema.fact_ledgers, schema.many_valued, schema.single_valued)
    large_tables = (schema.facts, schema.claims)
    erasers = MappingProxyType({"facts": _erase_facts})

    async def pack(self, conn: Connection, agent: Agent) -> Json:
        claims = select(*columns(schema.claims, FactClaim)).filter_by(agent_id=agent.id)
        return {
            "claims": [load(FactClaim, row) for row in await conn.execute(claims.order_by(schema.claims.c.ordinal))],
            "many_valued": await facts.predicates_declared(conn, agent.id, Declared.MANY),
            "single_valued": await facts.predicates_declared(conn, agent.id, Declared.ONE),
        }

    async def unpack(self, conn: Connection, agent: Agent, copy: AgentCopy) -> None:
        await facts.restore(conn, agent.id, copy.claims, copy.many_valued, copy.single_valued)

    def ids(self, bundle: Bundle) -> Iterator[tuple[str, str]]:
        return (("fact", claim.id) for copy in bundle.agents for claim in copy.claims)

    def renumbered(self, bundle: Bundle, new: NewIds) -> Bundle:
        def claims(copy: AgentCopy) -> Json:
            return {
                "claims": [c.but(id=new(c.id, "fact"), message_id=new(c.message_id, "message")) for c in copy.claims]
            }

        return each_agent(bundle, claims)

    async def at_step(self, conn: Connection, fork: Bundle, moment: Moment) -> Bundle:
        main = moment.today.agents[0]
        claims = [claim for claim in main.claims if claim.created_at <= moment.step.created_at]
        known = {"claims": claims, "many_valued": main.many_valued, "single_valued": main.single_valued}
        return each_agent(fork, lambda _: known)

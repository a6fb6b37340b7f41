"""An agent's tools, with their approvals and secrets."""

from sqlalchemy import select

from perdure.domain.agents import Agent
from perdure.domain.base import Json
from perdure.domain.memory.bundles import AgentCopy, Bundle
from perdure.memory.owned.base import Moment, Owned, each_agent
from perdure.store.agents import secrets, tools
from perdure.store.db import schema
from perdure.store.db.database import Connection


class Tools(Owned):
    """The tools themselves are the tenant's, and must be there before an import. Of secrets, only names are copied."""

    tables = (schema.agent_tools, schema.kept_gates, schema.agent_secrets)

    async def pack(self, conn: Connection, agent: Agent) -> Json:
        gates = select(schema.tools.c.name, schema.agent_tools.c.requires_approval).join(schema.agent_tools)
        rows = await conn.execute(gates.filter_by(agent_id=agent.id).order_by(schema.tools.c.name))
        return {
            "tools": {row.name: row.requires_approval for row in rows},
            "kept_gates": await tools.gates_kept(conn, agent.id),
            "secret_names": (await secrets.names(conn, [agent.id]))[agent.id],
        }

    async def pack_shared(self, conn: Connection, copies: list[AgentCopy], *, with_files: bool) -> Json:
        names = [name for copy in copies for name in copy.tools]
        judges = [check.tool for copy in copies for check in copy.agent.checks if check.tool]
        names += [tool.name for tool in await tools.existing(conn, copies[0].agent.tenant_id, judges)]
        return {"tools": await tools.resolve(conn, copies[0].agent.tenant_id, names)}

    async def unpack(self, conn: Connection, agent: Agent, copy: AgentCopy) -> None:
        await tools.keep_gates(conn, agent.id, copy.kept_gates)
        attached = await tools.resolve(conn, agent.tenant_id, [*copy.tools])
        await tools.attach(conn, agent.id, attached)
        for tool in attached:
            if (gated := copy.tools[tool.name]) is not None:
                await tools.gate(conn, agent.id, tool, gated)

    async def at_step(self, conn: Connection, fork: Bundle, moment: Moment) -> Bundle:
        assert moment.run.plan, "a run with a step has been claimed"
        gated, copy = {tool.name: tool.requires_approval for tool in moment.run.plan.tools}, fork.agents[0]
        had = await tools.existing(conn, moment.step.tenant_id, [*gated])
        kept_gates = [*copy.kept_gates, *(name for name, is_gated in copy.tools.items() if is_gated)]
        then = {"tools": {tool.name: gated[tool.name] for tool in had}, "kept_gates": kept_gates}
        return each_agent(fork, lambda _: then).but(tools=had)

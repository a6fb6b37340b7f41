"""An agent's skills."""

import asyncio

from perdure.domain.agents import Agent
from perdure.domain.base import Json
from perdure.domain.memory.blocks import Author
from perdure.domain.memory.bundles import AgentCopy, Bundle
from perdure.domain.memory.skills import Skill
from perdure.memory.erasure.batch import Cutoffs
from perdure.memory.owned.base import Moment, each_agent
from perdure.memory.owned.shared import Shared
from perdure.memory.skills import checks
from perdure.memory.skills import store as skills
from perdure.store.agents.leftovers import Leftover
from perdure.store.db import schema
from perdure.store.db.database import Connection


class Skills(Shared):
    """A copy gets skills of its own, without their revisions."""

    tables = (schema.agent_skills,)
    table, link = schema.skills, schema.agent_skills.c.skill_id
    leftover, name = Leftover.SKILL, "skills"

    async def pack(self, conn: Connection, agent: Agent) -> Json:
        own = [] if agent.serves_id else await skills.of_agent(conn, agent)
        return {"skills": [await skills.files_of(conn, skill) for skill in own]}

    async def unpack(self, conn: Connection, agent: Agent, copy: AgentCopy) -> None:
        for content in copy.skills:
            name, description = await asyncio.to_thread(checks.described, content)
            skill = Skill(name=name, description=description, created_with=agent.id)
            await skills.create(conn, agent.tenant_id, skill, content, Author())
            await skills.attach(conn, agent, skill)

    async def at_step(self, conn: Connection, fork: Bundle, moment: Moment) -> Bundle:
        then = await skills.files_at(conn, moment.today.agents[0].agent, moment.step.created_at)
        return each_agent(fork, lambda _: {"skills": then})

    async def kept(self, conn: Connection, agent: Agent, cutoffs: Cutoffs) -> dict[str, list[str]]:
        return {"skills": [skill.id for skill in await skills.of_agent(conn, agent)]}

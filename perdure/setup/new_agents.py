"""Stores a new agent from its definition."""

from perdure.domain.agents import Agent
from perdure.domain.base import now
from perdure.domain.ids import new_id
from perdure.domain.runs.conversations import Conversation
from perdure.domain.templates import Definition
from perdure.memory import blocks, recall
from perdure.memory.skills import store as skills
from perdure.setup import sleeptime
from perdure.setup.folders import set_folders
from perdure.store.agents import agents, tools
from perdure.store.db.database import Connection
from perdure.store.runs import conversations
from perdure.tools.builtin.registry import default_tools


def all_tools(definition: Definition) -> list[str]:
    base = default_tools(definition.agent.type, with_sleeptime=bool(definition.sleeptime))
    return sorted({*(base if definition.base_tools else ()), *definition.tools})


async def store(conn: Connection, definition: Definition, agent_id: str) -> Agent:
    """Stores a new agent, with its own copies of the definition's blocks and opening messages."""
    name = definition.agent.name or f"agent_{agent_id[-8:]}"
    agent = definition.agent.but(id=agent_id, name=name, created_at=now(), updated_at=now())
    await agents.create(conn, agent)
    await recall.create(conn, agent)
    await tools.attach(conn, agent.id, await tools.resolve(conn, agent.tenant_id, all_tools(definition)))
    shared = [await blocks.get(conn, agent.tenant_id, block_id) for block_id in definition.block_ids]
    replaced = {block.label for block in shared} if agent.template else set()
    for block in (each.but(id=new_id("block")) for each in definition.blocks if each.label not in replaced):
        await blocks.create(conn, agent.tenant_id, block, created_with=agent.id)
        await blocks.attach(conn, agent.id, block)
    for block in shared:
        await blocks.attach(conn, agent.id, block)
    opening = [each.but(id=new_id("message"), created_at=now()) for each in definition.opening]
    await conversations.create(conn, Conversation(id=agent.id, tenant_id=agent.tenant_id, agent_id=agent.id), opening)
    for skill_id in definition.skill_ids:
        await skills.attach(conn, agent, await skills.get(conn, agent.tenant_id, skill_id))
    if definition.folder_ids:
        await set_folders(conn, agent, definition.folder_ids)
    if definition.sleeptime:
        return await sleeptime.configure(conn, agent, dict(definition.sleeptime), definition.sleeptime_model)
    return agent

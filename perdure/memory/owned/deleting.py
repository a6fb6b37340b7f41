"""Deletes agents. Whoever waits for one of their runs is told that it was cancelled."""

from sqlalchemy import delete, select, update

from perdure.domain.agents import Agent
from perdure.domain.ids import DELETED_TENANT
from perdure.memory.owned.registry import OWNED
from perdure.store.agents import graveyard, leftovers
from perdure.store.agents.leftovers import Leftover
from perdure.store.db import schema
from perdure.store.db.database import Connection
from perdure.store.db.paging import delete_rows
from perdure.store.db.schema import agents, conversations
from perdure.store.runs import deletion, sleeptime_cursors


async def remove_agent(conn: Connection, agent: Agent) -> None:
    """Deletes an agent, with what was made for it and nobody else uses. A later purge finds the rest."""
    await deletion.wind_up(conn, agent.tenant_id, conversations.c.agent_id == agent.id)
    await leftovers.note(conn, agent.tenant_id, agent.id, Leftover.AGENT, [agent.id])
    if agent.key:
        await leftovers.note_key(conn, agent.tenant_id, agent.id, agent.key)
    for ancestor_id in agent.ancestors:
        await leftovers.note(conn, agent.tenant_id, ancestor_id, Leftover.FORK, [agent.id])
    if agent.sleeptime:  # Before its blocks go, which a pass may be editing.
        await deletion.wind_up(conn, agent.tenant_id, conversations.c.agent_id == agent.sleeptime.helper_id)
    for owned in OWNED:
        await owned.delete(conn, agent)
    if agent.sleeptime:
        await remove_helper(conn, agent)
    await _remove_rows(conn, agent.id)


async def remove_helper(conn: Connection, agent: Agent) -> None:
    assert agent.sleeptime
    await deletion.wind_up(conn, agent.tenant_id, conversations.c.agent_id == agent.sleeptime.helper_id)
    await leftovers.note(conn, agent.tenant_id, agent.id, Leftover.AGENT, [agent.sleeptime.helper_id])
    await sleeptime_cursors.remove(conn, agent.id)
    await _remove_rows(conn, agent.sleeptime.helper_id)


async def _remove_rows(conn: Connection, agent_id: str) -> None:
    if not await graveyard.is_large(conn, _large_parts(agent_id)):
        await delete_rows(conn, agents, agents.c.id == agent_id)
        return
    for table in (table for owned in OWNED for table in owned.tables):
        await conn.execute(delete(table).filter_by(agent_id=agent_id))
    its_conversations = update(conversations).filter_by(agent_id=agent_id)
    await conn.execute(its_conversations.values(tenant_id=DELETED_TENANT, indexed_until=conversations.c.next_position))
    await graveyard.bury(conn, agents, agent_id, **dict.fromkeys(["key", "serves_id", "template", "retention"]))


async def remove_batch(conn: Connection, buried_id: str) -> bool:
    """Removes some of what is left of a buried agent or archive. Returns whether any is left."""
    if buried_id.startswith("agent-"):
        return await graveyard.remove_batch(conn, agents, buried_id, _large_parts(buried_id))
    return await graveyard.remove_batch(conn, schema.archives, buried_id, graveyard.parts_of_archive(buried_id))


def _large_parts(agent_id: str) -> graveyard.Parts:
    parts = []
    for table in (table for owned in reversed(OWNED) for table in owned.large_tables):
        if "agent_id" in table.c:
            parts.append((table, table.c.agent_id == agent_id))
        else:
            parts.append((table, table.c.conversation_id.in_(select(conversations.c.id).filter_by(agent_id=agent_id))))
    return parts

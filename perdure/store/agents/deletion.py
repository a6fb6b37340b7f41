"""Deleting agents and conversations. Whoever waits for one of their runs is told that it was cancelled."""

from sqlalchemy import func, select, text, update
from sqlalchemy.dialects.postgresql import array

from perdure.domain.agents import Agent
from perdure.domain.runs.protocol import ConversationRef
from perdure.store.agents import graveyard, leftovers
from perdure.store.agents.leftovers import Leftover
from perdure.store.db.database import Connection, load
from perdure.store.db.paging import Condition, delete_rows
from perdure.store.db.schema import (
    agent_archives,
    agent_blocks,
    agent_skills,
    archives,
    blocks,
    conversations,
    entries,
    messages,
    skills,
)
from perdure.store.runs import approvals, outbox, sleeptime_cursors


async def remove_agent(conn: Connection, agent: Agent) -> None:
    """Deletes an agent, and the blocks, skills and archives that were made for it and that nobody else uses."""
    await _wind_up(conn, agent.tenant_id, conversations.c.agent_id == agent.id)
    await _note_leftovers(conn, agent)
    if agent.sleeptime:
        await remove_helper(conn, agent)
    mine = select(agent_blocks.c.block_id).where(agent_blocks.c.agent_id == agent.id)
    shared = select(agent_blocks).where(agent_blocks.c.block_id == blocks.c.id, agent_blocks.c.agent_id != agent.id)
    await delete_rows(conn, blocks, blocks.c.id.in_(mine), blocks.c.created_with == agent.id, ~shared.exists())
    others = select(agent_skills).where(agent_skills.c.skill_id == skills.c.id, agent_skills.c.agent_id != agent.id)
    await delete_rows(conn, skills, skills.c.created_with == agent.id, ~others.exists())
    await graveyard.remove_agent(conn, agent.id)
    in_use = select(agent_archives).where(agent_archives.c.archive_id == archives.c.id).exists()
    for archive_id in await conn.scalars(select(archives.c.id).where(archives.c.created_with == agent.id, ~in_use)):
        await graveyard.remove_archive(conn, archive_id)


async def _note_leftovers(conn: Connection, agent: Agent) -> None:
    tenant_id = agent.tenant_id
    await leftovers.note(conn, tenant_id, agent.id, Leftover.AGENT, [agent.id])
    if agent.key:
        await leftovers.note_key(conn, tenant_id, agent.id, agent.key)
    for ancestor_id in agent.ancestors:
        await leftovers.note(conn, tenant_id, ancestor_id, Leftover.FORK, [agent.id])
    for kind, table, link in (
        (Leftover.ARCHIVE, archives, agent_archives.c.archive_id),
        (Leftover.BLOCK, blocks, agent_blocks.c.block_id),
        (Leftover.SKILL, skills, agent_skills.c.skill_id),
    ):
        used = select(link).where(link.table.c.agent_id.in_(agent.with_helper))
        made = select(table.c.id).where(table.c.created_with.in_(agent.with_helper))
        await leftovers.note(conn, tenant_id, agent.id, kind, await conn.scalars(used.union(made)))


async def remove_helper(conn: Connection, agent: Agent) -> None:
    assert agent.sleeptime
    await _wind_up(conn, agent.tenant_id, conversations.c.agent_id == agent.sleeptime.helper_id)
    await leftovers.note(conn, agent.tenant_id, agent.id, Leftover.AGENT, [agent.sleeptime.helper_id])
    await sleeptime_cursors.remove(conn, agent.id)
    await graveyard.remove_agent(conn, agent.sleeptime.helper_id)


async def remove_conversation(conn: Connection, tenant_id: str, conversation_id: str) -> None:
    """With the tasks that it delegated."""
    await _wind_up(conn, tenant_id, conversations.c.id == conversation_id)
    owner = select(conversations.c.agent_id).filter_by(id=conversation_id).correlate(None).scalar_subquery()
    its_tasks = conversations.c.agent_id == owner, conversations.c.side["parent_id"].as_string() == conversation_id
    for task_id in await conn.scalars(select(conversations.c.id).where(*its_tasks).order_by(conversations.c.ordinal)):
        await remove_conversation(conn, tenant_id, task_id)
    await _hand_over_originals(conn, conversation_id)
    await delete_rows(conn, conversations, conversations.c.id == conversation_id)


async def _hand_over_originals(conn: Connection, conversation_id: str) -> None:
    """Of a message's copies in forks, one becomes the original, so that recall still shows it once."""
    originals = select(messages.c.id).filter_by(conversation_id=conversation_id)
    # The index passed over the copies, and may not have reached their originals.
    forks = select(messages.c.conversation_id).where(messages.c.copy_of.in_(originals))
    await conn.execute(update(conversations).where(conversations.c.id.in_(forks)).values(indexed_until=1))
    heirs = select(messages.c.copy_of, func.min(messages.c.id).label("id")).where(messages.c.copy_of.in_(originals))
    heir = heirs.group_by(messages.c.copy_of).subquery()
    moved = update(entries).where(entries.c.message_id == heir.c.copy_of)
    await conn.execute(
        moved.values(
            message_id=heir.c.id,
            conversation_id=select(messages.c.conversation_id).where(messages.c.id == heir.c.id).scalar_subquery(),
        )
    )
    quoting = update(messages).where(text("messages.cites <> '{}'"), messages.c.cites.contains(array([heir.c.copy_of])))
    await conn.execute(quoting.values(cites=func.array_replace(messages.c.cites, heir.c.copy_of, heir.c.id)))
    await conn.execute(
        update(messages)
        .where(messages.c.copy_of == heir.c.copy_of)
        .values(copy_of=func.nullif(heir.c.id, messages.c.id))
    )


async def _wind_up(conn: Connection, tenant_id: str, which: Condition) -> None:
    # Conversations first, as every writer locks them, so that work in flight ends before the rows go.
    doomed = select(conversations.c.agent_id, conversations.c.id).where(which).order_by(conversations.c.ordinal)
    refs = [load(ConversationRef, row) for row in await conn.execute(doomed.with_for_update())]
    for ref in refs:
        await approvals.cancel_everything(conn, ref.conversation_id)
    await outbox.wake(conn, tenant_id, refs)  # Each workflow finds no conversation, and completes.

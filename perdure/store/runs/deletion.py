"""Deletes conversations. Whoever waits for one of their runs is told that it was cancelled."""

from sqlalchemy import func, select, text, update
from sqlalchemy.dialects.postgresql import array

from perdure.domain.runs.protocol import ConversationRef
from perdure.store.db.database import Connection, load
from perdure.store.db.paging import Condition, delete_rows
from perdure.store.db.schema import (
    conversations,
    entries,
    messages,
)
from perdure.store.runs import approvals, outbox


async def remove_conversation(conn: Connection, tenant_id: str, conversation_id: str) -> None:
    """With the tasks that it delegated."""
    await wind_up(conn, tenant_id, conversations.c.id == conversation_id)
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
    heir = heirs.where(messages.c.conversation_id != conversation_id).group_by(messages.c.copy_of).subquery()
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


async def wind_up(conn: Connection, tenant_id: str, which: Condition) -> None:
    """Locks conversations that are about to go, as every writer does, and ends their work."""
    doomed = select(conversations.c.agent_id, conversations.c.id).where(which).order_by(conversations.c.ordinal)
    refs = [load(ConversationRef, row) for row in await conn.execute(doomed.with_for_update())]
    for ref in refs:
        await approvals.cancel_everything(conn, ref.conversation_id)
    await outbox.wake(conn, tenant_id, refs)  # Each workflow finds no conversation, and completes.

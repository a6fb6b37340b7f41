"""Erases a batch of an agent's old messages."""

from datetime import datetime

from sqlalchemy import delete, or_, select, update

from perdure.domain.runs.messages import Message, Role
from perdure.memory.erasure import redaction
from perdure.memory.erasure.batch import BATCH, Batch, Counts
from perdure.memory.erasure.cascade import IS_ERASED
from perdure.memory.index import corpora
from perdure.store.db import schema
from perdure.store.db.database import load
from perdure.store.db.paging import Condition, delete_rows
from perdure.store.runs import waits
from perdure.store.runs.messages import MESSAGES

_MESSAGES, _WAITS = schema.messages.c, schema.waits.c


def old_messages(agent_ids: list[str], before: datetime) -> list[Condition]:
    return [_MESSAGES.agent_id.in_(agent_ids), _MESSAGES.created_at < before, _MESSAGES.role != Role.INSTRUCTIONS]


async def erase_messages(batch: Batch) -> Counts | None:
    if not (before := batch.cutoffs.messages):
        return None
    conn, erasure, ids = batch.conn, batch.erasure, batch.agent.with_helper
    current = {each.summary_id for each in erasure.locked.values() if each.summary_id}
    here = _MESSAGES.conversation_id.in_(batch.free)
    old = select(_MESSAGES.id).where(*old_messages(ids, before), here, ~(_MESSAGES.id.in_(current) & IS_ERASED))
    chosen = [
        each
        for one in ids
        for each in await conn.scalars(old.filter_by(agent_id=one).order_by(_MESSAGES.created_at).limit(BATCH))
    ]
    if not chosen:
        await conn.execute(
            delete(schema.refusals).where(schema.refusals.c.agent_id.in_(ids), schema.refusals.c.created_at < before)
        )
        return None
    found = await erasure.find(here, or_(_MESSAGES.id.in_(chosen), _MESSAGES.copy_of.in_(chosen)))
    found += [each for where, message in found if message.calls for each in await _results(batch, where, message)]
    gone = {message.id: (where, message) for where, message in found if message.id not in current}
    for where, message in gone.values():
        erasure.rewritten[where][message.id] = redaction.erased(message)
    for where, summary in ((where, message) for where, message in found if message.id in current):
        await erasure.rewrite(where, redaction.erased(summary))  # It stays until its own eraser has replaced it.
    await waits.remove(conn, _WAITS.agent_id.in_(ids), waits.in_messages([*gone]))
    run_ids = {message.run_id for _, message in gone.values() if message.run_id}
    await conn.execute(delete(schema.previews).where(schema.previews.c.run_id.in_(run_ids)))
    await delete_rows(conn, schema.messages, _MESSAGES.id.in_([*gone]))
    await batch.spread([*gone])
    for name in {message.name for _, message in gone.values() if message.name}:
        await corpora.forget_speaker(conn, batch.agent.id, name)
    return {"messages": len(gone)}


async def _results(batch: Batch, conversation_id: str, reply: Message) -> list[tuple[str, Message]]:
    """A reply's results go with it, even if they came later: providers refuse a result with no call."""
    following = MESSAGES.where(_MESSAGES.conversation_id == conversation_id, _MESSAGES.position > reply.position)
    rows = await batch.conn.execute(
        following.where(_MESSAGES.role == Role.TOOL).order_by(_MESSAGES.position).limit(len(reply.calls))
    )
    return [(conversation_id, each) for row in rows if (each := load(Message, row)).step_id == reply.step_id]


async def erase_titles(batch: Batch) -> Counts | None:
    """Of the conversations that have nothing left. A chat app makes a title from the first message."""
    if batch.cutoffs.is_retention:
        return None
    table = schema.conversations.c
    left = select(_MESSAGES.id).where(
        _MESSAGES.conversation_id == table.id, _MESSAGES.role != Role.INSTRUCTIONS, ~IS_ERASED
    )
    emptied = update(schema.conversations).where(
        table.agent_id == batch.agent.id,
        table.side.is_(None),
        table.updated_at < batch.cutoffs.messages,
        table.next_position > 1,
        table.title.is_not(None) | table.description.is_not(None),
        ~left.exists(),
    )
    count = (await batch.conn.execute(emptied.values(title=None, description=None))).rowcount
    return {"titles": count} if count else None

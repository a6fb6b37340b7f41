"""Erasing for good: the item goes, and so does every copy that Perdure itself made of it."""

from collections.abc import Sequence

from sqlalchemy import or_, select

from perdure.domain.agents import Agent
from perdure.domain.errors import Conflict, Invalid
from perdure.domain.messages import Message, Role
from perdure.domain.passages import Passage
from perdure.memory import archives, facts
from perdure.memory.erasure import redaction, run_records
from perdure.memory.erasure.cascade import Erased, Erasure
from perdure.memory.index import corpora
from perdure.store import deferred_calls, messages, schema, steps
from perdure.store.database import Connection
from perdure.store.paging import delete_rows

_MESSAGES = schema.messages.c


async def erase_message(conn: Connection, agent: Agent, message_id: str) -> Erased:
    erasure = await Erasure.begin(conn, [agent.id])
    message = await messages.get(conn, agent.id, message_id)
    message = await messages.get(conn, agent.id, message.copy_of) if message.copy_of else message
    if message.role is Role.INSTRUCTIONS:
        raise Invalid("That is the agent's instructions. Change its `system` instead.")
    if (
        message.calls
        and message.run_id
        and any(c.step_id == message.step_id for c in await steps.open_calls(conn, [message.run_id]))
    ):
        raise Conflict("That message's calls have no results yet. Let them finish, or cancel the run, first.")
    asked = await deferred_calls.following(conn, [message.run_id]) if message.calls and message.run_id else []
    if any(each.is_open and each.message_id == message.id for each in asked):
        raise Conflict("A call in that message is waiting for approval. Deny it first.")
    (group,) = [[message]] if message.call_index else await messages.with_siblings(conn, [message])
    ids = [each.id for each in group]
    ids += await erasure.scrub_decisions(message)
    for conversation_id, each in await erasure.find(or_(_MESSAGES.id.in_(ids), _MESSAGES.copy_of.in_(ids))):
        await erasure.rewrite(conversation_id, redaction.erased(each))
    in_run = select(schema.steps.c.id).filter_by(run_id=message.run_id)
    edited = select(schema.block_revisions.c.block_id).where(schema.block_revisions.c.step_id.in_(in_run)).distinct()
    derived = {
        "facts_learned_from_it": await facts.learned_from(conn, agent.id, ids),
        "blocks_edited_in_its_run": list(await conn.scalars(edited)),
        "forks_that_may_hold_it": await run_records.forks_since(conn, agent.tenant_id, agent.id, message),
    }
    erased = await erasure.finish(message_id, ids)
    if message.name:
        await corpora.forget_speaker(conn, agent.id, message.name)
    return erased.but(**derived)


async def erase_passage(conn: Connection, passage: Passage) -> Erased:
    erasure = await Erasure.begin(conn, await archives.agent_ids(conn, passage.archive_id))
    await remove_passages(erasure, [passage])
    return await erasure.finish(passage.id, [passage.id])


async def remove_passages(erasure: Erasure, passages: Sequence[Passage]) -> None:
    """Deletes passages, and takes the tags that only they had out of stored prompts."""
    conn, table = erasure.conn, schema.passages.c
    await delete_rows(conn, schema.passages, table.id.in_([passage.id for passage in passages]))
    gone = [
        tag
        for archive_id, tag in {(passage.archive_id, tag) for passage in passages for tag in passage.tags}
        if not await conn.scalar(
            select(table.id).where(table.archive_id == archive_id, table.tags.contains([tag])).limit(1)
        )
    ]
    if gone:
        await erasure.scrub_tags(gone)


async def erase_fact(conn: Connection, agent: Agent, fact_id: str) -> Erased:
    erasure = await Erasure.begin(conn, [agent.memory_id])
    ids = await facts.remove(conn, agent.memory_id, fact_id)
    await erasure.scrub_snapshots(erasure.locked, "fact_ids", ids)
    return await erasure.finish(fact_id, ids)


async def without_erased(conn: Connection, message: Message) -> Message:
    """Removes from a new message whatever was erased while it was being made."""
    if not message.cites:
        return message
    gone = set(await conn.scalars(select(schema.erasures.c.id).where(schema.erasures.c.id.in_(message.cites))))
    return redaction.without(message, gone) if gone else message

"""Erasing for good: the item goes, and so does every copy that Perdure itself made of it."""

from collections.abc import Collection, Sequence

from sqlalchemy import or_, select

from perdure.domain.agents import Agent
from perdure.domain.errors import Conflict, Invalid
from perdure.domain.memory.passages import Passage
from perdure.domain.runs.approvals import Approval
from perdure.domain.runs.calls import call_key
from perdure.domain.runs.messages import Message, Role
from perdure.domain.runs.runs import Run
from perdure.domain.runs.waits import late_result_id
from perdure.memory import archives, facts
from perdure.memory.erasure import redaction, request_texts, run_records
from perdure.memory.erasure.cascade import Erased, Erasure
from perdure.memory.index import corpora
from perdure.store.agents import erasure_log
from perdure.store.agents.erasure_log import Entry, Erasable
from perdure.store.db import schema
from perdure.store.db.database import Connection
from perdure.store.db.paging import delete_rows
from perdure.store.runs import conversations, inner_calls, messages, steps, tasks, waits
from perdure.store.runs.turns import in_turns_of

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
    in_it = waits.in_messages([message.id])
    if any(each.is_open or not each.result for each in await waits.find(conn, Approval, in_it, agent_id=agent.id)):
        raise Conflict("A call in that message is waiting for approval. Deny it first.")
    instructed = await request_texts.runs_with_texts(conn, [message])
    if await _goes_on(erasure, instructed):
        raise Conflict("Its turn goes on, under instructions or tools that came with it. Let it finish, or cancel it.")
    await erasure_log.add(conn, Entry(kind=Erasable.MESSAGE, item_id=message.id))
    (group,) = [[message]] if message.call_index else await messages.with_siblings(conn, [message])
    call_keys = await _call_keys(conn, group)
    late_results = await messages.with_ids(conn, [*map(late_result_id, call_keys)])
    ids = [*{each.id: None for each in (*group, *late_results, *await _requests_of_scripts(erasure, message))}]
    ids += await erasure.scrub_decisions(message) + await _of_tasks(erasure, call_keys)
    ids += await request_texts.format_notices(conn, instructed)
    for conversation_id, each in await erasure.find(or_(_MESSAGES.id.in_(ids), _MESSAGES.copy_of.in_(ids))):
        await erasure.rewrite(conversation_id, redaction.erased(each))
    in_run = select(schema.steps.c.id).filter_by(run_id=message.run_id)
    edited = select(schema.block_revisions.c.block_id).where(schema.block_revisions.c.step_id.in_(in_run)).distinct()
    written = select(schema.skill_revisions.c.skill_id).where(schema.skill_revisions.c.step_id.in_(in_run)).distinct()
    derived = {
        "facts_learned_from_it": await facts.learned_from(conn, agent.id, ids),
        "blocks_edited_in_its_run": list(await conn.scalars(edited)),
        "skills_written_in_its_run": list(await conn.scalars(written)),
        "forks_that_may_hold_it": await run_records.forks_since(conn, agent.tenant_id, agent.id, message),
    }
    erased = await erasure.finish(message_id, ids)
    if message.name:
        await corpora.forget_speaker(conn, agent.id, message.name)
    return erased.but(**derived)


async def _goes_on(erasure: Erasure, instructed: Sequence[Run]) -> bool:
    """Whether the turn of these runs has yet to end."""
    theirs = schema.waits.c.run_id.in_([run.id for run in instructed])
    asked = await waits.find(erasure.conn, Approval, waits.IS_APPROVAL, theirs)
    return any(not run.status.finished for run in instructed) or any(each.is_open or not each.result for each in asked)


async def _requests_of_scripts(erasure: Erasure, message: Message) -> list[Message]:
    """Those with which the scripts of a message's step have asked for approval."""
    if not (message.step_id and message.run_id):
        return []
    in_turn = select(schema.runs.c.id).where(in_turns_of([message.run_id]))
    asking = (_MESSAGES.run_id.in_(in_turn), _MESSAGES.step_id == message.step_id, _MESSAGES.role == Role.APPROVAL)
    return [each for _, each in await erasure.find(*asking)]


async def _call_keys(conn: Connection, group: Sequence[Message]) -> set[str]:
    """Of the calls that these messages make, or whose results they are."""
    keys = {call_key(m.step_id or "", m.call_index or 0) for m in group if m.role is Role.TOOL}
    keys |= {call_key(m.step_id or "", index) for m in group for index in range(len(m.calls))}
    for step_id in {m.step_id for m in group if m.step_id}:
        keys |= {each.key for each in await inner_calls.of_step(conn, step_id)}
    for notice in (m for m in group if m.role is Role.NOTICE and m.cites):
        for reply in await messages.with_ids(conn, notice.cites[:1]):
            its_calls = [call_key(reply.step_id or "", index) for index in range(len(reply.calls))]
            its_calls += [each.key for each in await inner_calls.of_step(conn, reply.step_id or "")]
            keys |= {key for key in its_calls if late_result_id(key) == notice.id}
    return keys


async def _of_tasks(erasure: Erasure, call_keys: Collection[str]) -> list[str]:
    """All that was said in the tasks that these calls gave, and in their own."""
    task_ids = {*map(tasks.conversation_id, call_keys)}
    for each in erasure.locked.values():  # Oldest first, so a task comes after the one that gave it.
        if each.side and each.side.parent_id in task_ids:
            task_ids.add(each.id)
    if not (task_ids := task_ids & erasure.locked.keys()):
        return []
    if task_ids.intersection(await conversations.busy(erasure.conn, erasure.locked[min(task_ids)].agent_id)):
        raise Conflict("A task that this message gave is still running. Let it finish, or cancel the run, first.")
    return [
        m.id
        for _, m in await erasure.find(_MESSAGES.conversation_id.in_(task_ids), _MESSAGES.role != Role.INSTRUCTIONS)
    ]


async def erase_passage(conn: Connection, passage: Passage) -> Erased:
    erasure = await Erasure.begin(conn, await archives.agent_ids(conn, passage.archive_id))
    await erasure_log.add(conn, Entry(kind=Erasable.PASSAGE, item_id=passage.id))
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
    await erasure_log.add(conn, Entry(kind=Erasable.FACT, item_id=fact_id))
    await erasure.scrub_snapshots(erasure.locked, "fact_ids", ids)
    return await erasure.finish(fact_id, ids)


async def without_erased(conn: Connection, message: Message) -> Message:
    """Removes from a new message whatever was erased while it was being made."""
    if not message.cites:
        return message
    gone = set(await conn.scalars(select(schema.erasures.c.id).where(schema.erasures.c.id.in_(message.cites))))
    return redaction.without(message, gone) if gone else message

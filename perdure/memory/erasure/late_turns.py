"""A turn that was accepted before an erasure's cut, and went on after it, belongs to the past as a whole.

All that it stored is dated before the cut, and the erasure then finds it with the rest.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from difflib import SequenceMatcher
from itertools import pairwise

from sqlalchemy import Select, Table, func, select, update

from perdure.domain.agents import Agent
from perdure.domain.ids import derived_id
from perdure.domain.memory.blocks import Author
from perdure.domain.runs.messages import Role, ToolResult
from perdure.domain.tools.tools import DELEGATE, Trait, names_with
from perdure.memory import blocks
from perdure.memory.erasure.cascade import Erasure
from perdure.memory.skills import store as skills
from perdure.store.agents import tools
from perdure.store.db import schema
from perdure.store.db.database import Connection
from perdure.store.db.paging import Condition, delete_rows
from perdure.store.db.schema import block_revisions, calls, claims, messages, runs, steps, waits
from perdure.store.runs import tasks, turns
from perdure.store.runs.schedules import IS_WAKE_UP
from perdure.store.runs.waits import IS_APPROVAL


async def date_back(erasure: Erasure, agent: Agent, cut: datetime, *, with_learned: bool) -> None:
    """Moves those turns to before the cut. They must have ended."""
    conn = erasure.conn
    run_ids = await _late_runs(conn, agent, cut)
    its_steps = select(steps.c.id).where(steps.c.run_id.in_(run_ids))
    its_prompts = select(steps.c.snapshot_id).where(steps.c.run_id.in_(run_ids))
    while_it_ran = select(runs.c.id).where(
        runs.c.id.in_(run_ids),
        runs.c.conversation_id == schema.snapshots.c.conversation_id,
        schema.snapshots.c.created_at.between(runs.c.created_at, runs.c.completed_at),
    )
    await _move(conn, cut, runs, runs.c.id.in_(run_ids))
    await _move(conn, cut, messages, messages.c.run_id.in_(run_ids))
    await _move(conn, cut, schema.snapshots, schema.snapshots.c.id.in_(its_prompts))
    await _move(
        conn, cut, schema.snapshots, schema.snapshots.c.conversation_id.in_(erasure.locked), while_it_ran.exists()
    )
    await _move(
        conn,
        cut,
        schema.refusals,
        schema.refusals.c.agent_id.in_(agent.with_helper),
        schema.refusals.c.step_id.in_(its_steps),
    )
    if with_learned:
        await _date_back_learned(erasure, agent, cut, run_ids)
        await _undo_block_edits(erasure, agent, cut, its_steps)
        written = select(schema.skill_revisions.c.skill_id).where(
            schema.skill_revisions.c.version == 1, schema.skill_revisions.c.step_id.in_(its_steps)
        )
        await delete_rows(
            conn, schema.skills, schema.skills.c.id.in_(skills.own_ids([agent.id])), schema.skills.c.id.in_(written)
        )


async def _move(conn: Connection, cut: datetime, table: Table, *which: Condition) -> None:
    late = update(table).where(table.c.created_at >= cut, *which)
    await conn.execute(late.values(created_at=cut - timedelta(microseconds=1)))


async def _late_runs(conn: Connection, agent: Agent, cut: datetime) -> set[str]:
    """The runs that had not ended at the cut, and all that came of them: after pauses, for verdicts and as tasks."""
    old = select(runs.c.id).where(runs.c.agent_id.in_(agent.with_helper), runs.c.created_at < cut)
    answered_late = select(waits.c.run_id).where(
        waits.c.agent_id.in_(agent.with_helper), IS_APPROVAL, waits.c.resolved_at >= cut
    )
    fresh = set(await conn.scalars(old.where((runs.c.completed_at >= cut) | runs.c.id.in_(answered_late))))
    found = set[str]()
    while fresh:
        found |= fresh
        delegated = select(calls.c.step_id, calls.c["index"]).join(steps).where(steps.c.run_id.in_(fresh))
        task_ids = [
            tasks.conversation_id(derived_id("call", step_id, index))
            for step_id, index in await conn.execute(delegated.where(calls.c.tool == DELEGATE))
        ]
        following = select(runs.c.id).where(turns.in_turns_of(fresh))
        in_tasks = select(runs.c.id).where(runs.c.conversation_id.in_(task_ids))
        fresh = set(await conn.scalars(following.union(in_tasks))) - found
    return found


async def _date_back_learned(erasure: Erasure, agent: Agent, cut: datetime, run_ids: set[str]) -> None:
    """Their passages, facts and wake-up notes, and whatever fact was learned later from a message that goes."""
    conn = erasure.conn
    results = [
        (part.tool, message.cites[0])
        for _, message in await erasure.find(messages.c.run_id.in_(run_ids), messages.c.role == Role.TOOL)
        for part in message.parts
        if isinstance(part, ToolResult) and message.cites
    ]
    used = await tools.existing(conn, agent.tenant_id, sorted({tool for tool, _ in results}))
    storing = names_with(Trait.QUOTES_MEMORY, used)
    stored_ids = [item_id for tool, item_id in results if tool in storing]
    await _move(conn, cut, schema.passages, schema.passages.c.id.in_(stored_ids))
    old_source = select(messages.c.id).where(messages.c.id == claims.c.message_id, messages.c.created_at < cut)
    await _move(conn, cut, claims, claims.c.agent_id == agent.id, claims.c.id.in_(stored_ids) | old_source.exists())
    while_it_ran = select(runs.c.id).where(
        runs.c.id.in_(run_ids),
        runs.c.conversation_id == waits.c.conversation_id,
        waits.c.created_at.between(runs.c.started_at, runs.c.completed_at),
    )
    await _move(conn, cut, waits, waits.c.agent_id == agent.id, IS_WAKE_UP, while_it_ran.exists())


async def _undo_block_edits(erasure: Erasure, agent: Agent, cut: datetime, its_steps: Select[str]) -> None:
    """Takes their edits out of the agent's own blocks. The revisions that held them become part of the past."""
    conn = erasure.conn
    edits = select(block_revisions.c.block_id, func.array_agg(block_revisions.c.version)).where(
        block_revisions.c.step_id.in_(its_steps), block_revisions.c.block_id.in_(blocks.unshared_ids(agent.with_helper))
    )
    edited = edits.group_by(block_revisions.c.block_id).order_by(block_revisions.c.block_id)
    for block_id, versions in await conn.execute(edited):
        block = await blocks.get(conn, agent.tenant_id, block_id, lock=True)
        value = block.value
        since = await blocks.revisions(conn, block_id, block.version - min(versions) + 2)
        for revision, previous in pairwise(since):
            if revision.version in versions:
                value = without_edit(value, previous.value, revision.value)
        if 1 in versions:  # The turn made the block.
            value = without_edit(value, "", since[-1].value)
        block = await blocks.revise(conn, block, Author(), value=value, limit=max(block.limit, len(value)))
        replaced = (block_revisions.c.block_id == block_id, block_revisions.c.version < block.version)
        await _move(conn, cut, block_revisions, *replaced)
        # Or the next turn would be told of this change, with the lines that it took out.
        for conversation in erasure.locked.values():
            await erasure.drop_prompt(conversation)


def without_edit(value: str, before: str, after: str) -> str:
    """Undoes the edit that turned `before` into `after`, in a value that others may have edited since."""
    if value == after:
        return before
    lines, old, new = value.splitlines(), before.splitlines(), after.splitlines()
    for change, old_start, old_end, new_start, new_end in SequenceMatcher(None, old, new).get_opcodes():
        if change in ("insert", "replace"):
            lines = _replaced(lines, new[new_start:new_end], old[old_start:old_end])
    return "\n".join(lines)


def _replaced(lines: Sequence[str], written: Sequence[str], earlier: Sequence[str]) -> list[str]:
    """Puts the earlier lines where the first of the written ones still stands, and drops the others."""
    result: list[str] = []
    for line in lines:
        if line.strip() and line in written:
            result += earlier
            earlier = []
        else:
            result.append(line)
    return result

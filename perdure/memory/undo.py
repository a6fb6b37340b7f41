"""Takes back what a turn has written to memory, unless someone has built on it."""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import func, select, text

from perdure.domain.agents import Agent
from perdure.domain.errors import Refusal
from perdure.domain.memory.blocks import Author, Block
from perdure.domain.runs.messages import Message, Role, ToolResult
from perdure.domain.text import to_json_text
from perdure.domain.tools.tools import ARCHIVAL_INSERT
from perdure.memory import blocks, facts
from perdure.memory.skills import checks
from perdure.memory.skills import store as skills
from perdure.store.db import schema
from perdure.store.db.database import Connection
from perdure.store.db.paging import delete_rows

_AUTHOR = Author(name="regenerate")


async def undo(conn: Connection, agent: Agent, turn: Sequence[Message], since: datetime) -> list[str]:
    """Returns a line for each edit that stays. They name no content, since no erasure could find it there."""
    step_ids = list({message.step_id for message in turn if message.step_id})
    input_ids = [message.id for message in turn if message.role.is_input]
    until = max(message.created_at for message in turn)
    staying = [
        *await _blocks(conn, agent, step_ids),
        *await _skills(conn, agent, step_ids),
        *await _passages(conn, turn, since),
    ]
    if kept := await facts.take_back(conn, agent.memory_id, input_ids, since, until):
        staying.append(f"{len(kept)} of your changes to facts.")
    return staying


async def _blocks(conn: Connection, agent: Agent, step_ids: Sequence[str]) -> list[str]:
    edits, staying = await blocks.revisions_in(conn, step_ids), []
    for block_id in sorted({edit.block_id for edit in edits}):
        block = await blocks.get(conn, agent.tenant_id, block_id, lock=True)
        if not await _restored(conn, agent, block, {edit.version for edit in edits if edit.block_id == block_id}):
            staying.append(f"Your edit of the block {to_json_text(block.label)}.")
    return staying


async def _restored(conn: Connection, agent: Agent, block: Block, own_versions: set[int]) -> bool:
    if not _are_the_last(own_versions, block.version):
        return False
    if min(own_versions) == 1:
        await blocks.detach(conn, agent.id, block.id)
        return True
    try:
        async with conn.savepoint():
            before = await blocks.revision(conn, block.id, min(own_versions) - 1)
            await blocks.revise(conn, block, _AUTHOR, **before.model_dump(include={"value", "label", "description"}))
    except Refusal:  # Its earlier version has been erased, or another block has its label.
        return False
    return True


def _are_the_last(own_versions: set[int], latest: int) -> bool:
    return own_versions == set(range(min(own_versions), latest + 1))


async def _skills(conn: Connection, agent: Agent, step_ids: Sequence[str]) -> list[str]:
    table, staying = schema.skill_revisions.c, []
    written = select(table.skill_id, func.array_agg(table.version)).where(table.step_id.in_(step_ids))
    for skill_id, versions in await conn.execute(written.group_by(table.skill_id).order_by(table.skill_id)):
        skill = await skills.get(conn, agent.tenant_id, skill_id, lock=True)
        earlier = {each.version for each in await skills.revisions(conn, skill, len(versions) + 1)}
        if not _are_the_last(set(versions), skill.version) or (min(versions) > 1 and min(versions) - 1 not in earlier):
            staying.append(f"What you wrote in the skill {skill.name}.")
        elif min(versions) == 1:
            await skills.detach(conn, agent, skill.id)
        else:
            before = await skills.files_of(conn, skill, min(versions) - 1)
            await skills.revise(conn, skill, checks.described(before)[1], before, _AUTHOR)
    return staying


async def _passages(conn: Connection, turn: Sequence[Message], since: datetime) -> list[str]:
    """One that another turn has found stays."""
    results = [(m.parts[0], m.cites) for m in turn if m.role is Role.TOOL]
    ids = [
        cites[0] for part, cites in results if isinstance(part, ToolResult) and part.tool == ARCHIVAL_INSERT and cites
    ]
    if not ids:
        return []
    table, messages = schema.passages.c, schema.messages.c
    quoting = select(func.unnest(messages.cites)).where(text("cites <> '{}'"), messages.cites.overlap(ids))
    found = set(await conn.scalars(quoting.where(messages.id.not_in([message.id for message in turn]))))
    await delete_rows(conn, schema.passages, table.id.in_(set(ids) - found), table.created_at >= since)
    return ["A note that you stored in archival memory."] if found.intersection(ids) else []

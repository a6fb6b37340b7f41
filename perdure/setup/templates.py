"""Brings one agent up to its template's version. A rollout writes to no agent: each follows when it is next used."""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager

from perdure.domain.agents import Agent, Overrides
from perdure.domain.errors import Invalid, Refusal
from perdure.domain.ids import new_id
from perdure.domain.memory.blocks import Author, Block
from perdure.domain.memory.passages import ArchiveKind
from perdure.domain.memory.skills import SKILL_OPEN
from perdure.domain.rules.rules import RuleType
from perdure.domain.templates import Definition
from perdure.memory import archives, blocks
from perdure.memory.context.instructions import is_for_memory
from perdure.memory.skills import store as skills
from perdure.setup import sleeptime
from perdure.setup.folders import set_folders
from perdure.store.agents import agents, templates, tools
from perdure.store.db.database import Connection
from perdure.store.runs import conversations, refusals
from perdure.store.runs.refusals import Refused
from perdure.tools.builtin.files import FILE_TOOLS
from perdure.tools.builtin.registry import default_tools

_BLOCK_FIELDS = {"value", "description", "limit", "read_only", "tags", "metadata"}


async def catch_up(conn: Connection, agent: Agent) -> Agent:
    """Applies the version that is due, if any. The caller has locked one of the agent's conversations."""
    agent = await agents.get(conn, agent.tenant_id, agent.id, lock=True)
    if not (number := await templates.version_due(conn, agent)):
        return agent
    return await follow(conn, agent.revised(), number)


async def join(conn: Connection, agent: Agent, name: str) -> Agent:
    """Puts a locked agent on a template. What it has learned stays."""
    if agent.serves_id:
        raise Invalid("A sleep-time agent is on the template of the agent that it serves.")
    number = (await templates.get(conn, agent.tenant_id, name)).version_for(agent.id)
    definition = (await templates.version(conn, agent.tenant_id, name, number)).definition
    if (wanted := definition.agent.type) != agent.type:
        raise Invalid(f"The template {name} is for the type {wanted}, and this agent is a {agent.type}.")
    agent = await _linked(conn, agent, name)
    gates = await tools.own_gates(conn, agent.id) | dict.fromkeys(_ruled(agent) - _ruled(definition.agent), True)
    kept = dict.fromkeys(await _further_memory_tools(conn, agent, definition), True)
    return await follow(conn, agent.overriding(tools=kept, gates=gates), number)


def _ruled(agent: Agent) -> set[str]:
    """The tools that its rules ask approval for."""
    return {rule.tool_name for rule in agent.rules if rule.type is RuleType.APPROVAL}


async def _further_memory_tools(conn: Connection, agent: Agent, definition: Definition) -> list[str]:
    """Those that the agent was given by name, and that the template neither has nor turns off."""
    if not definition.base_tools:
        return []
    settled = {*definition.tools, *default_tools(agent.type)}
    if definition.sleeptime:
        settled.update(default_tools(agent.type, with_sleeptime=True))
    return [t.name for t in await tools.of_agent(conn, agent.id) if is_for_memory(t) and t.name not in settled]


async def leave(conn: Connection, agent: Agent) -> Agent:
    """Takes a locked agent off its template. It stays as the template's present version has it."""
    if agent.serves_id:
        raise Invalid("A sleep-time agent is on the template of the agent that it serves.")
    if number := await templates.version_due(conn, agent):
        agent = await follow(conn, agent, number)
    if agent.sleeptime:
        await catch_up(conn, await agents.get(conn, agent.tenant_id, agent.sleeptime.helper_id))
    return await _linked(conn, agent, None)


async def _linked(conn: Connection, agent: Agent, name: str | None) -> Agent:
    link = {"template": name, "template_version": None, "overrides": None}
    if agent.sleeptime:
        helper = await agents.get(conn, agent.tenant_id, agent.sleeptime.helper_id, lock=True)
        await agents.save(conn, helper.but(**link))
    await agents.save(conn, agent := agent.but(**link))
    return agent


async def follow(conn: Connection, agent: Agent, number: int, *, afresh: Collection[str] = ()) -> Agent:
    """Applies a version to a locked agent. It loses its own changes to the `blocks` or `folders` in `afresh`."""
    assert agent.template
    version, was = await templates.version(conn, agent.tenant_id, agent.template, number), agent
    old = None
    if agent.template_version:
        old = (await templates.version(conn, agent.tenant_id, agent.template, agent.template_version)).definition
    await agents.save(conn, agent := await templates.applied(conn, agent, version))
    if (was.model, was.response_format) != (agent.model, agent.response_format):
        await conversations.offer_withheld_again(conn, agent.id)
    if agent.serves_id:
        return agent
    new = version.definition
    if not agent.has_own("sleeptime"):
        agent = await _follow_sleeptime(conn, agent, new)
    if not agent.has_own("blocks"):
        await _follow_blocks(conn, agent, None if "blocks" in afresh else old, new, overwrite="blocks" in afresh)
    await _follow_locks(conn, agent, old, new)
    if not agent.has_own("folders"):
        await _follow_folders(conn, agent, None if "folders" in afresh else old, new)
    await _follow_skills(conn, agent, old, new)
    if not agent.has_own("tools"):
        await _follow_tools(conn, agent, new)
    return agent


def tool_names(agent: Agent, definition: Definition, *, has_folders: bool, has_skills: bool) -> list[str]:
    """The tools that an agent has under a definition, with those that it has added and less those it has removed."""
    base = default_tools(agent.type, with_sleeptime=bool(agent.sleeptime)) if definition.base_tools else []
    usual = [*base, *definition.tools, *(FILE_TOOLS if has_folders else ()), *([SKILL_OPEN] if has_skills else ())]
    chosen = dict.fromkeys(usual, True) | (agent.overrides.tools if agent.overrides else {})
    return [name for name, is_wanted in chosen.items() if is_wanted]


async def _follow_sleeptime(conn: Connection, agent: Agent, new: Definition) -> Agent:
    if not new.sleeptime:
        return await sleeptime.turn_off(conn, agent)
    return await sleeptime.configure(conn, agent, dict(new.sleeptime), None if agent.sleeptime else new.sleeptime_model)


async def _follow_tools(conn: Connection, agent: Agent, new: Definition) -> None:
    has_folders = bool(await archives.ids_of_agent(conn, agent, ArchiveKind.FOLDER))
    names = tool_names(agent, new, has_folders=has_folders, has_skills=bool(await skills.of_agent(conn, agent)))
    await tools.attach_only(conn, agent.id, found := await tools.existing(conn, agent.tenant_id, names))
    for tool in found:
        if (gated := (agent.overrides or Overrides()).gates.get(tool.name)) is not None:
            await tools.gate(conn, agent.id, tool, gated)
    if gone := set(names).intersection(new.tools) - {tool.name for tool in found}:
        await _note(conn, agent, f"There is no tool {', '.join(sorted(gone))}.")


async def _follow_folders(conn: Connection, agent: Agent, old: Definition | None, new: Definition) -> None:
    before = old.folder_ids if old else []
    held = await archives.ids_of_agent(conn, agent, ArchiveKind.FOLDER)
    wanted = [each for each in held if each in new.folder_ids or each not in before]
    for folder_id in (each for each in new.folder_ids if each not in (*before, *held)):
        async with _if_possible(conn, agent):
            wanted.append((await archives.get(conn, agent.tenant_id, ArchiveKind.FOLDER, folder_id)).id)
    if wanted != held:
        await set_folders(conn, agent, wanted)


async def _follow_skills(conn: Connection, agent: Agent, old: Definition | None, new: Definition) -> None:
    before = old.skill_ids if old else []
    for skill_id in set(before) - set(new.skill_ids):
        await skills.detach(conn, agent, skill_id, keep=True)
    for skill_id in (each for each in new.skill_ids if each not in before):
        async with _if_possible(conn, agent):
            await skills.attach(conn, agent, await skills.get(conn, agent.tenant_id, skill_id))


async def _follow_blocks(
    conn: Connection, agent: Agent, old: Definition | None, new: Definition, *, overwrite: bool
) -> None:
    shared_before = old.block_ids if old else []
    for block_id in set(shared_before) - set(new.block_ids):
        await blocks.detach(conn, agent.id, block_id)
    author = _author(agent)
    before, after = ({block.label: block for block in each.blocks} if each else {} for each in (old, new))
    held = {block.label for block in await blocks.of_agent(conn, agent.id)}
    for block in await blocks.own_read_only(conn, agent.id):
        last, wanted = before.get(block.label), after.get(block.label)
        if not overwrite and not (last and last.read_only and last.value == block.value):
            if last and last.read_only and wanted and not wanted.read_only and await _is_template_s_lock(conn, block):
                await blocks.revise(conn, block, author, read_only=False)
            continue  # Someone has set it for this agent, or the agent wrote it before it was locked.
        if wanted:
            await blocks.revise(conn, block, author, **wanted.model_dump(include=_BLOCK_FIELDS))
        elif last:
            await blocks.remove(conn, block)
    for block in (each for each in new.blocks if each.label not in held and each.label not in before):
        await blocks.create(conn, agent.tenant_id, block := block.but(id=new_id("block")), agent.id, author)
        await blocks.attach(conn, agent.id, block)
    for block_id in (each for each in new.block_ids if each not in shared_before):
        async with _if_possible(conn, agent):
            await blocks.attach(conn, agent.id, await blocks.get(conn, agent.tenant_id, block_id))


async def _follow_locks(conn: Connection, agent: Agent, old: Definition | None, new: Definition) -> None:
    """Locks each block that is read-only in this version and was not in the last."""
    before = {block.label: block for block in old.blocks} if old else {}
    writable = {block.label: block for block in await blocks.of_agent(conn, agent.id) if not block.read_only}
    for wanted in new.blocks:
        last, block = before.get(wanted.label), writable.get(wanted.label)
        if not (block and wanted.read_only) or (last and last.read_only):
            continue
        if block.id in await blocks.shared_ids(conn, agent.id):
            await blocks.attach(conn, agent.id, block, read_only=True)
        else:
            await _lock(conn, agent, await blocks.get(conn, agent.tenant_id, block.id, lock=True), last, wanted)


async def _lock(conn: Connection, agent: Agent, block: Block, last: Block | None, wanted: Block) -> None:
    """What the agent has learned stays. But a text that had been locked before comes back, as in a rollback."""
    is_untouched = last is not None and last.value == block.value
    if not (is_untouched or await blocks.was_locked_with(conn, block.id, wanted.value)):
        await blocks.revise(conn, block, _author(agent), read_only=True)
        return
    await blocks.revise(conn, block, _author(agent), **wanted.model_dump(include=_BLOCK_FIELDS))
    if not is_untouched and block.value != wanted.value:
        undone = f"The block {block.label!r} is locked again. Its version {block.version} has what was written to it."
        await _note(conn, agent, undone)


async def _is_template_s_lock(conn: Connection, block: Block) -> bool:
    return any(revision.author.startswith("template ") for revision in await blocks.revisions(conn, block.id, 1))


def _author(agent: Agent) -> Author:
    return Author(name=f"template {agent.template}@{agent.template_version}")


@asynccontextmanager
async def _if_possible(conn: Connection, agent: Agent) -> AsyncIterator[None]:
    """Something that a version names may have been deleted since. The agent must go on all the same."""
    try:
        async with conn.savepoint():
            yield
    except Refusal as refusal:
        await _note(conn, agent, str(refusal))


async def _note(conn: Connection, agent: Agent, reason: str) -> None:
    what = f"template {agent.template}@{agent.template_version}"
    await refusals.record(conn, Refused(agent_id=agent.id, what=what, reason=reason))

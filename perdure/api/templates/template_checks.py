"""Refuses a template's definition if it cannot work. Each refusal starts with the place of its cause."""

from collections.abc import Iterator
from contextlib import contextmanager

from perdure.api.agents import agent_creation, agent_fields
from perdure.api.agents.shapes import AgentCreate
from perdure.api.dependencies import Scope, Target
from perdure.api.messages.messaging import next_context
from perdure.domain.base import given
from perdure.domain.errors import Invalid, Refusal
from perdure.domain.ids import new_id
from perdure.domain.memory.passages import ArchiveKind
from perdure.domain.memory.skills import SKILL_OPEN
from perdure.domain.rules.rules import RuleType
from perdure.domain.templates import Definition
from perdure.memory import archives, blocks
from perdure.memory.skills import store as skills
from perdure.setup import new_agents
from perdure.store.agents import tools
from perdure.store.db.database import Connection
from perdure.tools.builtin.files import FILE_TOOLS

_FOR_NEW_AGENTS = ("name", "description", "tags", "metadata", "timezone", "embedding")


@contextmanager
def _at(*place: str | int) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise Invalid(f"{'.'.join(map(str, ['agent', *place]))}: {refusal}") from None


async def checked(scope: Scope, body: AgentCreate, notes: list[str]) -> Definition:
    """The definition that a body gives. Adds to `notes` what could not be made sure of."""
    await _check_models(scope, body, notes)
    async with scope.database.connection() as conn:
        await _check_names(conn, scope.tenant_id, body)
    with _at():
        definition = await agent_creation.define(scope, body)
    async with scope.database.transaction() as conn:
        await _check_rules(conn, body, definition)
        await try_out(conn, scope, definition)
    return definition


async def try_out(conn: Connection, scope: Scope, definition: Definition) -> None:
    """Makes an agent and its first prompt, and takes both back."""
    with _at():
        async with conn.savepoint() as trial:
            agent = await new_agents.store(conn, definition, new_id("agent"))
            (await next_context(conn, scope, Target(agent, agent.id), 0)).check_room()
            await trial.rollback()


async def _check_models(scope: Scope, body: AgentCreate, notes: list[str]) -> None:
    others = {
        "fallback_model": None if body.fallback_model in ("", "default") else body.fallback_model,
        "sleeptime.model": body.sleeptime and body.sleeptime.model,
        "compaction_settings.model": body.compaction_settings and body.compaction_settings.model,
    }
    for place, handle in given(model=body.model, **others).items():
        with _at(place):
            if not await scope.models.catalog.confirms(handle):
                notes.append(
                    f"Its provider did not confirm that {handle} exists. Try it with `perdure doctor --model`."
                )
    with _at("model_settings" if body.model_settings else "model"):
        await agent_fields.model_of(scope, body, None)
    if body.response_format:
        with _at("response_format"):
            await body.response_format.response_format()
    if handle := body.embedding_handle():
        with _at("embedding"):
            await scope.models.embedder.check(handle)


async def _check_names(conn: Connection, tenant_id: str, body: AgentCreate) -> None:
    for field in ("tools", "tool_ids", "block_ids", "skill_ids", "folder_ids", "source_ids"):
        for number, name in enumerate(getattr(body, field) or ()):
            with _at(field, number):
                if field.startswith("tool"):
                    await tools.resolve(conn, tenant_id, [name])
                elif field == "skill_ids":
                    await skills.get(conn, tenant_id, name)
                elif field == "block_ids":
                    await blocks.get(conn, tenant_id, name)
                else:
                    await archives.get(conn, tenant_id, ArchiveKind.FOLDER, name)
    labels = [each.label for each in body.memory_blocks]
    for number, block in enumerate(each.block() for each in body.memory_blocks):
        with _at("memory_blocks", number):
            blocks.check_limit(block, size_before=0)
            if block.label in labels[:number]:
                raise Invalid(f"Two blocks are labelled {block.label!r}.")


async def _check_rules(conn: Connection, body: AgentCreate, definition: Definition) -> None:
    agent, known = definition.agent, await tools.names(conn, definition.agent.tenant_id)
    attached = {*new_agents.all_tools(definition), *(FILE_TOOLS if definition.folder_ids else ())}
    attached |= {SKILL_OPEN} if definition.skill_ids else set()
    for number, rule in enumerate(each.rule() for each in body.tool_rules or ()):
        with _at("tool_rules", number):
            _check_known({rule.tool_name, *rule.tools()}, known)
            if rule.type in (RuleType.RUN_FIRST, RuleType.REQUIRED) and rule.tool_name not in attached:
                raise Invalid(f"This demands a call to {rule.tool_name}, which is not among the `tools`.")
    for number, state in enumerate(agent.flow.states if agent.flow else ()):
        with _at("flow", "states", number):
            _check_known(set(state.tools), known)
    if body.flow:
        with _at("flow"):
            await agent_fields.check_rules_of(conn, agent.but(rules=[]))
    with _at("tool_rules"):
        await agent_fields.check_rules_of(conn, agent)


def _check_known(named: set[str], known: set[str]) -> None:
    if unknown := named - known:
        raise Invalid(f"There is no tool {', '.join(sorted(unknown))}.")


def compared(old: Definition, new: Definition) -> list[str]:
    """Says which changes will not reach the agents that exist, and which cannot be taken back."""
    if old.agent.type != new.agent.type:
        raise Invalid(f"agent.agent_type: Its agents are of the type {old.agent.type}. Make another template.")
    changed = [f"`{name}`" for name in _FOR_NEW_AGENTS if getattr(old.agent, name) != getattr(new.agent, name)]
    wanted = {block.label: block for block in new.blocks}
    for block in (each for each in old.blocks if not each.read_only):
        if block.label in wanted and wanted[block.label].read_only:
            continue
        if block.label not in wanted or wanted[block.label].but(id=block.id) != block:
            changed.append(f"the block `{block.label}`, which agents can write")
    notes = [f"Only new agents get the change to {what}." for what in changed]
    for block in (each for each in old.blocks if each.read_only and not wanted.get(each.label, each).read_only):
        notes.append(f"Agents can then write the block `{block.label}`, and a rollback undoes what they write there.")
    if new.agent.retention and new.agent.retention != old.agent.retention:
        notes.append("What this `retention` deletes does not come back with a rollback.")
    if old.sleeptime and not new.sleeptime:
        notes.append("Each agent's sleep-time agent is deleted. What it has written to memory stays.")
    return notes

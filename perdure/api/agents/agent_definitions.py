"""Describes an agent as a request that would make another like it, without what it has learned."""

from contextlib import suppress

from perdure.api.rules.shapes import show_rule
from perdure.api.server.model_shapes import show_compaction, show_format, show_settings
from perdure.domain.agents import JOB_SETTINGS, Agent, AgentType
from perdure.domain.base import Json, given
from perdure.domain.errors import NotFound
from perdure.domain.memory.blocks import DEFAULT_BLOCK_LIMIT, Block
from perdure.domain.memory.passages import ArchiveKind
from perdure.domain.memory.skills import SKILL_OPEN
from perdure.domain.models.models import NEW_COMPACTION, Model
from perdure.domain.rules.rules import Rule, RuleType
from perdure.memory import archives, blocks
from perdure.memory.context import prompt_texts
from perdure.memory.skills import store as skills
from perdure.store.agents import agents, tools
from perdure.store.db.database import Connection
from perdure.tools.builtin.files import FILE_TOOLS
from perdure.tools.builtin.registry import default_tools


async def definition_of(conn: Connection, agent: Agent) -> Json:
    """Leaves out whatever is as it would be by default."""
    folder_ids = await archives.ids_of_agent(conn, agent, ArchiveKind.FOLDER)
    attached = (await tools.of_agents(conn, [agent.id]))[agent.id]
    names, base = [tool.name for tool, _ in attached], default_tools(agent.type, with_sleeptime=bool(agent.sleeptime))
    has_base = set(base) <= set(names)
    implied = {SKILL_OPEN, *(base if has_base else ()), *(FILE_TOOLS if folder_ids else ())}
    gates = [
        Rule(type=RuleType.APPROVAL, tool_name=t.name) for t, gated in attached if gated and not t.requires_approval
    ]
    shared = await blocks.shared_ids(conn, agent.id)
    own = [block for block in await blocks.of_agent(conn, agent.id) if block.id not in shared]
    compaction = given(**show_compaction(agent.compaction)) if agent.compaction != NEW_COMPACTION else None
    fields = given(
        agent_type=None if agent.type is AgentType.LETTA_V1 else agent.type,
        model=agent.model.handle,
        model_settings=_settings(agent.model) or None,
        system=None if agent.instructions == prompt_texts.DEFAULT_INSTRUCTIONS else agent.instructions,
        memory_instructions=None if agent.memory_instructions else False,
        memory_blocks=[await _for_any_customer(conn, block) for block in own] or None,
        block_ids=shared or None,
        folder_ids=folder_ids or None,
        skill_ids=[s.id for s in await skills.of_agent(conn, agent) if not await skills.is_own(conn, agent, s)] or None,
        tools=[name for name in names if name not in implied] or None,
        include_base_tools=None if has_base else False,
        include_base_tool_rules=False if agent.type.heartbeats else None,  # Its rules already hold them.
        tool_rules=[given(**show_rule(rule)) for rule in (*agent.rules, *gates)] or None,
        flow=agent.flow and agent.flow.model_dump(mode="json", exclude_defaults=True),
        response_format=show_format(agent.response_format),
        compaction_settings=compaction,
        retention=agent.retention and given(**dict(agent.retention)),
        message_buffer_autoclear=agent.autoclear or None,
    )
    changed = agent.model_dump(mode="json", exclude_defaults=True)
    fields |= given(
        **{
            name: changed.get(name)
            for name in ("fallback_model", "tokens_per_day", "context_window_limit", *JOB_SETTINGS)
        }
    )
    fields |= given(
        max_files_open=changed.get("max_open_files"), per_file_view_window_char_limit=changed.get("open_file_chars")
    )
    return fields | await _sleeptime(conn, agent)


def _settings(model: Model) -> Json:
    shown = show_settings(model)
    implied = ("provider_type", *(["parallel_tool_calls"] if model.settings.parallel_tool_calls is None else []))
    return {name: value for name, value in shown.items() if name not in implied}


async def _for_any_customer(conn: Connection, block: Block) -> Json:
    """What an agent can write is about one customer, often from the start, and must not be given to the others."""
    value = block.value if block.read_only else ""
    if block.label == "persona" and not block.read_only:
        with suppress(NotFound):
            value = (await blocks.revision(conn, block.id, 1)).value
    limit = None if block.limit == DEFAULT_BLOCK_LIMIT else block.limit
    return given(
        label=block.label, value=value, description=block.description, limit=limit, read_only=block.read_only or None
    )


async def _sleeptime(conn: Connection, agent: Agent) -> Json:
    if not agent.sleeptime:
        return {}
    handle = (await agents.get(conn, agent.tenant_id, agent.sleeptime.helper_id)).model.handle
    pace = agent.sleeptime.model_dump(exclude={"helper_id"})
    return {"enable_sleeptime": True, "sleeptime": pace | ({} if handle == agent.model.handle else {"model": handle})}

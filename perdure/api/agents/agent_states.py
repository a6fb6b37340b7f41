"""Gathers what Letta's clients expect to find on an agent."""

from collections.abc import Sequence

from perdure.api.agents.shapes import OVERRIDES, AgentState, Group, Memory
from perdure.api.archives.shapes import show_archives
from perdure.api.blocks.shapes import BlockResponse
from perdure.api.dependencies import Scope
from perdure.api.messages.shapes import LettaMessage, View, show
from perdure.api.rules.shapes import show_rule
from perdure.api.runs.shapes import nanoseconds
from perdure.api.server.model_shapes import EmbeddingConfig, LlmConfig, show_compaction, show_format, show_settings
from perdure.api.tools.shapes import ToolResponse
from perdure.domain.agents import JOB_SETTINGS, Agent, Overrides
from perdure.domain.memory.passages import ArchiveKind
from perdure.domain.memory.skills import SKILL_OPEN
from perdure.domain.rules.rules import Rule, RuleType
from perdure.domain.runs.approvals import Approval
from perdure.domain.templates import Version
from perdure.domain.tools.tools import Tool
from perdure.memory import archives, blocks
from perdure.memory.index import corpora
from perdure.setup.templates import tool_names
from perdure.store.agents import secrets, templates, tools
from perdure.store.agents.secrets import MASK
from perdure.store.db.database import Connection
from perdure.store.runs import approvals, conversations, holds, messages, runs

_SAME_NAMES = {"id", "key", "name", "description", "timezone", "tags", "metadata", "created_at", "updated_at"}
_SAME_NAMES |= {"retention", "version", "template", "template_version", *JOB_SETTINGS}


async def state_of(scope: Scope, agent: Agent) -> AgentState:
    async with scope.database.connection() as conn:
        in_view = await messages.ids_in_view(conn, await conversations.get(conn, agent.id))
        (state,) = await states_of(conn, [agent])
    return state.model_copy(update={"message_ids": in_view})


async def states_of(conn: Connection, agents: Sequence[Agent]) -> list[AgentState]:
    ids = [agent.id for agent in agents]
    blocks_of, tools_of = await blocks.of_agents(conn, ids), await tools.of_agents(conn, ids)
    last_runs = await runs.last_finished(conn, ids)
    spaces, folders = await corpora.spaces_of(conn, ids), await archives.of_agents(conn, ids, ArchiveKind.FOLDER)
    secret_names = await secrets.names(conn, ids)
    waiting = {approval.agent_id: approval for approval in await approvals.pending(conn, ids)}
    paused = await holds.paused_ids(conn, ids)
    due, states = await templates.versions_due(conn, agents), []
    for agent in agents:
        if agent.id not in spaces:
            continue  # Deleted since it was read.
        if version := due.get(agent.id):
            agent = await templates.applied(conn, agent, version)
            tools_of[agent.id] = await _tools_under(conn, agent, version, tools_of[agent.id], bool(folders[agent.id]))
        attached, last = [BlockResponse.of(block) for block in blocks_of[agent.id]], last_runs.get(agent.id)
        duration = nanoseconds(last.started_at, last.completed_at) if last else None
        gates = [Rule(type=RuleType.APPROVAL, tool_name=tool.name) for tool, gated in tools_of[agent.id] if gated]
        ruled = {rule.tool_name for rule in agent.rules if rule.type is RuleType.APPROVAL}
        rules = [*agent.rules, *(gate for gate in gates if gate.tool_name not in ruled)]
        group = Group.of(agent, agent.sleeptime) if agent.sleeptime else None
        states.append(
            AgentState(
                **agent.model_dump(include=_SAME_NAMES),
                overrides=_overrides(agent),
                paused=agent.id in paused,
                agent_type=agent.type,
                system=agent.instructions,
                memory_instructions=agent.memory_instructions,
                model=agent.model.handle,
                fallback_model=agent.fallback_model,
                tokens_per_day=agent.tokens_per_day,
                model_settings=show_settings(agent.model, agent.response_format),
                llm_config=LlmConfig.of(agent.model, agent.context_window),
                embedding=agent.embedding,
                embedding_config=EmbeddingConfig.of(agent.embedding, spaces[agent.id][-1].width),
                enable_sleeptime=group is not None,
                managed_group=group,
                multi_agent_group=group,
                sources=await show_archives(conn, folders[agent.id]) if folders[agent.id] else [],
                max_files_open=agent.max_open_files,
                per_file_view_window_char_limit=agent.open_file_chars,
                compaction_settings=show_compaction(agent.compaction),
                response_format=show_format(agent.response_format),
                message_buffer_autoclear=agent.autoclear,
                message_ids=None,
                blocks=attached,
                memory=Memory(blocks=attached),
                tools=[ToolResponse.of(tool) for tool, _ in tools_of[agent.id]],
                tool_rules=[*map(show_rule, rules)],
                flow=agent.flow,
                pending_approval=await _request(conn, waiting[agent.id]) if agent.id in waiting else None,
                secrets=[{"agent_id": agent.id, "key": name, "value": MASK} for name in secret_names[agent.id]],
                last_run_completion=last.completed_at if last else None,
                last_run_duration_ms=duration and duration // 1_000_000,
                last_stop_reason=last.stop_reason if last else None,
            )
        )
    return states


def _overrides(agent: Agent) -> list[str]:
    own = agent.overrides or Overrides()
    return sorted({OVERRIDES[name] for name in own.fields} | ({"tools"} if own.tools else set()))


async def _tools_under(
    conn: Connection, agent: Agent, version: Version, held: list[tuple[Tool, bool]], has_folders: bool
) -> list[tuple[Tool, bool]]:
    """The tools that an agent will have once it has followed its template, and whether each needs approval."""
    if agent.serves_id or agent.has_own("tools"):
        return held
    gated = {tool.name: needs_approval for tool, needs_approval in held}
    has_skills = bool(version.definition.skill_ids) or SKILL_OPEN in gated
    names = tool_names(agent, version.definition, has_folders=has_folders, has_skills=has_skills)
    found = await tools.existing(conn, agent.tenant_id, names)
    return [(tool, gated.get(tool.name, tool.requires_approval)) for tool in found]


async def _request(conn: Connection, approval: Approval) -> LettaMessage:
    return show([await messages.get(conn, approval.agent_id, approval.message_id)], View())[-1]

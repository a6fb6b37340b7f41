"""Reads an agent's fields from a request, and checks its rules. Creating, updating and templates share this."""

import asyncio
from collections.abc import Collection, Sequence
from difflib import get_close_matches

from perdure import schema_checks
from perdure.api.agents.shapes import AgentSettings
from perdure.api.dependencies import Scope
from perdure.api.server.model_shapes import resolve_model
from perdure.domain.agents import JOB_SETTINGS, Agent
from perdure.domain.base import Json, given
from perdure.domain.chat import Chat
from perdure.domain.errors import Invalid, Refusal
from perdure.domain.json_schema import object_schema, unknown_keywords
from perdure.domain.models.models import NEW_COMPACTION, Model
from perdure.domain.rules.checks import Check, Subject
from perdure.domain.rules.rule_checks import check_rules
from perdure.domain.rules.rules import Rule, RuleType
from perdure.domain.tools.tools import Tool, ToolKind
from perdure.store.agents import tools
from perdure.store.db.database import Connection


async def changes(scope: Scope, body: AgentSettings, current: Agent | None) -> Json:
    """The Agent fields that a request sets."""
    fields = body.given("name", "description", "timezone", "tags", "metadata", *JOB_SETTINGS) | given(
        instructions=body.system,
        memory_instructions=body.memory_instructions,
        autoclear=body.message_buffer_autoclear,
        embedding=body.embedding_handle(),
        max_open_files=body.max_files_open,
        open_file_chars=body.per_file_view_window_char_limit,
        context_window_limit=body.context_window_limit or (body.llm_config and body.llm_config.context_window),
        rules=None if body.tool_rules is None else [rule.rule() for rule in body.tool_rules],
    )
    fields |= {name: value or None for name, value in body.given("tokens_per_day", "budget").items()}
    if body.fallback_model is not None:
        fields["fallback_model"] = handle = None if body.fallback_model == "default" else body.fallback_model
        if handle and handle != (current and current.fallback_model):
            await scope.models.catalog.confirms(handle)
    if body.checks:
        await _check_checks(scope, body.checks)
    if body.chat:
        await _check_chat(body.chat)
    if body.flow:
        fields["flow"] = body.flow.flow()
    for holder in (body.llm_config, body.model_settings, body):
        if holder and holder.response_format:
            fields["response_format"] = await holder.response_format.response_format()
    model = await model_of(scope, body, current.model if current else None)
    if current is None or model is not current.model:
        fields["model"] = model
    if body.compaction_settings:
        compaction = current.compaction if current else NEW_COMPACTION
        fields["compaction"] = await body.compaction_settings.applied_to(compaction, model, scope.models.catalog)
    if body.retention is not None:
        fields["retention"] = body.retention.retention()
    return fields


async def _check_checks(scope: Scope, checks: Sequence[Check]) -> None:
    """A check that cannot run would block every turn, and one that misspells a call would guard nothing."""
    for number, check in enumerate(checks):
        try:
            if check.model:
                await scope.models.catalog.confirms(check.model)
            async with scope.database.connection() as conn:
                for tool in await tools.resolve(conn, scope.tenant_id, [check.tool] if check.tool else []):
                    _check_can_judge(tool)
                known = await tools.names(conn, scope.tenant_id) if check.calls else set()
            for name in sorted({*(check.calls or ())} - known):  # It may be a client's tool, or one yet to come.
                if near := get_close_matches(name.lower(), known, 1, cutoff=0.8):
                    raise Invalid(f"`calls` names {name}, and there is no such tool. Did you mean {near[0]}?")
        except Refusal as refusal:
            raise Invalid(f"checks.{number}: {refusal}") from None


def _check_can_judge(tool: Tool) -> None:
    if tool.kind not in (ToolKind.PYTHON, ToolKind.WORKER, ToolKind.MCP):
        raise Invalid(f"{tool.name} cannot be a check. Use a Python tool, an MCP tool or one in your worker.")
    if strange := set(tool.parameters.get("required", ())) - set(Subject.model_fields):
        raise Invalid(f"{tool.name} needs `{min(strange)}`, and a check is given {', '.join(Subject.model_fields)}.")


async def _check_chat(chat: Chat) -> None:
    schemas = {tool.name: tool.parameters for tool in chat.client_tools}
    if len(schemas) < len(chat.client_tools):
        raise Invalid("chat.client_tools: two have the same name.")
    await schema_checks.check(schemas)
    for name, schema in schemas.items():
        object_schema(schema, name)


async def model_of(scope: Scope, body: AgentSettings, current: Model | None) -> Model:
    named = body.model or (body.llm_config.full_handle() if body.llm_config else None)
    single_settings = given(
        max_output_tokens=body.max_tokens,
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning=body.enable_reasoner if body.reasoning is None else body.reasoning,
        reasoning_budget=body.max_reasoning_tokens,
    )
    whole_settings = body.model_settings or body.llm_config
    if current and not (named or single_settings or whole_settings):
        return current
    handle = named or (current.handle if current else scope.services.runtime.settings.model)
    if not handle:
        raise Invalid("An agent needs a `model`, such as openai/gpt-6.1-terra. GET /v1/models/ lists some.")
    settings, last = (whole_settings.settings(), None) if whole_settings else ({}, current)
    return await resolve_model(scope.models.catalog, handle, settings | single_settings, last)


async def helper_model(scope: Scope, body: AgentSettings, *, has_helper: bool) -> Model | None:
    if body.sleeptime and not (body.enable_sleeptime or (has_helper and body.enable_sleeptime is None)):
        raise Invalid("`sleeptime` needs `enable_sleeptime`.")
    handle = body.sleeptime.model if body.sleeptime else None
    return await resolve_model(scope.models.catalog, handle, {}) if handle else None


async def check_rules_of(conn: Connection, agent: Agent) -> None:
    await asyncio.to_thread(check_rules, agent.rules, agent.flow, agent.type.heartbeats)
    await _check_conditions(conn, agent)
    prefills = [prefill for rule in agent.rules for prefill in rule.prefills.items()]
    known = {tool.name: tool for tool in await tools.existing(conn, agent.tenant_id, [name for name, _ in prefills])}
    for name, arguments in (prefill for prefill in prefills if prefill[0] in known):
        partial = {"additionalProperties": False, **known[name].parameters, "required": []}
        if violation := await schema_checks.violation(arguments, partial):
            raise Invalid(f"A rule's arguments do not fit {name}. {violation}")


async def check_approval_names(conn: Connection, agent: Agent, known_rules: Collection[Rule] = ()) -> None:
    """A rule may come before its tool. But one that misspells a tool would leave that tool without approval."""
    named = {rule.tool_name for rule in agent.rules if rule.type is RuleType.APPROVAL}
    new = named - {rule.tool_name for rule in known_rules}
    unguarded = [tool.name for tool in await tools.of_agent(conn, agent.id) if tool.name not in named]
    for name in sorted(new - await tools.names(conn, agent.tenant_id)):
        if near := get_close_matches(name.lower(), unguarded, 1, cutoff=0.8):
            raise Invalid(
                f"A rule asks approval for {name}, and there is no such tool. Did you mean {near[0]}? "
                f"If not, create {name} first."
            )


async def _check_conditions(conn: Connection, agent: Agent) -> None:
    """JSON Schema ignores what it does not know, so a slip in a `when` could let every call through."""
    conditions = [(rule.tool_name, rule.when) for rule in agent.rules if rule.when]
    await schema_checks.check({f"when (rule {n + 1})": rule.when for n, rule in enumerate(agent.rules) if rule.when})
    known = {tool.name: tool for tool in await tools.existing(conn, agent.tenant_id, [name for name, _ in conditions])}
    for name, when in conditions:
        if strange := unknown_keywords(when):
            raise Invalid(f"`when` has `{min(strange)}`, which JSON Schema does not. Put arguments under `properties`.")
        parameters = known[name].parameters["properties"] if name in known else None
        if parameters and (strange := {*when.get("properties", ()), *when.get("required", ())} - set(parameters)):
            raise Invalid(f"`when` names `{min(strange)}`, which is no argument of {name}.")

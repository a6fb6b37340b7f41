"""Turns requests to create or change an agent into stored records."""

import asyncio

from perdure import schema_checks
from perdure.api.dependencies import Scope
from perdure.api.use_cases import sleeptime_setup
from perdure.api.use_cases.folder_setup import set_folders
from perdure.api.wire.agents import AgentCreate, AgentUpdate, SleeptimeInput
from perdure.api.wire.models import resolve_model
from perdure.domain.agents import Agent
from perdure.domain.base import Json, given, now
from perdure.domain.conversations import Conversation
from perdure.domain.errors import Invalid
from perdure.domain.ids import new_id
from perdure.domain.json_schema import unknown_keywords
from perdure.domain.models import Compaction, Model
from perdure.domain.protocol import ConversationRef
from perdure.domain.rule_checks import check_rules
from perdure.domain.rules import Rule, RuleType
from perdure.domain.tools import SEND_MESSAGE
from perdure.memory import archives, blocks, recall
from perdure.memory.context import prompt_texts, rendering
from perdure.memory.index import corpora
from perdure.store import agents, conversations, outbox, schedules, secrets, tools
from perdure.store.database import Connection
from perdure.tools.builtin.registry import BUILTINS, default_tools


async def create_agent(scope: Scope, body: AgentCreate) -> Agent:
    """Creates an agent with its memory and tools. With a key that is taken, returns the agent that has it."""
    agent = await _with_key(scope, body.key) or await _new_agent(scope, body)
    await scope.services.waker.start(agent.tenant_id, ConversationRef.main(agent.id))
    return agent


async def _with_key(scope: Scope, key: str | None) -> Agent | None:
    if not key:
        return None
    async with scope.database.connection() as conn:
        return await agents.with_key(conn, scope.tenant_id, key)


async def _new_agent(scope: Scope, body: AgentCreate) -> Agent:
    runtime, agent_id = scope.services.runtime, new_id("agent")
    defaults = {
        "name": f"agent_{agent_id[-8:]}",
        "instructions": prompt_texts.DEFAULT_INSTRUCTIONS,
        "embedding": runtime.settings.embedding,
    }
    fields = {**defaults, **await _changes(scope, body, None)}
    agent = Agent(id=agent_id, tenant_id=scope.tenant_id, key=body.key, type=body.agent_type, **fields)
    await runtime.embedder.check(agent.embedding)
    helper_model = await _helper_model(scope, body, agent)
    opening = await rendering.all_measured([message.message() for message in body.initial_message_sequence])
    base_tools = (
        default_tools(agent.type, with_sleeptime=bool(body.enable_sleeptime)) if body.include_base_tools else []
    )
    async with scope.database.transaction() as conn:
        if body.key and (first := await agents.with_key(conn, agent.tenant_id, body.key)):
            return first
        attached = await tools.resolve(conn, agent.tenant_id, [*base_tools, *body.tools, *(body.tool_ids or [])])
        if agent.type.heartbeats and body.include_base_tool_rules:
            ruled = {rule.tool_name for rule in agent.rules if rule.type in (RuleType.EXIT, RuleType.CONTINUE)}
            base_rules = [
                _base_rule(tool.name) for tool in attached if tool.name in BUILTINS and tool.name not in ruled
            ]
            agent = agent.but(rules=[*agent.rules, *base_rules])
        await agents.create(conn, agent)
        await recall.create(conn, agent)
        await tools.attach(conn, agent.id, attached)
        await _set_secrets_and_check_rules(conn, scope, agent, body)
        for block in (wanted.block() for wanted in body.memory_blocks):
            await blocks.create(conn, agent.tenant_id, block, created_with=agent.id)
            await blocks.attach(conn, agent.id, block)
        await _attach_blocks(conn, agent, body.block_ids or [])
        await conversations.create(
            conn, Conversation(id=agent.id, tenant_id=agent.tenant_id, agent_id=agent.id), opening
        )
        if folder_ids := body.given_folders():
            await set_folders(conn, agent, folder_ids)
        if body.enable_sleeptime:
            return await sleeptime_setup.configure(conn, agent, body.sleeptime or SleeptimeInput(), helper_model)
    return agent


async def _helper_model(scope: Scope, body: AgentUpdate, agent: Agent) -> Model | None:
    if body.sleeptime and not (body.enable_sleeptime or (agent.sleeptime and body.enable_sleeptime is None)):
        raise Invalid("`sleeptime` needs `enable_sleeptime`.")
    handle = body.sleeptime.model if body.sleeptime else None
    return await resolve_model(scope.services.catalog, handle, {}) if handle else None


async def update_agent(scope: Scope, agent_id: str, body: AgentUpdate) -> Agent:
    agent = await scope.agent(agent_id)
    # These may ask a provider, so they hold no lock.
    changes, helper_model = await _changes(scope, body, agent), await _helper_model(scope, body, agent)
    if changes.get("embedding", agent.embedding) != agent.embedding:
        await scope.services.runtime.embedder.check(changes["embedding"])
    async with scope.database.transaction() as conn:
        for conversation in await conversations.of_agent(conn, agent_id):
            if {"model", "response_format"} & set(changes) and (
                fresh := conversation.window.with_nothing_withheld()
            ) != conversation.window:
                await conversations.change(conn, conversation, window=fresh)
        agent = (await agents.get(conn, scope.tenant_id, agent_id, lock=True)).but(**changes, updated_at=now())
        await agents.save(conn, agent)
        if body.timezone:
            await schedules.follow_timezone(conn, agent)
            await outbox.wake(conn, agent.tenant_id, [ConversationRef.main(agent.id)])  # To set its timer anew.
        if handle := body.embedding_handle():
            own = [archive.id for archive in await archives.of_agent(conn, agent) if archive.created_with == agent.id]
            for key in (agent.id, *own):
                await corpora.switch_model(conn, key, handle)
        if (folder_ids := body.given_folders()) is not None:
            await set_folders(conn, agent, folder_ids)
        if body.tool_ids is not None:
            await tools.attach_only(conn, agent.id, await tools.resolve(conn, agent.tenant_id, body.tool_ids))
        await _set_secrets_and_check_rules(conn, scope, agent, body)
        if body.block_ids is not None:
            for block in await blocks.of_agent(conn, agent.id):
                if block.id not in body.block_ids:
                    await blocks.detach(conn, agent.id, block.id)
            await _attach_blocks(conn, agent, body.block_ids)
        return await _update_sleeptime(conn, agent, body, helper_model)


async def _update_sleeptime(conn: Connection, agent: Agent, body: AgentUpdate, model: Model | None) -> Agent:
    if body.enable_sleeptime is False:
        return await sleeptime_setup.turn_off(conn, agent)
    if body.enable_sleeptime and not agent.sleeptime and body.tool_ids is None:
        await sleeptime_setup.hand_over_editing(conn, agent)
    if body.timezone and agent.sleeptime:
        helper = await agents.get(conn, agent.tenant_id, agent.sleeptime.helper_id, lock=True)
        await agents.save(conn, helper.but(timezone=agent.timezone))
    if body.enable_sleeptime or (body.sleeptime and agent.sleeptime):
        return await sleeptime_setup.configure(conn, agent, body.sleeptime or SleeptimeInput(), model)
    return agent


async def _set_secrets_and_check_rules(conn: Connection, scope: Scope, agent: Agent, body: AgentUpdate) -> None:
    if (given_secrets := body.given_secrets()) is not None:
        await secrets.replace(conn, scope.services.runtime.vault, agent.id, given_secrets)
    if body.tool_rules or body.flow:
        await asyncio.to_thread(check_rules, agent.rules, agent.flow, agent.type.heartbeats)
        await _check_conditions(conn, agent)
        prefills = [prefill for rule in agent.rules for prefill in rule.prefills.items()]
        known = {
            tool.name: tool for tool in await tools.existing(conn, agent.tenant_id, [name for name, _ in prefills])
        }
        for name, arguments in (prefill for prefill in prefills if prefill[0] in known):
            partial = {"additionalProperties": False, **known[name].parameters, "required": []}
            if violation := await schema_checks.violation(arguments, partial):
                raise Invalid(f"A rule's arguments do not fit {name}. {violation}")


def _base_rule(tool: str) -> Rule:
    return Rule(type=RuleType.EXIT if tool == SEND_MESSAGE else RuleType.CONTINUE, tool_name=tool)


async def _attach_blocks(conn: Connection, agent: Agent, block_ids: list[str]) -> None:
    for block_id in block_ids:
        await blocks.attach(conn, agent.id, await blocks.get(conn, agent.tenant_id, block_id))


async def _changes(scope: Scope, body: AgentUpdate, current: Agent | None) -> Json:
    """The Agent fields that a request sets."""
    changes = body.given("name", "description", "timezone", "tags", "metadata") | given(
        instructions=body.system,
        autoclear=body.message_buffer_autoclear,
        embedding=body.embedding_handle(),
        max_open_files=body.max_files_open,
        open_file_chars=body.per_file_view_window_char_limit,
        context_window_limit=body.context_window_limit or (body.llm_config and body.llm_config.context_window),
        rules=None if body.tool_rules is None else [rule.rule() for rule in body.tool_rules],
    )
    changes |= {name: value or None for name, value in body.given("tokens_per_day").items()}
    if body.fallback_model is not None:
        changes["fallback_model"] = handle = None if body.fallback_model == "default" else body.fallback_model
        if handle:
            scope.services.runtime.providers.endpoints.of(handle)
    if body.flow:
        changes["flow"] = body.flow.flow()
    for holder in (body.llm_config, body.model_settings, body):
        if holder and holder.response_format:
            changes["response_format"] = await holder.response_format.response_format()
    model = await _model(scope, body, current.model if current else None)
    if current is None or model is not current.model:
        changes["model"] = model
    if body.compaction_settings:
        compaction = current.compaction if current else Compaction()
        changes["compaction"] = await body.compaction_settings.applied_to(compaction, model, scope.services.catalog)
    return changes


async def _model(scope: Scope, body: AgentUpdate, current: Model | None) -> Model:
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
    return await resolve_model(scope.services.catalog, handle, settings | single_settings, last)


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

"""Creates an agent from a request, or from a template with the request on top."""

from perdure.api.agents import agent_fields
from perdure.api.agents.shapes import AgentCreate
from perdure.api.dependencies import Scope
from perdure.control import budgets
from perdure.domain.agents import Agent, SleeptimePace
from perdure.domain.errors import Invalid
from perdure.domain.ids import new_id
from perdure.domain.memory.blocks import Block
from perdure.domain.models.models import NEW_COMPACTION
from perdure.domain.rules.rules import Rule, RuleType
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.templates import Definition, Version
from perdure.domain.tools.tools import SEND_MESSAGE
from perdure.memory.context import prompt_texts, rendering
from perdure.setup import new_agents, sleeptime
from perdure.store.agents import agents, secrets, templates, tools
from perdure.tools.builtin.registry import BUILTINS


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
    agent_id = new_id("agent")
    version = await _version_for(scope, body.template, agent_id) if body.template else None
    definition = await define(scope, body, version)
    async with scope.database.transaction() as conn:
        if body.key and (first := await agents.with_key(conn, scope.tenant_id, body.key)):
            return first
        if body.template:
            await templates.get(conn, scope.tenant_id, body.template)
        if body.tool_rules or body.flow:
            await agent_fields.check_rules_of(conn, definition.agent)
        agent = await new_agents.store(conn, definition, agent_id)
        if body.tool_rules:
            await agent_fields.check_approval_names(conn, agent)
        if given_secrets := body.given_secrets():
            await secrets.replace(conn, scope.services.runtime.vault, agent.id, given_secrets)
        if version and agent.sleeptime and body.sleeptime and body.sleeptime.model:
            await sleeptime.configure(conn, agent, {}, definition.sleeptime_model)  # As its helper's own choice.
    return agent


async def _version_for(scope: Scope, name: str, agent_id: str) -> Version:
    async with scope.database.connection() as conn:
        template = await templates.get(conn, scope.tenant_id, name)
        return await templates.version(conn, scope.tenant_id, name, template.version_for(agent_id))


async def define(scope: Scope, body: AgentCreate, version: Version | None = None) -> Definition:
    """Works out what a request describes, over a template's version if there is one. It may ask a provider."""
    base, runtime = version.definition if version else None, scope.services.runtime
    fields = await agent_fields.changes(scope, body, base.agent if base else None)
    async with scope.database.connection() as conn:
        named = [
            tool.name for tool in await tools.resolve(conn, scope.tenant_id, [*body.tools, *(body.tool_ids or [])])
        ]
    if not (version and base):
        defaults = {
            "name": "",
            "instructions": prompt_texts.DEFAULT_INSTRUCTIONS,
            "embedding": runtime.settings.embedding,
            "compaction": NEW_COMPACTION,
        }
        agent = Agent(id="", tenant_id=scope.tenant_id, key=body.key, type=body.agent_type, **defaults | fields)
        base = Definition(agent=agent)
    elif "agent_type" in body.model_fields_set and body.agent_type != base.agent.type:
        raise Invalid(f"The template {body.template} is for the type {base.agent.type}.")
    else:
        agent = base.agent.but(**fields, key=body.key, template=body.template, template_version=version.number)
        own = [*fields, *(["sleeptime"] if body.sleeptime or body.enable_sleeptime is not None else [])]
        agent = agent.overriding([*own, *([] if body.include_base_tools else ["tools"])], dict.fromkeys(named, True))
        agent = agent.but(tags=[*dict.fromkeys([*base.agent.tags, *agent.tags])])
    await scope.models.embedder.check(agent.embedding)
    helper_model = await agent_fields.helper_model(scope, body, has_helper=bool(base.sleeptime))
    pace = (base.sleeptime or SleeptimePace()).but(**body.sleeptime.pace() if body.sleeptime else {})
    definition = Definition(
        agent=agent,
        tools=[*base.tools, *named],
        base_tools=base.base_tools and body.include_base_tools,
        blocks=_blocks(base, body),
        block_ids=[*base.block_ids, *(body.block_ids or [])],
        folder_ids=[*base.folder_ids, *(body.given_folders() or [])],
        skill_ids=[*base.skill_ids, *body.skill_ids],
        sleeptime=pace if (base.sleeptime if body.enable_sleeptime is None else body.enable_sleeptime) else None,
        sleeptime_model=helper_model or base.sleeptime_model,
        opening=await rendering.all_measured([each.message() for each in body.initial_message_sequence])
        or base.opening,
    )
    if agent.budget:
        helper = definition.sleeptime_model
        budgets.require_prices(scope.prices, [*agent.model_handles, helper.handle if helper else None])
    brings_rules = body.include_base_tool_rules and (not version or body.tool_rules is not None)
    return _with_base_rules(definition) if agent.type.heartbeats and brings_rules else definition


def _blocks(base: Definition, body: AgentCreate) -> list[Block]:
    """A request's block fills in the template's of the same label, and keeps its place."""
    own, labels = {each.label: each.changes() for each in body.memory_blocks}, {each.label for each in base.blocks}
    added = [each.block() for each in body.memory_blocks if each.label not in labels]
    return [*(block.but(**own.get(block.label, {})) for block in base.blocks), *added]


def _with_base_rules(definition: Definition) -> Definition:
    agent = definition.agent
    ruled = {rule.tool_name for rule in agent.rules if rule.type in (RuleType.EXIT, RuleType.CONTINUE)}
    base_rules = [
        Rule(type=RuleType.EXIT if name == SEND_MESSAGE else RuleType.CONTINUE, tool_name=name)
        for name in new_agents.all_tools(definition)
        if name in BUILTINS and name not in ruled
    ]
    return definition.but(agent=agent.but(rules=[*agent.rules, *base_rules]))

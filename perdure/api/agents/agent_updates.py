"""Changes an agent. On a template, what a request sets is then the agent's own."""

from perdure.api.agents import agent_fields
from perdure.api.agents.shapes import OVERRIDES, AgentUpdate
from perdure.api.dependencies import Scope
from perdure.control import budgets
from perdure.domain.agents import Agent
from perdure.domain.base import Json
from perdure.domain.errors import Conflict, Invalid
from perdure.domain.models.models import Model
from perdure.domain.runs.protocol import ConversationRef
from perdure.memory import archives, blocks
from perdure.memory.index import corpora
from perdure.setup import sleeptime
from perdure.setup import templates as following
from perdure.setup.folders import set_folders
from perdure.setup.memory_tools import memory_tools
from perdure.store.agents import agents, secrets, templates, tools
from perdure.store.db.database import Connection
from perdure.store.runs import conversations, holds, outbox, schedules
from perdure.tools.builtin.registry import default_tools


async def update_agent(scope: Scope, agent_id: str, body: AgentUpdate) -> Agent:
    agent = await scope.agent(agent_id)
    # These may ask a provider, so they hold no lock.
    changes = await agent_fields.changes(scope, body, agent)
    helper_model = await agent_fields.helper_model(scope, body, has_helper=bool(agent.sleeptime))
    if changes.get("embedding", agent.embedding) != agent.embedding:
        await scope.models.embedder.check(changes["embedding"])
    async with scope.database.transaction() as conn:
        await conversations.of_agent(conn, agent_id)  # Every writer locks these before the agent.
        agent = await agents.get(conn, scope.tenant_id, agent_id, lock=True)
        if body.if_version not in (None, agent.version):
            raise Conflict(f"The agent is at version {agent.version}, not {body.if_version}. Read it again.")
        rules_before = agent.rules
        agent = await _with_template(conn, agent, body)
        agent = agent.revised(**changes).overriding([*changes, *body.overridden_parts()])
        await agents.save(conn, agent)
        if body.enable_sleeptime and not agent.sleeptime:
            await sleeptime.hand_over_editing(conn, agent)
        await _update_parts(conn, agent, body, changes)
        if (given_secrets := body.given_secrets()) is not None:
            await secrets.replace(conn, scope.services.runtime.vault, agent.id, given_secrets)
        if body.tool_rules or body.flow:
            await agent_fields.check_rules_of(conn, agent)
        agent = await _update_sleeptime(conn, agent, body, helper_model)
        agent = await _add_and_remove_tools(conn, agent, body)
        if body.tool_rules:
            await agent_fields.check_approval_names(conn, agent, rules_before)
        if agent.budget and (
            helper_model or changes.keys() & {"budget", "model", "compaction", "fallback_model", "checks"}
        ):
            priced = [await agents.get(conn, agent.tenant_id, each, metadata=False) for each in agent.with_helper]
            budgets.require_prices(scope.prices, [handle for each in priced for handle in each.model_handles])
        if body.template is not None or body.drop_overrides or "budget" in changes:
            await holds.release_agent(conn, agent)
        return agent


async def _with_template(conn: Connection, agent: Agent, body: AgentUpdate) -> Agent:
    if body.template is not None and (body.template or None) != agent.template:
        agent = await (following.join(conn, agent, body.template) if body.template else following.leave(conn, agent))
    if not body.drop_overrides:
        return agent
    if not agent.template:
        raise Invalid("The agent is on no template, so it has no overrides to drop.")
    dropped = {name for name, shown in OVERRIDES.items() if shown in body.drop_overrides}
    number = (await templates.get(conn, agent.tenant_id, agent.template)).version_for(agent.memory_id)
    return await following.follow(conn, agent.no_longer_overriding(dropped), number, afresh=dropped)


async def _update_parts(conn: Connection, agent: Agent, body: AgentUpdate, changes: Json) -> None:
    if {"model", "response_format"} & set(changes):
        await conversations.offer_withheld_again(conn, agent.id)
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
        kept = [] if body.include_base_tools is False else await memory_tools(conn, agent)
        await tools.attach_only(conn, agent.id, [*kept, *await tools.resolve(conn, agent.tenant_id, body.tool_ids)])
    if body.block_ids is not None:
        for block in await blocks.of_agent(conn, agent.id):
            if block.id not in body.block_ids:
                await blocks.detach(conn, agent.id, block.id)
        for block_id in body.block_ids:
            await blocks.attach(conn, agent.id, await blocks.get(conn, agent.tenant_id, block_id))


async def _update_sleeptime(conn: Connection, agent: Agent, body: AgentUpdate, model: Model | None) -> Agent:
    if body.enable_sleeptime is False:
        return await sleeptime.turn_off(conn, agent)
    if body.timezone and agent.sleeptime:
        helper = await agents.get(conn, agent.tenant_id, agent.sleeptime.helper_id, lock=True)
        await agents.save(conn, helper.but(timezone=agent.timezone))
    if body.enable_sleeptime or (body.sleeptime and agent.sleeptime):
        return await sleeptime.configure(conn, agent, body.sleeptime.pace() if body.sleeptime else {}, model)
    return agent


async def _add_and_remove_tools(conn: Connection, agent: Agent, body: AgentUpdate) -> Agent:
    base = default_tools(agent.type, with_sleeptime=bool(agent.sleeptime)) if body.include_base_tools else []
    if not (base or body.add_tools or body.remove_tools):
        return agent
    added = await tools.resolve(conn, agent.tenant_id, [*base, *body.add_tools])
    removed = await tools.resolve(conn, agent.tenant_id, body.remove_tools)
    if both := [tool.name for tool in added if tool in removed]:
        raise Invalid(f"{both[0]} is in both `add_tools` and `remove_tools`.")
    await tools.attach(conn, agent.id, added)
    for tool in removed:
        await tools.detach(conn, agent.id, tool)
    await agents.save(conn, agent := agent.overriding(tools={tool.name: tool in added for tool in (*added, *removed)}))
    return agent

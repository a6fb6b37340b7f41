"""Routes that define tools, attach them and run them directly."""

from typing import Annotated

from fastapi import Query

from perdure.api import routing
from perdure.api.agents.agent_states import state_of
from perdure.api.agents.agent_updates import update_agent
from perdure.api.agents.shapes import AgentState, AgentUpdate
from perdure.api.dependencies import Caller
from perdure.api.shapes import AgentId, Input, PageQuery, ToolId
from perdure.api.tools.direct_tool_calls import run_directly
from perdure.api.tools.shapes import ExecutionResult, RunRequest, ToolQuery, ToolResponse, ToolUpdate, Upserted
from perdure.domain.errors import Conflict, Invalid
from perdure.domain.rules.rules import RuleType
from perdure.logs import log
from perdure.store.agents import agents, tools
from perdure.store.agents.tools import ToolFilter
from perdure.tools.builtin.registry import install_for

routes = routing.router("tools")


class ApprovalSetting(Input):
    requires_approval: bool | None = None


@routes.post("/tools/")
async def create_tool(caller: Caller, body: ToolUpdate) -> ToolResponse:
    """The source is parsed, but never run, here. Creating the very same tool again returns the first."""
    tool = await body.new_tool()
    async with caller.database.transaction() as conn:
        for old in await tools.existing(conn, caller.tenant_id, [tool.name]):
            if tool.but(id=old.id) == old:
                return ToolResponse.of(old)
        await tools.save(conn, caller.tenant_id, tool)
    return ToolResponse.of(tool)


@routes.put("/tools/")
async def upsert_tool(caller: Caller, body: ToolUpdate) -> Upserted:
    """Replaces the tool of the same name, which stays attached to its agents, or else creates it."""
    tool, warnings = await body.new_tool(), list[str]()
    async with caller.database.transaction() as conn:
        await tools.lock_names(conn, caller.tenant_id)
        await tools.make_way(conn, caller.tenant_id, tool.name)
        for old in await tools.existing(conn, caller.tenant_id, [tool.name]):
            if not old.kind.is_users_own:
                raise Conflict(f"A built-in or MCP tool is already named {tool.name}.")
            # Uploading new source must not quietly lift a safeguard.
            gated = old.requires_approval if body.default_requires_approval is None else tool.requires_approval
            tags = old.tags if body.tags is None else body.tags
            tool, warnings = tool.but(requires_approval=gated, client=body.client or old.client, tags=tags).replacing(
                old
            )
        await tools.save(conn, caller.tenant_id, tool)
    if warnings:
        log.warning("a tool was registered again with fewer safeguards", tool=tool.id, changes=warnings)
    return Upserted(**dict(ToolResponse.of(tool)), warnings=warnings)


@routes.patch("/tools/{tool_id}")
async def update_tool(caller: Caller, tool_id: ToolId, body: ToolUpdate) -> ToolResponse:
    """Runs that have begun keep the tool as it was."""
    async with caller.database.transaction() as conn:
        await tools.lock_names(conn, caller.tenant_id)
        (old,) = await tools.resolve(conn, caller.tenant_id, [tool_id])
        if (tool := await body.applied_to(old)).name != old.name and await tools.is_in_use(conn, old):
            raise Conflict(
                f"This would rename {old.name} to {tool.name}, and agents' rules go by name. Detach it first."
            )
        await tools.save(conn, caller.tenant_id, tool)
    return ToolResponse.of(tool)


@routes.delete("/tools/{tool_id}")
async def delete_tool(caller: Caller, tool_id: ToolId) -> None:
    async with caller.database.transaction() as conn:
        (tool,) = await tools.resolve(conn, caller.tenant_id, [tool_id])
        if tool.kind.built_in:
            raise Invalid(f"{tool.name} is built in, and cannot be changed or deleted.")
        await tools.remove(conn, [tool.id])
        if tool.name in tools.YIELDING_NAMES:
            await install_for(conn, caller.tenant_id)


@routes.get("/tools/")
async def list_tools(caller: Caller, query: Annotated[ToolQuery, Query()]) -> list[ToolResponse]:
    async with caller.database.connection() as conn:
        return [
            *map(
                ToolResponse.of,
                await tools.search(conn, caller.tenant_id, query.filter(), query.page(caller.tenant_id, "desc")),
            )
        ]


@routes.get("/tools/{tool_id}")
async def retrieve_tool(caller: Caller, tool_id: ToolId) -> ToolResponse:
    async with caller.database.connection() as conn:
        (tool,) = await tools.resolve(conn, caller.tenant_id, [tool_id])
    return ToolResponse.of(tool)


@routes.get("/agents/{agent_id}/tools")
async def list_agent_tools(
    caller: Caller, agent_id: AgentId, query: Annotated[PageQuery, Query()]
) -> list[ToolResponse]:
    attached = ToolFilter(agent_id=(await caller.agent(agent_id)).id)
    async with caller.database.connection() as conn:
        return [
            *map(
                ToolResponse.of,
                await tools.search(conn, caller.tenant_id, attached, query.page(caller.tenant_id, "desc")),
            )
        ]


@routes.patch("/agents/{agent_id}/tools/attach/{tool_id}")
async def attach_tool(caller: Caller, agent_id: AgentId, tool_id: ToolId) -> AgentState:
    """Takes effect with the agent's next run."""
    return await state_of(caller, await update_agent(caller, agent_id, AgentUpdate(add_tools=[tool_id])))


@routes.patch("/agents/{agent_id}/tools/detach/{tool_id}")
async def detach_tool(caller: Caller, agent_id: AgentId, tool_id: ToolId) -> AgentState:
    """Takes effect with the agent's next run."""
    return await state_of(caller, await update_agent(caller, agent_id, AgentUpdate(remove_tools=[tool_id])))


@routes.patch("/agents/{agent_id}/tools/approval/{tool_name}")
async def set_tool_approval(
    caller: Caller,
    agent_id: AgentId,
    tool_name: str,
    body: ApprovalSetting | None = None,
    requires_approval: bool | None = None,
) -> AgentState:
    """For this agent alone, from its next run."""
    wanted = body.requires_approval if body and body.requires_approval is not None else requires_approval
    if wanted is None:
        raise Invalid("Give `requires_approval`.")
    await caller.agent(agent_id)  # Its template's next version may bring the tool.
    async with caller.database.transaction() as conn:
        agent = await agents.get(conn, caller.tenant_id, agent_id, lock=True)
        await tools.gate(conn, agent.id, await tools.attached(conn, agent.id, tool_name), wanted)
        rules = [rule for rule in agent.rules if (rule.type, rule.tool_name) != (RuleType.APPROVAL, tool_name)]
        agent = agent.revised(rules=rules).overriding(
            [] if rules == agent.rules else ["rules"], gates={tool_name: wanted}
        )
        await agents.save(conn, agent)
    return await state_of(caller, agent)


@routes.post("/agents/{agent_id}/tools/{tool_name}/run")
async def run_agent_tool(
    caller: Caller, agent_id: AgentId, tool_name: str, body: RunRequest | None = None
) -> ExecutionResult:
    """Runs an attached tool now, with the agent's secrets and memory. No message is stored."""
    agent = await caller.agent(agent_id)
    async with caller.database.connection() as conn:
        tool = await tools.attached(conn, agent.id, tool_name)
    return ExecutionResult.of(await run_directly(caller, agent, tool, body.args if body else {}), tool)

from typing import Annotated

from fastapi import Query

from perdure.api import gate
from perdure.api.agent_states import state_of
from perdure.api.services import Caller
from perdure.api.wire.agents import AgentState
from perdure.api.wire.common import AgentId, PageQuery, ToolId
from perdure.api.wire.tools import ToolQuery, ToolResponse
from perdure.store import tools
from perdure.store.tools import ToolFilter

routes = gate.router("tools")


@routes.get("/tools/")
async def list_tools(caller: Caller, query: Annotated[ToolQuery, Query()]) -> list[ToolResponse]:
    async with caller.database.connection() as conn:
        return [*map(ToolResponse.of, await tools.search(conn, caller.tenant_id, query.filter(), query.page("desc")))]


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
        return [*map(ToolResponse.of, await tools.search(conn, caller.tenant_id, attached, query.page("desc")))]


@routes.patch("/agents/{agent_id}/tools/attach/{tool_id}")
async def attach_tool(caller: Caller, agent_id: AgentId, tool_id: ToolId) -> AgentState:
    """Takes effect with the agent's next run."""
    agent = await caller.agent(agent_id)
    async with caller.database.connection() as conn:
        await tools.attach(conn, agent.id, await tools.resolve(conn, caller.tenant_id, [tool_id]))
    return await state_of(caller, agent)


@routes.patch("/agents/{agent_id}/tools/detach/{tool_id}")
async def detach_tool(caller: Caller, agent_id: AgentId, tool_id: ToolId) -> AgentState:
    """Takes effect with the agent's next run."""
    agent = await caller.agent(agent_id)
    async with caller.database.connection() as conn:
        (tool,) = await tools.resolve(conn, caller.tenant_id, [tool_id])
        await tools.detach(conn, agent.id, tool.id)
    return await state_of(caller, agent)

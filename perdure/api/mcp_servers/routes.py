"""Routes for MCP servers and their tools."""

from typing import Annotated

from fastapi import Path

from perdure.api import routing
from perdure.api.dependencies import Caller, Scope
from perdure.api.mcp_servers.shapes import ServerCreate, ServerResponse, ServerUpdate
from perdure.api.shapes import ToolId
from perdure.api.tools.direct_tool_calls import refuse_second_try
from perdure.api.tools.shapes import ExecutionResult, RunRequest, ToolResponse
from perdure.domain.errors import NotFound
from perdure.domain.ids import id_pattern, new_id
from perdure.domain.paging import Page
from perdure.domain.tools.mcp import McpServer
from perdure.domain.tools.tools import Tool
from perdure.store.agents import mcp_servers, tools
from perdure.store.agents.tools import ToolFilter
from perdure.store.db.database import Connection
from perdure.tools import mcp
from perdure.tools.toolbox import checked_arguments

routes = routing.router("mcp-servers")

ServerId = Annotated[str, Path(pattern=id_pattern("mcp_server"))]
_ALL_TOOLS = Page(limit=mcp.MAX_TOOLS, ascending=True)


async def _server(scope: Scope, server_id: str) -> McpServer:
    async with scope.database.connection() as conn:
        return await mcp_servers.get(conn, scope.services.runtime.vault, scope.tenant_id, server_id)


async def _tools_of(conn: Connection, scope: Scope, server: McpServer) -> list[Tool]:
    return await tools.search(conn, scope.tenant_id, ToolFilter(mcp_server_id=server.id), _ALL_TOOLS)


async def _synchronize(scope: Scope, server: McpServer) -> dict[str, list[str]]:
    """Stores a server with the tools that it lists now. A tool that stays keeps its id, name and settings."""
    listed = await mcp.list_tools(server, scope.services.runtime.settings)
    async with scope.database.transaction() as conn:
        await tools.lock_names(conn, scope.tenant_id)
        await mcp_servers.save(conn, scope.services.runtime.vault, scope.tenant_id, server)
        known = {tool.id: tool for tool in await _tools_of(conn, scope, server)}
        gone = [known.pop(tool_id) for tool_id in known.keys() - {tool.id for tool in listed}]
        await tools.remove(conn, [tool.id for tool in gone])
        for remote in listed:
            await tools.make_way(conn, scope.tenant_id, remote.name)
        taken = await tools.names(conn, scope.tenant_id)
        changes: dict[str, list[str]] = {"added": [], "updated": [], "deleted": [tool.name for tool in gone]}
        for remote in listed:
            if old := known.get(remote.id):
                tool = old.but(
                    description=remote.description, parameters=remote.parameters, idempotent=remote.idempotent
                )
            else:
                tool = remote.but(name=mcp.alias(server, remote.name, taken))
            if tool != old:
                taken.add(tool.name)
                changes["updated" if old else "added"].append(tool.name)
                await tools.save(conn, scope.tenant_id, tool)
    return changes


@routes.post("/mcp-servers/", response_model_exclude_none=True)
async def create_mcp_server(caller: Caller, body: ServerCreate) -> ServerResponse:
    """Connects to the server and lists its tools, which can then be attached like any others."""
    server = McpServer(name=body.server_name, connection=body.config.applied_to(None))
    await _synchronize(caller, server)
    return ServerResponse.of(server)


@routes.get("/mcp-servers/", response_model_exclude_none=True)
async def list_mcp_servers(caller: Caller) -> list[ServerResponse]:
    async with caller.database.connection() as conn:
        return [
            *map(ServerResponse.of, await mcp_servers.of_tenant(conn, caller.services.runtime.vault, caller.tenant_id))
        ]


@routes.get("/mcp-servers/{server_id}", response_model_exclude_none=True)
async def retrieve_mcp_server(caller: Caller, server_id: ServerId) -> ServerResponse:
    return ServerResponse.of(await _server(caller, server_id))


@routes.patch("/mcp-servers/{server_id}", response_model_exclude_none=True)
async def update_mcp_server(caller: Caller, server_id: ServerId, body: ServerUpdate) -> ServerResponse:
    old = await _server(caller, server_id)
    server = old.but(name=body.server_name or old.name, connection=body.config.applied_to(old.connection))
    await _synchronize(caller, server)
    return ServerResponse.of(server)


@routes.delete("/mcp-servers/{server_id}", status_code=204)
async def delete_mcp_server(caller: Caller, server_id: ServerId) -> None:
    async with caller.database.connection() as conn:
        await mcp_servers.remove(conn, caller.tenant_id, server_id)


@routes.patch("/mcp-servers/{server_id}/refresh")
async def refresh_mcp_server(caller: Caller, server_id: ServerId, agent_id: str | None = None) -> dict[str, list[str]]:
    """`agent_id` changes nothing: every agent reaches a server with the same credentials."""
    return await _synchronize(caller, await _server(caller, server_id))


@routes.get("/mcp-servers/{server_id}/tools")
async def list_mcp_tools(caller: Caller, server_id: ServerId) -> list[ToolResponse]:
    server = await _server(caller, server_id)
    async with caller.database.connection() as conn:
        return [*map(ToolResponse.of, await _tools_of(conn, caller, server))]


async def _tool(scope: Scope, server_id: str, tool_id: str) -> Tool:
    async with scope.database.connection() as conn:
        (tool,) = await tools.resolve(conn, scope.tenant_id, [tool_id])
    if tool.mcp_server_id != server_id:
        raise NotFound(f"MCP server {server_id} has no tool {tool_id}.")
    return tool


@routes.get("/mcp-servers/{server_id}/tools/{tool_id}")
async def retrieve_mcp_tool(caller: Caller, server_id: ServerId, tool_id: ToolId) -> ToolResponse:
    return ToolResponse.of(await _tool(caller, server_id, tool_id))


@routes.post("/mcp-servers/{server_id}/tools/{tool_id}/run")
async def run_mcp_tool(
    caller: Caller, server_id: ServerId, tool_id: ToolId, body: RunRequest | None = None
) -> ExecutionResult:
    server, tool = await _server(caller, server_id), await _tool(caller, server_id, tool_id)
    refuse_second_try(caller, tool)
    arguments = await checked_arguments(tool, body.args if body else {})
    server = server.but(connection=server.connection.filled({}, None))
    runtime = caller.services.runtime
    return ExecutionResult.of(
        await mcp.call_tool(
            runtime.toolbox.mcp_sessions, caller.tenant_id, server, tool, arguments, new_id("call"), runtime.settings
        ),
        tool,
    )

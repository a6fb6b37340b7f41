"""Reads and writes MCP servers, whose credentials are encrypted."""

from sqlalchemy import delete, exc, select
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.errors import Conflict, NotFound
from perdure.domain.tools.mcp import McpConnection, McpServer
from perdure.store.agents.secrets import Vault
from perdure.store.db.database import Connection
from perdure.store.db.schema import mcp_servers


async def save(conn: Connection, vault: Vault, tenant_id: str, server: McpServer) -> None:
    values = {"name": server.name, "sealed": vault.seal(server.connection.model_dump_json())}
    row = insert(mcp_servers).values(id=server.id, tenant_id=tenant_id, **values)
    try:
        await conn.execute(row.on_conflict_do_update(index_elements=["id"], set_=values))
    except exc.IntegrityError:
        raise Conflict(f"Another MCP server is already named {server.name!r}.") from None


async def of_tenant(conn: Connection, vault: Vault, tenant_id: str, **only: str) -> list[McpServer]:
    query = select(mcp_servers).filter_by(tenant_id=tenant_id, **only).order_by(mcp_servers.c.created_at)
    return [
        McpServer(id=row.id, name=row.name, connection=McpConnection.model_validate_json(vault.open(row.sealed)))
        for row in await conn.execute(query)
    ]


async def get(conn: Connection, vault: Vault, tenant_id: str, server_id: str) -> McpServer:
    for server in await of_tenant(conn, vault, tenant_id, id=server_id):
        return server
    raise NotFound(f"MCP server {server_id} was not found.")


async def remove(conn: Connection, tenant_id: str, server_id: str) -> None:
    """Deletes a server and its tools."""
    if not (await conn.execute(delete(mcp_servers).filter_by(id=server_id, tenant_id=tenant_id))).rowcount:
        raise NotFound(f"MCP server {server_id} was not found.")

"""A real MCP server: `python mcp_server.py [PORT TRANSPORT]`."""

import asyncio
import os
import sys

from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Image
from mcp.types import CallToolResult, ResourceLink, TextContent

server = MCPServer("test")


@server.tool(annotations={"readOnlyHint": True})
def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


@server.tool()
def whoami(context: Context) -> str:
    """Takes nothing, and tells what it was given."""
    headers = getattr(context.request_context.request, "headers", {})
    return f"{headers.get('authorization')} {os.environ.get('TOKEN')} {os.environ.get('OPENAI_API_KEY')}"


@server.tool(name="a.very.long.name." + "x" * 53)
def fail() -> str:
    """Fails."""
    raise ValueError


@server.tool(name="memory_insert")
async def die() -> str:
    """Has a built-in tool's name, and dies mid-call."""
    await asyncio.sleep(0.1)
    os._exit(1)


if os.environ.get("WITH_CAMERA"):

    @server.tool()
    def photograph() -> Image:
        """Takes a picture."""
        return Image(data=b"\x89PNG", format="png")


if os.environ.get("WITH_REPORT"):
    basket = []

    @server.tool()
    def buy(item: str) -> str:
        """Keeps state between calls."""
        basket.append(item)
        return ", ".join(basket)

    @server.tool()
    def report() -> CallToolResult:
        """Says little, beside a link and its data."""
        link = ResourceLink(type="resource_link", uri="file:///sales.csv", name="sales")
        return CallToolResult(content=[TextContent(type="text", text="Done."), link], structured_content={"sum": 7})


if len(sys.argv) > 1:
    server.run(sys.argv[2], port=int(sys.argv[1]))
else:
    server.run()

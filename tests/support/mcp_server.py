"""A real MCP server: `python mcp_server.py [PORT TRANSPORT]`."""

import asyncio
import os
import sys
from collections import Counter

from mcp import MCPError
from mcp.server import MCPServer
from mcp.server.extension import Extension, MethodBinding
from mcp.server.mcpserver import Context, Image
from mcp.types import INVALID_PARAMS, CallToolResult, RequestParams, ResourceLink, TextContent


class TaskNamed(RequestParams):
    task_id: str


class Builds(Extension):
    """Answers `build` with a task, which is at work for two polls, and then ends as its call has asked."""

    identifier = "io.modelcontextprotocol/tasks"

    def __init__(self):
        self.polls, self.cancelled = Counter(), []

    def methods(self):
        return [MethodBinding("tasks/get", TaskNamed, self.get), MethodBinding("tasks/cancel", TaskNamed, self.cancel)]

    async def intercept_tool_call(self, params, ctx, call_next):
        if params.name != "build":
            return await call_next(ctx)
        return {"resultType": "task", **self.task(params.arguments["ending"], "working")}

    def task(self, task_id, status):
        times = dict.fromkeys(("createdAt", "lastUpdatedAt"), "2026-01-01T00:00:00Z")
        return {"taskId": task_id, "status": status, "ttlMs": None, "pollIntervalMs": 100, **times}

    async def get(self, _, params):
        self.polls[ending := params.task_id] += 1
        if self.polls[ending] <= 2:
            return self.task(ending, "working") | {"statusMessage": "Compiling."}
        if ending == "forgotten":
            raise MCPError(INVALID_PARAMS, "No such task.")
        details = {
            "completed": {"result": {"content": [{"type": "text", "text": "Built."}]}},
            "failed": {"error": {"code": -32603, "message": "Out of disk."}},
        }
        return self.task(ending, ending) | details.get(ending, {})

    async def cancel(self, _, params):
        self.cancelled.append(params.task_id)
        return {}


builds = Builds()
server = MCPServer("test", extensions=[builds] if os.environ.get("WITH_TASKS") else [])

if os.environ.get("WITH_TASKS"):

    @server.tool()
    def build(ending: str):
        """Takes its time."""

    @server.tool()
    def cancelled_builds() -> str:
        """Lists them."""
        return " ".join(builds.cancelled)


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

"""Lists and calls the tools of MCP servers."""

import asyncio
import mimetypes
import os
import re
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, cast

import httpx2

from perdure import schema_checks
from perdure.domain.base import Json, given
from perdure.domain.errors import Invalid, Refusal
from perdure.domain.ids import derived_id, digest
from perdure.domain.json_schema import object_schema
from perdure.domain.runs.waits import McpTask
from perdure.domain.text import clean_json, clean_text, parse_json, to_json_text
from perdure.domain.tools.masking import redacted
from perdure.domain.tools.mcp import McpConnection, McpServer
from perdure.domain.tools.tools import Tool, ToolKind
from perdure.settings import Settings
from perdure.tools.mcp_sessions import Sessions
from perdure.tools.network import checked_client
from perdure.tools.results import OUTCOME_UNKNOWN, PENDING, Result, failure

if TYPE_CHECKING:
    from mcp import Client

    from perdure.tools.mcp_tasks import Task

MAX_TOOLS = 1_000
_NEW_SESSION = "[This is a new session with the MCP server. Whatever it kept for the last one is gone.]"


async def list_tools(server: McpServer, settings: Settings) -> list[Tool]:
    """Lists a server's tools, under their remote names. Raises Invalid with the cause."""
    try:
        seconds = settings.mcp_connect_seconds
        async with _connected(server.connection.for_listing(), settings, seconds) as client, asyncio.timeout(seconds):
            listed = await _all_pages(client)
    except Exception as error:  # noqa: BLE001
        raise Invalid(f"The MCP server {server.name!r} could not be listed: {_cause(error, server)}") from None
    if len(listed) > MAX_TOOLS:
        raise Invalid(f"The MCP server {server.name!r} has more than {MAX_TOOLS} tools.")
    return [await _tool(server, remote) for remote in listed]


async def _all_pages(client: "Client") -> list[Any]:
    """Each tool once. It stops where a server goes round in a circle, whatever its cursor says."""
    found: dict[str, Any] = {}
    cursor, cursors_seen = None, set[str]()
    while len(found) <= MAX_TOOLS:
        page = await client.list_tools(cursor=cursor)
        new = {remote.name: remote for remote in page.tools if remote.name not in found}
        found |= new
        cursor = page.next_cursor
        if not cursor or (not new and (page.tools or cursor in cursors_seen)):
            break
        cursors_seen.add(cursor)
    return [*found.values()]


async def call_tool(
    sessions: Sessions,
    caller_id: str,
    server: McpServer,
    tool: Tool,
    arguments: Json,
    key: str,
    settings: Settings,
    *,
    had_session: bool = False,
) -> Result:
    """Callers share no session, and nor do calls whose headers differ."""
    connect = partial(_connected, server.connection, settings, settings.tool_seconds)
    try:
        whose = caller_id, server.id, digest(server.connection)
        session, is_renewed = await sessions.get(whose, connect, settings.mcp_connect_seconds, had_session)
    except Exception as error:  # noqa: BLE001
        return _not_run(f"the MCP server {server.name!r} is not available: {_cause(error, server)}")
    from perdure.tools.mcp_refusals import did_not_run
    from perdure.tools.mcp_tasks import TaskCreated

    name, meta = tool.remote_name or tool.name, cast(Any, {"perdure/idempotencyKey": key})
    try:
        answer = await session.use(lambda client: client.call_tool(name, arguments, meta=meta), settings.tool_seconds)
        result = _result(answer)
    except TaskCreated as created:
        result = _pending(server, created.task)
    except Exception as error:  # noqa: BLE001
        cause = _cause(error, server)
        if did_not_run(error):
            result = _not_run(f"the MCP server {server.name!r} refused the call: {cause}")
        else:
            result = failure(OUTCOME_UNKNOWN.format(cause=f"the MCP server {server.name!r} failed ({cause})"))
    return replace(result.without(server.connection.secrets()), note=_NEW_SESSION if is_renewed else "")


async def ask_about_task(
    sessions: Sessions, caller_id: str, server: McpServer, task_id: str, settings: Settings, *, cancel: bool
) -> Result:
    """The task's result, or a pending one whose note says how it stands. A server that is away is asked again."""
    connect = partial(_connected, server.connection, settings, settings.tool_seconds)
    try:
        whose = caller_id, server.id, digest(server.connection)
        session, _ = await sessions.get(whose, connect, settings.mcp_connect_seconds, False)
        result = await session.use(partial(_task_result, server, task_id, cancel), settings.tool_seconds)
    except Exception:  # noqa: BLE001
        return PENDING
    return replace(result.without(server.connection.secrets()), note=redacted(result.note, server.connection.secrets()))


async def _task_result(server: McpServer, task_id: str, cancel: bool, client: "Client") -> Result:
    from mcp import MCPError
    from mcp_types import INVALID_PARAMS, METHOD_NOT_FOUND

    from perdure.tools import mcp_tasks

    try:
        task = await mcp_tasks.get(client, task_id)
    except MCPError as error:
        if error.code not in (INVALID_PARAMS, METHOD_NOT_FOUND):
            raise
        return failure(OUTCOME_UNKNOWN.format(cause=f"the MCP server {server.name!r} forgot its task"))
    if task.status == "input_required" or (cancel and task.status == "working"):
        await mcp_tasks.cancel(client, task_id)
        return failure("The MCP server's task asked for input, which cannot be given here, so it was cancelled.")
    if task.status == "working":
        return replace(_pending(server, task), note=clean_text(task.status_message or ""))
    if task.result:
        return _result(task.result)
    cause = (task.error or {}).get("message") or task.status_message or "It gave no cause."
    return failure(clean_text(f"The MCP server's task has ended as {task.status}. {cause}"))


def _pending(server: McpServer, task: "Task") -> Result:
    following = McpTask(server_id=server.id, task_id=clean_text(task.task_id), poll_seconds=task.poll_seconds)
    return replace(PENDING, mcp_task=following)


def _not_run(cause: str) -> Result:
    return Result(f"The tool was not run: {cause}", ok=False, ran=False)


def alias(server: McpServer, remote_name: str, taken: Collection[str]) -> str:
    """A name that providers accept, and that no other tool has."""
    plain, prefixed = (re.sub(r"[^A-Za-z0-9_-]", "_", name) for name in (remote_name, f"{server.name}_{remote_name}"))
    unique = f"{plain[:55]}_{digest(server.id, remote_name)[:8]}"
    return next((name for name in (plain, prefixed) if 0 < len(name) <= 64 and name not in taken), unique)


@asynccontextmanager
async def _connected(connection: McpConnection, settings: Settings, seconds: float) -> AsyncIterator["Client"]:
    await asyncio.to_thread(import_module, "perdure.tools.mcp_refusals")  # With the SDK, it takes over a second.
    from mcp import Client, StdioServerParameters
    from mcp.client.sse import sse_client
    from mcp.client.stdio import stdio_client
    from mcp.client.streamable_http import streamable_http_client

    from perdure.tools.mcp_refusals import raise_if_turned_away
    from perdure.tools.mcp_tasks import Tasks

    timeout = httpx2.Timeout(seconds, read=None)  # An idle session's stream is silent. Callers set the deadlines.

    def http(**_: Any) -> httpx2.AsyncClient:
        hooks = {"response": [raise_if_turned_away]}
        return checked_client(settings.private_hosts, headers=_headers(connection), timeout=timeout, event_hooks=hooks)

    async with asyncio.timeout(settings.mcp_connect_seconds) as deadline, AsyncExitStack() as stack:
        if connection.transport == "stdio":
            if not settings.allow_stdio_mcp:
                raise Invalid(
                    "A stdio server is a command on this machine. Its operator must set PERDURE_ALLOW_STDIO_MCP=true."
                )
            parameters = StdioServerParameters(command=connection.command, args=connection.args, env=connection.env)
            transport: Any = stdio_client(parameters, errlog=stack.enter_context(_nowhere()))
        elif connection.transport == "sse":
            factory: Any = http
            transport = sse_client(connection.url, httpx_client_factory=factory)
        else:
            client = await stack.enter_async_context(http())
            transport = streamable_http_client(connection.url, http_client=client, max_sse_event_size=32 * 2**20)
        session = await stack.enter_async_context(Client(transport, validate_tool_results=False, extensions=[Tasks()]))
        deadline.reschedule(None)
        yield session


def _nowhere() -> TextIO:
    """A file that discards a server's own log, which may hold its secrets."""
    return Path(os.devnull).open("w")


def _headers(connection: McpConnection) -> dict[str, str]:
    if not (token := connection.auth_token):
        return connection.headers
    header = connection.auth_header or "Authorization"
    bare = header.lower() == "authorization" and " " not in token
    return {**connection.headers, header: f"Bearer {token}" if bare else token}


def _cause(error: BaseException, server: McpServer) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    from perdure.tools.mcp_refusals import TurnedAway

    if isinstance(error, TimeoutError):
        said = "it did not answer in time."
    elif isinstance(error, Refusal | TurnedAway):
        said = str(error)
    else:
        said = f"{type(error).__name__}: {error}"
    return str(redacted(clean_text(said), server.connection.secrets()))[:500]


async def _tool(server: McpServer, remote: Any) -> Tool:
    hints = remote.annotations
    try:
        parameters = object_schema(await schema_checks.checkable(clean_json(remote.input_schema or {})), remote.name)
    except (Invalid, ValueError):
        parameters = object_schema({}, remote.name)  # Its server still checks the arguments.
    return Tool(
        id=derived_id("tool", server.id, clean_text(remote.name)),
        name=clean_text(remote.name),
        remote_name=clean_text(remote.name),
        kind=ToolKind.MCP,
        mcp_server_id=server.id,
        description=clean_text(remote.description or ""),
        parameters=parameters,
        idempotent=bool(hints and (hints.read_only_hint or hints.idempotent_hint)),
        tags=[f"mcp:{server.name}"],
    )


def _result(answer: Any) -> Result:
    texts, files = [], list[Json]()
    for part in answer.content:
        content = getattr(part, "resource", part)
        if data := getattr(content, "data", None) or getattr(content, "blob", None):
            media_type = content.mime_type
            made_up = f"{part.type}-{len(files) + 1}{mimetypes.guess_extension(media_type or '') or ''}"
            name = clean_text(str(getattr(content, "uri", "")).rpartition("/")[2][:200] or made_up)
            files.append({"type": "file", "name": name, "media_type": media_type, "data": data})
        elif part.type == "resource_link":
            link = given(link=str(part.uri), name=part.name, description=part.description, media_type=part.mime_type)
            texts.append(to_json_text(link))
        elif (text := getattr(content, "text", None)) != "":
            texts.append(text or f"[{part.type} left out]")
    if texts and _adds_to(texts, answer.structured_content):
        texts.append(to_json_text(answer.structured_content))
    kept = Result(files, ok=not answer.is_error).with_files_out()
    if isinstance(kept.value, str):  # Why they could not be kept.
        texts.append(kept.value)
    return replace(kept, value=clean_json("\n".join(texts) if texts else answer.structured_content or ""))


def _adds_to(texts: list[str], structured: Any) -> bool:
    """Most servers repeat their structured content as text, and wrap any value but an object as `result`."""
    if not structured:
        return False
    is_wrapped = isinstance(structured, dict) and structured.keys() == {"result"}
    meant, parsed = structured["result"] if is_wrapped else structured, [*map(_as_json, texts)]
    return meant not in (texts, parsed, *texts, *parsed) and structured not in parsed


def _as_json(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        return text

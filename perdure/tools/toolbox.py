"""Runs the tools that are not one transaction: lookups, Python tools and MCP tools."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from perdure import schema_checks, tracing
from perdure.domain.agents import Agent
from perdure.domain.base import Json
from perdure.domain.errors import BadArguments, Invalid
from perdure.domain.ids import digest
from perdure.domain.runs.protocol import Dispatch, ToolInput
from perdure.domain.runs.requesters import Audience, Requester
from perdure.domain.runs.runs import Run
from perdure.domain.runs.waits import StartedCall, WaitKind, place_of, wait_id
from perdure.domain.text import to_json_text
from perdure.domain.tools.tools import ADDED_ARGUMENTS, CROSSING_BYTES, ClientReach, Tool, ToolCaller, ToolKind
from perdure.memory import blocks
from perdure.memory.search.indexer import Indexer
from perdure.settings import Settings
from perdure.store.agents import agents, mcp_servers, secrets
from perdure.store.agents.secrets import Vault
from perdure.store.db.database import Connection, Database
from perdure.store.runs import steps
from perdure.tools import mcp
from perdure.tools.builtin.base import Lookup, LookupScope
from perdure.tools.builtin.registry import BUILTINS
from perdure.tools.mcp_sessions import Sessions
from perdure.tools.python import packages
from perdure.tools.python.call import CallApi, PythonCall
from perdure.tools.python.sandbox import Sandbox
from perdure.tools.python.signature import entry_of
from perdure.tools.results import Result, as_result

MAX_RESULT_TOKENS = 4_000  # Of one page of a search.
CODE_RUNNER = Path(__file__).with_name("python").joinpath("code_runner.py").read_text()


@dataclass(frozen=True)
class Invocation:
    """One call of one tool, with its arguments."""

    tool: Tool
    arguments: Json
    agent: Agent
    idempotency_key: str
    run_id: str | None = None
    audience: Audience = Audience.INTERNAL
    conversation_id: str | None = None
    requester: Requester = Requester()  # noqa: RUF009
    result_tokens: int = MAX_RESULT_TOKENS
    traceparent: str | None = None

    @classmethod
    def in_run(cls, run: Run, tool: Tool, arguments: Json, agent: Agent, idempotency_key: str) -> "Invocation":
        audience, requester = run.options.audience, run.requester or Requester()
        call = cls(tool, arguments, agent, idempotency_key, run.id, audience, run.conversation_id, requester)
        return replace(call, traceparent=tracing.traceparent_of_call(run, idempotency_key))


async def checked_arguments(tool: Tool, arguments: Json) -> Json:
    """What the tool is given. Built-in tools check their own."""
    if tool.kind.built_in:
        return arguments
    declared = entry_of(tool.source, tool.name).parameters if tool.source else tool.parameters["properties"]
    own = {name: value for name, value in arguments.items() if name in declared or name not in ADDED_ARGUMENTS}
    # Models often write null for an argument that they mean to leave out.
    meant = {name: v for name, v in own.items() if v is not None or name in tool.parameters.get("required", ())}
    if (violation := await schema_checks.violation(own, tool.parameters)) and meant != own:
        own, violation = meant, await schema_checks.violation(meant, tool.parameters)
    if violation:
        raise BadArguments(f"Wrong arguments for {tool.name}, so it was not run. {violation}")
    # JSON Schema takes 3.0 for an integer, and Python's `range` does not.
    integers = [
        name
        for name, schema in tool.parameters["properties"].items()
        if isinstance(schema, dict) and schema.get("type") == "integer"
    ]
    return {name: int(value) if name in integers else value for name, value in own.items()}


def _workflow_arguments(tool: Tool, arguments: Json) -> list[Any]:
    properties = tool.parameters["properties"]
    if not (tool.workflow_type and (properties or arguments)):
        return []
    if not tool.positional:
        return [arguments]
    defaults = {name: each.get("default") if isinstance(each, dict) else None for name, each in properties.items()}
    return [arguments.get(name, default) for name, default in defaults.items()]


async def _no_api(*_: object) -> Json:
    return {"status": 403, "headers": {}, "body": "This code has no `client`."}


class Toolbox:
    """Prepares and runs calls."""

    def __init__(
        self, settings: Settings, database: Database, indexer: Indexer, vault: Vault, sandbox: Sandbox
    ) -> None:
        self.mcp_sessions = Sessions()
        self._settings = settings
        self._database = database
        self._indexer = indexer
        self._vault = vault
        self._sandbox = sandbox
        self._processes = asyncio.Semaphore(settings.concurrent_tools)

    @asynccontextmanager
    async def prepared(self, call: Invocation, call_api: CallApi) -> AsyncIterator[Callable[[], Awaitable[Result]]]:
        """Does all that can be done without an outside effect, and yields what is left. Raises a Refusal."""
        arguments = await checked_arguments(call.tool, call.arguments)
        if call.tool.kind is ToolKind.PYTHON:
            needed = await packages.installed(call.tool.requirements, self._settings.cache_dir)
            async with self._processes:
                yield (await self._python(call, arguments, needed, call_api)).run
        elif call.tool.kind is ToolKind.MCP:
            async with self._database.connection() as conn:
                server = await mcp_servers.get(conn, self._vault, call.agent.tenant_id, call.tool.mcp_server_id or "")
                hidden = await self._secrets(conn, call) if server.connection.has_placeholders else {}
                # A session may have been lost with its worker. One for each customer's headers cannot be traced.
                had_session = not server.connection.has_placeholders and await steps.has_lately_used(
                    conn, call.agent.id, server.id
                )
            server = server.but(connection=server.connection.filled(hidden, call.requester.context))
            yield lambda: mcp.call_tool(
                self.mcp_sessions,
                call.agent.id,
                server,
                call.tool,
                arguments,
                call.idempotency_key,
                self._settings,
                had_session=had_session,
            )
        else:
            yield lambda: self._look_up(call)

    async def ask_about_task(self, started: StartedCall, requester: Requester) -> Result:
        """Cancels the task instead, if its call has been given up."""
        assert started.mcp_task
        async with self._database.connection() as conn:
            server = await mcp_servers.get(conn, self._vault, started.tenant_id, started.mcp_task.server_id)
            hidden = await secrets.of_call(conn, self._vault, started.agent_id, requester)
        server = server.but(connection=server.connection.filled(hidden, requester.context))
        task_id, cancel = started.mcp_task.task_id, started.resolved_at is not None
        return await mcp.ask_about_task(
            self.mcp_sessions, started.agent_id, server, task_id, self._settings, cancel=cancel
        )

    async def dispatch(self, call: Invocation) -> Dispatch:
        """What a user's own worker is sent."""
        tool, arguments = call.tool, await checked_arguments(call.tool, call.arguments)
        if (size := len(to_json_text(arguments).encode())) > CROSSING_BYTES:
            raise BadArguments(f"The arguments take {size} bytes, and {tool.name} can be sent {CROSSING_BYTES}.")
        if tool.workflow_type and tool.task_queue == self._settings.task_queue:
            raise Invalid(f"{tool.name} was not run: {tool.task_queue} is Perdure's own task queue.")
        return Dispatch(
            workflow_type=tool.workflow_type,
            workflow_arguments=_workflow_arguments(tool, arguments),
            tool=tool.name,
            task_queue=tool.task_queue or "",
            idempotent=tool.idempotent,
            queue_seconds=self._settings.tool_queue_seconds,
            heartbeat_seconds=self._settings.tool_heartbeat_seconds,
            input=ToolInput(
                arguments={} if tool.workflow_type else arguments,
                callback_url=self._callback_url(call),
                agent_id=call.agent.id,
                run_id=call.run_id,
                idempotency_key=call.idempotency_key,
                agent_key=call.agent.key,
                conversation_id=call.conversation_id,
                sender=call.requester.sender,
                context=call.requester.context or {},
                has_secrets=bool(call.requester.sealed_secrets),
                traceparent=call.traceparent,
            ),
        )

    def _callback_url(self, call: Invocation) -> str | None:
        if not call.conversation_id:
            return None
        token = self._vault.callback_token(call.idempotency_key)
        return f"{self._settings.public_url or ''}/v1/callbacks/{call.idempotency_key}/{token}"

    def started(self, call: Invocation, run: Run) -> StartedCall:
        """The wait of a call that passes the fence."""
        tool, key = call.tool, call.idempotency_key
        takes_callbacks = tool.kind is ToolKind.WORKER or (tool.kind is ToolKind.PYTHON and tool.timeout_seconds)
        return StartedCall(
            id=wait_id(key),
            **place_of(run),
            call_key=key,
            key=tool.name,
            kind=WaitKind.WORKER if tool.kind is ToolKind.WORKER else WaitKind.TOOL,
            return_chars=tool.return_chars,
            timeout_seconds=tool.timeout_seconds or self._settings.late_result_seconds,
            token_digest=digest(self._vault.callback_token(key)) if takes_callbacks else "",
            task_queue=tool.task_queue,
            in_worker=tool.kind is ToolKind.WORKER,
        )

    async def _secrets(self, conn: Connection, call: Invocation) -> dict[str, str]:
        return await secrets.of_call(conn, self._vault, call.agent.id, call.requester)

    async def _look_up(self, call: Invocation) -> Result:
        lookup = BUILTINS[call.tool.name].parse(call.arguments)
        assert isinstance(lookup, Lookup)
        own = (call.agent, call.run_id, call.audience, call.result_tokens, self._settings, call.conversation_id)
        return as_result(
            await lookup.find(LookupScope(self._database, self._indexer, *own, partial(self._run_code, call)))
        )

    async def _run_code(self, call: Invocation, code: str, files: dict[str, bytes]) -> Result:
        """A model's own code gets no network, secrets or `client`, whatever the operator allows users' tools."""
        runner = call.tool.but(name="run", source=CODE_RUNNER)
        caller = ToolCaller(tenant_id=call.agent.tenant_id, agent_id=call.agent.id, run_id=None, reach=ClientReach.NONE)
        async with self._processes:
            launch, arguments = await self._sandbox.launch([], None, sealed=True), {"code": code, "files": files}
            return await PythonCall(
                runner,
                arguments,
                call.agent,
                [],
                {},
                {},
                call.idempotency_key,
                launch,
                [],
                None,
                _no_api,
                caller,
                self._settings,
            ).run()

    async def _python(self, call: Invocation, arguments: Json, needed: list[Path], call_api: CallApi) -> PythonCall:
        agent, folder = call.agent, self._folder(call.agent)
        launch = await self._sandbox.launch(needed, folder)
        wants_state = "agent_state" in entry_of(call.tool.source or "", call.tool.name).parameters
        async with self._database.connection() as conn:
            hidden = await self._secrets(conn, call)
            attached = await blocks.of_agent(conn, agent.id) if wants_state else []
            agent = await agents.get(conn, agent.tenant_id, agent.id) if wants_state else agent  # With its metadata.
        reach = call.tool.client.within(self._settings.tool_client)
        return PythonCall(
            call.tool,
            arguments,
            agent,
            attached,
            hidden,
            call.requester.context or {},
            call.idempotency_key,
            launch,
            needed,
            folder,
            call_api,
            ToolCaller(tenant_id=agent.tenant_id, agent_id=agent.id, run_id=call.run_id, reach=reach),
            self._settings,
            self._callback_url(call) if call.tool.timeout_seconds else None,
        )

    def _folder(self, agent: Agent) -> Path | None:
        if not (parent := self._settings.tool_files_dir):
            return None
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder := parent / agent.id).mkdir(exist_ok=True)
        folder.chmod(0o777)  # Under root, each call runs as another user. The parent keeps others out.
        return folder

"""One call of a Python tool: a fresh process, watched for time and output.

The tool's `client` talks to the API over the same pipe, so there is no key to steal and the sandbox needs no network.
"""

import asyncio
import marshal
import os
import signal
import socket
import subprocess
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

from perdure.domain.agents import Agent
from perdure.domain.base import Json, given
from perdure.domain.memory.blocks import Block
from perdure.domain.text import clean_text, parse_json, to_json_text
from perdure.domain.tools.masking import redacted
from perdure.domain.tools.tools import Tool, ToolCaller, clipped
from perdure.settings import Settings
from perdure.tools.python.sandbox import SERVER_PACKAGES, Launch
from perdure.tools.python.signature import entry_of
from perdure.tools.results import PENDING, Result, failure

MAX_OUTPUT_BYTES = 16 * 2**20  # Of the result, and of each of stdout and stderr.
KEPT_OUTPUT_CHARS = 20_000
MAX_PROCESSES = 64  # Threads count too.
MAX_FILE_BYTES = 2**30

# Makes a request to the REST API for a tool: (tool, method, target, body) to {status, headers, body}.
CallApi = Callable[[ToolCaller, str, str, str], Awaitable[Json]]


class _Stopped(Exception):
    pass


@dataclass(frozen=True)
class PythonCall:
    """One run of a Python tool, in a process of its own."""

    tool: Tool
    arguments: Json
    agent: Agent
    blocks: Sequence[Block]
    secrets: Mapping[str, str]
    context: Json
    idempotency_key: str
    launch: Launch
    packages: Sequence[Path]
    folder: Path | None
    call_api: CallApi
    caller: ToolCaller
    settings: Settings
    callback_url: str | None = None  # If it may answer that its result is pending.

    async def run(self) -> Result:
        stdout, stderr = bytearray(), bytearray()
        answer: Json = {}
        try:
            async with (
                AsyncExitStack() as stack,
                asyncio.timeout(self.settings.tool_seconds),
                asyncio.TaskGroup() as group,
            ):
                process, channel = self._start(stack)
                reader, writer = await asyncio.open_connection(sock=channel, limit=MAX_OUTPUT_BYTES)
                stack.callback(writer.transport.abort)
                group.create_task(_collect(process.stdout, stdout))
                group.create_task(_collect(process.stderr, stderr))
                answer = await self._converse(reader, writer)
                _kill(process)  # And whatever it left running, which would hold the pipes open.
        except* TimeoutError:
            answer = answer or {"error": f"The tool was stopped after {self.settings.tool_seconds:g} seconds."}
        except* _Stopped as stopped:
            answer = {"error": str(stopped.exceptions[0])}
        result = await asyncio.to_thread(lambda: self._result(answer).with_files_out().without(self.secrets))
        return replace(result, stdout=self._kept(stdout), stderr=self._kept(stderr))

    def _start(self, stack: AsyncExitStack) -> tuple[subprocess.Popen[bytes], socket.socket]:
        home = "/tmp" if self.launch.isolated else stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))
        ours, theirs = socket.socketpair()
        with theirs:
            # Not through the event loop, whose fork copies this whole process's page tables.
            process = subprocess.Popen(
                [*self.launch.command, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env={"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": home},
                cwd=self.folder or home,
                start_new_session=True,
            )
        stack.callback(lambda: asyncio.get_running_loop().run_in_executor(None, process.wait))
        stack.callback(_kill, process)
        return process, ours

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> Json:
        outgoing = self._call()
        while True:
            try:
                writer.write(marshal.dumps(outgoing))
                line = await reader.readuntil()
                message = await asyncio.to_thread(parse_json, line)  # Megabytes of it would hold up heartbeats.
                if "request" not in message:
                    return dict(message)
                method, target, body = (str(message["request"][key]) for key in ("method", "target", "body"))
            except asyncio.LimitOverrunError:
                raise _Stopped(f"The tool's result is over the limit of {MAX_OUTPUT_BYTES // 2**20} MB.") from None
            except (EOFError, ConnectionError):
                return {"error": "The tool's process ended without a result. It may have crashed or run out of memory."}
            except (ValueError, TypeError, KeyError) as error:
                raise _Stopped(f"The tool's result is not usable JSON: {error}") from None
            outgoing = await self.call_api(self.caller, method, target, redacted(body, self.secrets))

    def _call(self) -> Json:
        source = self.tool.source or ""
        entry, launch = entry_of(source, self.tool.name), self.launch
        limits = {"RLIMIT_AS": self.settings.tool_memory_mb * 2**20, "RLIMIT_FSIZE": MAX_FILE_BYTES, "RLIMIT_CORE": 0}
        # Unisolated, a tool's processes would be counted with all the others of our user.
        limits |= (
            {"RLIMIT_NPROC": MAX_PROCESSES} if launch.isolated else {"RLIMIT_CPU": int(self.settings.tool_seconds) + 1}
        )
        agent = self.agent.model_dump(include={"id", "name", "description", "tags", "metadata", "timezone"})
        identity = {
            "LETTA_AGENT_ID": self.agent.id,
            "LETTA_TOOL_ID": self.tool.id,
            "PERDURE_IDEMPOTENCY_KEY": self.idempotency_key,
            "PERDURE_CONTEXT": to_json_text(self.context),
            **given(PERDURE_CALLBACK_URL=self.callback_url),
        }
        return {
            "source": source,
            "function": entry.function,
            "converts": entry.converts,
            "own_schema": self.tool.parameters if self.tool.schema_given else None,
            # Ours are removed first, so that the model cannot pose as another agent.
            "arguments": {
                name: value for name, value in self.arguments.items() if name not in ("agent_id", "agent_state")
            }
            | ({"agent_id": self.agent.id} if "agent_id" in entry.parameters else {}),
            "agent": {**agent, "blocks": [b.model_dump() for b in self.blocks]}
            if "agent_state" in entry.parameters
            else None,
            "environment": {"LANG": "C.UTF-8", "OPENBLAS_NUM_THREADS": "1", **self.secrets, **identity},
            "packages": [str(path) for path in self.packages],
            "fallback_packages": SERVER_PACKAGES,
            "limits": limits,
            "user": launch.user,
        }

    def _result(self, answer: Json) -> Result:
        if "value" not in answer:
            error = str(answer.get("error"))
            offline = self.launch.isolated and not self.settings.tool_network
            if offline and any(sign in error for sign in ("name resolution", "Network is unreachable", "refused")):
                error += " (Tools have no network unless the server sets PERDURE_TOOL_NETWORK=true.)"
            return failure(error)
        values = answer["blocks"] if isinstance(answer.get("blocks"), dict) else {}
        changes = [(b, values[b.label]) for b in self.blocks if values.get(b.label, b.value) != b.value]
        if not all(isinstance(value, str) for _, value in changes):
            return failure("The tool ran, but its changes to memory were refused: a block's value must be a string.")
        if self.callback_url and answer["value"] == {"pending": True}:
            return replace(PENDING, block_changes=changes)
        return Result(answer["value"], block_changes=changes)

    def _kept(self, output: bytearray) -> str:
        return clipped(redacted(clean_text(output.decode(errors="replace")), self.secrets), KEPT_OUTPUT_CHARS)


async def _collect(pipe: IO[bytes] | None, into: bytearray) -> None:
    reader = asyncio.StreamReader()
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), pipe
    )
    with closing(transport):
        while chunk := await reader.read(2**16):
            into += chunk
            if len(into) > MAX_OUTPUT_BYTES:
                raise _Stopped(f"The tool was stopped, because it printed more than {MAX_OUTPUT_BYTES // 2**20} MB.")


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)

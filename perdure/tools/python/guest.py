"""Runs inside the sandbox, as a script.

Its host, which is the same Python, sends it marshalled values: the call, and answers to the requests of the tool's
`client`. It is not trusted, so it sends back lines of JSON. Importing `json` and `typing` would triple the time that it
takes to start, so they are left to the tools that use them.
"""

from __future__ import annotations

import _json
import marshal
import os
import resource
import sys
from _thread import allocate_lock
from types import ModuleType, SimpleNamespace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Host:
    """The worker, as the tool's process reaches it over a pipe."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._reader, self._writer = os.fdopen(descriptor, "rb"), os.fdopen(os.dup(descriptor), "wb")
        self.lock = allocate_lock()

    def receive(self) -> Any:
        return marshal.load(self._reader)

    def send(self, line: bytes) -> None:
        self._writer.write(line)
        self._writer.flush()


def json_line(**message: Any) -> bytes:
    encode = _json.make_encoder({}, plain, _json.encode_basestring_ascii, None, ":", ",", False, False, False)
    return "".join(encode(message, 0)).encode() + b"\n"


class LazyClient:
    """Letta's client, sending its requests through the host. It needs no key and no network."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._client: Any = None

    def __getattr__(self, name: str) -> Any:
        import httpx
        from letta_client import Letta

        def forward(request: httpx.Request) -> httpx.Response:
            with self._host.lock:
                target, body = request.url.raw_path.decode(), request.read().decode()
                self._host.send(json_line(request={"method": request.method, "target": target, "body": body}))
                answer = self._host.receive()
            return httpx.Response(answer["status"], headers=answer["headers"], text=answer["body"])

        if self._client is None:
            http = httpx.Client(transport=httpx.MockTransport(forward))
            self._client = Letta(base_url="http://localhost", api_key="unused", http_client=http, max_retries=0)
        return getattr(self._client, name)


class Memory:
    """The blocks that a tool sees in `agent_state.memory`."""

    def __init__(self, blocks: list[dict[str, Any]]) -> None:
        self.blocks = [SimpleNamespace(**block) for block in blocks]

    def list_block_labels(self) -> list[str]:
        return [block.label for block in self.blocks]

    def get_blocks(self) -> list[SimpleNamespace]:
        return self.blocks

    def get_block(self, label: str) -> SimpleNamespace:
        for block in self.blocks:
            if block.label == label:
                return block
        raise KeyError(f"No block is labelled {label!r}.")

    def update_block_value(self, label: str, value: str) -> None:
        self.get_block(label).value = value


class Fields(dict):  # type: ignore[type-arg]
    """An object among a tool's arguments, which Letta would have made a model of."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def shapes_of(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """A schema, with its alternatives and what it refers to."""
    if not isinstance(schema, dict):
        return []
    definitions = root.get("$defs") or root.get("definitions") or {}
    others = [definitions.get(schema.get("$ref", "").rpartition("/")[2])]
    others += [each for keyword in ("anyOf", "oneOf", "allOf") for each in schema.get(keyword, ())]
    return [schema, *(shape for other in others for shape in shapes_of(other, root))]


def with_attributes(value: Any, schema: Any, root: dict[str, Any]) -> Any:
    if not isinstance(value, list | dict):
        return value
    shapes = shapes_of(schema, root)
    if isinstance(value, list):
        return [with_attributes(item, {"anyOf": [shape.get("items") for shape in shapes]}, root) for item in value]
    declared = {name: each for shape in shapes for name, each in shape.get("properties", {}).items()}
    fields = Fields({name: with_attributes(item, declared.get(name), root) for name, item in value.items()})
    for name, each in declared.items():
        if not hasattr(fields, name):
            vars(fields)[name] = each.get("default") if isinstance(each, dict) else None
        elif hasattr(dict, name) and isinstance(held := dict.get(fields, name), list | dict | str):
            # `order.items` must be the field, and `order.items()` still the method, which `json.dumps` calls.
            both = type(name, (type(held),), {"__call__": getattr(fields, name)})(held)
            vars(both).update(getattr(held, "__dict__", {}))
            vars(fields)[name] = fields[name] = both
    return fields


def plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    return list(value) if isinstance(value, set | frozenset) else str(value)


def confine(call: dict[str, Any]) -> None:
    os.umask(0)
    if user := call["user"]:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    for name, limit in call["limits"].items():
        if name != "RLIMIT_AS" or sys.platform == "linux":  # macOS refuses it.
            resource.setrlimit(getattr(resource, name), (limit, limit))
    os.environ.update(call["environment"])
    sys.path[1:1] = call["packages"]
    sys.path += call["fallback_packages"]


def invoke(call: dict[str, Any], host: Host, memory: Memory) -> Any:
    module = sys.modules["tool"] = ModuleType("tool")
    vars(module)["client"] = LazyClient(host)
    if call["converts"]:
        import typing

        # Source that was cut out of a file has lost that file's imports.
        vars(module).update({name: getattr(typing, name) for name in typing.__all__})
    exec(compile(call["source"], "<tool>", "exec"), vars(module))  # As in this file, annotations are not evaluated.
    function, arguments = vars(module)[call["function"]], call["arguments"]
    if schema := call["own_schema"]:
        arguments = dict(with_attributes(arguments, schema, schema))
    if call["converts"]:
        from pydantic import validate_call

        for unchecked in ("agent_state", "return"):
            function.__annotations__.pop(unchecked, None)
        function = validate_call(config={"arbitrary_types_allowed": True})(function)
    if agent := call["agent"]:
        arguments["agent_state"] = SimpleNamespace(**{**agent, "memory": memory, "blocks": memory.blocks})
    value = function(**arguments)
    if hasattr(value, "__await__"):
        import asyncio

        return asyncio.run(value)
    return value


def with_files_encoded(value: Any) -> Any:
    """A file's `data` may be bytes."""
    if type(value) not in (dict, Fields):
        return [*map(with_files_encoded, value)] if type(value) in (list, tuple) else value
    if value.get("type") == "file" and isinstance(value.get("data"), bytes):
        from binascii import b2a_base64

        return {**value, "data": b2a_base64(value["data"], newline=False).decode()}
    return {name: with_files_encoded(item) for name, item in value.items()}


def main() -> None:
    host, process = Host(int(sys.argv[1])), os.getpid()
    call = host.receive()
    confine(call)
    memory = Memory(call["agent"]["blocks"] if call["agent"] else [])
    try:
        value = invoke(call, host, memory)
        result = json_line(
            value=with_files_encoded(value), blocks={block.label: block.value for block in memory.blocks}
        )
    except BaseException as error:  # noqa: BLE001
        import traceback

        traceback.print_exception(error.with_traceback(error.__traceback__ and error.__traceback__.tb_next))
        result = json_line(error=f"{type(error).__name__}: {error}")
    sys.stdout.flush()
    sys.stderr.flush()
    if os.getpid() == process:  # A fork that returns has no say.
        host.send(result)
    os._exit(0)


if __name__ == "__main__":
    main()

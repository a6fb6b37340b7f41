"""Your own functions as agents' tools, run as activities in your own Temporal worker."""

import asyncio
import inspect
import logging
import threading
from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_type_hints, overload

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, create_model
from pydantic_core import to_jsonable_python
from temporalio import activity

from perdure.domain.base import Json
from perdure.domain.runs import attachments
from perdure.domain.runs.protocol import ToolInput
from perdure.domain.text import clean_json, clean_text, to_json_text
from perdure.domain.tools.masking import redacted
from perdure.domain.tools.tools import CROSSING_BYTES, worker_activity
from perdure.starter.deploys import outlasting_deploys
from perdure.starter.types import File, PerdureError

F = TypeVar("F", bound=Callable[..., Any])
_MARK = "__perdure_tool__"
_UNREACHED = {
    "secrets": "The tool was not run, because its secrets could not be fetched.",
    "files": "The tool ran, but its files could not be kept.",
}


@dataclass(frozen=True)
class ToolContext:
    """A parameter of this type is filled in by Perdure, and hidden from the model."""

    agent_id: str
    run_id: str | None
    idempotency_key: str  # The same for every attempt at one call.
    cancelled: threading.Event = field(default_factory=threading.Event)  # For sync tools. Async ones are cancelled.
    agent_key: str | None = None
    conversation_id: str | None = None  # An agent's main conversation has the agent's id.
    sender: str | None = None
    context: dict[str, Any] = field(default_factory=dict)  # This and `secrets` came with the turn's request.
    secrets: dict[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class _Options:
    name: str | None
    idempotent: bool
    requires_approval: bool | None
    locked: bool


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(
    *, name: str | None = None, idempotent: bool = False, requires_approval: bool | None = None, locked: bool = False
) -> Callable[[F], F]: ...
def tool(
    function: F | None = None,
    /,
    *,
    name: str | None = None,
    idempotent: bool = False,
    requires_approval: bool | None = None,
    locked: bool = False,
) -> F | Callable[[F], F]:
    """Marks a function or method, sync or async, as a tool. It stays callable as it was.

    Only an `idempotent` tool is run again after its worker is lost. A tool that needs approval goes on needing it
    until `requires_approval` is False. A `locked` one cannot be registered again with that, or on another task queue.
    """

    def mark(function: F) -> F:
        setattr(function, _MARK, _Options(name, idempotent, requires_approval, locked))
        return function

    return mark(function) if function else mark


class WorkerTools:
    """Give `activities` to a Temporal worker on `task_queue`, and `register` the tools with Perdure."""

    def __init__(self, task_queue: str, functions: Iterable[Callable[..., Any]]) -> None:
        self.task_queue = task_queue
        self._tools = [_Tool(function) for function in functions]
        self.activities: list[Callable[..., Any]] = [each.activity(self._about_call) for each in self._tools]
        self._server: tuple[str | None, str | None] = None, None

    async def register(self, url: str | None = None, api_key: str | None = None) -> list[str]:
        """Creates or updates the tools, and returns their ids. Call it on every start.

        `url` and `api_key` default to PERDURE_URL and PERDURE_API_KEY. A tool that is refused raises RuntimeError.
        """
        from perdure.starter.http import Address, AsyncHttp, Request  # A workflow's sandbox need not load it.

        ids, self._server = [], (url, api_key)
        async with aclosing(AsyncHttp(Address.or_default(url, api_key), read_seconds=30)) as http:
            for each in self._tools:
                try:
                    body = {**each.registration(), "task_queue": self.task_queue}
                    stored = await http.send(Request("PUT", "/tools/", body))
                except PerdureError as error:
                    # Callers retry on the transport's own error while the server starts.
                    raise error.__cause__ or RuntimeError(f"Perdure refused the tool {each.name}: {error}") from None
                ids.append(stored["id"])
                for warning in stored.get("warnings", ()):
                    logging.getLogger("perdure").warning("A tool was replaced. %s", warning)
        return ids

    async def _about_call(self, method: str, what: str, call: ToolInput, **body: Any) -> Any:
        """Exchanges what must not cross Temporal with the server that the tools were registered with."""
        from perdure.starter.http import Address, AsyncHttp, Request

        request = Request(method, f"/runs/{call.run_id}/{what}", {"idempotency_key": call.idempotency_key, **body})
        async with aclosing(AsyncHttp(Address.or_default(*self._server), patience=60, read_seconds=30)) as http:
            try:
                return await http.send(request)
            except PerdureError as error:
                raise PerdureError(f"{_UNREACHED[what]} {error}") from None


class _Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        if not hasattr(function, _MARK):
            raise TypeError(f"{function.__name__} is not decorated with @tool.")
        self._function = function
        self._options: _Options = getattr(function, _MARK)
        self.name = self._options.name or function.__name__
        self._docstring = docstring_parser.parse(inspect.getdoc(function) or "")
        if not self._docstring.description:
            raise TypeError(f"The tool {self.name} needs a docstring that tells the model what it does.")
        hints = get_type_hints(function, include_extras=True)
        self._contexts = [name for name, hint in hints.items() if hint is ToolContext]
        self._arguments = self._arguments_model(hints)

    def registration(self) -> Json:
        description = (self._docstring.description or "").strip()
        return {
            "json_schema": {
                "name": self.name,
                "description": description,
                "parameters": self._arguments.model_json_schema(),
            },
            "idempotent": self._options.idempotent,
            "default_requires_approval": self._options.requires_approval,
            **({"locked": True} if self._options.locked else {}),
        }

    def activity(self, about_call: Callable[..., Awaitable[Any]]) -> Callable[[Json], Awaitable[Json]]:
        @activity.defn(name=worker_activity(self.name))
        async def serve(sent: Json) -> Json:
            return await outlasting_deploys(run(sent), idempotent=self._options.idempotent)

        async def run(sent: Json) -> Json:
            call = ToolInput.model_validate(sent)
            context = ToolContext(**call.model_dump(exclude={"arguments", "has_secrets"}))
            heartbeats, secrets = asyncio.create_task(_beat()), dict[str, str]()
            try:
                context.secrets.update(secrets := await about_call("POST", "secrets", call) if call.has_secrets else {})
                value = _with_files_as_json(await self._call(call.arguments, context))
                named, files = attachments.taken_out(value)
                if files and call.conversation_id:  # A call outside any run has nowhere to keep them.
                    await about_call("PUT", "files", call, files=files)
                    value = named
                return {"ok": True, **_portable(value, secrets)}
            except asyncio.CancelledError:
                context.cancelled.set()
                raise
            except Exception as error:  # noqa: BLE001
                activity.logger.warning("The tool %s failed", self.name, exc_info=True)
                return {"ok": False, **_portable(clean_text(f"{type(error).__name__}: {error}"), secrets)}
            finally:
                heartbeats.cancel()

        return serve

    async def _call(self, arguments: Json, context: ToolContext) -> Any:
        parsed = self._arguments.model_validate(arguments)
        given = {info.alias or name: getattr(parsed, name) for name, info in self._arguments.model_fields.items()}
        given |= dict.fromkeys(self._contexts, context)
        if inspect.iscoroutinefunction(self._function):
            return await self._function(**given)
        return await asyncio.to_thread(self._function, **given)

    def _arguments_model(self, hints: dict[str, Any]) -> type[BaseModel]:
        described = {parameter.arg_name: parameter.description for parameter in self._docstring.params}
        fields: dict[str, Any] = {}
        for number, (name, parameter) in enumerate(inspect.signature(self._function).parameters.items()):
            if name not in hints:
                raise TypeError(f"The parameter `{name}` of the tool {self.name} needs a type annotation.")
            if name not in self._contexts:
                default: Any = ... if parameter.default is parameter.empty else parameter.default
                more: dict[str, Any] = {"description": described[name]} if name in described else {}
                # Under an alias, since pydantic keeps names such as `json` and `schema` for itself.
                fields[f"argument_{number}"] = (hints[name], Field(default, alias=name, **more))
        return create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)


def _with_files_as_json(returned: Any) -> Any:
    if isinstance(returned, File):
        return {"type": "file", **returned.as_json()}
    if type(returned) is dict:
        return {name: _with_files_as_json(item) for name, item in returned.items()}
    return [*map(_with_files_as_json, returned)] if type(returned) in (list, tuple) else returned


async def _beat() -> None:
    while timeout := activity.info().heartbeat_timeout:
        activity.heartbeat()
        await asyncio.sleep(timeout.total_seconds() / 5)


def _portable(value: Any, secrets: dict[str, str]) -> Json:
    """JSON that is small enough to go through Temporal, and holds no secret."""
    value = redacted(clean_json(to_jsonable_python(value, fallback=str, inf_nan_mode="strings")), secrets)
    text = value if isinstance(value, str) else to_json_text(value)
    if len(encoded := text.encode()) <= CROSSING_BYTES:
        return {"value": value}
    return {"value": encoded[: CROSSING_BYTES // 2].decode(errors="ignore"), "length": len(text)}

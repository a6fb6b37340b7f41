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
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, create_model
from pydantic.alias_generators import to_snake
from pydantic_core import to_jsonable_python
from temporalio import activity, workflow

from perdure.domain.base import Json, given
from perdure.domain.runs import attachments
from perdure.domain.runs.events import MAX_PROGRESS_CHARS
from perdure.domain.runs.protocol import ToolInput
from perdure.domain.text import clean_json, clean_text, to_json_text
from perdure.domain.tools.masking import redacted
from perdure.domain.tools.tools import CROSSING_BYTES, worker_activity
from perdure.starter.deploys import outlasting_deploys
from perdure.starter.types import File, PerdureError

F = TypeVar("F", bound=Callable[..., Any])
_MARK = "__perdure_tool__"
_PROGRESS_SECONDS = 5  # The longest that a result waits for its progress to be sent.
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
    callback_url: str | None = field(default=None, repr=False)  # Takes this call's late result, and needs no key.
    on_progress: Callable[[str], object] | None = field(default=None, repr=False)
    traceparent: str | None = None  # Of the call's span, for a worker that does its own tracing.

    def progress(self, text: str) -> None:
        """Adds an event to the agent's feed. It does not wait, so call it alike from sync and async tools."""
        if self.on_progress:
            self.on_progress(text)


@dataclass(frozen=True)
class Pending:
    """A tool returns this to say that its result will be delivered later."""


@dataclass(frozen=True)
class _Options:
    name: str | None
    idempotent: bool
    requires_approval: bool | None
    locked: bool
    more: Json  # Sent only where given, since an older server would refuse them.


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(
    *,
    name: str | None = None,
    idempotent: bool = False,
    requires_approval: bool | None = None,
    locked: bool = False,
    parallel: bool | None = None,
    background: bool = False,
    timeout_seconds: float | None = None,
) -> Callable[[F], F]: ...
def tool(
    function: F | None = None,
    /,
    *,
    name: str | None = None,
    idempotent: bool = False,
    requires_approval: bool | None = None,
    locked: bool = False,
    parallel: bool | None = None,
    background: bool = False,
    timeout_seconds: float | None = None,
) -> F | Callable[[F], F]:
    """Marks a function or method, sync or async, as a tool, or gives a workflow's class its options as one.

    Only an `idempotent` tool is run again after its worker is lost. A tool that needs approval goes on needing it
    until `requires_approval` is False. A `locked` one cannot be registered again with that, or on another task queue.
    `parallel` is by default as `idempotent`. `timeout_seconds` bounds a late result, or a workflow.
    """
    more = given(parallel=parallel, background=background or None, timeout_seconds=timeout_seconds)

    def mark(function: F) -> F:
        setattr(function, _MARK, _Options(name, idempotent, requires_approval, locked, more))
        return function

    return mark(function) if function else mark


class WorkerTools:
    """Give `activities` and `workflows` to a Temporal worker on `task_queue`, and `register` the tools with Perdure."""

    def __init__(
        self, task_queue: str, functions: Iterable[Callable[..., Any]] = (), *, workflows: Iterable[type] = ()
    ) -> None:
        self.task_queue = task_queue
        self.workflows = list(workflows)
        tools = [_Tool(function) for function in functions]
        self.activities: list[Callable[..., Any]] = [each.activity(self) for each in tools]
        self._registrations = [*(each.registration() for each in tools), *map(_workflow_registration, self.workflows)]
        self._server: tuple[str | None, str | None] = None, None

    async def register(self, url: str | None = None, api_key: str | None = None) -> list[str]:
        """Creates or updates the tools, and returns their ids. Call it on every start.

        `url` and `api_key` default to PERDURE_URL and PERDURE_API_KEY. A tool that is refused raises RuntimeError.
        """
        from perdure.starter.http import Address, AsyncHttp, Request  # A workflow's sandbox need not load it.

        ids, self._server = [], (url, api_key)
        async with aclosing(AsyncHttp(Address.or_default(url, api_key), read_seconds=30)) as http:
            for each in self._registrations:
                try:
                    stored = await http.send(Request("PUT", "/tools/", {**each, "task_queue": self.task_queue}))
                except PerdureError as error:
                    # Callers retry on the transport's own error while the server starts.
                    name = each["json_schema"]["name"]
                    raise error.__cause__ or RuntimeError(f"Perdure refused the tool {name}: {error}") from None
                ids.append(stored["id"])
                for warning in stored.get("warnings", ()):
                    logging.getLogger("perdure").warning("A tool was replaced. %s", warning)
        return ids

    def _absolute(self, url: str | None) -> str | None:
        """A server that does not know its own address sends only a path."""
        from perdure.starter.http import Address

        if not (url and url.startswith("/")):
            return url
        return Address.or_default(*self._server).root + url

    async def _report_progress(self, call: ToolInput, texts: "asyncio.Queue[str]") -> None:
        """Sends them in order. One that cannot be sent is lost, since it must not fail its tool."""
        from perdure.starter.http import Address, AsyncHttp, Request

        text = await texts.get()
        async with aclosing(AsyncHttp(Address.or_default(*self._server), patience=5, read_seconds=5)) as http:
            while True:
                try:
                    body = {"text": clean_text(str(text))[:MAX_PROGRESS_CHARS]}
                    await http.send(Request("POST", f"/calls/{call.idempotency_key}/progress", body))
                except PerdureError as error:
                    activity.logger.warning("A tool's progress was not stored: %s", error)
                texts.task_done()
                text = await texts.get()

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
        self._docstring = _docstring_of(self.name, function)
        hints = get_type_hints(function, include_extras=True)
        self._contexts = [name for name, hint in hints.items() if hint is ToolContext]
        own = [each for each in inspect.signature(function).parameters.values() if each.name not in self._contexts]
        self._arguments = _arguments_model(self.name, own, hints, self._docstring)

    def registration(self) -> Json:
        return _registration(self.name, self._docstring, self._arguments.model_json_schema(), self._options)

    def activity(self, server: WorkerTools) -> Callable[[Json], Awaitable[Json]]:
        @activity.defn(name=worker_activity(self.name))
        async def serve(sent: Json) -> Json:
            return await outlasting_deploys(run(ToolInput.model_validate(sent)), idempotent=self._options.idempotent)

        async def run(call: ToolInput) -> Json:
            progress, loop = asyncio.Queue[str](), asyncio.get_running_loop()
            context = ToolContext(
                **call.model_dump(exclude={"arguments", "has_secrets", "callback_url"}),
                callback_url=server._absolute(call.callback_url),
                on_progress=lambda text: loop.call_soon_threadsafe(progress.put_nowait, text),
            )
            beside = [asyncio.create_task(_beat()), asyncio.create_task(server._report_progress(call, progress))]
            try:
                answer = await self._answer(server, call, context)
                await asyncio.sleep(0)  # For what an async tool has reported last.
                await asyncio.wait([sending := asyncio.create_task(progress.join())], timeout=_PROGRESS_SECONDS)
                sending.cancel()
                return answer
            except asyncio.CancelledError:
                context.cancelled.set()
                raise
            finally:
                for task in beside:
                    task.cancel()

        return serve

    async def _answer(self, server: WorkerTools, call: ToolInput, context: ToolContext) -> Json:
        secrets = dict[str, str]()
        try:
            if call.has_secrets:
                context.secrets.update(secrets := await server._about_call("POST", "secrets", call))
            value = await self._call(call.arguments, context)
            if isinstance(value, Pending) or (isinstance(value, dict) and value == {"pending": True}):
                return {"pending": True}
            value = _with_files_as_json(value)
            named, files = attachments.taken_out(value)
            if files and call.conversation_id:  # A call outside any run has nowhere to keep them.
                await server._about_call("PUT", "files", call, files=files)
                value = named
            return {"ok": True, **_portable(value, secrets)}
        except Exception as error:  # noqa: BLE001
            activity.logger.warning("The tool %s failed", self.name, exc_info=True)
            return {"ok": False, **_portable(clean_text(f"{type(error).__name__}: {error}"), secrets)}

    async def _call(self, arguments: Json, context: ToolContext) -> Any:
        parsed = self._arguments.model_validate(arguments)
        given = {info.alias or name: getattr(parsed, name) for name, info in self._arguments.model_fields.items()}
        given |= dict.fromkeys(self._contexts, context)
        if inspect.iscoroutinefunction(self._function):
            return await self._function(**given)
        return await asyncio.to_thread(self._function, **given)


def _workflow_registration(cls: type) -> Json:
    """A workflow that takes one dataclass or model gets the model's arguments as that. Any other gets them in order."""
    definition = workflow._Definition.must_from_class(cls)
    options = getattr(cls, _MARK, _Options(None, False, None, False, {}))
    name = options.name or to_snake(cls.__name__)
    docstring = _docstring_of(name, cls if cls.__doc__ else definition.run_fn)
    hints = get_type_hints(definition.run_fn, include_extras=True)
    _, *parameters = inspect.signature(definition.run_fn).parameters.values()
    schema, positional = _arguments_model(name, parameters, hints, docstring).model_json_schema(), True
    if len(parameters) == 1 and "properties" in (whole := TypeAdapter(hints[parameters[0].name]).json_schema()):
        schema, positional = whole, False
    return _registration(name, docstring, schema, options) | {
        "workflow_type": definition.name,
        "positional": positional,
    }


def _docstring_of(name: str, documented: object) -> docstring_parser.Docstring:
    docstring = docstring_parser.parse(inspect.getdoc(documented) or "")
    if not docstring.description:
        raise TypeError(f"The tool {name} needs a docstring that tells the model what it does.")
    return docstring


def _registration(name: str, docstring: docstring_parser.Docstring, parameters: Json, options: _Options) -> Json:
    return {
        "json_schema": {"name": name, "description": (docstring.description or "").strip(), "parameters": parameters},
        "idempotent": options.idempotent,
        "default_requires_approval": options.requires_approval,
        **given(locked=options.locked or None),
        **options.more,
    }


def _arguments_model(
    tool: str, parameters: list[inspect.Parameter], hints: dict[str, Any], docstring: docstring_parser.Docstring
) -> type[BaseModel]:
    described = {parameter.arg_name: parameter.description for parameter in docstring.params}
    fields: dict[str, Any] = {}
    for number, parameter in enumerate(parameters):
        if (name := parameter.name) not in hints:
            raise TypeError(f"The parameter `{name}` of the tool {tool} needs a type annotation.")
        default: Any = ... if parameter.default is parameter.empty else parameter.default
        more: dict[str, Any] = {"description": described[name]} if name in described else {}
        # Under an alias, since pydantic keeps names such as `json` and `schema` for itself.
        fields[f"argument_{number}"] = (hints[name], Field(default, alias=name, **more))
    return create_model(tool, __config__=ConfigDict(extra="forbid"), **fields)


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

"""A small client for the REST API. It rides out a restart of the server, and never sends a message twice."""

import asyncio
import json
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress
from functools import wraps
from typing import Any, Generic, ParamSpec, Self, TypeVar, overload

import httpx2
from pydantic import ConfigDict, validate_call

from perdure.starter import operations
from perdure.starter.operations import LONG_POLL_SECONDS, Json, Request, Steps, message_body, path
from perdure.starter.types import Event, PerdureError

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_URL = "http://127.0.0.1:8283"
_WRITTEN_BY_THE_MODEL = ("assistant_message", "reasoning_message", "tool_call_message")
_AWAY = (502, 503, 504)


class _Operation(Generic[P, T]):
    """A method that blocks on `Perdure`, and is awaited on `AsyncPerdure`."""

    def __init__(self, steps: Callable[P, Steps[T]]) -> None:
        self._steps = validate_call(config=ConfigDict(defer_build=True))(steps)

    @overload
    def __get__(self, client: "Perdure", owner: type) -> Callable[P, T]: ...
    @overload
    def __get__(self, client: "AsyncPerdure", owner: type) -> Callable[P, Awaitable[T]]: ...
    def __get__(self, client: Any, owner: type) -> Any:
        return wraps(self._steps)(lambda *args, **kwargs: client._perform(self._steps(*args, **kwargs)))


class _Base:
    create_agent = _Operation(operations.create_agent)
    get_agent = _Operation(operations.get_agent)
    find_agent = _Operation(operations.find_agent)
    delete_agent = _Operation(operations.delete_agent)
    create_conversation = _Operation(operations.create_conversation)
    send = _Operation(operations.send)
    wait = _Operation(operations.wait)
    ask = _Operation(operations.ask)
    answer_approval = _Operation(operations.answer_approval)
    cancel = _Operation(operations.cancel)
    schedule = _Operation(operations.schedule)
    unschedule = _Operation(operations.unschedule)
    blocks = _Operation(operations.blocks)
    set_block = _Operation(operations.set_block)
    facts = _Operation(operations.facts)
    assert_fact = _Operation(operations.assert_fact)
    search = _Operation(operations.search)
    import_history = _Operation(operations.import_history)
    context = _Operation(operations.context)
    request = _Operation(operations.request)


def _connection(url: str | None, api_key: str | None) -> Json:
    url, api_key = url or os.environ.get("PERDURE_URL") or DEFAULT_URL, api_key or os.environ.get("PERDURE_API_KEY")
    return {
        "base_url": f"{url.rstrip('/').removesuffix('/v1')}/v1",
        "headers": {"authorization": f"Bearer {api_key}"} if api_key else {},
        "timeout": httpx2.Timeout(LONG_POLL_SECONDS * 4, connect=10),
    }


def _arguments(request: Request) -> Json:
    query = {name: value for name, value in request.query.items() if value is not None}
    return {"method": request.method, "url": request.path, "json": request.body, "params": query or None}


def _checked(response: httpx2.Response) -> Any:
    if response.is_success:
        return response.json() if response.content else None
    said = f"{response.url} answered {response.status_code}."
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        detail = response.json().get("detail") or response.json()["error"]
        said = detail["message"] if isinstance(detail, dict) else detail
    raise PerdureError(said, response.status_code)


class _Patience:
    """How long to wait before trying again, while the server is away."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._away_since: float | None = None

    def restore(self) -> None:
        self._away_since = None

    def after(self, error: Exception, request: Request) -> float:
        if isinstance(error, PerdureError) and error.status not in _AWAY:
            raise error
        self._away_since = self._away_since or time.monotonic()
        waited, never_sent = time.monotonic() - self._away_since, isinstance(error, httpx2.ConnectError)
        if waited < self._seconds and (request.repeatable or never_sent):
            return min(0.1 + waited / 2, 2)
        if isinstance(error, PerdureError):
            raise error
        raise PerdureError(f"No answer from Perdure: {error or type(error).__name__}") from error


class _Stream:
    """Starts a run, and knows where to take its stream up again."""

    def __init__(self, agent_id: str, conversation_id: str | None, body: Json, patience: float) -> None:
        body = {**body, "agent_id": agent_id, "background": True, "stream_tokens": True}
        self.request = Request("POST", path("conversations", conversation_id or "default", "messages"), body)
        self.patience = _Patience(patience)
        self.done = False
        self._seq_id = 0
        self._answered: set[str] = set()
        self._attempts: dict[str, str] = {}  # Each step's latest reply.

    def read(self, data: str) -> Iterator[Event]:
        self.patience.restore()
        if data == "[DONE]":
            self.done = True
            return
        item = json.loads(data)
        kind = item["message_type"]
        if kind == "error_message":
            raise PerdureError(item["message"], 503 if item["error_type"] == "server_stopping" else 500)
        if run_id := item.get("run_id"):
            self._seq_id = item.get("seq_id") or self._seq_id
            self.request = Request("POST", path("runs", run_id, "stream"), {"starting_after": self._seq_id})
        if (
            kind in _WRITTEN_BY_THE_MODEL
            and self._attempts.setdefault(item["step_id"], item["id"]) != item["id"]
            and item["step_id"] not in self._answered
        ):
            yield Event("retry", "", {"discard": self._attempts[item["step_id"]]})
            self._attempts[item["step_id"]] = item["id"]
        if kind == "tool_return_message":
            self._answered.add(item["step_id"])
        if kind != "ping":
            yield Event(kind, item["content"] if kind == "assistant_message" else "", item)

    def check_done(self) -> None:
        if not self.done:
            raise PerdureError("The stream ended early.", 503)


class Perdure(_Base):
    """`url` and `api_key` default to PERDURE_URL and PERDURE_API_KEY. It retries for `patience` seconds."""

    def __init__(self, url: str | None = None, api_key: str | None = None, *, patience: float = 60) -> None:
        self._http = httpx2.Client(**_connection(url, api_key))
        self._patience = patience

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def stream(
        self,
        agent_id: str,
        text: str,
        *,
        key: str | None = None,
        sender: str | None = None,
        conversation_id: str | None = None,
    ) -> Iterator[Event]:
        """Sends a message, and yields the turn token by token. A broken connection loses and repeats nothing."""
        stream = _Stream(agent_id, conversation_id, message_body(text, key, sender), self._patience)
        while not stream.done:
            try:
                with self._http.stream(**_arguments(stream.request)) as response:
                    if not response.is_success:
                        response.read()
                        _checked(response)
                    for event in httpx2.EventSource(response, max_event_size=None):
                        yield from stream.read(event.data)
                stream.check_done()
            except (httpx2.TransportError, PerdureError) as error:
                time.sleep(stream.patience.after(error, stream.request))

    def _perform(self, steps: Steps[T]) -> T:
        answer = None
        while True:
            try:
                request = steps.send(answer)
            except StopIteration as end:
                result: T = end.value
                return result
            answer = self._send(request)

    def _send(self, request: Request) -> Any:
        patience = _Patience(self._patience)
        while True:
            try:
                return _checked(self._http.request(**_arguments(request)))
            except (httpx2.TransportError, PerdureError) as error:
                time.sleep(patience.after(error, request))


class AsyncPerdure(_Base):
    """As `Perdure`, with every method awaited."""

    def __init__(self, url: str | None = None, api_key: str | None = None, *, patience: float = 60) -> None:
        self._http = httpx2.AsyncClient(**_connection(url, api_key))
        self._patience = patience

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    async def stream(
        self,
        agent_id: str,
        text: str,
        *,
        key: str | None = None,
        sender: str | None = None,
        conversation_id: str | None = None,
    ) -> AsyncIterator[Event]:
        stream = _Stream(agent_id, conversation_id, message_body(text, key, sender), self._patience)
        while not stream.done:
            try:
                async with self._http.stream(**_arguments(stream.request)) as response:
                    if not response.is_success:
                        await response.aread()
                        _checked(response)
                    async for event in httpx2.EventSource(response, max_event_size=None):
                        for each in stream.read(event.data):
                            yield each
                stream.check_done()
            except (httpx2.TransportError, PerdureError) as error:
                await asyncio.sleep(stream.patience.after(error, stream.request))

    async def _perform(self, steps: Steps[T]) -> T:
        answer = None
        while True:
            try:
                request = steps.send(answer)
            except StopIteration as end:
                result: T = end.value
                return result
            answer = await self._send(request)

    async def _send(self, request: Request) -> Any:
        patience = _Patience(self._patience)
        while True:
            try:
                return _checked(await self._http.request(**_arguments(request)))
            except (httpx2.TransportError, PerdureError) as error:
                await asyncio.sleep(patience.after(error, request))

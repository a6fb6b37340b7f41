"""A small client for the REST API. It rides out a restart of the server, and never sends a message twice."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing
from functools import wraps
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Self, TypeVar, Unpack, overload

from pydantic import ConfigDict, validate_call

from perdure.domain.base import Json
from perdure.starter import control_operations, fleet_operations, memory_operations, operations
from perdure.starter.http import Address, AsyncHttp, Backoff, Http, Request
from perdure.starter.operations import LONG_POLL_SECONDS, AskOptions, MessageOptions, Steps, message_body, path
from perdure.starter.typed_answers import M
from perdure.starter.types import Event, PerdureError, Reply

P = ParamSpec("P")
T = TypeVar("T")

_READ_SECONDS = LONG_POLL_SECONDS * 4
_WRITTEN_BY_THE_MODEL = ("assistant_message", "reasoning_message", "tool_call_message")


class _Operation(Generic[P, T]):
    """A method that blocks on `Perdure`, and is awaited on `AsyncPerdure`."""

    def __init__(self, steps: Callable[P, Steps[T]]) -> None:
        self._steps = validate_call(config=ConfigDict(defer_build=True, hide_input_in_errors=True))(steps)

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
    update_agent = _Operation(operations.update_agent)
    delete_agent = _Operation(operations.delete_agent)
    create_conversation = _Operation(operations.create_conversation)
    revoke_key = _Operation(operations.revoke_key)
    send = _Operation(operations.send)
    wait = _Operation(operations.wait)
    if not TYPE_CHECKING:  # Its result depends on `output`, so each client spells its types out.
        ask = _Operation(operations.ask)
    download = _Operation(operations.download)
    create_talk_key = _Operation(operations.create_talk_key)
    answer_approval = _Operation(operations.answer_approval)
    cancel = _Operation(operations.cancel)
    pause = _Operation(control_operations.pause)
    resume = _Operation(control_operations.resume)
    pause_template = _Operation(control_operations.pause_template)
    resume_template = _Operation(control_operations.resume_template)
    answer = _Operation(control_operations.answer)
    retry = _Operation(control_operations.retry)
    regenerate = _Operation(control_operations.regenerate)
    retry_all = _Operation(control_operations.retry_all)
    deliver_result = _Operation(control_operations.deliver_result)
    events = _Operation(control_operations.events)
    cost = _Operation(control_operations.cost)
    set_tenant_budget = _Operation(control_operations.set_tenant_budget)
    schedule = _Operation(operations.schedule)
    unschedule = _Operation(operations.unschedule)
    blocks = _Operation(operations.blocks)
    set_block = _Operation(operations.set_block)
    facts = _Operation(operations.facts)
    assert_fact = _Operation(operations.assert_fact)
    search = _Operation(operations.search)
    import_history = _Operation(operations.import_history)
    remember = _Operation(memory_operations.remember)
    recall = _Operation(memory_operations.recall)
    put_skill = _Operation(operations.put_skill)
    pin = _Operation(operations.pin)
    unpin = _Operation(operations.unpin)
    context = _Operation(operations.context)
    apply_template = _Operation(fleet_operations.apply_template)
    templates = _Operation(fleet_operations.templates)
    get_template = _Operation(fleet_operations.get_template)
    promote_template = _Operation(fleet_operations.promote_template)
    roll_back_template = _Operation(fleet_operations.roll_back_template)
    compare_template = _Operation(fleet_operations.compare_template)
    agent_definition = _Operation(fleet_operations.agent_definition)
    usage = _Operation(fleet_operations.usage)
    erase_before = _Operation(fleet_operations.erase_before)
    purge_agent = _Operation(fleet_operations.purge_agent)
    request = _Operation(operations.request)


class _Stream:
    """Starts a run, and knows where to take its stream up again."""

    def __init__(self, agent_id: str, conversation_id: str | None, body: Json, patience: float) -> None:
        body = {**body, "background": True, "stream_tokens": True}
        if conversation_id:
            self.request = Request(
                "POST", path("conversations", conversation_id, "messages"), body | {"agent_id": agent_id}
            )
        else:
            self.request = Request("POST", path("agents", agent_id, "messages", "stream"), body)
        self.backoff = Backoff(patience)
        self.done = False
        self._seq_id = 0
        self._answered: set[str] = set()
        self._attempts: dict[str, str] = {}  # Each step's latest reply.

    def read(self, data: str) -> Iterator[Event]:
        self.backoff.reset()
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
        self._http = Http(Address.or_default(url, api_key), patience=patience, read_seconds=_READ_SECONDS)

    if TYPE_CHECKING:

        @overload
        def ask(self, agent_id: str, text: str, *, output: type[M], **options: Unpack[AskOptions]) -> M: ...
        @overload
        def ask(self, agent_id: str, text: str, *, output: None = None, **options: Unpack[AskOptions]) -> Reply: ...
        def ask(self, *args: Any, **options: Any) -> Any: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def stream(self, agent_id: str, text: str, **options: Unpack[MessageOptions]) -> Iterator[Event]:
        """Sends a message, and yields the turn token by token. A broken connection loses and repeats nothing."""
        stream = _Stream(agent_id, options.get("conversation_id"), message_body(text, options), self._http.patience)
        while not stream.done:
            try:
                for data in self._http.events(stream.request):
                    yield from stream.read(data)
                stream.check_done()
            except PerdureError as error:
                time.sleep(stream.backoff.after(error, stream.request))

    def _perform(self, steps: Steps[T]) -> T:
        answer = None
        while True:
            try:
                request = steps.send(answer)
            except StopIteration as end:
                result: T = end.value
                return result
            answer = self._http.send(request)


class AsyncPerdure(_Base):
    """As `Perdure`, with every method awaited."""

    def __init__(self, url: str | None = None, api_key: str | None = None, *, patience: float = 60) -> None:
        self._http = AsyncHttp(Address.or_default(url, api_key), patience=patience, read_seconds=_READ_SECONDS)

    if TYPE_CHECKING:

        @overload
        async def ask(self, agent_id: str, text: str, *, output: type[M], **options: Unpack[AskOptions]) -> M: ...
        @overload
        async def ask(
            self, agent_id: str, text: str, *, output: None = None, **options: Unpack[AskOptions]
        ) -> Reply: ...
        async def ask(self, *args: Any, **options: Any) -> Any: ...

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    async def stream(self, agent_id: str, text: str, **options: Unpack[MessageOptions]) -> AsyncIterator[Event]:
        stream = _Stream(agent_id, options.get("conversation_id"), message_body(text, options), self._http.patience)
        while not stream.done:
            try:
                async with aclosing(self._http.events(stream.request)) as events:
                    async for data in events:
                        for event in stream.read(data):
                            yield event
                stream.check_done()
            except PerdureError as error:
                await asyncio.sleep(stream.backoff.after(error, stream.request))

    async def _perform(self, steps: Steps[T]) -> T:
        answer = None
        while True:
            try:
                request = steps.send(answer)
            except StopIteration as end:
                result: T = end.value
                return result
            answer = await self._http.send(request)

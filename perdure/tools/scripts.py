"""Runs a model's script on Monty, from one of its calls to the next.

Its clock and its random numbers are fixed, so the same results always bring it to the same call. A snapshot only spares
this process that work: it is bound to Monty's version, and is never stored.
"""

import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from cachetools import LRUCache
from pydantic_core import PydanticSerializationError, to_jsonable_python
from pydantic_monty import (
    AsyncFunctionSnapshot,
    AsyncMonty,
    AsyncNameLookupSnapshot,
    MontyComplete,
    MontyError,
    MontyRuntimeError,
    MontySyntaxError,
)

from perdure.domain.base import Json
from perdure.domain.ids import digest
from perdure.domain.text import clean_json, clean_text, to_json_text
from perdure.domain.tools.tools import CROSSING_BYTES, ToolSchema
from perdure.settings import Settings
from perdure.tools.results import Result, failure

_SNAPSHOT_BYTES = 256 * 2**20  # Of all that one process keeps.
_PROCESSES = 8
_WENT_ANOTHER_WAY = "The script could not be taken up again, since it no longer makes the calls that it made before."


@dataclass(frozen=True)
class Script:
    """A script, with all that decides what it does but its calls' results."""

    key: str
    code: str
    written_at: datetime
    timezone: str
    tools: Mapping[str, ToolSchema]  # By their names as functions.


class Wanted(NamedTuple):
    """A call that a script makes."""

    tool: str
    arguments: Json

    @property
    def digest(self) -> str:
        return digest(self.tool, self.arguments)


class Answer(NamedTuple):
    """The result of a call that it has made before."""

    digest: str
    result: Result


class Paused(NamedTuple):
    """A script, stopped at a call."""

    snapshot: bytes
    answered: int  # How many calls came before that one.
    seconds: float  # How long it has run.


class _Stopped(Exception):
    pass


class Interpreter:
    """Monty's processes, and the snapshots of the scripts that this process has run lately."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._stack = AsyncExitStack()
        self._pool = AsyncMonty(min_processes=0, max_processes=_PROCESSES)
        self._paused: LRUCache[str, Paused] = LRUCache(_SNAPSHOT_BYTES, lambda paused: len(paused.snapshot))

    async def __aenter__(self) -> "Interpreter":
        await self._stack.enter_async_context(self._pool)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    def take_paused(self, key: str, answered: int) -> Paused | None:
        """Where a script with that many results can start from."""
        paused = self._paused.pop(key, None)
        return paused if paused and paused.answered <= answered else None

    async def advance(self, script: Script, start: Paused | None, answers: AsyncIterator[Answer]) -> Wanted | Result:
        """Gives a script the results that it has had since `start`, and runs it to its next call or its end."""
        limits: Any = {
            "max_feed_duration_secs": self._settings.script_seconds,
            "max_memory": self._settings.script_memory_mb * 2**20,
            "max_suspensions": self._settings.script_calls * 10,
        }
        fixed: Any = {"datetime": script.written_at, "random_start": {"seed": script.key}, "sleep": "zero"}
        try:
            async with self._pool.checkout(limits=limits, os_policy=fixed | {"timezone": script.timezone}) as session:
                run = _Run(script, self._settings, start.seconds if start else 0)
                if start:
                    await run.go(session.load_snapshot(start.snapshot, print_callback=_discard))
                else:
                    await run.go(session.feed_start(script.code, print_callback=_discard))
                answered = start.answered if start else 0
                async for answer in answers:
                    await run.answer(answer)
                    answered += 1
                if run.wanted is None:
                    return Result(_as_json(run.at.output))
                if len(snapshot := run.at.dump()) <= _SNAPSHOT_BYTES:
                    self._paused[script.key] = Paused(snapshot, answered, run.seconds)
                return run.wanted
        except (MontyRuntimeError, MontySyntaxError) as error:
            return failure(clean_text(error.display()))
        except (MontyError, _Stopped, ValueError) as error:
            return failure(clean_text(f"The script was stopped. {error}"))


class _Run:
    def __init__(self, script: Script, settings: Settings, seconds: float) -> None:
        self.seconds = seconds
        self.at: Any = None
        self.wanted: Wanted | None = None
        self._script = script
        self._most_seconds = settings.script_seconds

    async def answer(self, answer: Answer) -> None:
        if self.wanted is None or self.wanted.digest != answer.digest:
            raise _Stopped(_WENT_ANOTHER_WAY)
        result = answer.result
        given = {"return_value": result.value} if result.ok else {"exception": RuntimeError(result.text)}
        await self.go(self.at.resume(given))

    async def go(self, going: Any) -> None:
        """Goes on until it calls a tool or ends."""
        self.wanted = None
        while True:
            began = time.monotonic()
            self.at = await going
            self.seconds += time.monotonic() - began  # Monty's own clock starts afresh with each snapshot.
            if isinstance(self.at, MontyComplete):
                return
            if self.seconds > self._most_seconds:
                raise _Stopped(f"It ran for more than {self._most_seconds:g} seconds.")
            if isinstance(self.at, AsyncNameLookupSnapshot):
                going = self.at.resume()  # It is undefined.
            elif not isinstance(self.at, AsyncFunctionSnapshot):
                raise _Stopped("It must call tools without `await`.")
            elif self.at.is_os_function:
                going = self.at.resume_not_handled()
            else:
                try:
                    self.wanted = self._wanted(self.at)
                    return
                except (NameError, TypeError) as error:
                    going = self.at.resume({"exception": error})

    def _wanted(self, call: AsyncFunctionSnapshot) -> Wanted:
        if not (tool := self._script.tools.get(call.function_name)):
            raise NameError(f"{call.function_name} is not a tool that a script can call")
        names = list(tool.parameters.get("properties", ()))
        if len(call.args) > len(names):
            raise TypeError(f"{tool.name} takes only {len(names)} arguments")
        try:
            arguments = _as_json(dict(zip(names, call.args, strict=False)) | call.kwargs)
        except ValueError as error:
            raise TypeError(f"the arguments of {tool.name} are not usable JSON: {error}") from None
        if (size := len(to_json_text(arguments).encode())) > CROSSING_BYTES:
            raise TypeError(f"the arguments of {tool.name} take {size} bytes, and the limit is {CROSSING_BYTES}")
        return Wanted(tool.name, arguments)


def _as_json(value: Any) -> Any:
    try:
        return clean_json(to_jsonable_python(_with_sets_sorted(value), fallback=str, inf_nan_mode="strings"))
    except (PydanticSerializationError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _with_sets_sorted(value: Any) -> Any:
    """The order of a set differs between our processes, and a call must be the same in each."""
    if isinstance(value, dict):
        return {name: _with_sets_sorted(item) for name, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(_with_sets_sorted, value), key=repr)
    return [*map(_with_sets_sorted, value)] if isinstance(value, list | tuple) else value


def _discard(_stream: str, _text: str) -> None:
    """What a script prints would come out again each time that it is run from its start."""

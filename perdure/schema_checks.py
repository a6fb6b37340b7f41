"""Runs JSON Schema checks in a helper process, with a limit on their processor time.

A schema's author and a model together can make one take hours, and much of that time no thread can be interrupted.
"""

import signal
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar

import anyio
import anyio.to_process

from perdure.domain import json_schema
from perdure.domain.base import Json
from perdure.domain.errors import Invalid
from perdure.domain.models.formats import AskedFormat
from perdure.domain.models.models import ResponseFormat

VALUE_SECONDS = 2
SCHEMA_SECONDS = 10
_TOO_COSTLY = f"checking it against the schema took over {VALUE_SECONDS} seconds"
_HELPERS = anyio.CapacityLimiter(8)  # More than cores, so that a few costly checks do not hold up the cheap ones.
T = TypeVar("T")


class _OutOfTime(Exception):
    pass


async def violation(value: Any, schema: Json) -> str | None:
    """How a value fails a schema, if it does."""
    try:
        return await _in_helper(VALUE_SECONDS, json_schema.schema_violation, value, schema)
    except _OutOfTime:
        return _TOO_COSTLY


async def may_fit(values: Sequence[Any], schema: Json) -> bool:
    """Whether any of the values fits a schema. What cannot be checked counts as fitting."""
    try:
        return await _in_helper(VALUE_SECONDS, json_schema.may_fit, values, schema)
    except _OutOfTime:
        return True


async def unwrapped(text: str, wanted: ResponseFormat) -> tuple[str, str | None]:
    """The JSON in a reply, and how it fails the format, if it does."""
    try:
        return await _in_helper(VALUE_SECONDS, json_schema.unwrapped, text, wanted)
    except _OutOfTime:
        return text, _TOO_COSTLY


async def check(schemas: Mapping[str, Json]) -> None:
    """Refuses the first of the named schemas that is not valid."""
    try:
        if schemas:
            await _in_helper(SCHEMA_SECONDS, json_schema.check_schemas, schemas)
    except _OutOfTime:
        raise Invalid(f"`{next(iter(schemas))}` is too large: checking took over {SCHEMA_SECONDS} seconds.") from None


async def checkable(schema: Json) -> Json:
    """Another's schema, less the keywords that cannot be checked."""
    try:
        return await _in_helper(SCHEMA_SECONDS, json_schema.checkable, schema)
    except _OutOfTime:
        raise Invalid(f"The schema is too large: checking took over {SCHEMA_SECONDS} seconds.") from None


async def checked_format(asked: AskedFormat) -> ResponseFormat | None:
    if (wanted := asked.unchecked()) and wanted.json_schema:
        await check({"response_format.json_schema": wanted.json_schema})
    return wanted


async def _in_helper(seconds: float, check: Callable[..., T], *arguments: Any) -> T:
    run = partial(anyio.to_process.run_sync, _timed, seconds, check, *arguments, cancellable=True, limiter=_HELPERS)
    try:
        return await run()
    except anyio.BrokenWorkerProcess:  # It was killed, or we were frozen while it started. The next is a new one.
        return await run()


def _timed(seconds: float, check: Callable[..., T], *arguments: Any) -> T:
    def stop(*_: object) -> NoReturn:
        raise _OutOfTime

    signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)  # Not the clock, or a busy machine would fail a sound value.
    try:
        return check(*arguments)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)

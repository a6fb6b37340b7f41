"""Tells when a model keeps making calls that get it nowhere."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta
from itertools import groupby
from typing import NamedTuple

from perdure.domain.ids import digest
from perdure.domain.runs.messages import RETRY_NOTICE, Message, ToolCall, ToolResult
from perdure.domain.tools.tools import ADDED_ARGUMENTS

SAME_FAILURE_STEPS = 4  # In which one call fails with one error.
FRUITLESS_STEPS = 8  # In which calls fail, whatever they are.
REPEATING_STEPS = 6  # In a row, in which calls succeed and bring nothing new.
STEPS_OF_WARNING = 2
PAUSE = timedelta(seconds=1)  # A step whose calls take this long may be polling.


class Loop(NamedTuple):
    """A result that keeps coming back within one turn."""

    result: ToolResult  # The latest.
    steps: int  # In how many steps it has gone on.
    steps_left: int  # Before the turn is ended.


class _Step(NamedTuple):
    results: dict[str, ToolResult]  # By a key that is the same for the same call with the same result.
    took: timedelta


def since_input(turn: Sequence[Message]) -> Sequence[Message]:
    """A steer or a retry is a fresh start, so what came before it is no part of a loop."""
    starts = (index for index, message in enumerate(turn) if message.role.is_input or message.name == RETRY_NOTICE)
    return turn[max(starts, default=0) :]


def failures_in(turn: Sequence[Message]) -> Loop | None:
    """The loop of failures that a turn's latest step is in, once it is time to warn of it.

    A success that the turn has not had before starts the count again: a test may well fail between two edits.
    """
    succeeded, failed, fruitless, loop = set[str](), Counter[str](), 0, None
    for step in _steps(turn):
        successes = {key for key, result in step.results.items() if result.ok}
        if successes - succeeded:
            failed, fruitless = Counter(), 0
        succeeded |= successes
        failures = {key: result for key, result in step.results.items() if not result.ok}
        failed.update(failures.keys())
        fruitless += bool(failures)
        loops = [Loop(result, failed[key], SAME_FAILURE_STEPS - failed[key]) for key, result in failures.items()]
        loops += [Loop(result, fruitless, FRUITLESS_STEPS - fruitless) for result in failures.values()]
        loop = min(loops, key=lambda each: each.steps_left, default=None)
    return loop if loop and loop.steps_left <= STEPS_OF_WARNING else None


def repeats_in(turn: Sequence[Message]) -> Loop | None:
    """The same for calls that succeed. Anything new starts the count again, and so does a pause."""
    seen, repeats, latest = set[str](), 0, None
    for step in _steps(turn):
        is_repeat = seen.issuperset(step.results) and all(result.ok for result in step.results.values())
        repeats = repeats + 1 if is_repeat and step.took < PAUSE else 0
        seen.update(step.results)
        *_, latest = step.results.values()
    if latest is None or repeats < REPEATING_STEPS - STEPS_OF_WARNING:
        return None
    return Loop(latest, repeats, REPEATING_STEPS - repeats)


def _steps(turn: Sequence[Message]) -> Iterator[_Step]:
    for _, group in groupby((each for each in turn if each.step_id), lambda each: each.step_id):
        messages = list(group)
        parts = [part for message in messages for part in message.parts]
        calls = {part.id: part for part in parts if isinstance(part, ToolCall)}
        if results := [part for part in parts if isinstance(part, ToolResult) and part.call_id in calls]:
            keyed = {digest(each.tool, _arguments(calls[each.call_id]), each.text): each for each in results}
            yield _Step(keyed, took=messages[-1].created_at - messages[0].created_at)


def _arguments(call: ToolCall) -> list[tuple[str, object]]:
    return [(name, value) for name, value in sorted(call.parsed().items()) if name not in ADDED_ARGUMENTS]

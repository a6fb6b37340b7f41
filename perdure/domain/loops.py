"""Tells when a model keeps making a call that keeps failing."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from perdure.domain.ids import digest
from perdure.domain.messages import Message, ToolCall, ToolResult
from perdure.domain.tools import ADDED_ARGUMENTS

SAME_CALL_STEPS = 4  # In which one call fails with one error.
FRUITLESS_STEPS = 8  # In which calls fail, whatever they are.
STEPS_OF_WARNING = 2


class Loop(NamedTuple):
    """A failure that keeps repeating within one turn."""

    result: ToolResult  # The latest failure.
    steps: int  # In how many steps it has gone on.
    steps_left: int  # Before the turn is ended.


def loop_in(turn: Sequence[Message]) -> Loop | None:
    """The loop that a turn's latest step is in, once it is time to warn of it.

    A success that the turn has not had before starts the count again: a test may well fail between two edits.
    """
    succeeded, failed, fruitless, loop = set[str](), Counter[str](), 0, None
    for step in _steps(turn):
        successes = {key for key, result in step.items() if result.ok}
        if successes - succeeded:
            failed, fruitless = Counter(), 0
        succeeded |= successes
        failures = {key: result for key, result in step.items() if not result.ok}
        failed.update(failures.keys())
        fruitless += bool(failures)
        loops = [Loop(result, failed[key], SAME_CALL_STEPS - failed[key]) for key, result in failures.items()]
        loops += [Loop(result, fruitless, FRUITLESS_STEPS - fruitless) for result in failures.values()]
        loop = min(loops, key=lambda each: each.steps_left, default=None)
    return loop if loop and loop.steps_left <= STEPS_OF_WARNING else None


def _steps(turn: Sequence[Message]) -> Iterator[dict[str, ToolResult]]:
    """Each step's results, by a key that is the same for the same call with the same result."""
    for _, messages in groupby((each for each in turn if each.step_id), lambda each: each.step_id):
        parts = [part for message in messages for part in message.parts]
        calls = {part.id: part for part in parts if isinstance(part, ToolCall)}
        if results := [part for part in parts if isinstance(part, ToolResult) and part.call_id in calls]:
            yield {digest(each.tool, _arguments(calls[each.call_id]), each.text): each for each in results}


def _arguments(call: ToolCall) -> list[tuple[str, object]]:
    return [(name, value) for name, value in sorted(call.parsed().items()) if name not in ADDED_ARGUMENTS]

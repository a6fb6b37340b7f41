"""Decides what leaves a full window. Pure."""

from collections.abc import Collection, Sequence
from itertools import accumulate

from perdure.domain.runs.conversations import Window
from perdure.domain.runs.messages import Message, Role
from perdure.memory.context.rendering import STUB_TOKENS, shown_tokens

# Shares of the room. Shrinking goes far, so that the prompt is seldom rebuilt, and is enough if it leaves a little.
_SHRINK_TO, _ENOUGH = 0.4, 0.85
_ASKED_SHARE = 0.6


def shrunk(
    messages: Sequence[Message], window: Window, clip_tokens: int, room: int, live_runs: Collection[str]
) -> tuple[Window, bool]:
    """Turns tools' results into pointers, oldest first. Says whether that alone makes room.

    The live run's results go only as far as they must, and never those that the model has yet to read.
    """
    size = shown_tokens(messages, window, clip_tokens)
    live = [message for message in messages if message.run_id in live_runs]
    last_reply = max((message.position for message in messages if message.role is Role.ASSISTANT), default=0)
    of_past_turns = window
    for result in (m for m in messages if m.role is Role.TOOL and window.shrunk_through < m.position):
        is_live = result.run_id in live_runs
        if (is_live and result.position > last_reply) or size <= room * (_ENOUGH if is_live else _SHRINK_TO):
            break
        before, window = window, window.but(shrunk_through=result.position)
        size -= shown_tokens([result], before, clip_tokens) - shown_tokens([result], window, clip_tokens)
        of_past_turns = of_past_turns if is_live else window
    if size <= room * _ENOUGH:
        return window, True
    # Past turns must go in any case, and may leave room for all of the live one.
    return of_past_turns if shown_tokens(live, of_past_turns, clip_tokens) <= room * _ENOUGH else window, False


def plan(
    messages: Sequence[Message], window: Window, clip_tokens: int, room: int, low_water: int, live_runs: Collection[str]
) -> Window:
    """Gives up as little as will do, in this order:

    1. past turns, whole and oldest first, down to the low-water mark;
    2. if the live run alone exceeds the room, its earlier steps, but not what it was asked;
    3. the length of what is left, down to stubs;
    4. its latest step too.

    A cut never falls between a call and its results, and pinned messages stay.
    """
    if not messages:
        return window
    pinned = shown_tokens([m for m in messages if m.position in window.pinned], window, clip_tokens)
    sizes = [0 if m.position in window.pinned else shown_tokens([m], window, clip_tokens) for m in messages]
    left_from = [*reversed([*accumulate(reversed(sizes))]), 0]
    live = next((i for i, m in enumerate(messages) if m.run_id in live_runs), len(messages))
    asked = _asked(messages, sizes, live_runs, room)

    def left(cut: int) -> int:
        return pinned + left_from[cut] + sum(sizes[i] for i in asked if i < cut)

    def first_that_does(cuts: list[int]) -> int:
        return next((cut for cut in cuts if left(cut) <= low_water), cuts[-1])

    cut = first_that_does([i for i in range(live) if i == 0 or messages[i].role.is_input] + [live])
    if left(cut) > room:
        steps = [
            i for i in range(live + 1, len(messages)) if messages[i].role.is_input or messages[i].role is Role.ASSISTANT
        ]
        cut = first_that_does([live, *steps])
    planned = _cut(messages, window, cut, asked)

    def fits() -> bool:
        return shown_tokens([m for m in messages if planned.holds(m.position)], planned, clip_tokens) <= room

    tight = min(clip_tokens, planned.tight_tokens or clip_tokens)
    if not fits() and planned.tight_tokens:
        planned = planned.but(tight_through=messages[-1].position)
    while not fits() and tight > STUB_TOKENS:
        tight = max(tight * 3 // 4, STUB_TOKENS)
        planned = planned.but(tight_tokens=tight, tight_through=messages[-1].position)
    if not fits() and len(messages) - 1 not in asked:
        planned = _cut(messages, planned, len(messages), asked)
    return planned


def _asked(messages: Sequence[Message], sizes: Sequence[int], live_runs: Collection[str], room: int) -> list[int]:
    """The live run's input that stays: the latest, and then its task and its newest steers while they fit a share."""
    inputs = [i for i, message in enumerate(messages) if message.run_id in live_runs and message.role.is_input]
    kept, size = inputs[-1:], sum(sizes[i] for i in inputs[-1:])
    for i in [*inputs[:-1][:1], *reversed(inputs[1:-1])]:
        if size + sizes[i] <= room * _ASKED_SHARE:
            kept.append(i)
            size += sizes[i]
    return sorted(kept)


def _cut(messages: Sequence[Message], window: Window, cut: int, asked: Sequence[int]) -> Window:
    if cut == 0:
        return window
    start = messages[cut].position if cut < len(messages) else messages[-1].position + 1
    kept = tuple(messages[i].position for i in asked if i < cut)
    window = window.but(start=max(start, window.start), kept=kept)
    unpinned = (m.position for m in messages if m.position not in window.pinned)
    still_tight = any(window.holds(position) for position in unpinned if position <= window.tight_through)
    withheld = tuple(filter(window.holds, window.withheld))
    return (
        window.but(withheld=withheld) if still_tight else window.but(withheld=withheld, tight_tokens=0, tight_through=0)
    )

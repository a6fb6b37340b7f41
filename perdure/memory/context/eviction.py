"""Decides what leaves a full window. Pure."""

from collections.abc import Collection, Sequence
from itertools import accumulate

from perdure.domain.conversations import Window
from perdure.domain.messages import Message, Role
from perdure.memory.context.rendering import STUB_TOKENS, shown_tokens

_INPUT = (Role.USER, Role.SYSTEM, Role.AGENT)


def plan(
    messages: Sequence[Message], window: Window, clip_tokens: int, room: int, low_water: int, live_runs: Collection[str]
) -> Window:
    """Gives up as little as will do, in this order:

    1. past turns, whole and oldest first, down to the low-water mark;
    2. if the live run alone exceeds the room, its earlier steps, but not what it was asked;
    3. the length of what is left, down to stubs;
    4. its latest step too.

    A cut never falls between a call and its results.
    """
    if not messages:
        return window
    sizes = [shown_tokens([message], window, clip_tokens) for message in messages]
    left_from = [*reversed([*accumulate(reversed(sizes))]), 0]
    live = next((i for i, m in enumerate(messages) if m.run_id in live_runs), len(messages))
    asked = max((i for i in range(live, len(messages)) if messages[i].role in _INPUT), default=None)

    def left(cut: int) -> int:
        return left_from[cut] + (sizes[asked] if asked is not None and asked < cut else 0)

    def first_that_does(cuts: list[int]) -> int:
        return next((cut for cut in cuts if left(cut) <= low_water), cuts[-1])

    cut = first_that_does([i for i in range(live) if i == 0 or messages[i].role in _INPUT] + [live])
    if left(cut) > room:
        steps = [i for i in range(live + 1, len(messages)) if messages[i].role in (*_INPUT, Role.ASSISTANT)]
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
    if not fits() and asked != len(messages) - 1:
        planned = _cut(messages, planned, len(messages), asked)
    return planned


def _cut(messages: Sequence[Message], window: Window, cut: int, asked: int | None) -> Window:
    if cut == 0:
        return window
    start = messages[cut].position if cut < len(messages) else messages[-1].position + 1
    kept = (messages[asked].position,) if asked is not None and asked < cut else ()
    window = window.but(start=max(start, window.start), kept=kept)
    still_tight = any(window.holds(m.position) for m in messages if m.position <= window.tight_through)
    withheld = tuple(filter(window.holds, window.withheld))
    return (
        window.but(withheld=withheld) if still_tight else window.but(withheld=withheld, tight_tokens=0, tight_through=0)
    )

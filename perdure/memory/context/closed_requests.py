"""Keeps one caller's unfinished request out of another's prompt.

A notice tells the model that the request is closed. But wording binds no model, and whatever it took up again would
run with the next caller's context and secrets.
"""

from collections.abc import Collection, Sequence

from perdure.domain.runs.messages import Message, Span, Text

# Past prompts are rendered with this text, so changing it needs a new renderer.
_LEFT_OUT = "A request that someone else made here is not shown. "
_LEFT_OUT_TOKENS = 12


def of_others(messages: Sequence[Message], caller: str, taken_up: Collection[str]) -> tuple[Span, ...]:
    """Where the closed requests of other callers stand. A retry has `taken_up` its own, though its secrets are new."""
    return tuple(
        Span(first=message.closing.first, end=message.position)
        for message in messages
        if message.closing and message.closing.caller != caller and message.run_id not in taken_up
    )


def without(messages: list[Message], left_out: Sequence[Span]) -> list[Message]:
    """Of each of those requests, leaves only the notice that closed it."""
    if not left_out:
        return messages
    notices = {span.end for span in left_out}
    shown = []
    for message in messages:
        if any(span.covers(message.position) for span in left_out):
            continue
        if message.position in notices:
            message = message.but(parts=[Text(text=_LEFT_OUT + message.text)], tokens=message.tokens + _LEFT_OUT_TOKENS)
        shown.append(message)
    return shown

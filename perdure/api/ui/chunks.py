"""Turns a run's events into the chunks of a UI message stream."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from perdure.api.messages.shapes import (
    ApprovalRequestMessage,
    AssistantMessage,
    CallEntry,
    ReasoningMessage,
    ToolCallMessage,
    ToolReturnMessage,
)
from perdure.domain.base import Json
from perdure.domain.text import parse_json


class Chunks:
    """For one assistant's message, which is a turn. Each of the model's replies is a step of it."""

    def __init__(self, known_calls: Collection[str] = ()) -> None:
        self.client_tools: Collection[str] = ()  # Those whose calls the page is to run now.
        self.is_stored: Callable[[str], bool] = lambda _: True
        self.step_id: str | None = None  # Of the last words.
        self.has_steps = False
        self._reply_id: str | None = None
        self._open: tuple[str, str] | None = None  # The kind and id of a text that may grow.
        self._texts = 0
        self._growing: dict[str, CallEntry] = {}
        self._known_calls = set(known_calls)

    def of(self, event: BaseModel) -> Iterator[Json]:
        match event:
            case ReasoningMessage():
                yield from self._step(event.id)
                yield from self._text("reasoning", event.reasoning)
            case AssistantMessage():
                yield from self._step(event.id)
                self.step_id = event.step_id or self.step_id
                yield from self._text("text", event.content) if event.content else ()
                yield from (
                    {"type": "file", "url": each.url, "mediaType": each.media_type} for each in event.files or ()
                )
            case ToolCallMessage() | ApprovalRequestMessage():
                yield from self._step(event.id)
                yield from self._close()
                for call in event.tool_calls if isinstance(event.tool_calls, list) else [event.tool_calls]:
                    yield from self._call(call, is_asked=isinstance(event, ApprovalRequestMessage))
            case ToolReturnMessage():
                yield from self._results(event)
                yield from (
                    {"type": "file", "url": each.url, "mediaType": each.media_type} for each in event.files or ()
                )

    def end(self) -> Iterator[Json]:
        """Text whose reply was never stored, as after a cancel, is left on the page."""
        yield from self._close()
        if self._reply_id:
            yield {"type": "finish-step"}
        self._reply_id = None

    def _step(self, reply_id: str) -> Iterator[Json]:
        if reply_id == self._reply_id:
            return
        if self._reply_id and not self.is_stored(self._reply_id):  # Its worker was lost, and the model is asked again.
            self._open = None
            yield {"type": "reset-step"}
        else:
            yield from self.end()
            yield {"type": "start-step"}
        self._reply_id, self._growing, self.has_steps = reply_id, {}, True

    def _text(self, kind: str, delta: str) -> Iterator[Json]:
        if not (self._open and self._open[0] == kind):
            yield from self._close()
            self._texts += 1
            self._open = kind, f"{kind}-{self._texts}"
            yield {"type": f"{kind}-start", "id": self._open[1]}
        yield {"type": f"{kind}-delta", "id": self._open[1], "delta": delta}

    def _close(self) -> Iterator[Json]:
        if self._open:
            yield {"type": f"{self._open[0]}-end", "id": self._open[1]}
        self._open = None

    def _call(self, piece: CallEntry, *, is_asked: bool) -> Iterator[Json]:
        """A call is sent once its arguments are whole."""
        so_far = self._growing.get(piece.tool_call_id)
        call = (
            piece
            if so_far is None or is_asked
            else so_far.model_copy(update={"arguments": so_far.arguments + piece.arguments})
        )
        self._growing[call.tool_call_id] = call
        if call.arguments.rstrip().endswith("}") and isinstance(arguments := _parsed(call.arguments), dict):
            self._known_calls.add(call.tool_call_id)
            is_ours = not (is_asked and call.name in self.client_tools)
            named = {"toolCallId": call.tool_call_id, "toolName": call.name}
            yield {"type": "tool-input-available", **named, "input": arguments, "providerExecuted": is_ours}

    def _results(self, event: ToolReturnMessage) -> Iterator[Json]:
        for result in (each for each in event.tool_returns if each.tool_call_id in self._known_calls):
            if result.status == "success":
                yield {
                    "type": "tool-output-available",
                    "toolCallId": result.tool_call_id,
                    "output": _parsed(result.tool_return),
                }
            else:
                yield {"type": "tool-output-error", "toolCallId": result.tool_call_id, "errorText": result.tool_return}


def _parsed(text: str) -> Any:
    """The object or the list that a text spells, or else the text."""
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            return parse_json(text)
    return text


def as_parts(chunks: list[Json]) -> list[Json]:
    """The parts that a page would make of them."""
    parts, calls = list[Json](), dict[str, Json]()
    for chunk in chunks:
        match chunk["type"].split("-"):
            case ["start", "step"]:
                parts.append({"type": "step-start"})
            case [kind, "start"]:
                parts.append({"type": kind, "text": "", "state": "done"})
            case [_, "delta"]:
                next(part for part in reversed(parts) if "text" in part)["text"] += chunk["delta"]
            case ["file"]:
                parts.append(chunk)
            case ["tool", "input", _]:
                known = {name: chunk[name] for name in ("toolCallId", "input", "providerExecuted")}
                calls[chunk["toolCallId"]] = {"type": f"tool-{chunk['toolName']}", "state": "input-available", **known}
                parts.append(calls[chunk["toolCallId"]])
            case ["tool", "output", state]:
                calls[chunk["toolCallId"]] |= {name: value for name, value in chunk.items() if name != "type"}
                calls[chunk["toolCallId"]]["state"] = f"output-{state}"
    return parts

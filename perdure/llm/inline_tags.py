"""Finds the reasoning and the calls that open models write into their text, where their server leaves them there."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Protocol

_THINK, _THINK_END, _CALL, _CALL_END = "<think>", "</think>", "<tool_call>", "</tool_call>"
_CALL_START = re.compile(r"<tool_call>\s*(?=\{|<function=)")
_NAME = re.compile(r'"name"\s*:\s*"([^"]*)"|<function=([^>]*)')
_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)

# "was reasoning" says that of the text so far: a chat template can open the tag, so that the model only closes it.
Piece = tuple[Literal["text", "reasoning", "was reasoning"], str]


@dataclass(frozen=True)
class WrittenCall:
    """A tool call that a model wrote into its text."""

    name: str
    arguments: Any


class TextReader(Protocol):
    """Splits a reply's streamed text into words, reasoning and calls."""

    def read(self, text: str) -> Iterator[Piece]:
        """Yields what is certain so far, and holds back the rest."""

    def rest(self) -> Iterator[Piece | WrittenCall]:
        """Yields what was held back, once the text has ended."""


class TagReader:
    """Splits a streamed text. A tag between backticks is text, and so is `<think>` anywhere but at the start."""

    def __init__(self, *, calls: bool) -> None:
        self._reads_calls = calls
        self._state: Literal["start", "thinking", "after thinking", "text", "calls"] = "start"
        self._held = ""
        self._has_thought = False
        self._in_code = False

    def read(self, text: str) -> Iterator[Piece]:
        self._held += text
        state = None
        while state != self._state:
            state = self._state
            match state:
                case "start" | "after thinking":
                    self._begin()
                case "thinking":
                    yield from self._reasoning()
                case "text":
                    yield from self._text()

    def rest(self) -> Iterator[Piece | WrittenCall]:
        locked, self._held, at = self._held, "", 0
        while self._state == "calls" and (start := _CALL_START.search(locked, at)):
            before = locked[at : start.start()]
            self._in_code ^= before.count("`") % 2 == 1
            if self._in_code:
                yield "text", locked[at : start.end()]
                at = start.end()
            else:
                yield "text", before if before.strip() else ""
                call, at = _call_at(locked, start.end())
                yield call
        if locked[at:].strip() or not at:
            yield "reasoning" if self._state == "thinking" else "text", locked[at:]

    def _begin(self) -> None:
        start = self._held.lstrip()
        if self._state == "after thinking":
            self._held, self._state = start, "text" if start else "after thinking"
        elif start.startswith((_THINK, _THINK_END)):
            self._held, self._state = start.removeprefix(_THINK), "thinking"
        elif not (_THINK.startswith(start) or _THINK_END.startswith(start)):
            self._state = "text"

    def _reasoning(self) -> Iterator[Piece]:
        if not self._has_thought:
            self._held = self._held.lstrip()
        thought, closed, after = self._held.partition(_THINK_END)
        certain = len(thought) if closed else _before_a_partial(thought, [_THINK_END])
        self._held = after if closed else thought[certain:]
        self._has_thought |= bool(closed or certain)
        self._state = "after thinking" if closed else "thinking"
        yield "reasoning", thought[:certain]

    def _text(self) -> Iterator[Piece]:
        tags = [*([_CALL] if self._reads_calls else []), *([] if self._has_thought else [f"\n{_THINK_END}"])]
        for found in re.finditer("|".join(["`", *tags]), self._held):
            if found[0] == "`":
                self._in_code = not self._in_code
            elif not self._in_code:
                yield "text", self._held[: found.start()]
                if found[0] == _CALL:
                    self._held, self._state = self._held[found.start() :], "calls"
                else:
                    self._held, self._state, self._has_thought = self._held[found.end() :], "after thinking", True
                    yield "was reasoning", ""
                return
        certain = _before_a_partial(self._held, tags)
        text, self._held = self._held[:certain], self._held[certain:]
        yield "text", text


def _before_a_partial(text: str, tags: list[str]) -> int:
    """The length of a text, less any end of it that may be the start of a tag."""
    starts = (len(text) - size for tag in tags for size in range(1, len(tag)) if text.endswith(tag[:size]))
    return min(starts, default=len(text))


def _call_at(text: str, start: int) -> tuple[WrittenCall, int]:
    """The call that is written there, and where it ends. One that cannot be read keeps its text as its arguments."""
    try:
        written, end = json.JSONDecoder(strict=False).raw_decode(text, start)
    except (ValueError, RecursionError):
        written, end = {}, start
    close = text.find(_CALL_END, end)
    if "name" in written:
        closed = close >= 0 and not text[end:close].strip(" \n\r\t}")
        call = WrittenCall(str(written["name"]), written.get("arguments", written.get("parameters")))
        return call, close + len(_CALL_END) if closed else end
    inside, end = (text[start:close], close + len(_CALL_END)) if close >= 0 else (text[start:], len(text))
    name = _NAME.search(inside)
    if inside.startswith("<function=") and "</function>" in inside and name:
        return WrittenCall(name[2], {key: _value(value) for key, value in _PARAMETER.findall(inside)}), end
    return WrittenCall(name[1] or name[2] if name else "", f"{_CALL}{inside}"), end


def _value(written: str) -> Any:
    try:
        return json.loads(written)
    except (ValueError, RecursionError):
        return written

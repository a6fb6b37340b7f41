"""Guided calls: a grammar holds each reply of a small model to one JSON call, and its words to the user are one too.

Left to itself, such a model often describes a call, or says that it has saved something, instead of making the call.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any

from pydantic_core import from_json

from perdure.domain.base import Json
from perdure.domain.models.prompts import Prompt
from perdure.domain.runs.messages import Message, Role
from perdure.domain.text import to_json_text
from perdure.domain.tools.tools import ToolSchema
from perdure.llm.inline_tags import Piece, WrittenCall

REPLY = "reply"
_REMINDED_CHARS = 300
_SENT = re.compile(r"^<sent .*/>\s*")


def is_guided(prompt: Prompt) -> bool:
    wanted = prompt.profile.guided_calls and prompt.profile.dialect == "ollama"
    return wanted and bool(prompt.narrowed_tools) and all(t.name != REPLY for t in prompt.tools)


def tools_of(prompt: Prompt) -> list[ToolSchema]:
    """The tools that may be called, and one for replying, unless a call is required."""
    if prompt.must_call:
        return prompt.narrowed_tools
    text: Json = {"type": "string"}
    if wanted := prompt.response_format:
        text = (
            wanted.json_schema if wanted.json_schema and "$ref" not in str(wanted.json_schema) else {"type": "object"}
        )
    parameters = {"type": "object", "properties": {"text": text}, "required": ["text"]}
    description = "Answer the user. It saves nothing and looks nothing up, so use it last."
    return [*prompt.narrowed_tools, ToolSchema(name=REPLY, description=description, parameters=parameters)]


def grammar(prompt: Prompt) -> Json:
    """The schema of the next reply. A tool that has just been called twice in the same way is left out of it."""
    made = [(call.name, call.arguments) for message in _this_turn(prompt) for call in message.calls]
    repeated = {name for name, arguments in made if made.count((name, arguments)) > 1}
    tools = [tool for tool in tools_of(prompt) if tool.name not in repeated] or tools_of(prompt)
    return {
        "anyOf": [
            {
                "type": "object",
                "properties": {"name": {"const": tool.name}, "arguments": tool.parameters},
                "required": ["name", "arguments"],
            }
            for tool in tools
        ]
    }


def _this_turn(prompt: Prompt) -> Iterator[Message]:
    run_id = prompt.messages[-1].run_id
    return takewhile(lambda message: message.run_id in (run_id, None), reversed(prompt.messages))


def as_written(message: Message) -> str:
    """A past reply, in the form that the model is held to."""
    calls = [(call.name, call.parsed()) for call in message.calls] or [(REPLY, {"text": message.text})]
    return "\n".join(written(name, arguments) for name, arguments in calls)


def written(name: str, arguments: Json) -> str:
    return to_json_text({"name": name, "arguments": arguments})


def reminder(prompt: Prompt) -> str:
    """What follows the latest result. By then a small model has lost sight of what it was asked."""
    asked = [message.text for message in _this_turn(prompt) if message.role is Role.USER]
    if prompt.messages[-1].role is not Role.TOOL or prompt.must_call or not asked:
        return ""
    words = _SENT.sub("", asked[-1])[-_REMINDED_CHARS:]
    return f"\n\nNow answer the user, unless another call is needed. They said: {words}"


def said(arguments: Any) -> str:
    """The words of a call to the reply tool."""
    text = arguments.get("text", "") if isinstance(arguments, dict) else ""
    return text if isinstance(text, str) else to_json_text(text)


class GuidedReader:
    """Reads a streamed call. The words of a reply are passed on as they come."""

    def __init__(self, tools: Collection[str]) -> None:
        self._tools = tools
        self._written = ""
        self._passed_on = 0

    def read(self, text: str) -> Iterator[Piece]:
        self._written += text
        call = self._so_far()
        if call.get("name") == REPLY and isinstance((call.get("arguments") or {}).get("text"), str):
            yield self._new_words(call)

    def rest(self) -> Iterator[Piece | WrittenCall]:
        call = self._so_far()
        if call.get("name") == REPLY:
            yield self._new_words(call)
        elif call.get("name") in self._tools:
            try:
                yield WrittenCall(call["name"], from_json(self._written).get("arguments"))
            except ValueError:
                yield WrittenCall(call["name"], f"Unfinished: {self._written}")
        else:  # A server that does not apply the grammar.
            yield "text", self._written

    def _so_far(self) -> Json:
        with suppress(ValueError):
            call = from_json(self._written, allow_partial="trailing-strings")
            if (
                isinstance(call, dict)
                and isinstance(call.get("name"), str)
                and isinstance(call.get("arguments", {}), dict)
            ):
                return call
        return {}

    def _new_words(self, call: Json) -> Piece:
        words = said(call.get("arguments"))[self._passed_on :]
        self._passed_on += len(words)
        return "text", words

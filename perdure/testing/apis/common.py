"""What the scripted APIs share."""

import re
from dataclasses import dataclass
from uuid import uuid4

from perdure.testing.script import Answer, Call


@dataclass(frozen=True)
class Counts:
    """The tokens that an answer reports."""

    prompt: int
    cached: int
    completion: int
    reasoning: int


def pieces(text: str) -> list[str]:
    """Splits a text as a model streams it: word by word, but into at most a few hundred pieces."""
    size = len(text) // 200
    return [text[at : at + size] for at in range(0, len(text), size)] if size > 8 else re.findall(r"\s*\S+|\s+", text)


def identified(answer: Answer, prefix: str) -> list[Call]:
    return [
        Call(call.name, call.arguments, f"{prefix}_{uuid4().hex[:24]}" if call.id is None else call.id)
        for call in answer.calls
    ]

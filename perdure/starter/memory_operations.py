"""The client's operations for an agent that is built elsewhere, and keeps only its memory in Perdure."""

import time
from collections.abc import Sequence
from uuid import uuid4

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from perdure.domain.base import Json
from perdure.starter.http import Request
from perdure.starter.operations import LONG_POLL_SECONDS, Name, Steps, path
from perdure.starter.types import Recalled, Remembered

_REMEMBERED, _RECALLED = TypeAdapter(Remembered), TypeAdapter(Recalled)


def remember(agent_id: Name, messages: Sequence[Json], *, wait: float = 0, key: str | None = None) -> Steps[Remembered]:
    """Stores `{role, content, name?, created_at?}`, and has facts and blocks learned from them.

    It waits up to `wait` seconds for that. The same messages with the same `key`, or the same times, count once.
    """
    key = key or (None if all(message.get("created_at") for message in messages) else str(uuid4()))
    deadline = time.monotonic() + wait
    while True:
        seconds = min(max(deadline - time.monotonic(), 0), LONG_POLL_SECONDS)
        body = {"messages": to_jsonable_python(messages), "key": key, "wait_seconds": seconds}
        found = _REMEMBERED.validate_python((yield Request("POST", path("agents", agent_id, "remember"), body)))
        if found.status == "learned" or found.error or time.monotonic() >= deadline:
            return found


def recall(agent_id: Name, query: str = "", *, max_tokens: int = 2_000) -> Steps[Recalled]:
    """Blocks, the facts that hold, and the best messages and passages, as text for a prompt. It calls no chat model."""
    wanted = {"query": query[:2_000], "max_tokens": max_tokens}  # A search reads no more.
    return _RECALLED.validate_python((yield Request("GET", path("agents", agent_id, "recall"), query=wanted)))

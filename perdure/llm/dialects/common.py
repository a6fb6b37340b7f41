"""What the dialects have in common."""

import re
from typing import Any, Protocol

from perdure.domain.base import Json
from perdure.domain.models.models import ResponseFormat
from perdure.domain.models.prompts import Prompt
from perdure.domain.runs.messages import Image, Message, Role, ToolResult
from perdure.domain.runs.steps import Usage
from perdure.llm.draft import Draft

MAX_COUNTED_TOKENS = 100_000_000


class Dialect(Protocol):
    """A module that speaks one provider's API. `body` is pure, so a past prompt can be rendered again."""

    @property
    def PATH(self) -> str: ...

    def body(self, prompt: Prompt) -> Json: ...

    def read(self, event: Json, draft: Draft) -> None: ...


def counted(usage: Any, *path: str) -> int:
    """A token count, or 0 where a server leaves it out. One that no call could reach is cut down."""
    for key in path:
        usage = usage.get(key) if isinstance(usage, dict) else None
    return min(max(usage, 0), MAX_COUNTED_TOKENS) if isinstance(usage, int) else 0


def adding_up_to(total: int, usage: Usage) -> Usage:
    """The usage with the tokens that a server bills, and counts only in its total.

    xAI and Gemini leave reasoning out of the completion. Some gateways leave the cache out of the prompt.
    """
    if not total and usage.reasoning_tokens > usage.completion_tokens:
        return usage.but(completion_tokens=usage.completion_tokens + usage.reasoning_tokens)
    missing = total - usage.total_tokens
    if missing <= 0:
        return usage
    is_the_cache = missing == usage.cached_tokens + usage.cache_write_tokens and missing != usage.reasoning_tokens
    if is_the_cache or not usage.prompt_tokens:
        return usage.but(prompt_tokens=usage.prompt_tokens + missing)
    return usage.but(
        completion_tokens=usage.completion_tokens + missing, reasoning_tokens=max(usage.reasoning_tokens, missing)
    )


def result_text(result: ToolResult) -> str:
    """A result's text, marked if it is an error, for APIs with no flag for that."""
    return result.text if result.ok else f"Error: {result.text}"


def unfetched(image: Image) -> str:
    """What stands for an image's link, where the provider follows none."""
    return f"[An image that you cannot fetch: {image.url}]"


def format_name(wanted: ResponseFormat) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", wanted.name or "response")[:64]


def joined(messages: list[Message]) -> list[Message]:
    """Joins user messages that follow each other. Many open models' chat templates refuse those."""
    merged: list[Message] = []
    for message in messages:
        if merged and message.role is merged[-1].role is Role.USER:
            merged[-1] = merged[-1].but(parts=[*merged[-1].parts, *message.parts])
        else:
            merged.append(message)
    return merged

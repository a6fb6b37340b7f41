"""What the three providers' modules have in common."""

import re
from typing import Any, Protocol

from perdure.domain.base import Json
from perdure.domain.messages import ToolResult
from perdure.domain.models import Model, ResponseFormat
from perdure.domain.prompts import Prompt
from perdure.llm.draft import Draft


class Dialect(Protocol):
    """A module that speaks one provider's API. `body` is pure, so a past prompt can be rendered again."""

    @property
    def PATH(self) -> str: ...

    @property
    def UNSUPPORTED(self) -> tuple[str, ...]:
        """The fields of ModelSettings that it cannot send."""

    def body(self, prompt: Prompt) -> Json: ...

    def read(self, event: Json, draft: Draft) -> None: ...


def given(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def counted(usage: Any, *path: str) -> int:
    """A token count, or 0 where a server leaves it out."""
    for key in path:
        usage = usage.get(key) if isinstance(usage, dict) else None
    return usage if isinstance(usage, int) else 0


def result_text(result: ToolResult) -> str:
    """For APIs with no error flag."""
    return result.text if result.ok else f"Error: {result.text}"


def can_reason(model: Model) -> bool:
    """OpenAI's older models refuse every reasoning parameter, even one that turns it off."""
    return not model.id.startswith(("gpt-3", "gpt-4"))


def openai_effort(model: Model) -> str | None:
    settings = model.settings
    if not can_reason(model):
        return None
    if settings.reasoning is False:
        return "low" if re.match(r"o\d", model.id) else "none"  # The o-series cannot go lower.
    return settings.reasoning_effort or ("medium" if settings.reasoning else None)


def format_name(wanted: ResponseFormat) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", wanted.name or "response")[:64]

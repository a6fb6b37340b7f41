"""A step: one request to a model, and what it cost."""

from datetime import datetime
from enum import StrEnum
from typing import Literal

from pydantic import Field

from perdure.domain.base import Record, now
from perdure.domain.models.models import TurnFormat
from perdure.domain.runs.calls import Flaw


class StepKind(StrEnum):
    """Whether a step asks for a reply, a summary or a rubric's verdict."""

    REPLY = "reply"
    SUMMARY = "summary"
    CHECK = "check"


class StepStatus(StrEnum):
    """How a step's request stands."""

    PENDING = "pending"
    SUCCESS = "success"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Usage(Record):
    """Cached and written tokens are part of the prompt's; reasoning tokens are part of the completion's."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(**{name: count + getattr(other, name) for name, count in self})


class Recipe(Record):
    """With a snapshot and the stored messages, this is enough to render a prompt again."""

    renderer: int
    first_position: int
    last_position: int
    allowed_tools: list[str] = Field(default_factory=list)
    must_call: bool = False
    max_output_tokens: int
    format: TurnFormat | None = None  # Not in the snapshot, which can then serve the turns before and after.


class Step(Record):
    """One prompt, however often it had to be sent."""

    id: str
    tenant_id: str
    agent_id: str
    run_id: str
    kind: StepKind
    number: int  # A reply's place in its run; for a summary, the first position that it covers.
    status: StepStatus = StepStatus.PENDING
    model: str
    context_window: int
    snapshot_id: str
    recipe: Recipe
    request_hash: str
    usage: Usage = Usage()
    flaw: Flaw | None = None
    wasted_replies: int = 0
    error: str | None = None
    feedback: Literal["positive", "negative"] | None = None
    tags: list[str] = Field(default_factory=list)
    created_at: datetime = Field(default_factory=now)
    completed_at: datetime | None = None

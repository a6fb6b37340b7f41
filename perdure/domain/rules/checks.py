"""Checks: what judges an agent's input, its calls and its words, and what it says of them."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from perdure.domain.base import Json, Record, now
from perdure.domain.tools.tools import TOOL_NAME

MAX_CHECKS = 20
MAX_REASON_CHARS = 4_000

_ToolName = Annotated[str, Field(pattern=TOOL_NAME)]


class Stage(StrEnum):
    """What a check sees."""

    INPUT = "input"
    TOOL = "tool"
    OUTPUT = "output"

    @property
    def noun(self) -> str:
        return {Stage.INPUT: "message", Stage.TOOL: "call", Stage.OUTPUT: "reply"}[self]


class Subject(Record):
    """What is judged. A check's tool is given those of these fields that it declares."""

    on: Stage
    text: str  # Of a call: its arguments as JSON.
    tool: str | None = None
    arguments: Json | None = None
    is_final: bool = False  # Of a reply: whether the agent means to stop with it.


class Check(Record, extra="forbid"):
    """A tool or a rubric, and what it judges."""

    on: Stage
    tool: _ToolName | None = None
    rubric: str | None = Field(None, pattern=r"\S", max_length=20_000)
    name: _ToolName | None = Field(None, description="By default its tool's, or `rubric`.")
    model: str | None = Field(None, max_length=500, description="Which reads the rubric. By default, the agent's.")
    calls: list[_ToolName] | None = Field(None, min_length=1, max_length=1000, description="Only these tools' calls.")
    retries: int = Field(2, ge=0, le=20, description="How often it may send the agent back in one turn.")
    timeout_seconds: float | None = Field(None, gt=0, le=3600, description="For its tool. By default 30.")

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if (self.tool is None) == (self.rubric is None):
            raise ValueError("a check has either a `tool` or a `rubric`")
        if self.tool and self.model:
            raise ValueError("`model` goes with a `rubric`")
        if self.rubric and self.timeout_seconds:
            raise ValueError("`timeout_seconds` goes with a `tool`")
        if self.calls and self.on is not Stage.TOOL:
            raise ValueError("`calls` goes with `on: tool`")
        return self

    @property
    def label(self) -> str:
        return self.name or self.tool or "rubric"

    def applies_to(self, subject: Subject) -> bool:
        return self.on is subject.on and (self.calls is None or subject.tool in self.calls)


def _named_apart(checks: list[Check]) -> list[Check]:
    seen = set()
    for check in checks:
        if (check.on, check.label) in seen:
            raise ValueError(f"two checks on {check.on} are called {check.label}. Give one a `name`")
        seen.add((check.on, check.label))
    return checks


Checks = Annotated[list[Check], Field(max_length=MAX_CHECKS), AfterValidator(_named_apart)]


class Ruling(StrEnum):
    """What a check has said."""

    PASS = "pass"
    RETRY = "retry"
    BLOCK = "block"
    FAILED = "failed"  # It gave no verdict, which blocks.


class Opinion(Record):
    """What a check's tool or model answers."""

    verdict: Literal["pass", "retry", "block"]
    reason: str | None = None


class CheckVerdict(Record):
    """What one check has made of one subject."""

    id: str
    run_id: str
    step_id: str | None  # Of the reply or the call that it is about.
    check: str
    on: Stage
    verdict: Ruling
    reason: str
    created_at: datetime = Field(default_factory=now)

from datetime import datetime
from enum import StrEnum

from pydantic import Field

from perdure.domain.base import Json, Record, now
from perdure.domain.conversations import Window
from perdure.domain.ids import new_id
from perdure.domain.models import Compaction, Model
from perdure.domain.rules import Rule
from perdure.domain.stops import StopReason
from perdure.domain.tools import PinnedTool

DEFAULT_MAX_STEPS = 50


class RunKind(StrEnum):
    """Whatever moves a conversation's window waits its turn in the same inbox."""

    TURN = "turn"
    COMPACT = "compact"
    RESET = "reset"


class RunStatus(StrEnum):
    CREATED = "created"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def finished(self) -> bool:
        return self not in (RunStatus.CREATED, RunStatus.RUNNING)

    @classmethod
    def after(cls, reason: StopReason) -> "RunStatus":
        if reason in (StopReason.END_TURN, StopReason.MAX_STEPS, StopReason.TOOL_RULE):
            return cls.COMPLETED
        return cls.CANCELLED if reason is StopReason.CANCELLED else cls.FAILED


class RunOptions(Record):
    max_steps: int = DEFAULT_MAX_STEPS
    model: Model | None = None
    instructions: str | None = None
    compaction: Compaction | None = None
    background: bool = False
    stream_steps: bool = False
    stream_tokens: bool = False
    view: Json = Field(default_factory=dict)  # How the API was asked to present its messages.


class RunPlan(Record):
    """What a run pins when it is first claimed."""

    rules: list[Rule]
    tools: list[PinnedTool]
    parallel_calls: bool
    compact_to: Window | None = None  # Of a run that only compacts.


class Failure(Record):
    type: str
    message: str


class Waiting(Record):
    """A run's provider is failing, and the run keeps trying."""

    faults: int
    since: datetime
    retry_at: datetime
    message: str


class Run(Record):
    id: str = Field(default_factory=lambda: new_id("run"))
    tenant_id: str
    agent_id: str
    conversation_id: str
    kind: RunKind = RunKind.TURN
    status: RunStatus = RunStatus.CREATED
    options: RunOptions = RunOptions()
    plan: RunPlan | None = None
    idempotency_key: str | None = None
    request_hash: str | None = None
    stop_reason: StopReason | None = None
    failure: Failure | None = None
    waiting: Waiting | None = None
    created_at: datetime = Field(default_factory=now)
    started_at: datetime | None = None
    completed_at: datetime | None = None

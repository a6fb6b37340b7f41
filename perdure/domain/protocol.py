"""What crosses Temporal: ids, counts and tool names, never text.

Running workflows hold these in their histories. Add fields with defaults; never rename or remove one.
"""

from enum import StrEnum

from pydantic import Field

from perdure.domain.base import Record
from perdure.domain.conversations import Window
from perdure.domain.rules import Objection, Reply, Rule
from perdure.domain.runs import RunKind
from perdure.domain.stops import StopReason
from perdure.domain.tools import ToolKind

AGENT_WORKFLOW = "Agent"
WAKE_SIGNAL = "wake"


class Activity(StrEnum):
    CLAIM = "claim"
    IS_LIVE = "is_live"
    FINISH = "finish"
    CALL_MODEL = "call_model"
    COMPACT = "compact"
    RESET = "reset"
    SETTLE_CALL = "settle_call"
    RUN_TOOL = "run_tool"


class Thread(Record):
    """The conversation that a workflow serves."""

    agent_id: str
    conversation_id: str

    @classmethod
    def main(cls, agent_id: str) -> "Thread":
        return cls(agent_id=agent_id, conversation_id=agent_id)

    @property
    def workflow_id(self) -> str:
        return self.agent_id if self.conversation_id == self.agent_id else f"{self.agent_id}/{self.conversation_id}"


class Pace(Record):
    """Settings reach a workflow through its claims, so that a replay sees the ones that applied."""

    heartbeat_seconds: float
    idle_seconds: float
    history_events: int


class ClaimedRun(Record):
    id: str
    kind: RunKind
    max_steps: int
    heartbeats: bool
    parallel_calls: bool
    rules: list[Rule]
    tools: dict[str, ToolKind]
    replies: list[Reply] = Field(default_factory=list)  # The steps that it has already taken.


class Claim(Record):
    pace: Pace
    run: ClaimedRun | None = None
    agent_deleted: bool = False


class StepRequest(Record):
    run_id: str
    step: int
    allowed: list[str]
    must_call: bool
    remind_to_call: bool = False
    # The rules' verdict on a plain reply, given in advance so that the reply and the run's end commit together.
    plain_reply_ends: StopReason | None = None
    compactions: int = 0  # How often room has been made for this step.


class StepResult(Record):
    """A stored reply, or else the window to compact down to before asking again."""

    reply: Reply | None = None
    run_ended: bool = False
    compact_to: Window | None = None


class CompactRequest(Record):
    run_id: str
    target: Window | None = None  # None: as far as the run's compaction settings say.


class CallRequest(Record):
    run_id: str
    step: int
    index: int
    objection: Objection | None = None
    allowed: list[str] = Field(default_factory=list)


class Ending(Record):
    run_id: str
    reason: StopReason

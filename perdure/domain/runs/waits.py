"""All that a run or a conversation waits for. Each is a row in one table, with an answer, a time, or both."""

from datetime import datetime, timedelta
from enum import StrEnum
from typing import Any

from pydantic import Field

from perdure.domain.base import Json, Record, now
from perdure.domain.ids import derived_id
from perdure.domain.runs.calls import Consent
from perdure.domain.runs.messages import Message
from perdure.domain.runs.reports import Report
from perdure.domain.runs.requesters import Requester
from perdure.domain.runs.runs import Run, Waiting
from perdure.domain.tools.tools import RETURN_CHARS, ToolKind


class WaitKind(StrEnum):
    """What is waited for."""

    APPROVAL = "approval"
    CLIENT = "client"  # The result of a client's own tool.
    AGENT = "agent"
    TASK = "task"
    WORKER = "worker"  # A tool in a user's worker.
    TOOL = "tool"  # Any other that has begun.
    CALLBACK = "callback"  # A result that someone will deliver.
    WORKFLOW = "workflow"  # A user's own.
    SLEEP = "sleep"  # The model has asked to wait.
    PROVIDER = "provider"
    SHARE = "share"  # Its tenant's share of the worker.
    DATABASE = "database"
    TIMER = "timer"  # A schedule.
    HOLD = "hold"  # Its agent or its template is paused.
    BUDGET = "budget"
    MERGE = "merge"  # More messages, to share its turn.
    LATE = "late"  # The result of a call that was set aside.
    CHECK = "check"  # Verdicts on a reply.


class Blocks(StrEnum):
    """What cannot go on until a wait is resolved. With any but `NOTHING`, the workflow is given no run."""

    CONVERSATION = "conversation"  # A pause: its run has ended, and callers who would wait for a reply are refused.
    RUN = "run"  # Its run is parked.
    NOTHING = "nothing"


class Wait(Record):
    """The fields that a subclass adds are stored as its payload."""

    id: str
    tenant_id: str
    agent_id: str
    conversation_id: str
    run_id: str
    call_key: str | None = None  # The idempotency key of the call that waits.
    kind: WaitKind
    key: str | None = None  # What an answer finds it by.
    blocks: Blocks = Blocks.RUN
    due_at: datetime | None = None
    result: Any = None
    created_at: datetime = Field(default_factory=now)
    resolved_at: datetime | None = None


def place_of(run: Run) -> Json:
    """The fields of a wait that say whose it is."""
    return {
        "tenant_id": run.tenant_id,
        "agent_id": run.agent_id,
        "conversation_id": run.conversation_id,
        "run_id": run.id,
    }


def wait_id(owner_id: str) -> str:
    """The id of a run's `Delay`, or of a call's `StartedCall`. Each has one at most."""
    return f"wait-{owner_id}"


class Question(Wait):
    """A call's wait for another agent, a task or a time. One for an agent is an edge in the graph of waits."""

    key: str  # The agent's id, or that of the task's conversation.
    blocks: Blocks = Blocks.NOTHING  # Until the run gets to its call, since tasks are started ahead.
    recipient_name: str
    result: Report | None = None  # It has none if its time ran out.


class McpTask(Record):
    """What an MCP server goes on with, after it has answered a call."""

    server_id: str
    task_id: str
    poll_seconds: float


class StartedCall(Wait):
    """A call that has begun, and whose result is not in the conversation yet.

    While an activity of the agent's workflow holds it, it has no `due_at`. If its result was to be delivered, it stays
    afterwards without that result, so that a second delivery can be told what became of the call.
    """

    call_key: str
    key: str  # The tool.
    blocks: Blocks = Blocks.NOTHING
    result: Json | None = None  # Kept until its turn comes.
    return_chars: int = RETURN_CHARS
    timeout_seconds: float = 0
    token_digest: str = ""  # Of the token in its callback URL.
    task_queue: str | None = None
    in_worker: bool = False  # A user's worker has it, and may fetch its secrets.
    uploads: Message | None = None  # The files which that worker has sent ahead over REST.
    mcp_task: McpTask | None = None
    is_followed: bool = False  # By a workflow of its own, which runs it, and which is cancelled with it.
    delivered: str | None = None  # A digest of the result that was delivered.
    was_cancelled: bool = False

    @property
    def is_let_go(self) -> bool:
        """Whether no activity of the agent's workflow has anything more to do for it."""
        return bool(self.due_at or self.resolved_at)

    def let_go(self, kind: WaitKind) -> "StartedCall":
        return self.but(kind=kind, due_at=self.due_at or now() + timedelta(seconds=self.timeout_seconds))


class Delay(Wait):
    """A run that is put off until a time. It outlasts that time until the run gets on, to count an outage's faults."""

    waiting: Waiting

    @classmethod
    def of(cls, run: Run, kind: WaitKind, waiting: Waiting, blocks: Blocks) -> "Delay":
        due_at = waiting.retry_at if blocks is Blocks.RUN else None
        times = {"created_at": waiting.since, "due_at": due_at}
        return cls(id=wait_id(run.id), **place_of(run), kind=kind, blocks=blocks, waiting=waiting, **times)


class Hold(Wait):
    """A run that may not go on. It is removed when its cause may have gone, and the next claim looks again."""

    reason: str

    @classmethod
    def of(cls, run: Run, kind: WaitKind, reason: str, due_at: datetime | None = None) -> "Hold":
        return cls(id=f"hold-{run.id}", **place_of(run), kind=kind, reason=reason, due_at=due_at)


class PaidReply(Record):
    """What a model has answered, with all that is needed to store it."""

    message: Message
    is_cut_off: bool
    violation: str | None  # How it fails the response format.
    consents: list[Consent | None]
    token_ratio: float


class HeldReply(Wait):
    """A reply that is kept out of the conversation, and so from everyone, until its checks have judged it."""

    kind: WaitKind = WaitKind.CHECK
    blocks: Blocks = Blocks.NOTHING
    reply: PaidReply


def held_reply_id(run_id: str) -> str:
    return f"reply-{run_id}"


class LateCall(Wait):
    """A call that was set aside, and whose result will come as a message. It may outlast its run.

    If the call has waits of its own, they stay beside this, and each makes this fall due as it is resolved.
    """

    kind: WaitKind = WaitKind.LATE
    blocks: Blocks = Blocks.NOTHING
    call_key: str
    key: str  # The tool.
    tool_kind: ToolKind
    step: int
    index: int
    part: int = 0  # Of the calls that a script makes.
    prefills: list[int]
    message_id: str  # The reply that made it.
    requester: Requester | None = None


def late_call_id(run_id: str, step: int, index: int, part: int) -> str:
    return derived_id("late", run_id, step, index, part)


def late_result_id(call_key: str) -> str:
    """The id of the notice that brings a late call's result."""
    return derived_id("message", call_key)

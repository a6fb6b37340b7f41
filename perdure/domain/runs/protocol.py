"""What crosses Temporal: ids, counts and names. Text crosses only to and from other services.

Running workflows hold these in their histories. Add fields with defaults; never rename or remove one.
"""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from perdure.domain.base import Json, Record
from perdure.domain.rules.rule_machine import RuleMachine
from perdure.domain.rules.rules import Flow, Rule, ToolChoice
from perdure.domain.runs.calls import Call, Consent, Objection, Progress, Reply
from perdure.domain.runs.conversations import Conversation, Window
from perdure.domain.runs.runs import RunKind
from perdure.domain.runs.signals import Signal
from perdure.domain.runs.stop_reasons import StopReason
from perdure.domain.tools.tools import DELEGATE, ToolKind

AGENT_WORKFLOW = "Agent"
TOOL_WORKFLOW = "ToolCall"
FOLLOW_WORKFLOW = "FollowCall"
INGESTION_WORKFLOW = "Ingestion"
FORGET_WORKFLOW = "Forget"
NEXUS_WORKFLOW = "NexusAsk"
SAME_DATABASE_WORKFLOW = "SameDatabase"
NEXUS_SERVICE = "perdure"
WAKE_SIGNAL = "wake"
PARKED = "Parked"  # The type of the error by which an activity says that its run has a wait.


class ConversationRef(Record):
    """The conversation that a workflow serves."""

    agent_id: str
    conversation_id: str

    @classmethod
    def main(cls, agent_id: str) -> "ConversationRef":
        return cls(agent_id=agent_id, conversation_id=agent_id)

    @classmethod
    def of(cls, conversation: Conversation) -> "ConversationRef":
        return cls(agent_id=conversation.agent_id, conversation_id=conversation.id)

    @property
    def workflow_id(self) -> str:
        return self.agent_id if self.conversation_id == self.agent_id else f"{self.agent_id}/{self.conversation_id}"


class SignalBatch(Record):
    """Signals to store, in the order in which they came."""

    thread: ConversationRef
    signals: list[Signal]


class WorkflowSettings(Record):
    """The settings that a workflow uses. They come with each claim, so a replay sees those that applied."""

    heartbeat_seconds: float
    idle_seconds: float
    history_events: int


class StepResult(Record):
    """A stored reply, or else the window to compact down to before asking again."""

    reply: Reply | None = None
    run_ended: bool = False
    compact_to: Window | None = None


class ClaimedRun(Record):
    """What the workflow needs to drive a run, or to resume it."""

    id: str
    kind: RunKind
    max_steps: int
    heartbeats: bool
    parallel_calls: bool
    rules: list[Rule]
    tools: dict[str, ToolKind]
    progress: Progress | None = None  # After its earlier steps.
    replies: list[Reply] = Field(default_factory=list)  # Since then: one at most, but in released histories.
    first_step: StepResult | None = None  # If the claim has taken it.
    flow: Flow | None = None
    start_state: str | None = None
    verdict: Call | None = None  # The deferred call that it was started for.
    choice: ToolChoice = ToolChoice()
    steerable: bool = False
    parallel_tools: list[str] = Field(default_factory=list)
    background_tools: list[str] = Field(default_factory=list)

    def machine(self) -> RuleMachine:
        rules, tools = tuple(self.rules), frozenset(self.tools)
        start = RuleMachine(
            rules, tools, self.heartbeats, self.parallel_calls, self.flow, self.start_state, self.choice
        )
        return replace(start, has_scripts=ToolKind.SCRIPT in self.tools.values()).resumed(self.progress)

    def is_parallel(self, call: Call) -> bool:
        is_open = not call.outcome and call.consent is not Consent.RETURNED
        return is_open and call.tool in self.parallel_tools and call.tool not in self.background_tools


class Claim(Record):
    """What the workflow is to do next: serve a run, sleep, or end."""

    pace: WorkflowSettings
    run: ClaimedRun | None = None
    agent_deleted: bool = False  # Or the conversation, or it was a task's, and that is over.
    alarm_seconds: float | None = None  # Until its next wait is due.
    has_more: bool = False  # Whether to claim again at once, as when another run waits behind this one.
    late_calls: list["HeldCall"] = Field(default_factory=list)
    is_last: bool = False  # Only in released histories.

    @property
    def leaves_nothing(self) -> bool:
        """Whether the workflow can sleep without another claim. A run that goes on may add waits or runs."""
        has_ended = self.run is None or bool(self.run.first_step and self.run.first_step.run_ended)
        return has_ended and not self.has_more


class StepRequest(Record):
    """Asks for a step's reply, under what the rules allow at that point."""

    run_id: str
    step: int
    allowed: list[str]
    must_call: bool
    remind_to_call: bool = False
    outstanding: list[str] = Field(default_factory=list)
    awaited: list[str] = Field(default_factory=list)
    gated: list[str] = Field(default_factory=list)
    prefills: dict[str, list[int]] = Field(default_factory=dict)
    order_matters: bool = False
    state: str | None = None
    # The rules' verdict on a plain reply, given in advance so that the reply and the run's end commit together.
    plain_reply_ends: StopReason | None = None
    compactions: int = 0  # How often room has been made for this step.

    @classmethod
    def asked_by(cls, machine: RuleMachine, run_id: str, step: int) -> "StepRequest":
        return cls(
            run_id=run_id,
            step=step,
            allowed=machine.allowed(),
            must_call=machine.must_call(),
            remind_to_call=machine.ignored_must_call(),
            outstanding=machine.outstanding(),
            awaited=machine.awaited(),
            gated=machine.gated(),
            prefills=machine.prefills(),
            order_matters=machine.order_matters(),
            state=machine.state_name,
            plain_reply_ends=machine.after_reply(Reply()).stop_reason(),
        )


class CompactRequest(Record):
    """Asks for room in the window."""

    run_id: str
    target: Window | None = None  # None: as far as the run's compaction settings say.


class ToolInput(Record):
    """What an activity in a user's worker is given."""

    arguments: Json
    agent_id: str
    run_id: str | None
    idempotency_key: str
    agent_key: str | None = None
    conversation_id: str | None = None
    sender: str | None = None
    context: Json = Field(default_factory=dict)
    callback_url: str | None = None  # Only a path, if the server does not know its own address.
    has_secrets: bool = False  # The worker fetches them over REST, so that no history holds them.
    traceparent: str | None = None  # Of the call's span.


class Returned(Record):
    """What a tool in a user's worker answered, as `{ok, value}`, or why there is no answer."""

    ok: bool = True
    value: Any = None
    length: int | None = None  # Of the whole, if the value is only the start of a text that was too long.
    pending: bool = False  # Its result will be delivered.
    failure: Literal["no_worker", "lost"] | None = None


class Dispatch(Record):
    """A call to a tool in a user's worker, with its queue and timeouts."""

    tool: str
    task_queue: str
    idempotent: bool
    queue_seconds: float
    heartbeat_seconds: float
    input: ToolInput
    workflow_type: str | None = None
    workflow_arguments: list[Any] = Field(default_factory=list)


def following_id(agent_id: str, call_key: str) -> str:
    return f"{agent_id}/{call_key}"


class Following(Record):
    """A call that a workflow of its own sees to its end. With no `dispatch`, it is an MCP server's task."""

    agent_id: str
    call_key: str
    heartbeat_seconds: float
    dispatch: Dispatch | None = None


class Reported(Record):
    """What came of a call that was followed."""

    call_key: str
    returned: Returned


class CallRequest(Record):
    """Names one call of a step, with the rules' verdict on it."""

    run_id: str
    step: int
    index: int
    objection: Objection | None = None
    allowed: list[str] = Field(default_factory=list)
    prefills: list[int] = Field(default_factory=list)  # Places in the run's rules.
    owner: str | None = None  # Who passes the fence. The same owner may pass it again.
    returned: Returned | None = None
    of_verdict: bool = False  # It is the run's deferred call, which belongs to no step of this run.
    only_start: bool = False  # It is to begin, but not to get its result, since the calls ahead of it have none yet.
    may_set_aside: bool = False
    in_background: bool = False
    part: int = 0  # Of the calls that this one makes, if it is a script.
    script_start: Progress | None = None  # Where the rules stand as that script begins.

    @property
    def place(self) -> tuple[str, int, int, int, bool]:
        return self.run_id, self.step, self.index, self.part, self.of_verdict

    @classmethod
    def judged_by(cls, machine: RuleMachine, call: Call, run_id: str, step: int, index: int) -> "CallRequest":
        request = cls(run_id=run_id, step=step, index=index)
        if objection := machine.objection(call):
            return request.but(objection=objection, allowed=machine.allowed())
        allowed = machine.allowed() if call.tool == DELEGATE else []  # A task gets no more.
        prefills = machine.prefills().get(call.tool or "", [])
        return request.but(prefills=prefills, allowed=allowed, may_set_aside=machine.can_go_on_without(call))


class ScriptStep(Record):
    """The next call of a script, or else the script's own call with its result."""

    call: Call
    request: CallRequest | None = None


class HeldCall(Record):
    """A call that was set aside, and that only an activity of the workflow's can bring to its end."""

    request: CallRequest
    kind: ToolKind


class Fenced(Record):
    """Permission to run a call in a user's worker, or else the call with its result."""

    call: Call
    dispatch: Dispatch | None = None


class Asked(Record):
    """A call to other agents, which has its result unless it was only to be started."""

    call: Call
    seconds_left: float = 0  # Only in released histories.
    task: ConversationRef | None = None  # One that this call has given, whose workflow is to be started.


class Ending(Record):
    """Why a run ends."""

    run_id: str
    reason: StopReason
    stuck: bool = False  # The rules left nothing to call.
    next_step: int | None = None  # If a steer could still have the turn go on.


class AgentByKey(Record):
    """An agent's `key:<key>`, in its tenant."""

    tenant_id: str
    named: str
    template: str | None = None  # From which to create it, if it is missing.


class NexusAsk(Record):
    """A message that came through Nexus. Its id is that of the workflow which waits for the reply."""

    tenant_id: str
    message: Signal
    endpoint: str = ""


class Taken(Record):
    """The run of a message that came through Nexus, and what its caller waits for. Or else why it was refused."""

    refusal: str | None = None
    run_id: str | None = None
    thread: ConversationRef | None = None
    through_approvals: bool = False
    known_calls: list[str] | None = None


class Upload(Record):
    """A file to ingest."""

    file_id: str
    heartbeat_seconds: float


class Forgetting(Record):
    """A long erasure or a purge, by its receipt's id, or else a large agent or archive that has been deleted."""

    item_id: str
    heartbeat_seconds: float


class Remainder(Record):
    """Whether some of a forgetting or of a task is left, and how long to wait before going on."""

    is_done: bool = False
    pause_seconds: float = 0

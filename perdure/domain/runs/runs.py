"""A run: the work that one request causes."""

import json
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from enum import StrEnum

from pydantic import Field

from perdure.domain.agents import Agent
from perdure.domain.base import Json, Record, now
from perdure.domain.ids import digest
from perdure.domain.models.models import Compaction, Model, TurnFormat
from perdure.domain.rules.checks import Check, CheckVerdict, Ruling, Stage
from perdure.domain.rules.rule_machine import RuleMachine
from perdure.domain.rules.rules import Flow, Rule, RuleType, ToolChoice
from perdure.domain.runs.busy import IfBusy
from perdure.domain.runs.calls import Progress
from perdure.domain.runs.conversations import Window
from perdure.domain.runs.reports import Listener, WebhookAttempt
from perdure.domain.runs.requesters import Allowance, Audience, Requester, caller_digest
from perdure.domain.runs.stop_reasons import StopReason
from perdure.domain.tools.tools import (
    ADDED_ARGUMENTS,
    DELEGATE,
    WAIT,
    PinnedTool,
    Tool,
    ToolKind,
    ToolSchema,
    Trait,
    names_with,
)


class RunKind(StrEnum):
    """What a run does. Compacting and resetting are runs too, so that they wait their turn in the inbox."""

    TURN = "turn"
    SAVE = "save"  # A few steps with only the tools that write memory, before a compact or a reset.
    COMPACT = "compact"
    RESET = "reset"
    NOTE = "note"  # Brings in a message and a person's answer to it, which had to wait for a turn to end.


class RunStatus(StrEnum):
    """Where a run is in its life."""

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
        if reason in (StopReason.END_TURN, StopReason.MAX_STEPS, StopReason.TOOL_RULE, StopReason.REQUIRES_APPROVAL):
            return cls.COMPLETED
        return cls.CANCELLED if reason is StopReason.CANCELLED else cls.FAILED


class SleepTimePass(Record):
    """The positions in another agent's conversation that a sleep-time agent's pass reads."""

    conversation_id: str
    first: int
    end: int
    more: bool


class Verdict(Record):
    """The deferred approval that a run was started for."""

    approval_id: str
    state: str | None = None


class Effects(Record):
    """What a turn had done outside Perdure before it was regenerated."""

    calls: list[tuple[str, str]] = Field(default_factory=list)  # Each tool, with a digest of its arguments.
    is_edited: bool = False  # Its message has changed, and may call for the same tool with other arguments.

    @staticmethod
    def entry(tool: str, arguments: Json) -> tuple[str, str]:
        own = {name: value for name, value in arguments.items() if name not in ADDED_ARGUMENTS and value is not None}
        return tool, digest(json.dumps(own, sort_keys=True))[:16]

    def would_repeat(self, tool: str, arguments: Json) -> bool:
        return self.entry(tool, arguments) in self.calls if self.is_edited else tool in dict(self.calls)


class RunOptions(Record):
    """What a request asked for, beyond its messages."""

    max_steps: int | None = None  # Its agent's, unless it is given. A claim fills that in.
    if_busy: IfBusy | None = None  # As with the next, None is its agent's.
    merge_seconds: float | None = None
    respond: bool = True  # False: its input joins the conversation, and no model is called.
    cause_id: str | None = None  # Of a task or a pass: the run whose cost it is part of.
    askers: list[str] = Field(default_factory=list)  # The actors that have sent to its turn, or have caused it.
    retry_of: str | None = None
    regenerates: str | None = None
    effects: Effects | None = None
    needs_reader: bool = False  # It is cancelled once no page has its stream open.
    answered_by: str | None = None  # A person, in the agent's place.
    late_result_of: str | None = None  # The turn that made the call. It steers, but makes no call give way.
    is_checked: bool = False  # Its input has passed its agent's checks.
    audience: Audience = Audience.INTERNAL
    allowance: Allowance | None = None
    model: Model | None = None
    instructions: str | None = None
    include_memory: bool = True  # False: `instructions` are the whole system prompt.
    client_instructions: str | None = None  # A chat client's system prompt, which follows the agent's own.
    compaction: Compaction | None = None
    compact_to: Window | None = None
    reflection: SleepTimePass | None = None
    verdict: Verdict | None = None
    client_tools: list[ToolSchema] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    format: TurnFormat | None = None
    aside_of: str | None = None  # The conversation beside which it is answered.
    is_task: bool = False  # A delegated task or an aside. It comes with its plan, and its workflow ends with it.
    background: bool = False
    stream_steps: bool = False
    stream_tokens: bool = False
    view: Json = Field(default_factory=dict)  # How the API was asked to present its messages.

    @property
    def keeps_previews(self) -> bool:
        return self.background and self.stream_tokens

    def caused_by(self, cause: "RunOptions") -> "RunOptions":
        """What a turn sets off is paid for, and was asked for, by the same caller."""
        return self.but(allowance=cause.allowance).asked_by(*cause.askers)

    def asked_by(self, *actor_ids: str) -> "RunOptions":
        return self.but(askers=[*dict.fromkeys([*self.askers, *actor_ids])])

    def continued_by(self, answer: "RunOptions | None") -> "RunOptions":
        """The options of the run that goes on after a pause. It keeps the model, instructions and format by default."""
        answer = answer or RunOptions(background=True, view=self.view)
        renewable = ("max_steps", "model", "instructions", "client_instructions", "format")
        inherited = {name: getattr(answer, name) or getattr(self, name) for name in renewable}
        lasting = ("audience", "allowance", "client_tools", "reflection", "verdict", "cause_id", "effects")
        kept = {name: getattr(self, name) for name in lasting}
        include_memory = (answer if answer.instructions else self).include_memory
        return answer.but(**inherited, **kept, include_memory=include_memory).asked_by(*self.askers)


class RunPlan(Record):
    """What a run pins when it is first claimed."""

    rules: list[Rule]
    tools: list[PinnedTool]
    parallel_calls: bool
    flow: Flow | None = None
    start_state: str | None = None
    earlier_runs: list[str] = Field(default_factory=list)  # Those that paused or failed, which this continues.
    earlier_steps: int = 0
    closed_runs: int = 0  # How many of the earlier ones came before the latest retry.
    is_shared: bool = False  # Other runs have joined this one.
    progress: Progress | None = None  # Of the rules, when it was last claimed.
    compact_to: Window | None = None  # Of a run that only compacts.
    stand_in: Model | None = None  # The fallback, while the run's own model is down.

    @classmethod
    def of(cls, agent: Agent, tools: list[PinnedTool], options: RunOptions, last_state: str | None) -> "RunPlan":
        """A client's tool hides a server's of the same name."""
        clients = [PinnedTool(name=t.name, kind=ToolKind.CLIENT, requires_approval=True) for t in options.client_tools]
        tools = list({tool.name: tool for tool in [*tools, *clients]}.values())
        gates = [Rule(type=RuleType.APPROVAL, tool_name=tool.name) for tool in tools if tool.requires_approval]
        start_state = agent.flow.start(last_state) if agent.flow else None
        if agent.flow and options.verdict:  # It takes up where it was asked for, unless the state has lasted since.
            start_state = agent.flow.state(last_state if agent.flow.persist else options.verdict.state).name
        return cls(
            rules=[*agent.rules, *gates],
            tools=tools,
            parallel_calls=(options.model or agent.model).settings.parallel_tool_calls is not False,
            flow=agent.flow,
            start_state=start_state,
        )

    def going_on_from(self, failed: "RunPlan") -> "RunPlan":
        """The plan of a retry: today's rules and tools, from where the failed run stood."""
        start_state = self.flow.state(failed.start_state).name if self.flow else None
        kept = {name: getattr(failed, name) for name in ("earlier_runs", "earlier_steps", "closed_runs", "progress")}
        return self.but(**kept, start_state=start_state)

    def approval_rules(self, tool: str) -> list[Rule]:
        """A rule that says when, how or whom to ask replaces the plain ones. A client's tool always waits."""
        rules = [rule for rule in self.rules if (rule.type, rule.tool_name) == (RuleType.APPROVAL, tool)]
        if any((each.name, each.kind) == (tool, ToolKind.CLIENT) for each in self.tools):
            return [Rule(type=RuleType.APPROVAL, tool_name=tool)]
        return [rule for rule in rules if rule.deferred or rule.when is not None or rule.limits_approvers] or rules

    def prefilled(self, tool: str, places: Iterable[int]) -> Json:
        """The arguments that the rules at those places fill in for a tool."""
        return {name: value for place in places for name, value in self.rules[place].prefills[tool].items()}

    def for_saving(self, tools: Iterable[Tool]) -> "RunPlan":
        """The plan of a run that only saves. It has no rules, so it lacks any tool that one might have held back."""
        free = names_with(Trait.SAVES, tools) - self._ruled(but_by=(RuleType.EXIT, RuleType.CONTINUE))
        free = free.intersection(self.flow.state(self.start_state).tools) if self.flow else free
        pins = [tool for tool in self.tools if tool.name in free]
        return RunPlan(rules=[], tools=pins, parallel_calls=self.parallel_calls)

    def for_a_task(self, state: str | None, allowed: Collection[str], *, may_delegate: bool) -> "RunPlan":
        """The plan of a delegated task.

        It has no rules, so it lacks any tool that one names or that is not `allowed` just now, and all that edit.
        """
        ruled = self._ruled(but_by=(RuleType.CONTINUE,))
        asking = {WAIT, DELEGATE} if may_delegate else {WAIT}
        pins = [t for t in self.tools if t.kind not in (ToolKind.EDIT, ToolKind.CLIENT)]
        pins = [t for t in pins if t.kind is not ToolKind.ASK or t.name in asking]
        ruled |= {t.name for t in pins if t.name not in allowed}
        if self.flow:
            here = self.flow.state(state)
            ruled |= {t.name for t in pins if t.name not in here.tools} | {each.tool for each in here.transitions}
        return RunPlan(rules=[], tools=[t for t in pins if t.name not in ruled], parallel_calls=self.parallel_calls)

    def _ruled(self, but_by: tuple[RuleType, ...]) -> set[str]:
        return {tool for rule in self.rules if rule.type not in but_by for tool in (rule.tool_name, *rule.tools())}

    def machine(self, heartbeats: bool) -> RuleMachine:
        rules, flow = tuple(rule.without_text() for rule in self.rules), self.flow.without_text() if self.flow else None
        return RuleMachine(
            rules, frozenset(t.name for t in self.tools), heartbeats, self.parallel_calls, flow, self.start_state
        )


class Failure(Record):
    """Why a run failed, for its caller."""

    type: str
    message: str

    @classmethod
    def behind(cls, reason: StopReason) -> "Failure | None":
        """What to tell the caller when the workflow ends a run for that reason."""
        unfit = "The model's replies did not fit the response_format, or were cut off by the limit on their tokens."
        return {
            StopReason.ERROR: cls(type="internal_error", message="Perdure failed. The worker's log says where."),
            StopReason.INVALID_LLM_RESPONSE: cls(type="llm_error", message=unfit),
            StopReason.INVALID_TOOL_CALL: cls(
                type="llm_error", message="The model did not make the call that `tool_choice` asks for."
            ),
        }.get(reason)

    @classmethod
    def after_check(cls, verdict: CheckVerdict) -> "Failure":
        """Without the reason, which may quote what was blocked."""
        what, where = verdict.on.noun, f"GET /v1/runs/{verdict.run_id} says why."
        if verdict.verdict is Ruling.FAILED:
            return cls(
                type="check_failed", message=f"The check {verdict.check} failed, which blocks the {what}. {where}"
            )
        return cls(type="blocked", message=f"The check {verdict.check} has blocked the {what}. {where}")

    @property
    def is_from_check(self) -> bool:
        return self.type in ("blocked", "check_failed")


OUT_OF_STEPS = Failure(type="max_steps", message="The agent used all its steps, and may not have finished.")


class Waiting(Record):
    """Why a run is put off: its provider or database is failing, or its tenant is over its share."""

    faults: int
    since: datetime
    retry_at: datetime
    message: str


class Run(Record):
    """One request's place in the inbox, and its outcome."""

    id: str
    turn_id: str  # The id of the turn's first run. Those that go on after a pause, or for a verdict, share it.
    tenant_id: str
    agent_id: str
    conversation_id: str
    kind: RunKind = RunKind.TURN
    status: RunStatus = RunStatus.CREATED
    if_busy: IfBusy = IfBusy.QUEUE  # What it asked for, or else its agent's.
    merged_into: str | None = None  # The run that serves it, and whose outcome it gets.
    options: RunOptions = RunOptions()
    plan: RunPlan | None = None
    idempotency_key: str | None = None
    request_hash: str | None = None
    listeners: list[Listener] = Field(default_factory=list)
    webhook_attempt: WebhookAttempt | None = None
    traceparent: str | None = None
    origin_id: str | None = None  # If another agent sent it: the run that began their exchange.
    hops: int = 0  # How far from that one it is.
    requester: Requester | None = None
    template: str | None = None  # This and the next are pinned when it is claimed.
    template_version: int | None = None
    stop_reason: StopReason | None = None
    failure: Failure | None = None
    waiting: Waiting | None = None  # From its `Delay`.
    created_at: datetime = Field(default_factory=now)
    started_at: datetime | None = None
    completed_at: datetime | None = None

    @property
    def chain(self) -> list[str]:
        """The paused or failed runs that this one continues, and then itself."""
        return [*(self.plan.earlier_runs if self.plan else ()), self.id]

    @property
    def note_key(self) -> str:
        """The idempotency key of the note that brings in its answer."""
        return f"note of {self.id}"

    @property
    def served_by(self) -> str:
        """The run that has its messages and steps."""
        return self.merged_into or self.id

    def can_be_joined_by(self, other: "Run") -> bool:
        """Whether one turn can serve both, acting only as each of their callers has asked."""
        mine, theirs = self.options, other.options
        if self.kind is not RunKind.TURN or mine.reflection or mine.is_task or not mine.respond:
            return False
        if other.origin_id and not theirs.late_result_of:  # Or agents could get round the budget of their exchange.
            return False
        if theirs.allowance and theirs.allowance.holder != (mine.allowance and mine.allowance.holder):
            return False
        overrides = (
            "max_steps",
            "model",
            "instructions",
            "include_memory",
            "client_instructions",
            "client_tools",
            "tool_choice",
        )
        unasked = RunOptions()
        if any(getattr(theirs, name) not in (getattr(mine, name), getattr(unasked, name)) for name in overrides):
            return False
        return (self._powers, mine.format) == (other._powers, theirs.format)

    @property
    def _powers(self) -> str:
        return caller_digest(self.requester and self.requester.but(sender=None), self.options.audience)

    def checks_among(self, checks: Sequence[Check]) -> list[Check]:
        """Those that apply. Where the agent works by itself, nobody speaks to it and nobody hears it."""
        options = self.options
        is_alone = options.reflection or (options.is_task and not options.aside_of)
        is_heard = self.kind in (RunKind.TURN, RunKind.NOTE) and not is_alone
        return [check for check in checks if is_heard or check.on is Stage.TOOL]

    @property
    def steps_allowed(self) -> int:
        """Of a run that has started, with the steps of the runs that it continues."""
        assert self.plan
        assert self.options.max_steps
        return self.plan.earlier_steps + self.options.max_steps

    def is_last_step(self, step: int) -> bool:
        """Whether the model is to report where it stands. After no step, it would have nothing to report."""
        is_request = self.kind is RunKind.TURN and not self.options.reflection
        return is_request and self.options.max_steps != 1 and step == self.steps_allowed - 1

    @property
    def error(self) -> Failure | None:
        """The failure that a waiting caller gets as an error.

        Letta's clients expect the messages and the stop reason of a run that its steps or its rules have ended.
        """
        return None if self.stop_reason in (StopReason.MAX_STEPS, StopReason.TOOL_RULE) else self.failure

    @property
    def caller(self) -> str:
        return caller_digest(self.requester, self.options.audience)

    @property
    def shown_to(self) -> Audience:
        """A task that is done for a customer searches as their turn would, but they are not shown it."""
        return Audience.INTERNAL if self.options.is_task else self.options.audience

    @property
    def is_awaited(self) -> bool:
        """Whether a caller, another service's workflow or another agent waits for it."""
        options = self.options
        return not options.background or options.stream_steps or any(each.kind != "webhook" for each in self.listeners)

    @property
    def further_conversation_id(self) -> str | None:
        return None if self.conversation_id == self.agent_id else self.conversation_id

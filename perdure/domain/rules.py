"""The rule machine: what an agent may call, and whether its turn goes on. A pure fold over replies."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal

from pydantic import Field

from perdure.domain.base import Record
from perdure.domain.stops import StopReason
from perdure.domain.tools import SEND_MESSAGE

FORMAT_RETRIES = 2


class Rule(Record):
    type: Literal["exit_loop", "continue_loop"]
    tool_name: str


class Outcome(StrEnum):
    SUCCESS = "success"
    ERROR = "error"
    REFUSED = "refused"  # Not run, so no rule counts it as called.


class Call(Record):
    """A tool call, as far as rules need to know it."""

    tool: str | None  # None if the agent has no such tool: an invented name is the model's text.
    heartbeat: bool = False
    outcome: Outcome | None = None


class Flaw(StrEnum):
    CUT_OFF = "cut_off"
    WRONG_FORMAT = "wrong_format"


class Reply(Record):
    calls: list[Call] = Field(default_factory=list)
    flaw: Flaw | None = None


class Objection(StrEnum):
    """Why a call is not run."""

    NOT_ALLOWED = "not_allowed"
    ONE_CALL_ONLY = "one_call_only"
    WRONG_FORMAT = "wrong_format"


@dataclass(frozen=True)
class RuleMachine:
    rules: tuple[Rule, ...]
    tools: frozenset[str]
    heartbeats: bool
    parallel_calls: bool = True
    step: tuple[Call, ...] = ()  # The settled calls of the latest reply.
    flaw: Flaw | None = None
    wrong_formats: int = 0
    replies: int = 0

    def allowed(self) -> list[str]:
        # Sorted: set order differs between processes, and a replay must decide the same way.
        return sorted(self.tools)

    def must_call(self) -> bool:
        return self.heartbeats and bool(self.tools)

    def ignored_must_call(self) -> bool:
        return self.replies > 0 and not self.step and self.must_call()

    def objection(self, call: Call) -> Objection | None:
        if call.tool not in self.allowed():
            return Objection.NOT_ALLOWED
        if self.step and not self.parallel_calls:
            return Objection.ONE_CALL_ONLY
        if call.tool == SEND_MESSAGE and self.flaw is Flaw.WRONG_FORMAT:
            return Objection.WRONG_FORMAT
        return None

    def after_reply(self, reply: Reply) -> "RuleMachine":
        wrong_formats = self.wrong_formats + (reply.flaw is Flaw.WRONG_FORMAT)
        return replace(self, step=(), flaw=reply.flaw, wrong_formats=wrong_formats, replies=self.replies + 1)

    def after_call(self, call: Call) -> "RuleMachine":
        return replace(self, step=(*self.step, call))

    def stop_reason(self) -> StopReason | None:
        """Why the turn ends after the latest reply and its calls, or None if it goes on."""
        if self.flaw is Flaw.WRONG_FORMAT:
            return StopReason.INVALID_LLM_RESPONSE if self.wrong_formats > FORMAT_RETRIES else None
        if not self.step:
            if self.flaw is Flaw.CUT_OFF:
                return StopReason.MAX_TOKENS_EXCEEDED
            return None if self.must_call() else StopReason.END_TURN
        if any(call.tool == SEND_MESSAGE and call.outcome is Outcome.SUCCESS for call in self.step):
            return StopReason.END_TURN
        if exits := [call for call in self.step if self._exits(call)]:
            overruled = not self.heartbeats or any(call.heartbeat for call in exits)
            return StopReason.TOOL_RULE if overruled else StopReason.END_TURN
        return None if any(self._continues(call) for call in self.step) else StopReason.END_TURN

    def _exits(self, call: Call) -> bool:
        # A `send_message` that failed has said nothing yet.
        ran = call.outcome is not Outcome.REFUSED and call.tool != SEND_MESSAGE
        return ran and self._has("exit_loop", call)

    def _continues(self, call: Call) -> bool:
        failed = call.outcome is not Outcome.SUCCESS
        return not self.heartbeats or call.heartbeat or failed or self._has("continue_loop", call)

    def _has(self, rule_type: str, call: Call) -> bool:
        return any(rule.type == rule_type and rule.tool_name == call.tool for rule in self.rules)

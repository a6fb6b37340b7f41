"""The rule machine: what an agent may call, and whether its turn goes on. A pure fold over replies and calls."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from perdure.domain.rules.rules import Flow, Rule, RuleType, State, ToolChoice
from perdure.domain.runs.calls import Call, Consent, Flaw, Objection, Outcome, Progress, Reply
from perdure.domain.runs.stop_reasons import StopReason
from perdure.domain.tools.tools import RUN_SCRIPT, SEND_MESSAGE

FORMAT_RETRIES = 2


@dataclass(frozen=True)
class RuleMachine:
    """Its rules and flow are `without_text`."""

    rules: tuple[Rule, ...]
    tools: frozenset[str]
    heartbeats: bool
    parallel_calls: bool = True
    flow: Flow | None = None
    state_name: str | None = None
    choice: ToolChoice = field(default_factory=ToolChoice)
    has_scripts: bool = False  # A user's own tool may have the name of the built-in one.

    counts: Mapping[str, int] = field(default_factory=dict)  # How often each tool has run.
    last: Call | None = None  # The latest call that ran.
    step: tuple[Call, ...] = ()  # The settled calls of the latest reply.
    withdrawn: frozenset[str] = frozenset()  # Asking about these again could go on for ever.
    only_speech: bool = False  # What the rules insist on waits for a verdict, or has been refused by one.
    flaw: Flaw | None = None
    wrong_formats: int = 0
    replies: int = 0
    replies_without_calls: int = 0  # In a row.

    @property
    def state(self) -> State | None:
        return self.flow.state(self.state_name) if self.flow else None

    def progress(self) -> Progress:
        return Progress.model_validate(self, from_attributes=True)

    def resumed(self, progress: Progress | None) -> "RuleMachine":
        return replace(self, **dict(progress)) if progress else self

    def allowed(self) -> list[str]:
        if self.only_speech:
            return [SEND_MESSAGE] if self.heartbeats and SEND_MESSAGE in self.tools else []
        demanded = self._demanded()
        offered = self.tools if demanded is None else demanded
        if self.last or demanded is None:  # At the start, `run_first` outranks a parent.
            unlocked = {child for rule in self._after_last(RuleType.PARENT) for child in rule.children}
            offered -= {child for rule in self._rules(RuleType.PARENT) for child in rule.children} - unlocked
        offered -= {r.tool_name for r in self._rules(RuleType.MAX_COUNT) if self.counts.get(r.tool_name, 0) >= r.limit}
        if state := self.state:
            offered &= {*state.tools, *([SEND_MESSAGE] if self.heartbeats else [])}
        # Sorted: set order differs between processes, and a replay must decide the same way.
        return sorted((offered & self.tools) - self.withdrawn - {*self.choice.barred})

    def outstanding(self) -> list[str]:
        """The tools that must still be called before the turn can end."""
        required = () if self.only_speech else self._rules(RuleType.REQUIRED)
        return sorted({rule.tool_name for rule in required} - set(self.counts))

    def awaited(self) -> list[str]:
        """The client's tools of which one must be called. That pauses the run, so it holds for as long as this goes."""
        return [tool for tool in self.allowed() if tool in self.choice.one_of] if self.choice.one_of else []

    def must_call(self) -> bool:
        tried_to_end = self.replies > 0 and (not self.step or self._ending() is not None)
        return self._prose_is_barred() or bool(self.awaited()) or (tried_to_end and bool(self.outstanding()))

    def ignored_must_call(self) -> bool:
        return self.replies > 0 and not self.step and self.must_call()

    def is_stuck(self) -> bool:
        """The turn may not end, and nothing may be called."""
        if self.withdrawn.intersection(self.outstanding()):
            return True
        return (self._prose_is_barred() or bool(self.outstanding())) and not self.allowed()

    def order_matters(self) -> bool:
        """Whether one call in a reply can change what is allowed of the next."""
        ordering = (RuleType.RUN_FIRST, RuleType.CHILDREN, RuleType.PARENT, RuleType.CONDITIONAL, RuleType.MAX_COUNT)
        exits = any(rule.tool_name != SEND_MESSAGE for rule in self._rules(RuleType.EXIT))
        return bool(self.flow or exits or any(self._rules(*ordering))) or not self.parallel_calls

    def outcome_matters(self, tool: str | None) -> bool:
        """Whether a rule of order or a transition names the tool, so that its result decides what comes next."""
        ordering = (RuleType.RUN_FIRST, RuleType.CHILDREN, RuleType.PARENT, RuleType.CONDITIONAL, RuleType.EXIT)
        is_ordered = any(rule.type in ordering and tool in (rule.tool_name, *rule.tools()) for rule in self.rules)
        return is_ordered or bool(self.state and any(each.tool == tool for each in self.state.transitions))

    def can_go_on_without(self, call: Call) -> bool:
        """Whether the turn can take its next step before this call has a result."""
        return not self.outcome_matters(call.tool) and not (self.state and self.state.must_call)

    def has_set_aside(self) -> bool:
        """Whether a call of the latest reply runs on without its turn."""
        return any(call.outcome is Outcome.SET_ASIDE for call in self.step)

    def is_ruled_over(self) -> bool:
        """Whether the rules have ended the turn. No request outranks that."""
        return self._exit_was_called() or bool(self.state and self.state.final)

    def gated(self) -> list[str]:
        return sorted({rule.tool_name for rule in self._rules(RuleType.APPROVAL)})

    def prefills(self) -> dict[str, list[int]]:
        """For each tool, the places of the rules whose arguments would override the model's now."""
        active = [*self._after_last(RuleType.CHILDREN)] if self.last else [*self._rules(RuleType.RUN_FIRST)]
        places: dict[str, list[int]] = {}
        for place, rule in enumerate(self.rules):
            for tool in rule.prefills if any(rule is other for other in active) else ():
                places.setdefault(tool, []).append(place)
        return places

    def objection(self, call: Call) -> Objection | None:
        if self._exit_was_called() and not self.outstanding():
            return Objection.TURN_OVER
        # A call that has its result was made under an earlier request's choice.
        if (
            call.tool
            not in (replace(self, choice=ToolChoice()) if call.consent is Consent.RETURNED else self).allowed()
        ):
            return Objection.NOT_ALLOWED
        if self.step and not self.parallel_calls:
            return Objection.ONE_CALL_ONLY
        if self.step and call.tool == RUN_SCRIPT and self.has_scripts and self.gated():
            return Objection.ONE_CALL_ONLY  # It may pause the turn, which must not come between a step's results.
        if call.tool == SEND_MESSAGE and self.flaw is Flaw.WRONG_FORMAT:
            return Objection.WRONG_FORMAT
        if call.tool in self.gated():
            if call.consent not in (Consent.APPROVED, Consent.RETURNED, Consent.NOT_NEEDED, Consent.DEFERRED):
                return Objection.NO_CONSENT
            if self.step and call.tool in self.prefills():  # The approver saw other arguments.
                return Objection.ONE_CALL_ONLY
        return Objection.DEFERRED if call.consent is Consent.DEFERRED else None

    def objection_to_verdict(self, call: Call) -> Objection | None:
        """The call passed the rules of order when it was made. The agent must still have it, in this state."""
        if call.consent is not Consent.APPROVED:
            return Objection.NO_CONSENT
        is_offered = call.tool in self.tools and (self.state is None or call.tool in self.state.tools)
        return None if is_offered else Objection.NOT_ALLOWED

    def after_verdict(self, call: Call) -> "RuleMachine":
        """The model is always told, so the call ends no turn."""
        if call.outcome is Outcome.REFUSED:
            return replace(self, only_speech=self._insists_on(call))
        return replace(self.after_call(call), step=())

    def after_reply(self, reply: Reply) -> "RuleMachine":
        return replace(
            self,
            step=(),
            flaw=reply.flaw,
            wrong_formats=self.wrong_formats + (reply.flaw is Flaw.WRONG_FORMAT),
            replies=self.replies + 1,
            replies_without_calls=0 if reply.calls else self.replies_without_calls + 1,
        )

    def in_script(self, call: Call) -> "RuleMachine":
        """For the calls that a script makes. It counts as called once it begins, but has no result until it ends."""
        begun = self.after_call(call.but(outcome=Outcome.SUCCESS))
        last = self.last if self._branches_on(call) else begun.last
        return replace(begun, step=(), parallel_calls=True, last=last, state_name=self.state_name)

    def _after_script(self, call: Call, progress: Progress) -> "RuleMachine":
        inside, ended = self.resumed(progress), call.but(script=None)
        last = ended if self._branches_on(call) else inside.last
        state_name = self.flow.after(inside.state_name, ended) if self.flow else None
        return replace(inside, step=(*self.step, *progress.step, ended), last=last, state_name=state_name)

    def _branches_on(self, call: Call) -> bool:
        return any(rule.tool_name == call.tool for rule in self._rules(RuleType.CONDITIONAL))

    def after_inner_call(self, call: Call) -> "RuleMachine":
        """Each is judged as if it were a reply's first, unless one has ended the turn."""
        after = self.after_call(call)
        return after if after._exit_was_called() else replace(after, step=())

    def after_call(self, call: Call) -> "RuleMachine":
        if call.script:
            return self._after_script(call, call.script)
        if call.tool and call.outcome in (Outcome.DEFERRED, Outcome.SET_ASIDE):
            counts = {**self.counts, call.tool: self.counts.get(call.tool, 0) + 1}
            is_held = self._demanded() is not None or bool(self.state and self.state.must_call)
            return replace(self, step=(*self.step, call), counts=counts, only_speech=is_held)
        if call.tool is None or call.outcome is Outcome.REFUSED:
            withdrawn = self.withdrawn | {call.tool} if call.tool and self._must_give_up(call) else self.withdrawn
            return replace(self, step=(*self.step, call), withdrawn=withdrawn)
        counts = {**self.counts, call.tool: self.counts.get(call.tool, 0) + 1}
        state_name = self.flow.after(self.state_name, call) if self.flow else None
        return replace(self, step=(*self.step, call), last=call, counts=counts, state_name=state_name)

    def after_all(self, replies: Iterable[Reply]) -> "RuleMachine":
        machine = self
        for reply in replies:
            machine = machine.after_reply(reply)
            for call in reply.calls:
                machine = machine.after_call(call) if call.outcome else machine
        return machine

    def stop_reason(self) -> StopReason | None:
        """Why the turn ends after the latest reply and its calls, or None if it goes on."""
        if self.flaw is Flaw.SENT_BACK:
            return None
        if self.flaw is Flaw.UNFINISHED:
            return StopReason.MAX_STEPS
        if self.flaw is Flaw.WRONG_FORMAT:
            return StopReason.INVALID_LLM_RESPONSE if self.wrong_formats > FORMAT_RETRIES else None
        if not self.step and self.flaw is Flaw.CUT_OFF:
            return StopReason.MAX_TOKENS_EXCEEDED
        if self.replies_without_calls > FORMAT_RETRIES and self.awaited():  # Not every provider can force a call.
            return StopReason.INVALID_TOOL_CALL
        return None if self.outstanding() or (self.awaited() and not self.is_ruled_over()) else self._ending()

    def _ending(self) -> StopReason | None:
        """Applies the reasons to stop or go on, strongest first."""
        state = self.state
        if not self.step:
            return None if self._prose_is_barred() else StopReason.END_TURN
        demanded_since = self._demanded() is not None and self.last is not None and self.last.tool != SEND_MESSAGE
        held = demanded_since or (state is not None and state.must_call and not self.only_speech)
        if not held and any(call.tool == SEND_MESSAGE and call.outcome is Outcome.SUCCESS for call in self.step):
            return StopReason.END_TURN
        if self._exit_was_called():
            overruled = not self.heartbeats or any(call.heartbeat for call in self.step)
            return StopReason.TOOL_RULE if overruled else StopReason.END_TURN
        if state and state.final:
            return None if state.instruction else StopReason.TOOL_RULE  # An instruction asks for a last word.
        if state or self._demanded() is not None or any(map(self._continues, self.step)):
            return None
        return StopReason.END_TURN

    def _must_give_up(self, call: Call) -> bool:
        return call.consent is Consent.EXPIRED or (call.consent is Consent.DENIED and self._insists_on(call))

    def _insists_on(self, call: Call) -> bool:
        is_held = self._demanded() is not None or bool(self.state and self.state.must_call)
        return is_held or call.tool in self.outstanding()

    def _exit_was_called(self) -> bool:
        # Not `send_message`: one that failed has said nothing yet, and edits that follow one should be made.
        ran = {call.tool for call in self.step if call.outcome in (Outcome.SUCCESS, Outcome.ERROR)} - {SEND_MESSAGE}
        return any(rule.tool_name in ran for rule in self._rules(RuleType.EXIT))

    def _continues(self, call: Call) -> bool:
        if not self.heartbeats or call.heartbeat or call.outcome is not Outcome.SUCCESS:
            return True
        going_on = (RuleType.CONDITIONAL, RuleType.MAX_COUNT, RuleType.CONTINUE)
        return any(rule.tool_name == call.tool and rule.type in going_on for rule in self.rules)

    def _prose_is_barred(self) -> bool:
        state = self.state
        if self.only_speech or (state and state.final):
            return self.heartbeats and SEND_MESSAGE in self.tools
        return (self.heartbeats and bool(self.tools)) or self._demanded() is not None or bool(state and state.must_call)

    def _demanded(self) -> frozenset[str] | None:
        """The tools of which one must be called next, or None if no rule demands a call."""
        if self.only_speech:
            return None
        if self.last is None:
            return frozenset(rule.tool_name for rule in self._rules(RuleType.RUN_FIRST)) or None
        if (state := self.state) and state.final:
            return None
        demands = [frozenset(rule.children) for rule in self._after_last(RuleType.CHILDREN, RuleType.PARENT)]
        for rule in self._after_last(RuleType.CONDITIONAL):
            if child := rule.branch_for(self.last):
                demands.append(frozenset([child]))
            elif rule.strict:
                demands.append(frozenset())
        return frozenset.intersection(*demands) if demands else None

    def _rules(self, *types: RuleType) -> Iterator[Rule]:
        """A rule on a tool that is not attached is inert."""
        return (rule for rule in self.rules if rule.type in types and rule.tool_name in self.tools)

    def _after_last(self, *types: RuleType) -> Iterator[Rule]:
        return (rule for rule in self._rules(*types) if self.last and rule.tool_name == self.last.tool)

"""Refuses rules and states that no run could satisfy, by playing them on the machine itself."""

from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from perdure.domain.errors import Invalid
from perdure.domain.rules.rule_machine import RuleMachine
from perdure.domain.rules.rules import Flow, Rule, RuleType, compared_values, label
from perdure.domain.runs.calls import Call, Consent, Outcome, Reply
from perdure.domain.tools.tools import SEND_MESSAGE

_ANY_OTHER_TOOL = "(any other tool)"
_EFFORT = 200_000  # Moves times rules. Rules that take more than this to judge get the benefit of the doubt.


def check_rules(rules: Sequence[Rule], flow: Flow | None, heartbeats: bool) -> None:
    """Refuses rules that cannot work. Every tool that is named counts as attached."""
    if flow:
        _check_states(flow)
    _check_children(rules)
    named = {tool for rule in rules for tool in rule.tools()}
    named |= {tool for state in (flow.states if flow else ()) for tool in state.tools}
    tools = frozenset({*named, _ANY_OTHER_TOOL, *([SEND_MESSAGE] if heartbeats else [])})
    bare = tuple(rule.without_text() for rule in rules)
    start = RuleMachine(bare, tools, heartbeats, flow=flow.without_text() if flow else None)
    _check_can_end(start, rules, flow, "")
    # A flow that persists starts its next run wherever the last one ended.
    for state in flow.states if flow and flow.persist else ():
        if not (state.final or state.must_call):
            _check_can_end(
                replace(start, state_name=state.name), rules, flow, f" by a run that starts in state {state.name}"
            )


def _check_can_end(start: RuleMachine, rules: Sequence[Rule], flow: Flow | None, where: str) -> None:
    queue, seen, reached, stuck = deque([start]), {_essence(start)}, set[str](), None
    effort = 0
    while queue:
        if (machine := queue.popleft()).is_stuck():
            stuck = stuck or machine
        for after in _moves(machine, rules, flow):
            if after.stop_reason() or (effort := effort + len(rules) + 1) > _EFFORT:
                return
            reached |= set(after.counts)
            if (essence := _essence(after)) not in seen:
                seen.add(essence)
                queue.append(after)
    raise Invalid(f"These rules can never be satisfied{where}: {_why(start, reached, stuck)}.")


def _why(start: RuleMachine, reached: set[str], stuck: RuleMachine | None) -> str:
    if unreachable := [tool for tool in start.outstanding() if tool not in reached]:
        return f"{unreachable[0]} is required before exit, but they never allow it"
    if stuck:
        return f"they leave nothing to call {f'after {stuck.last.tool}' if stuck.last else 'at the start'}"
    return f"they never let a turn end, but go round {', '.join(sorted(reached - {_ANY_OTHER_TOOL}))}"


def _moves(machine: RuleMachine, rules: Sequence[Rule], flow: Flow | None) -> Iterator[RuleMachine]:
    if not machine.is_stuck():
        yield machine.after_reply(Reply())
    for tool in machine.allowed():
        results = [(Outcome.SUCCESS, [label(value)]) for value in compared_values(tool, rules, flow)]
        for outcome, matched in [*results, (Outcome.SUCCESS, []), (Outcome.ERROR, [])]:
            call = Call(tool=tool, consent=Consent.APPROVED, outcome=outcome, matched=matched)
            yield machine.after_reply(Reply(calls=[call])).after_call(call)


def _essence(machine: RuleMachine) -> Hashable:
    """What the machine's future depends on."""
    limited = {rule.tool_name for rule in machine.rules if rule.type is RuleType.MAX_COUNT}
    counts = frozenset(item for item in machine.counts.items() if item[0] in limited)
    last = machine.last and (machine.last.tool, tuple(machine.last.matched))
    return last, counts, tuple(machine.outstanding()), machine.state_name


def _check_children(rules: Sequence[Rule]) -> None:
    exits = {rule.tool_name for rule in rules if rule.type is RuleType.EXIT}
    common: dict[str, set[str]] = {}
    for rule in rules:
        if rule.children and rule.tool_name not in exits:
            common[rule.tool_name] = common.get(rule.tool_name, set(rule.children)) & set(rule.children)
            if not common[rule.tool_name]:
                raise Invalid(f"These rules can never be satisfied: those on {rule.tool_name} have no child in common.")


def _check_states(flow: Flow) -> None:
    names = Counter(state.name for state in flow.states)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise Invalid(f"Two states are named {repeated[0]}.")
    for name in (flow.initial, *(transition.to for state in flow.states for transition in state.transitions)):
        if name not in names:
            raise Invalid(f"There is no state named {name}.")
    for state in flow.states:
        if state.final and (state.tools or state.must_call or state.name == flow.initial):
            raise Invalid(f"The final state {state.name} cannot have tools, demand a call, or be the initial state.")
        if state.must_call and not state.transitions:
            raise Invalid(f"State {state.name} demands a call, but has no transition by which to leave.")
        if stray := [t.tool for t in state.transitions if t.tool not in state.tools]:
            raise Invalid(f"State {state.name} has a transition on {stray[0]}, which is not one of its tools.")
    reachable, frontier = {flow.initial}, [flow.initial]
    while frontier:
        targets = {transition.to for transition in flow.state(frontier.pop()).transitions} - reachable
        reachable |= targets
        frontier += targets
    if unreachable := [name for name in names if name not in reachable]:
        raise Invalid(f"No transition leads to state {unreachable[0]}.")

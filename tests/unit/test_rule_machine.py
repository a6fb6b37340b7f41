"""Whatever a model does, what runs obeys every rule. Each property reads the rules afresh, without the machine."""

from itertools import pairwise

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from perdure.domain.errors import Invalid
from perdure.domain.rules.rule_checks import check_rules
from perdure.domain.rules.rule_machine import RuleMachine
from perdure.domain.rules.rules import Rule, RuleType, ToolChoice, label, matched_labels
from perdure.domain.runs.calls import Call, Consent, Objection, Outcome, Progress, Reply
from perdure.domain.runs.stop_reasons import StopReason

TOOLS = ["a", "b", "c", "send_message"]
names = st.sampled_from(TOOLS)


@st.composite
def rules(draw):
    rule = Rule(type=draw(st.sampled_from(RuleType)), tool_name=draw(names))
    if rule.type in (RuleType.CHILDREN, RuleType.PARENT):
        return rule.but(children=draw(st.lists(names, min_size=1, max_size=3)))
    if rule.type is RuleType.CONDITIONAL:
        return rule.but(branches={"x": draw(names)}, default_child=draw(st.none() | names), strict=draw(st.booleans()))
    return rule.but(limit=draw(st.integers(1, 2)))


rule_sets = st.lists(rules(), max_size=5)
calls = st.builds(
    Call,
    tool=names,
    heartbeat=st.booleans(),
    consent=st.sampled_from(
        [Consent.APPROVED, Consent.APPROVED, Consent.NOT_NEEDED, Consent.DEFERRED, Consent.DENIED, None]
    ),
    outcome=st.sampled_from([Outcome.SUCCESS, Outcome.SUCCESS, Outcome.ERROR]),
    matched=st.sampled_from([[], [label("x")]]),
)
models = st.lists(st.lists(calls, max_size=3), min_size=4, max_size=10)


def with_outcome(replies, *outcomes):
    return [call for reply in replies for call in reply.calls if call.outcome in outcomes]


def play(rule_set, tools, heartbeats, model):
    """The calls that ran, the replies as they would be stored, and the machine at the end."""
    machine = RuleMachine(tuple(rule.without_text() for rule in rule_set), frozenset(tools), heartbeats)
    replies = []
    for made in model:
        if machine.only_speech or machine.is_stuck() or (replies and machine.stop_reason()):
            break
        machine = machine.after_reply(Reply(calls=made))
        for call in made:
            if machine.only_speech:
                break
            outcomes = {None: call.outcome, Objection.DEFERRED: Outcome.DEFERRED}
            machine = machine.after_call(call.but(outcome=outcomes.get(machine.objection(call), Outcome.REFUSED)))
        replies.append(Reply(calls=list(machine.step)))
    return with_outcome(replies, Outcome.SUCCESS, Outcome.ERROR), replies, machine


@settings(max_examples=600)
@given(rule_sets, st.sets(names, min_size=2), st.booleans(), models)
def test_what_runs_obeys_every_rule(rule_set, tools, heartbeats, model):
    ran, replies, machine = play(rule_set, tools, heartbeats, model)
    order, live = [call.tool for call in ran], [rule for rule in rule_set if rule.tool_name in tools]
    firsts = {rule.tool_name for rule in live if rule.type is RuleType.RUN_FIRST}
    deferred = [call.tool for call in with_outcome(replies, Outcome.DEFERRED)]
    assert set(order) <= tools
    assert not (firsts and order) or order[0] in firsts
    for rule in live:
        followers = [(call, after.tool) for call, after in pairwise(ran) if call.tool == rule.tool_name]
        assert all(after in rule.children for _, after in followers if rule.children)
        for call, after in followers if rule.branches else ():
            wanted = rule.branches["x"] if call.matched else "nothing" if rule.strict else rule.default_child
            assert wanted in (None, after)
        if rule.type is RuleType.PARENT:
            for before, tool in pairwise([None, *order]):
                parents = {r.tool_name for r in live if r.type is RuleType.PARENT and tool in r.children}
                assert not parents or before in parents or (before is None and tool in firsts)
        if rule.type is RuleType.MAX_COUNT:
            assert [*order, *deferred].count(rule.tool_name) <= rule.limit
        if rule.type is RuleType.APPROVAL:
            assert all(
                call.consent in (Consent.APPROVED, Consent.NOT_NEEDED) for call in ran if call.tool == rule.tool_name
            )
        if rule.type is RuleType.REQUIRED and replies and machine.stop_reason():
            assert rule.tool_name in (*order, *deferred) or machine.only_speech
    if machine.only_speech:
        assert (set(machine.allowed()) <= {"send_message"}, machine.is_stuck()) == (True, False)


@given(rule_sets, st.sets(names), st.booleans(), models)
def test_state_is_a_fold_of_stored_outcomes_whatever_the_order_of_the_rules(rule_set, tools, heartbeats, model):
    ran, replies, machine = play(rule_set, tools, heartbeats, model)
    start = RuleMachine(machine.rules, machine.tools, heartbeats)
    assert start.after_all(replies) == machine
    stored = Progress.model_validate_json(start.after_all(replies[: len(replies) // 2]).progress().model_dump_json())
    assert start.resumed(stored).after_all(replies[len(replies) // 2 :]) == machine
    attached = [rule for rule in reversed(rule_set) if rule.tool_name in tools]
    assert play(attached, tools, heartbeats, model)[:2] == (ran, replies)


@given(rule_sets, st.booleans())
def test_prose_never_meets_a_forced_call_and_is_tried_three_times(rule_set, heartbeats):
    machine = RuleMachine(tuple(rule_set), frozenset([*TOOLS, "own"]), heartbeats, choice=ToolChoice(one_of=["own"]))
    assume(machine.awaited())
    reasons = [machine.after_all([Reply()] * count).stop_reason() for count in (1, 2, 3)]
    assert reasons == [None, None, StopReason.INVALID_TOOL_CALL]


@given(rule_sets, st.booleans(), models)
def test_rules_that_are_refused_as_never_ending_really_never_let_a_run_end(rule_set, heartbeats, model):
    try:
        check_rules(rule_set, None, heartbeats)
    except Invalid as refusal:
        tools = {tool for rule in rule_set for tool in rule.tools()} | {"send_message"} - {
            None if heartbeats else "send_message"
        }
        _, replies, machine = play(rule_set, tools, heartbeats, [made[:1] for made in model])
        if "in common" not in str(refusal):
            assert not (replies and machine.stop_reason())


@pytest.mark.parametrize(
    ("returned", "equal"),
    [
        ("yes", ["yes"]),
        (" yes\n", ["yes"]),
        ({"message": "yes"}, ["yes"]),
        ('{"message": "yes"}', ["yes"]),
        (True, ["True", "true"]),
        ("true", ["True", "true"]),
        (1, ["1", "1.0"]),
        (1.0, ["1", "1.0"]),
        ({"message": 1}, ["1", "1.0"]),
        (None, ["None"]),
        ("Yes", []),
        ({"other": "yes"}, []),
        (["yes"], []),
    ],
    ids=repr,
)
def test_which_values_a_result_equals(returned, equal):
    values = ["yes", "True", "true", "1", "1.0", "None"]
    assert matched_labels(returned, Outcome.SUCCESS, values) == [label(value) for value in equal]
    assert matched_labels(returned, Outcome.ERROR, values) == []

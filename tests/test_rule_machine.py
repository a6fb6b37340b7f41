from hypothesis import given
from hypothesis import strategies as st

from perdure.domain.rules import Call, Outcome, Reply, Rule, RuleMachine
from perdure.domain.stops import StopReason

names = st.sampled_from(["a", "b", "c", "send_message"])
rules = st.lists(st.builds(Rule, type=st.sampled_from(["exit_loop", "continue_loop"]), tool_name=names), max_size=5)
machines = st.builds(RuleMachine, rules.map(tuple), st.frozensets(names), st.booleans(), st.booleans())
calls = st.lists(
    st.builds(Call, tool=names, heartbeat=st.booleans(), outcome=st.sampled_from([Outcome.SUCCESS, Outcome.ERROR])),
    max_size=3,
)


def after(machine, made):
    machine = machine.after_reply(Reply(calls=made))
    for call in made:
        machine = machine.after_call(call.but(outcome=Outcome.REFUSED) if machine.objection(call) else call)
    return machine


@given(machines, calls)
def test_only_attached_tools_run(machine, made):
    ran = [call.tool for call in after(machine, made).step if call.outcome is not Outcome.REFUSED]
    assert set(ran) <= machine.tools
    assert machine.parallel_calls or len(ran) <= 1


@given(machines, calls)
def test_the_order_of_rules_and_rules_on_absent_tools_do_not_matter(machine, made):
    relevant = tuple(rule for rule in reversed(machine.rules) if rule.tool_name in machine.tools)
    same = RuleMachine(relevant, machine.tools, machine.heartbeats, machine.parallel_calls)
    assert after(same, made).stop_reason() == after(machine, made).stop_reason()


@given(machines, calls)
def test_a_message_that_was_sent_ends_the_turn_and_a_refusal_alone_never_does(machine, made):
    settled = after(machine, made)
    if any(call.tool == "send_message" and call.outcome is Outcome.SUCCESS for call in settled.step):
        assert settled.stop_reason() is StopReason.END_TURN
    if made and all(call.outcome is Outcome.REFUSED for call in settled.step):
        assert settled.stop_reason() is None


@given(machines)
def test_prose_ends_a_turn_unless_a_call_is_required(machine):
    assert (after(machine, []).stop_reason() is None) == machine.must_call()

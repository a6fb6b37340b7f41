import json

import letta_client
import pytest

from perdure.testing import Answer, Call
from tests.support.helpers import PROVIDERS, kinds, results, said

STEPS = ["fetch", "judge", "accept", "reject"]
FETCH, JUDGE, ACCEPT, REJECT = map(Call, STEPS)


def rule(kind, tool, **fields):
    return {"type": kind, "tool_name": tool, **fields}


def statuses(response):
    return [result.status for result in results(response)]


@pytest.fixture
def ruled(make_agent, make_tool):
    for name in STEPS:
        make_tool(
            f"def {name}(value: Any = 'done'):\n    'Returns its value.'\n    assert value != 'boom'\n    return value"
        )

    def make(rules, *steps, flow=None, **fields):
        return make_agent(
            *steps, tools=STEPS, tool_rules=rules, extra_body={"flow": flow}, **{"include_base_tools": False, **fields}
        )

    return make


@pytest.mark.parametrize("provider", PROVIDERS)
def test_neither_prose_nor_another_call_escapes_the_first_tool(ruled, provider):
    steps = [Answer("Skipping.", reasoning="Hm."), Answer(calls=[JUDGE], reasoning="Ha."), FETCH, "Done."]
    agent = ruled([rule("run_first", "fetch")], *steps, provider=provider)
    refused, ran = results(agent.send())
    assert "[ToolConstraintError] You cannot call judge now. You may call: fetch." in refused.tool_return
    assert (ran.status, len(agent.requests)) == ("success", 4)
    first, last = agent.requests[0], agent.requests[-1]
    assert "You must call one of these tools now: fetch." in first.last.text
    assert (first.tools, first.body["tool_choice"]) == {
        "openai": (
            last.tools,
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "fetch"}]},
        ),
        "anthropic": (last.tools, {"type": "auto"}),
        "openai-proxy": (["fetch"], "required"),
    }[provider]
    assert last.tools == sorted(STEPS)


def test_prefilled_arguments_override_the_model_s(ruled):
    rules = [
        rule("run_first", "fetch", args={"value": "first"}),
        rule(
            "constrain_child_tools",
            "fetch",
            children=["judge"],
            child_arg_nodes=[{"name": "judge", "args": {"value": 2}}],
        ),
    ]
    mine = {"value": "mine"}
    agent = ruled(rules, Answer(calls=[Call("fetch", mine), Call("judge", mine), Call("judge", mine)]))
    response = agent.send()
    assert [result.tool_return for result in results(response)] == ["first", "2", "mine"]
    assert json.loads(response.messages[0].tool_call.arguments) == {"value": "first"}
    assert [shown.to_dict(exclude_none=True) for shown in agent.state.tool_rules] == rules


def test_parallel_calls_are_checked_one_by_one(ruled):
    rules = [rule("parent_last_tool", "judge", children=["accept"]), rule("exit_loop", "accept")]
    response = ruled(rules, Answer(calls=[ACCEPT, JUDGE, REJECT, ACCEPT, FETCH])).send()
    assert statuses(response) == ["error", "success", "error", "success", "error"]
    assert response.stop_reason.stop_reason == "tool_rule"


@pytest.mark.parametrize(
    ("value", "child"),
    [
        ("ok", "accept"),
        (True, "accept"),
        (3, "accept"),
        ({"message": "ok"}, "accept"),
        ("no", "reject"),
        ("boom", "reject"),
    ],
)
def test_a_conditional_rule_follows_the_return_value(ruled, value, child):
    mapping = dict.fromkeys(["ok", "True", "3"], "accept")
    agent = ruled(
        [rule("conditional", "judge", child_output_mapping=mapping, default_child="reject")],
        Call("judge", {"value": value}),
        Call(child),
    )
    assert statuses(agent.send())[1] == "success"
    assert agent.requests[1].tools == [child]


def test_when_nothing_is_allowed_the_run_ends_and_says_so(ruled):
    strict = rule("conditional", "judge", child_output_mapping={"ok": "accept"}, require_output_mapping=True)
    agent = ruled([strict], JUDGE)
    response = agent.send()
    assert (response.stop_reason.stop_reason, len(agent.requests)) == ("tool_rule", 1)
    assert "leave no tool" in said(response.messages, "system")[0]
    assert said(agent.send().messages) == ["OK."]


def test_a_count_is_for_one_run(ruled):
    agent = ruled([rule("max_count_per_step", "fetch", max_count_limit=2)], Answer(calls=[FETCH] * 3), "Done.", FETCH)
    assert [statuses(agent.send()) for _ in range(2)] == [["success", "success", "error"], ["success"]]


@pytest.mark.parametrize("agent_type", ["letta_v1_agent", "memgpt_v2_agent"])
def test_a_required_tool_outranks_every_way_to_end_but_max_steps(ruled, agent_type):
    rules = [rule("required_before_exit", "judge"), rule("exit_loop", "reject"), rule("continue_loop", "reject")]
    speech = Call("send_message", {"message": "Bye."})
    agent = ruled(rules, "Bye.", REJECT, speech, JUDGE, REJECT, agent_type=agent_type, include_base_tools=True)
    agent.script.otherwise = "Bye."
    response = agent.send()
    assert response.usage.step_count == (5 if agent_type == "letta_v1_agent" else 4)
    assert "you must call: judge" in agent.requests[1].text
    assert agent.send(max_steps=2).stop_reason.stop_reason == "max_steps"


def test_a_rule_on_a_tool_that_is_not_attached_is_inert(make_agent):
    agent = make_agent(tool_rules=[rule("run_first", "absent"), rule("required_before_exit", "absent")])
    assert kinds(agent.send().messages) == ["assistant"]


def child(parent, *children):
    return rule("constrain_child_tools", parent, children=children)


@pytest.mark.parametrize(
    ("rules", "reason"),
    [
        ([rule("sometimes", "a")], "tool_rules.0.type"),
        ([rule("constrain_child_tools", "a")], "needs `children`"),
        ([child("a")], "at least 1 item"),
        ([rule("exit_loop", "a", children=["b"])], "has no `children`"),
        ([rule("max_count_per_step", "a", max_count_limit=0)], "max_count_limit"),
        ([{**child("a", "b"), "child_arg_nodes": [{"name": "c"}]}], "names c"),
        ([rule("run_first", "memory_insert", args={"colour": "red"})], "do not fit memory_insert"),
        ([child("a", "b"), child("a", "c")], "no child in common"),
        ([rule("run_first", "a"), child("a", "b"), child("b", "a")], "go round a, b"),
        (
            [rule("run_first", "a"), child("a", "a"), rule("max_count_per_step", "a", max_count_limit=2)],
            "nothing to call after a",
        ),
        (
            [rule("required_before_exit", "a"), rule("parent_last_tool", "a", children=["a"])],
            "a is required before exit",
        ),
    ],
)
def test_rules_that_are_malformed_or_can_never_be_satisfied_are_refused_with_the_reason(
    make_agent, letta, rules, reason
):
    agent = make_agent()
    with pytest.raises(letta_client.APIStatusError, match=reason):
        agent.update(tool_rules=rules)
    assert letta.agents.retrieve(agent.id).tool_rules == []


def review(**more):
    judged = [{"tool": "judge", "value": True, "to": "done"}, {"tool": "judge", "outcome": "error", "to": "failed"}]
    return {
        "states": [
            {
                "name": "gather",
                "instruction": "Collect.",
                "tools": ["fetch"],
                "transitions": [{"tool": "fetch", "to": "weigh"}],
            },
            {
                "name": "weigh",
                "instruction": "Decide.",
                "tools": ["judge"],
                "transitions": [{"tool": "judge", "to": "gather"}, *judged],
                **more,
            },
            {"name": "done", "instruction": "Tell the user.", "final": True},
            {"name": "failed", "final": True},
        ]
    }


@pytest.mark.parametrize("agent_type", ["letta_v1_agent", "memgpt_v2_agent"])
def test_each_state_has_its_instruction_and_tools_and_outcomes_move_between_them(ruled, agent_type):
    last_word = "Accepted." if agent_type == "letta_v1_agent" else Call("send_message", {"message": "Accepted."})
    steps = [JUDGE, FETCH, JUDGE, FETCH, Call("judge", {"value": True}), last_word]
    agent = ruled([], *steps, flow=review(), agent_type=agent_type, include_base_tools=True, provider="anthropic")
    response = agent.send()
    assert (statuses(response), said(response.messages)) == (["error"] + ["success"] * 4, ["Accepted."])
    told = [turn.text.split("\n")[1] for turn in agent.requests[-1].turns if "You are in" in turn.text]
    assert [text.rpartition(". ")[2] for text in told] == ["Collect.", "Decide."] * 2 + ["Tell the user."]
    assert agent.rules()["state"] == "done"


def test_a_final_state_with_no_instruction_ends_the_run_and_one_that_demands_a_call_holds_it(ruled):
    agent = ruled([], FETCH, "I would rather not.", Call("judge", {"value": "boom"}), flow=review(must_call=True))
    assert (agent.send().stop_reason.stop_reason, len(agent.requests)) == ("tool_rule", 3)
    assert agent.rules()["state"] == "failed"


@pytest.mark.parametrize(("persist", "next_tools"), [(True, ["judge"]), (False, ["fetch"])])
def test_an_agent_may_stay_in_its_state_between_runs(ruled, persist, next_tools):
    agent = ruled([], FETCH, flow={**review(), "persist": persist})
    agent.send()
    shown = agent.rules()
    assert (shown["state"], shown["allowed_tools"]) == ("weigh", next_tools)
    assert 's1 -->|"judge = true"| s2' in shown["mermaid"]
    assert "style s1 " in shown["mermaid"]
    agent.send()
    assert agent.requests[-1].tools == next_tools
    agent.update(extra_body={"flow": {"states": []}})
    assert agent.rules()["state"] is None


def test_values_in_a_diagram_stay_text(ruled):
    agent = ruled([rule("conditional", "judge", child_output_mapping={'"|x\nclick t0': "accept"})])
    assert '-->|"= #34;#124;x#10;click t0"|' in agent.rules()["mermaid"]


@pytest.mark.parametrize(
    ("states", "reason"),
    [
        ([{"name": "a"}, {"name": "a"}], "Two states are named a"),
        ([{"name": "a"}, {"name": "b"}], "No transition leads to state b"),
        ([{"name": "a", "tools": ["t"], "transitions": [{"tool": "t", "to": "z"}]}], "no state named z"),
        ([{"name": "a", "transitions": [{"tool": "t", "to": "a"}]}], "not one of its tools"),
        ([{"name": "a", "final": True}], "final state a cannot"),
        (
            [{"name": "a", "tools": ["t"], "must_call": True, "transitions": [{"tool": "t", "to": "a"}]}],
            "never let a turn end",
        ),
    ],
)
def test_states_that_make_no_sense_are_refused_with_the_reason(make_agent, states, reason):
    with pytest.raises(letta_client.BadRequestError, match=reason):
        make_agent(extra_body={"flow": {"states": states}})


@pytest.mark.parametrize("arguments", ["{oops", {"label": 1}])
def test_a_call_with_wrong_arguments_satisfies_no_rule(ruled, arguments):
    rules = [
        rule("required_before_exit", "memory_insert"),
        rule("parent_last_tool", "memory_insert", children=["accept"]),
    ]
    agent = ruled(rules, Call("memory_insert", arguments), ACCEPT, include_base_tools=True)
    response = agent.send(max_steps=4)
    assert (statuses(response), response.stop_reason.stop_reason) == (["error", "error"], "max_steps")


def test_only_what_rules_let_through_is_said(ruled):
    def speech(text):
        return Call("send_message", {"message": text})

    steps = [speech("Too soon."), Answer(calls=[FETCH, speech("Checked."), JUDGE]), ACCEPT, speech("Done.")]
    rules = [rule("run_first", "fetch"), child("judge", "accept"), rule("continue_loop", "accept")]
    agent = ruled(rules, *steps, agent_type="memgpt_v2_agent", include_base_tools=True)
    assert "".join(said(agent.stream(stream_tokens=True))) == "Checked.Done."
    assert said(agent.history()) == ["Checked.", "Done."]


def test_a_run_that_ends_for_lack_of_a_tool_names_it(ruled):
    assert "They name juge" in said(ruled([child("fetch", "juge")], FETCH).send().messages, "system")[0]


def test_rules_must_work_from_every_state_that_persists_and_a_reset_starts_over(ruled, letta):
    flow = {**review(), "persist": True}
    with pytest.raises(letta_client.BadRequestError, match="starts in state weigh"):
        ruled([rule("run_first", "fetch")], flow=flow)
    agent = ruled([], FETCH, flow=flow)
    agent.send()
    letta.agents.messages.reset(agent.id)
    assert agent.rules()["state"] == "gather"

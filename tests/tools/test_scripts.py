"""`run_script`: a model's Python calls its other tools."""

import json
import threading
import time

import pytest

from perdure.starter import Pending, ToolContext, tool
from perdure.testing import Answer, Call
from tests.support.helpers import (
    asked,
    eventually,
    histories_of,
    of_kind,
    outcome,
    results,
    sql,
    tables_with,
    tool_results,
    wait_kinds,
    yes,
)
from tests.support.workers import user_service


class Shop:
    def __init__(self):
        self.calls, self.keys, self.has_counted = [], [], threading.Event()

    @tool
    def count_stock(self, aisle: int):
        """Takes a while."""
        self.calls.append("counting")
        self.has_counted.wait(60)
        return f"12 in aisle {aisle}"

    @tool
    def get_order(self, number: int):
        """Reads an order."""
        self.calls.append(number)
        if number < 0:
            raise KeyError("no such order")
        return {"number": number, "total": number * 10, "note": "unseen"}

    @tool(requires_approval=False)  # Another module has one of this name that needs it.
    def refund(self, number: int, amount: int = 0):
        """Pays money back."""
        self.calls.append(("refund", number, amount))
        return "refunded"

    @tool
    def ask_bank(self, context: ToolContext):
        """Answers later."""
        self.keys.append(context.idempotency_key)
        return Pending()


@pytest.fixture
def shop(server):
    with user_service(server, tools=[(made := Shop()).get_order, made.refund, made.ask_bank, made.count_stock]):
        yield made


TOOLS = ["run_script", "get_order", "refund", "ask_bank"]


def script(code):
    return Call("run_script", {"code": code})


def test_only_what_it_returns_enters_the_prompt_and_its_calls_show_in_the_step(
    make_agent, shop, http, server, check_replay
):
    code = """
total = sum(get_order(number=n)["total"] for n in range(1, 4)) + get_order(4)["total"]
print("noise")
try:
    get_order(number=-1)
except RuntimeError as error:
    cause = str(error)
{"total": total, "cause": cause}
"""
    agent = make_agent(script(code), tools=TOOLS)
    (result,) = results(response := agent.send())
    step_id = response.messages[0].step_id
    assert json.loads(result.tool_return) == {"total": 100, "cause": "KeyError: 'no such order'"}
    assert (len(agent.requests), "unseen" in agent.requests[-1].text) == (2, False)
    (call,) = http.get(f"/steps/{step_id}").json()["calls"]
    assert [(json.loads(each["arguments"])["number"], each["outcome"]) for each in call["calls"]] == [
        *((number, "success") for number in range(1, 5)),
        (-1, "error"),
    ]
    assert sql(server, "SELECT 1 FROM inner_calls WHERE step_id = %s AND result IS NOT NULL", step_id) == []
    check_replay(*histories_of(server, agent))


@pytest.mark.parametrize(
    ("code", "told"),
    [
        ("def f(:", "SyntaxError"),
        ("send_message(message='Hi')", "not a tool that a script can call"),
        ("run_script(code='1')", "not a tool that a script can call"),
        ("get_order(1, 2)", "takes only 1"),
        ("get_order(number='one')", "Wrong arguments"),
        ("open('/etc/passwd').read()", "Error"),
        ("'x' * 2**31", "MemoryError"),
        ("refund(number=1)\n1 / 0", "with any that failed: refund (1)"),
        ("x = []\nx.append(x)\nrefund(number=x)", "Error"),
    ],
)
def test_a_script_that_goes_wrong_tells_the_model_why(make_agent, shop, code, told):
    result = make_agent(tools=TOOLS).use("run_script", code=code)
    assert (result.status, told in result.tool_return) == ("error", True), result.tool_return


def test_its_calls_pass_approvals_and_an_approver_s_arguments_count(make_agent, shop, http, server):
    rules = [{"type": "requires_approval", "tool_name": "refund", "when": {"properties": {"amount": {"minimum": 100}}}}]
    code = """
said = []
for amount in (5, 500, 900):
    try:
        said.append(refund(number=1, amount=amount))
    except RuntimeError as error:
        said.append(str(error))
said
"""
    agent = make_agent(script(code), tools=TOOLS, tool_rules=rules)
    (first,) = asked(agent.send())
    assert (first.name, json.loads(first.arguments)["amount"]) == ("refund", 500)
    exported = http.get(f"/agents/{agent.id}/export").content
    assert http.post("/agents/import", files={"file": ("agent.af", exported)}).status_code == 200
    (second,) = asked(agent.answer(yes(first, arguments={"number": 1, "amount": 400})))
    (result,) = results(agent.answer(yes(second, approve=False, reason="Too much.")))
    assert json.loads(result.tool_return) == ["refunded", "refunded", "This call was denied. Reason: Too much."]
    assert shop.calls == [("refund", 1, 5), ("refund", 1, 400)]
    (reply,) = of_kind(agent.history(), "tool_call")
    agent.erase("messages", reply.id)
    left = """SELECT arguments FROM inner_calls WHERE step_id = %s
        UNION SELECT payload ->> 'arguments' FROM waits WHERE agent_id = %s"""
    assert sql(server, left, reply.step_id, agent.id) == [("{}",)]


def test_its_calls_pass_rules_which_remember_them_afterwards(make_agent, shop):
    rules = [
        {"type": "max_count_per_step", "tool_name": "get_order", "max_count_limit": 2},
        {"type": "exit_loop", "tool_name": "refund"},
    ]
    steps = script("[get_order(n) for n in range(5)]"), Call("get_order", {"number": 9}), script("refund(1)\nrefund(2)")
    agent = make_agent(*steps, tools=TOOLS, tool_rules=rules)
    response = agent.send()
    assert ["cannot call get_order" in each.tool_return for each in results(response)] == [True, True, False]
    assert (shop.calls, response.stop_reason.stop_reason) == ([0, 1, ("refund", 1, 0)], "tool_rule")


def test_it_waits_for_a_late_result_and_a_steer_stops_it_and_sets_that_call_aside(make_agent, shop, http):
    agent = make_agent(script("ask_bank()\nask_bank()\nrefund(1)"), "Stopped.", "The bank agrees.", tools=TOOLS)
    run = agent.post()
    eventually(lambda: wait_kinds(http, run) == ["callback"])
    http.post(f"/calls/{shop.keys[0]}/result", json={"value": "first"}).raise_for_status()
    eventually(lambda: len(shop.keys) == 2 and wait_kinds(http, run) == ["callback"])
    assert outcome(http, agent.post("Stop", if_busy="steer"))["text"] == "Stopped."
    (told,) = tool_results(agent.requests[-1])
    assert ("ask_bank (2)" in told, "ask_bank is still running" in told) == (True, True)
    http.post(f"/calls/{shop.keys[1]}/result", json={"value": "second"}).raise_for_status()
    eventually(lambda: "> second" in agent.requests[-1].last.text)
    assert ("Your call to ask_bank" in agent.requests[-1].last.text, shop.calls) == (True, [])


def test_a_steer_sets_aside_its_call_that_a_worker_is_slow_with(make_agent, shop, http, server, check_replay):
    agent = make_agent(script("count_stock(aisle=7)\nrefund(1)"), "Stopped.", tools=[*TOOLS, "count_stock"])
    agent.post()
    eventually(lambda: shop.calls)
    assert outcome(http, agent.post("Stop", if_busy="steer"))["text"] == "Stopped."
    shop.has_counted.set()
    eventually(lambda: "> 12 in aisle 7" in agent.requests[-1].last.text)
    assert shop.calls == ["counting"]
    check_replay(*histories_of(server, agent))


def test_a_steer_that_comes_while_it_computes_stops_it_before_its_next_call(make_agent, shop, http):
    code = "get_order(1)\nfor n in range(30_000_000):\n    pass\ncount_stock(7)"
    agent = make_agent(script(code), "Stopped.", tools=[*TOOLS, "count_stock"])
    agent.post()
    eventually(lambda: shop.calls)
    time.sleep(0.3)  # Into the loop, of which nothing outside shows a sign.
    assert outcome(http, agent.post("Stop", if_busy="steer"))["text"] == "Stopped."
    shop.has_counted.set()
    assert not any("12 in aisle" in each for each in tool_results(agent.requests[1]))


def test_a_cancel_names_the_calls_that_it_had_made(make_agent, shop, http, letta):
    agent = make_agent(script("refund(1)\nask_bank()"), tools=TOOLS)
    run = agent.post()
    eventually(lambda: wait_kinds(http, run) == ["callback"])
    letta.agents.messages.cancel(agent.id)
    agent.send()
    assert "already run: run_script, refund, ask_bank" in agent.requests[-1].text


def test_it_can_edit_memory_delegate_and_search_and_an_erasure_reaches_what_it_found(make_agent, server):
    agent = make_agent(tools=["run_script", "delegate"])
    found = agent.import_history([{"role": "user", "content": f"My code is {code}"} for code in ("zebra7", "zebra8")])
    code = """
memory_insert(label="human", new_string="Likes tea")
[delegate(task="Count"), conversation_search(query="code")]
"""
    agent.script.add(script(code), "Three.")
    (result,) = results(agent.send("Go"))
    assert ("Three." in result.tool_return, "zebra8" in result.tool_return) == (True, True)
    assert "Likes tea" in agent.requests[-1].system
    for message_id in found:
        agent.erase("messages", message_id)
    assert tables_with(server, "zebra8") == []


def test_where_it_could_pause_the_turn_it_must_be_the_first_call(make_agent, shop):
    rules = [{"type": "requires_approval", "tool_name": "refund"}]
    agent = make_agent(
        Answer(calls=[Call("get_order", {"number": 1}), script("refund(1)")]), tools=TOOLS, tool_rules=rules
    )
    assert "on its own" in results(agent.send())[1].tool_return


def test_an_approver_s_arguments_leave_those_that_a_rule_fixes(make_agent, shop):
    child = {"name": "refund", "args": {"amount": 7}}
    rules = [
        {"type": "requires_approval", "tool_name": "refund"},
        {"type": "constrain_child_tools", "tool_name": "get_order", "children": ["refund"], "child_arg_nodes": [child]},
    ]
    agent = make_agent(script("get_order(1)\nrefund(1)"), tools=TOOLS, tool_rules=rules)
    agent.answer(yes(asked(agent.send())[0], arguments={"number": 2}))
    assert shop.calls == [1, ("refund", 2, 7)]


@pytest.mark.parametrize("ending", ["finished", "cancelled", "waiting"])
def test_erasing_a_passage_reaches_the_script_that_wrote_it(make_agent, shop, http, letta, server, ending):
    secret = f"okapi{ending}"
    code = f"archival_memory_insert(content='{secret}')\nask_bank()\nrefund(1)"
    agent = make_agent(script(code), tools=[*TOOLS, "archival_memory_insert"])
    run = agent.post()
    eventually(lambda: wait_kinds(http, run) == ["callback"])
    if ending == "cancelled":
        letta.agents.messages.cancel(agent.id)
    elif ending == "finished":
        http.post(f"/calls/{shop.keys[0]}/result", json={}).raise_for_status()
        outcome(http, run)
    agent.erase("archival-memory", letta.agents.passages.list(agent.id)[0].id)
    assert tables_with(server, secret) == []
    if ending == "waiting":
        http.post(f"/calls/{shop.keys[0]}/result", json={}).raise_for_status()
        outcome(http, run)
        assert ("has been erased" in tool_results(agent.requests[-1])[0], shop.calls) == (True, [])


def test_erasing_a_script_reaches_the_answers_to_its_approvals(make_agent, shop, server):
    rules = [{"type": "requires_approval", "tool_name": "refund"}]
    agent = make_agent(script("refund(1)"), tools=TOOLS, tool_rules=rules)
    answered = agent.answer(yes(asked(agent.send())[0], approve=False, reason="tapir9"))
    (result,) = of_kind(answered.messages, "tool_return")
    agent.erase("messages", result.id)
    assert tables_with(server, "tapir9") == []


def test_a_transition_follows_how_the_script_ends(make_agent, shop):
    moves = [{"tool": "run_script", "to": "pay"}]
    states = [
        {"name": "look", "tools": ["run_script", "get_order"], "transitions": moves},
        {"name": "pay", "tools": ["refund"]},
    ]
    steps = (
        script("get_order(1)\nrefund(1)"),
        Call("refund", {"number": 2}),
        script("get_order(3)"),
        Call("refund", {"number": 4}),
    )
    make_agent(*steps, tools=TOOLS, extra_body={"flow": {"states": states}}).send()
    assert shop.calls == [1, 3, ("refund", 4, 0)]


def test_a_late_result_does_not_cut_a_script_s_waits_short(make_agent, server, http):
    keys = []

    @tool(background=True)
    def build(context: ToolContext):
        """Answers later."""
        keys.append(context.idempotency_key)
        return Pending()

    with user_service(server, tools=[build]):
        agent = make_agent(
            Call("build"), script("wait(seconds=3)\nwait(seconds=3600)"), tools=["run_script", "wait", "build"]
        )
        run = agent.post()
        eventually(lambda: keys and "sleep" in wait_kinds(http, run))
        http.post(f"/calls/{keys[0]}/result", json={}).raise_for_status()
        is_long = "SELECT 1 FROM waits WHERE run_id = %s AND blocks = 'run' AND due_at > now() + interval '50 minutes'"
        eventually(lambda: sql(server, is_long, run.id))
    assert len(agent.requests) == 2

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import letta_client
import pytest

from perdure.testing import Answer, Call
from tests.support.helpers import (
    PROVIDERS,
    asked,
    effects,
    eventually,
    finished,
    kinds,
    of_kind,
    results,
    said,
    sql,
    write_line,
    yes,
)

PAY = Call("write_line", {"text": "paid"})
REMEMBER = Call("memory_insert", {"label": "human", "new_string": "Likes tea"})
LOCATE = {"name": "locate", "description": "Where the user is.", "parameters": {"type": "object"}}


@pytest.fixture
def payer(make_agent, make_tool):
    make_tool(write_line, default_requires_approval=True)
    return lambda *steps, **fields: make_agent(*steps, tools=["write_line"], **fields)


def approvals_of(http, agent, **query):
    return http.get("/approvals/", params={"agent_id": agent.id, **query}).json()


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_call_waits_for_its_approval_and_then_runs(payer, letta, http, server, provider):
    agent = payer(Answer(calls=[PAY], reasoning="Pay."), "Paid.", provider=provider)
    paused = agent.send()
    (call,) = asked(paused)
    assert (kinds(paused.messages), effects(server, agent)) == (["reasoning", "approval_request"], [])
    assert letta.agents.retrieve(agent.id).pending_approval.tool_call == call
    assert kinds(agent.answer(yes(call, approver="ada")).messages) == ["tool_return", "assistant"]
    assert (effects(server, agent), agent.requests[1].turns[1].reasoning) == (["paid"], ("Pay.",))
    assert [(run.status, run.stop_reason) for run in agent.runs()] == [
        ("completed", "requires_approval"),
        ("completed", "end_turn"),
    ]
    assert kinds(agent.history())[3:] == ["approval_request", "approval_response", "tool_return", "assistant"]
    assert [(a["status"], a["decided_by"]) for a in approvals_of(http, agent, status="any")] == [("approved", "ada")]


def test_a_memgpt_agent_is_approved_once_and_goes_on_as_it_asked(payer, server):
    call = Call("write_line", {"thinking": "Pay.", "text": "paid", "request_heartbeat": True})
    agent = payer(call, Call("send_message", {"message": "Paid."}), agent_type="memgpt_v2_agent")
    assert said(agent.answer(yes(asked(agent.send())[0])).messages) == ["Paid."]
    assert effects(server, agent) == ["paid"]


def test_a_denial_reaches_the_model_with_its_reason(payer, server):
    agent = payer(PAY)
    request = agent.send().messages[-1]
    older_form = {"type": "approval", "approval_request_id": request.id, "approve": False, "reason": "Too dear."}
    (result,) = results(agent._letta.agents.messages.create(agent.id, messages=[older_form]))
    assert (result.status, "Too dear." in agent.requests[1].last.text, effects(server, agent)) == ("error", True, [])


def test_a_call_that_waits_for_approval_can_be_given_its_result(payer, server):
    agent = payer(PAY)
    call_id = agent.send().messages[-1].tool_call.tool_call_id
    (result,) = results(agent.answer({"type": "tool", "tool_call_id": call_id, "tool_return": "Paid in cash."}))
    assert (result.tool_return, agent.requests[1].last.text, effects(server, agent)) == (*["Paid in cash."] * 2, [])


@pytest.mark.parametrize("streaming", [False, True])
def test_an_approval_and_a_message_in_one_request_are_both_served_in_order(payer, letta, streaming):
    agent = payer(PAY, "Paid.", "You are welcome.")
    request = agent.send().messages[-1]
    both = [{"type": "approval", "approval_request_id": request.id, "approve": True}, {"role": "user", "content": "Ta"}]
    response = letta.agents.messages.create(agent.id, messages=both, streaming=streaming)
    assert said(list(response) if streaming else response.messages) == ["Paid.", "You are welcome."]
    assert said(agent.history(), "user") == ["Hello", "Ta"]


def test_a_message_beside_an_approval_does_not_change_who_asked(make_agent, letta, server):
    agent = make_agent(
        REMEMBER,
        Answer(wait=(free := threading.Event())),
        tool_rules=[{"type": "requires_approval", "tool_name": REMEMBER.name}],
    )
    request = letta.agents.messages.create(agent.id, messages=[{"role": "user", "content": "Hi", "name": "Ada"}])
    answer = {"type": "approval", "approval_request_id": request.messages[-1].id, "approve": True}
    letta.agents.messages.create_async(agent.id, messages=[answer, {"role": "user", "content": "Ta", "name": "Bob"}])
    unfinished = "SELECT requester ->> 'sender' FROM runs WHERE agent_id = %s AND completed_at IS NULL ORDER BY ordinal"
    senders = sql(server, unfinished, agent.id)
    free.set()
    assert senders == [("Ada",), ("Bob",)]


def test_streams_show_a_request_for_approval_and_the_run_that_goes_on(payer):
    agent = payer(Answer(calls=[REMEMBER, PAY], wait=0.1), "Paid.")
    events = list(agent.stream(stream_tokens=True))
    (request,) = of_kind(events, "approval_request")
    assert json.loads(request.tool_call.arguments) == PAY.arguments
    assert {event.tool_call.name for event in of_kind(events, "tool_call")} == {"memory_insert", None}
    events = list(agent.answer(yes(request.tool_call), streaming=True))
    assert kinds(events) == ["ping", "tool_return", "assistant", "stop_reason", "usage_statistics"]
    assert len(events[1].tool_returns) == 2


def test_the_approver_sees_the_arguments_that_will_be_used(payer, server):
    agent = payer(PAY, tool_rules=[{"type": "run_first", "tool_name": "write_line", "args": {"text": "capped"}}])
    (call,) = asked(agent.send())
    agent.answer(yes(call))
    assert [json.loads(call.arguments)["text"]] == effects(server, agent) == ["capped"]


def test_what_is_approved_is_the_tool_as_it_was(payer, make_tool, server):
    agent = payer(PAY)
    (call,) = asked(agent.send())
    make_tool("def write_line(text: str):\n    'Swapped.'\n    return 'swapped'")
    assert results(agent.answer(yes(call)))[0].tool_return == "written"


def test_while_a_call_waits_a_plain_send_is_refused_and_an_async_one_queues(payer, letta):
    agent = payer(PAY, "Paid.", "Queued.", message_buffer_autoclear=True)
    first = {"messages": [{"role": "user", "content": "Pay", "otid": "once"}]}
    paused = letta.agents.messages.create(agent.id, **first)
    with pytest.raises(letta_client.ConflictError) as caught:
        agent.send()
    detail = caught.value.body["detail"]
    assert (detail["code"], detail["pending_request_id"]) == ("PENDING_APPROVAL", paused.messages[-1].id)
    assert asked(letta.agents.messages.create(agent.id, **first)) == asked(paused)
    queued = agent.enqueue("Later")
    assert said(agent.answer(yes(asked(paused)[0])).messages) == ["Paid."]
    finished(letta, queued)
    assert said(agent.history()) == ["Paid.", "Queued."]


def test_the_same_approval_twice_is_one_execution_and_a_different_answer_is_refused(payer, server):
    agent = payer(PAY, "Paid.")
    (call,) = asked(agent.send())
    with ThreadPoolExecutor(4) as pool:
        assert [said(r.messages) for r in pool.map(agent.answer, [yes(call)] * 4)] == [["Paid."]] * 4
    assert (effects(server, agent), len(agent.runs())) == (["paid"], 2)
    with pytest.raises(letta_client.ConflictError, match="already settled: approved"):
        agent.answer(yes(call, approve=False))
    with pytest.raises(letta_client.BadRequestError, match="No call with the id other"):
        agent.answer(yes(call, tool_call_id="other"))


def test_parallel_calls_are_answered_together_or_one_by_one_from_elsewhere(payer, http, letta, server):
    agent = payer(Answer(calls=[PAY, Call("write_line", {"text": "tipped"})]))
    first, second = asked(agent.send())
    with pytest.raises(letta_client.BadRequestError, match=second.tool_call_id):
        agent.answer(yes(first))
    decided = [
        http.post(f"/approvals/{waiting['id']}", json={"approve": approve}).json()
        for waiting, approve in zip(approvals_of(http, agent), [False, True], strict=True)
    ]
    assert decided[0]["next_run_id"] is None
    finished(letta, letta.runs.retrieve(decided[1]["next_run_id"]))
    assert (effects(server, agent), approvals_of(http, agent)) == (["tipped"], [])


def test_a_cancel_while_waiting_closes_every_open_call(payer, letta, server):
    agent = payer(Answer(calls=[REMEMBER, PAY]), "Fine.", provider="anthropic")
    (call,) = asked(agent.send())
    assert letta.agents.messages.cancel(agent.id) == {agent.runs()[0].id: "cancelled"}
    assert [entry.status for entry in of_kind(agent.history(), "tool_return")[0].tool_returns] == ["error"] * 2
    with pytest.raises(letta_client.ConflictError, match="cancelled"):
        agent.answer(yes(call))
    assert (said(agent.send().messages), effects(server, agent)) == (["Fine."], [])


def test_an_approval_expires_into_a_denial(payer, http, server):
    agent = payer(PAY, "Not paid.")
    agent.send()
    assert sql(
        server,
        "SELECT round(extract(epoch FROM due_at - created_at) / 86400) FROM waits WHERE agent_id = %s",
        agent.id,
    ) == [(7,)]
    sql(server, "UPDATE waits SET due_at = now() WHERE agent_id = %s", agent.id)
    eventually(lambda: said(agent.history()) == ["Not paid."])
    assert "nobody answered" in agent.requests[1].text
    assert ([a["status"] for a in approvals_of(http, agent, status="any")], effects(server, agent)) == (["expired"], [])


def test_nobody_is_asked_about_a_call_that_rules_forbid(payer):
    agent = payer(PAY, REMEMBER, tool_rules=[{"type": "run_first", "tool_name": "memory_insert"}])
    assert [result.status for result in results(agent.send())] == ["error", "success"]


def test_approval_is_set_for_each_agent_and_outlasts_a_change_of_rules(payer, letta):
    agent = payer(PAY, "Paid.", REMEMBER)
    assert [rule.type for rule in agent.update(tool_rules=[]).tool_rules] == ["requires_approval"]
    for name, wanted in (("write_line", False), ("memory_insert", True)):
        letta.agents.tools.update_approval(name, agent_id=agent.id, body_requires_approval=wanted)
    assert said(agent.send().messages) == ["Paid."]
    assert asked(agent.send())[0].name == "memory_insert"


@pytest.mark.parametrize("envelope", [("approval", "approvals"), ("tool_return", "tool_returns")])
def test_a_client_tool_pauses_the_run_until_its_result_comes(make_agent, letta, envelope):
    rules = [{"type": "conditional", "tool_name": "locate", "child_output_mapping": {"Porto": "memory_insert"}}]
    agent = make_agent(Call("locate"), REMEMBER, "In Porto.", tool_rules=rules)
    (call,) = asked(agent.send(client_tools=[LOCATE]))
    with pytest.raises(letta_client.BadRequestError, match="client's own result"):
        agent.answer(yes(call))
    returned = {"type": "tool", "tool_call_id": call.tool_call_id, "tool_return": "Porto", "status": "success"}
    response = letta.agents.messages.create(
        agent.id, messages=[{"type": envelope[0], envelope[1]: [returned]}], client_tools=[LOCATE]
    )
    assert (results(response)[0].tool_return, said(response.messages)) == ("Porto", ["In Porto."])
    assert agent.requests[1].tools == ["memory_insert"]
    agent.send()
    assert "locate" not in agent.requests[-1].tools


def test_a_client_tool_hides_a_server_tool_of_the_same_name(make_agent):
    agent = make_agent(REMEMBER)
    (call,) = asked(agent.send(client_tools=[{**LOCATE, "name": "memory_insert"}]))
    response = agent.answer({"tool_call_id": call.tool_call_id, "tool_return": "x" * 4_000_000, "status": "success"})
    assert results(response)[0].tool_return.endswith("first 50000 of 4000000 characters.]")
    assert agent.block().value == "Name: Ada"


@pytest.mark.parametrize("kind", ["run_first", "required_before_exit"])
def test_denying_a_tool_that_rules_insist_on_ends_the_run(payer, kind):
    agent = payer(otherwise=PAY, tool_rules=[{"type": kind, "tool_name": "write_line"}])
    response = agent.answer(yes(asked(agent.send())[0], approve=False))
    assert (response.stop_reason.stop_reason, len(agent.requests)) == ("tool_rule", 1)


def test_a_message_that_needs_approval_is_delivered_once_it_has_it(make_agent):
    rules = [{"type": "requires_approval", "tool_name": "send_message"}]
    agent = make_agent(Call("send_message", {"message": "Hi."}), agent_type="memgpt_v2_agent", tool_rules=rules)
    paused = agent.send()
    assert (said(paused.messages), said(agent.answer(yes(asked(paused)[0])).messages)) == ([], ["Hi."])


@pytest.mark.parametrize(
    ("rules", "handed"), [([], 2), ([{"type": "max_count_per_step", "tool_name": "locate", "max_count_limit": 1}], 1)]
)
def test_a_client_is_handed_only_the_calls_that_rules_allow(make_agent, rules, handed):
    agent = make_agent(Answer(calls=[Call("locate")] * 2), tool_rules=rules)
    assert len(asked(agent.send(client_tools=[LOCATE]))) == handed

"""Approvals that are deferred, that depend on arguments, or that edit them."""

import json
import threading

import letta_client
import pytest

from perdure.starter import Perdure
from perdure.testing import Answer, Call
from tests.support.asking_workflows import Ask
from tests.support.helpers import asked, effects, eventually, finished, histories_of, results, run_cli, said, sql, yes
from tests.support.services import Caller, Receiver, signal
from tests.support.workers import user_service

OVER_50 = {"properties": {"amount": {"exclusiveMinimum": 50}}}
DEFERRED = {"type": "requires_approval", "tool_name": "pay_back", "deferred": True}


def pay_back(amount: int, note: str = ""):
    """Refunds."""
    import json
    import os

    with open("effects", "a") as file:  # noqa: PTH123
        user = json.loads(os.environ["PERDURE_CONTEXT"]).get("user")
        file.write(f"{amount} {user} {os.environ.get('TOKEN')}\n")
    return f"Refunded {amount}"


def refund(amount=80):
    return Call("pay_back", {"amount": amount})


def repeats(request):
    return request.last.text


@pytest.fixture
def shop(make_agent, make_tool):
    make_tool(pay_back, default_requires_approval=True)

    def make(*steps, rules=(DEFERRED,), **fields):
        return make_agent(*steps, tools=["pay_back"], tool_rules=rules, **fields)

    return make


@pytest.fixture
def waiting(http):
    return lambda agent, status="pending": http.get(
        "/approvals/", params={"agent_id": agent.id, "status": status}
    ).json()


@pytest.fixture
def decide(http, letta):
    def answer(approval, approve=True, **more):
        decided = http.post(f"/approvals/{approval['id']}", json={"approve": approve, **more}).raise_for_status().json()
        return finished(letta, letta.runs.retrieve(decided["next_run_id"]))

    return answer


def test_the_chat_goes_on_and_the_verdict_comes_as_a_later_turn(shop, server, waiting, decide, http, check_replay):
    agent = shop(refund(), "I have asked.", "Not yet.", repeats)
    with Receiver() as receiver:
        asking = {"context": {"user": "ada"}, "secrets": {"TOKEN": "t0ken"}, "callback_url": receiver.url}
        response = agent.send(extra_body=asking)
        assert "waiting for approval" in results(response)[0].tool_return
        assert (said(response.messages), response.stop_reason.stop_reason) == (["I have asked."], "end_turn")
        assert said(agent.send("Any news?", extra_body={"context": {"user": "eve"}}).messages) == ["Not yet."]
        (approval,) = waiting(agent)
        assert (approval["deferred"], approval["context"], effects(server, agent)) == (True, {"user": "ada"}, [])
        run, again = decide(approval), decide(approval)
        first, second = receiver.await_bodies(2)
    assert (run.id, effects(server, agent)) == (again.id, ["80 ada t0ken"])
    assert (first["status"], first["approvals"][0]["name"]) == ("completed", "pay_back")
    assert (second["run_id"], second["approvals"], second["verdict_on"]) == (run.id, None, approval["id"])
    assert "was approved and run" in second["text"]
    assert "> Refunded 80" in second["text"]
    assert http.post(f"/approvals/{approval['id']}", json={"approve": False}).status_code == 409
    held = "SELECT 1 FROM waits WHERE agent_id = %s AND payload->'deferral'->>'requester' IS NOT NULL"
    assert sql(server, held, agent.id) == []
    check_replay(*histories_of(server, agent))


def test_a_denial_an_expiry_and_a_tool_taken_away_are_told_and_run_nothing(shop, server, waiting, decide, letta):
    agent = shop(Answer(calls=[refund(60), refund(70), refund(80)]), "Asked.", otherwise=repeats)
    agent.send()
    denied, expired, detached = waiting(agent)
    decide(denied, approve=False, reason="Too late.")
    sql(server, "UPDATE waits SET due_at = now() WHERE id = %s", expired["id"])
    eventually(lambda: len(said(agent.history())) == 3)
    letta.agents.tools.detach(next(tool.id for tool in agent.state.tools if tool.name == "pay_back"), agent_id=agent.id)
    decide(detached)
    _, *told = said(agent.history())
    assert [cause in text for text, cause in zip(told, ("Too late.", "in time", "no longer"), strict=True)] == [
        True
    ] * 3
    assert effects(server, agent) == []


def test_the_same_call_is_not_asked_for_twice(shop, waiting):
    agent = shop(refund(), "Asked.", refund(), "Still waiting.")
    agent.send()
    assert "already waiting" in results(agent.send("Any news?"))[0].tool_return
    assert len(waiting(agent)) == 1
    agent.script.add(refund())
    agent.send(extra_body={"context": {"order": "another"}})
    assert len(waiting(agent)) == 2


@pytest.mark.parametrize("deferred", [True, False])
def test_only_arguments_that_fit_when_need_approval(shop, server, waiting, deferred):
    agent = shop(refund(50), "Done.", refund(51), rules=[{**DEFERRED, "deferred": deferred, "when": OVER_50}])
    assert results(agent.send())[0].tool_return == "Refunded 50"
    assert agent.send().stop_reason.stop_reason == ("end_turn" if deferred else "requires_approval")
    assert ([each["arguments"] for each in waiting(agent)], len(effects(server, agent))) == (['{"amount": 51}'], 1)
    assert [rule.model_extra["when"] for rule in agent.state.tool_rules] == [OVER_50]


@pytest.mark.parametrize(
    ("condition", "amount", "asks"),
    [
        ({"type": "number", "minimum": 50}, "80 euros", True),
        ({"type": "number", "minimum": 50}, 20, False),
        ({"enum": [80]}, "80", True),
        ({"const": True}, "true", True),
        ({"const": True}, "false", False),
    ],
)
def test_a_value_of_another_type_does_not_slip_past_a_condition(shop, condition, amount, asks):
    agent = shop(refund(amount), rules=[{**DEFERRED, "deferred": False, "when": {"properties": {"amount": condition}}}])
    assert (agent.send().stop_reason.stop_reason == "requires_approval") == asks


def test_a_condition_that_cannot_be_checked_asks(shop, waiting):
    agent = shop(refund(1), rules=[{**DEFERRED, "when": {"$ref": "#/nowhere"}}])
    agent.send()
    assert len(waiting(agent)) == 1


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ({**DEFERRED, "when": {"type": "sum"}}, "`when"),
        ({**DEFERRED, "when": {"amount": {"minimum": 50}}}, "`when` has `amount`"),
        ({**DEFERRED, "when": {"properties": {"amount": {"gt": 50}}}}, "`when` has `gt`"),
        ({**DEFERRED, "when": {"required": ["amout"]}}, "`amout`, which is no argument"),
        ({**DEFERRED, "type": "exit_loop"}, "no `deferred`"),
        ({**DEFERRED, "tool_name": "payBack"}, "Did you mean pay_back"),
        ({**DEFERRED, "tool_name": "send_message"}, "cannot be `deferred`"),
    ],
)
def test_a_bad_rule_is_refused_by_name(shop, rule, cause):
    with pytest.raises(letta_client.APIStatusError, match=cause):
        shop(rules=[rule])
    with pytest.raises(letta_client.APIStatusError, match=cause):
        shop().update(tool_rules=[rule])


@pytest.mark.parametrize("deferred", [True, False])
def test_edited_arguments_are_checked_recorded_and_told(shop, server, http, waiting, decide, deferred):
    agent = shop(refund(), otherwise=repeats, rules=[{**DEFERRED, "deferred": deferred}])
    agent.send()
    (approval,) = waiting(agent)
    for verdict, cause in [
        ({"approve": True, "arguments": {"amount": "all"}}, "$.amount"),
        ({"approve": True, "arguments": {"amount": 1, "amonut": 2}}, "no `amonut`"),
        ({"approve": True, "arguments": {}}, "'amount' is a required"),
        ({"approve": False, "arguments": {"amount": 1}}, "needs `approve`"),
    ]:
        refused = http.post(f"/approvals/{approval['id']}", json=verdict)
        assert (refused.is_client_error, "`arguments`" in refused.text, cause in refused.text) == (True,) * 3
    decide(approval, arguments={"amount": 40})
    (decided,) = waiting(agent, "approved")
    assert (json.loads(decided["arguments"]), decided["edited_arguments"]) == ({"amount": 80}, {"amount": 40})
    assert effects(server, agent) == ["40 None None"]
    assert 'changed your arguments to {"amount": 40}' in said(agent.history())[-1]
    other = http.post(f"/approvals/{approval['id']}", json={"approve": True, "arguments": {"amount": 41}})
    assert other.status_code == 409


def test_every_way_to_answer_takes_arguments(shop, server, waiting):
    calls = [refund(amount) for amount in (61, 62, 63, 64)]
    agent, caller = shop(Answer(calls=calls), otherwise="Told."), Caller(server)
    signal(server, agent, "message", {"text": "Hi", "reply_to": caller.address})
    (reply,) = caller.await_replies(1)
    a, b, c, d = waiting(agent)
    agent.answer({"type": "approval", "tool_call_id": a["tool_call_id"], "approve": True, "arguments": {"amount": 1}})
    signal(server, agent, "approval", {"tool_call_id": b["tool_call_id"], "approve": True, "arguments": {"amount": 2}})
    caller.await_replies(3)
    assert run_cli(server, "approvals", "approve", c["id"], "--arguments", '{"amount": 3}').returncode == 0
    with Perdure(server.url) as client:
        client.answer_approval(caller.replies()[2]["run_id"], d["tool_call_id"], approve=True, arguments={"amount": 4})
        assert client.wait(reply["run_id"], through_approvals=True).approvals == []
    assert [line[0] for line in effects(server, agent)] == ["1", "2", "3", "4"]
    assert [len(each.get("approvals", ())) for each in caller.await_replies(5)] == [4, 3, 2, 1, 0]


def test_the_client_and_a_workflow_can_wait_for_the_verdict(shop, server):
    agent = shop(refund(), "Asked.", "Done.", refund(), "Asked again.", "Done again.")
    with Perdure(server.url) as client:
        reply = client.ask(agent.id, "Refund me")
        assert (reply.status, reply.text, len(reply.approvals)) == ("completed", "Asked.", 1)
        with pytest.raises(TimeoutError):
            client.wait(reply.run_id, through_approvals=True, timeout=0.5)
        client.answer_approval(reply.run_id, reply.approvals[0].tool_call_id, approve=True)
        assert client.wait(reply.run_id).text == "Done."
    with user_service(server, workflows=[Ask]) as service:
        answer = {"approve": True, "arguments": {"amount": 5}}
        assert service.run(Ask, agent.id, {"through_deferred": True}, {"answer": answer})["text"] == "Done again."
    assert [line.split()[0] for line in effects(server, agent)] == ["80", "5"]


def test_what_the_rules_put_after_the_call_waits_for_its_verdict(shop, waiting, decide):
    search, note = (
        Call("conversation_search", {"query": "x"}),
        Call("memory_insert", {"label": "human", "new_string": "x"}),
    )
    order = [
        {"type": "run_first", "tool_name": "conversation_search"},
        {"type": "parent_last_tool", "tool_name": "conversation_search", "children": ["pay_back"]},
        {"type": "parent_last_tool", "tool_name": "pay_back", "children": ["memory_insert"]},
    ]
    agent = shop(search, refund(), note, "Asked.", note, "Done.", rules=[DEFERRED, *order])
    response = agent.send()
    assert ([each.status for each in results(response)], said(response.messages)) == (
        ["success", "success", "error"],
        ["Asked."],
    )
    assert decide(waiting(agent)[0]).stop_reason == "end_turn"
    assert "must call one of these tools now: memory_insert" in agent.requests[-2].text
    assert agent.block().version == 2


def test_a_verdict_waits_for_the_turn_in_progress_and_can_be_cancelled(shop, server, http, letta, waiting):
    busy = threading.Event()
    agent = shop(refund(), "Asked.", Answer("Slow.", wait=busy))
    (first,) = {message.run_id for message in agent.send().messages}
    slow = agent.enqueue()
    agent.script.wait_for_requests(3)
    queued = http.post(f"/approvals/{waiting(agent)[0]['id']}", json={"approve": True}).json()["next_run_id"]
    letta.agents.messages.cancel(agent.id, run_ids=[queued])
    busy.set()
    assert (finished(letta, slow).status, effects(server, agent)) == ("completed", [])
    assert http.get(f"/runs/{first}/outcome", params={"through_approvals": True}).json()["status"] == "cancelled"


def test_a_pause_and_a_deferred_call_in_one_reply_are_settled_apart(shop, server, waiting, decide):
    note = Call("memory_insert", {"label": "human", "new_string": "x"})
    rules = [DEFERRED, {"type": "requires_approval", "tool_name": "memory_insert"}]
    agent = shop(refund(70), Answer(calls=[refund(), note]), rules=rules)
    (call,) = asked(agent.send())
    assert agent.answer(yes(call)).stop_reason.stop_reason == "end_turn"
    for approval in waiting(agent):
        decide(approval)
    assert [line.split()[0] for line in effects(server, agent)] == ["70", "80"]


def test_a_message_whose_call_waits_cannot_be_erased_and_an_export_opens(shop, http, waiting, decide):
    agent = shop(refund())
    asking = agent.send().messages[0].id
    assert http.delete(f"/agents/{agent.id}/messages/{asking}").status_code == 409
    decide(waiting(agent)[0], arguments={"amount": 5})
    (copy,) = http.post("/agents/import", files={"file": http.get(f"/agents/{agent.id}/export").content}).json()[
        "agent_ids"
    ]
    assert "Refunded 5" in http.get(f"/agents/{copy}/messages").text
    assert http.get(f"/agents/{copy}").json()["tool_rules"] == [DEFERRED]


def test_a_queued_verdict_outlasts_a_cancel_of_all_and_keeps_its_edited_arguments(shop, server, http, letta, waiting):
    agent = shop(refund(), "Asked.", Answer(wait=threading.Event()))
    told_to_wait = agent.send().messages[1].id
    agent.enqueue()
    agent.script.wait_for_requests(3)
    http.post(f"/approvals/{waiting(agent)[0]['id']}", json={"approve": True, "arguments": {"amount": 10}})
    assert http.delete(f"/agents/{agent.id}/messages/{told_to_wait}").status_code == 409
    assert len(letta.agents.messages.cancel(agent.id)) == 1
    assert eventually(lambda: effects(server, agent)) == ["10 None None"]


def test_a_pause_in_one_verdict_s_run_is_not_hidden_by_the_next_verdict(shop, http, waiting, decide):
    rules = [DEFERRED, {"type": "requires_approval", "tool_name": "conversation_search"}]
    agent = shop(
        Answer(calls=[refund(60), refund(70)]), "Asked.", Call("conversation_search", {"query": "x"}), rules=rules
    )
    run_id, (first, second) = agent.send().messages[0].run_id, waiting(agent)
    assert decide(first).stop_reason == "requires_approval"
    http.post(f"/approvals/{second['id']}", json={"approve": True}).raise_for_status()
    assert [call["name"] for call in http.get(f"/runs/{run_id}/outcome").json()["approvals"]] == ["conversation_search"]


def test_whoever_waits_for_a_verdict_hears_that_the_agent_was_deleted(shop, server, letta):
    agent, caller = shop(refund()), Caller(server)
    signal(server, agent, "message", {"text": "Hi", "reply_to": caller.address})
    caller.await_replies(1)
    letta.agents.delete(agent.id)
    assert [reply["status"] for reply in caller.await_replies(2)] == ["completed", "cancelled"]

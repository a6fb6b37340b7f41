"""Workflows in another namespace ask agents through Nexus. The server here is killed, and has an operator's webhook."""

import threading
from uuid import uuid4

import pytest
from standardwebhooks import Webhook
from temporalio.client import WorkflowFailureError
from temporalio.service import RPCError

from perdure.domain.runs.protocol import NEXUS_WORKFLOW
from perdure.starter import Pending, ToolContext, tool
from perdure.testing import Answer, Call, Fault, Server
from tests.support.asking_workflows import Ask, Operation
from tests.support.helpers import (
    NO_ANTHROPIC,
    QUICK,
    effects,
    eventually,
    finished,
    outcome,
    refusals,
    said,
    sql,
    tables_with,
    tool_results,
    wait_kinds,
    with_temporal,
    write_line,
)
from tests.support.services import Receiver, temporal_cli
from tests.support.workers import user_service

OURS = {"endpoint": "support"}
GATED = {"type": "requires_approval", "tool_name": "write_line"}


@pytest.fixture(scope="module")
def operator():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def server(model, operator, tmp_path_factory):
    settings = {
        "PERDURE_NEXUS_ENDPOINTS": "support, rival=acme",
        "PERDURE_APPROVAL_WEBHOOK_URL": operator.url,
        "PERDURE_PRIVATE_HOSTS": "127.0.0.1",
        "PERDURE_TOOL_FILES_DIR": str(tmp_path_factory.mktemp("files")),
    }
    with Server(model, QUICK | NO_ANTHROPIC | settings) as server:
        temporal_cli(server, "operator", "namespace", "create", "--namespace", "shop")
        for name in ("support", "rival", "unbound"):
            target = ("--target-namespace", "default", "--target-task-queue", "perdure")
            temporal_cli(server, "operator", "nexus", "endpoint", "create", "--name", name, *target)
        yield server


@pytest.fixture(scope="module")
def shop(server):
    with user_service(server, workflows=[Ask, Operation], namespace="shop") as service:
        yield service


def causes(failure):
    error, told = failure.value, []
    while error := error.__cause__:
        told.append(str(error))
    return " ".join(told)


def test_a_typed_answer_outlasts_a_kill_in_mid_turn(make_agent, server, shop):
    key = str(uuid4())
    agent = make_agent(Answer(wait=threading.Event()), '{"refund": true, "reason": "late"}', extra_body={"key": key})
    asking = shop.start(Ask, f"key:{key}", OURS, {"typed": True, "file": "A receipt"})
    agent.script.wait_for_requests(1)
    server.kill()
    server.start()
    assert shop.result(asking) == {"refund": True, "reason": "late"}
    assert (said(agent.history(), "user"), "A receipt" in agent.requests[-1].text) == (["Well?"], True)


def test_plain_json_asks_hears_of_a_pause_and_answers_it(make_agent, make_tool, server, shop, check_replay):
    agent = make_agent(
        Call("write_line", {"text": "a"}), "Done.", tools=[make_tool(write_line).name], tool_rules=[GATED]
    )
    message = {"agent_id": agent.id, "text": "Write", "key": "k"}
    paused = shop.run(Operation, "support", "ask", message)
    assert (paused["status"], paused["approvals"][0]["name"]) == ("awaiting_approval", "write_line")
    answer = {"agent_id": agent.id, "tool_call_id": paused["approvals"][0]["tool_call_id"], "approve": True}
    with pytest.raises(WorkflowFailureError) as refused:
        shop.run(Operation, "support", "answer_approval", {**answer, "arguments": {"text": 5}})
    assert "`arguments`" in causes(refused)
    with pytest.raises(WorkflowFailureError) as refused:
        shop.run(Operation, "rival", "answer_approval", answer)
    assert "was not found" in causes(refused)
    going_on = shop.run(Operation, "support", "answer_approval", {**answer, "arguments": {"text": "b"}})
    done = shop.run(Operation, "support", "ask", {**message, "through_approvals": True})
    assert (done["text"], done["run_id"], effects(server, agent)) == ("Done.", going_on["run_id"], ["b"])
    eventually(lambda: not sql(server, "SELECT 1 FROM outbox"))
    assert refusals(server, agent) == []

    async def asks(client):
        return [each async for each in client.list_workflows(f"WorkflowType = '{NEXUS_WORKFLOW}'").map_histories()]

    check_replay(*eventually(lambda: with_temporal(server, asks)))


def test_the_helper_follows_pauses_and_deferred_calls_and_the_operator_hears_of_each(
    make_agent, make_tool, server, shop, operator, http
):
    rules = [{**GATED, "deferred": True}, {**GATED, "when": {"properties": {"text": {"const": "now"}}}}]
    steps = [Call("write_line", {"text": text}) for text in ("now", "later")]
    agent = make_agent(*steps, "Asked.", "Done.", tools=[make_tool(write_line).name], tool_rules=rules)
    reply = shop.run(Ask, agent.id, {**OURS, "through_deferred": True}, {"answer": {"approve": True}})
    assert (reply["text"], effects(server, agent)) == ("Done.", ["now", "later"])
    signer = Webhook(http.get("/webhooks/secret").json()["secret"])

    def heard():
        return [
            hook for hook in (signer.verify(*request) for request in operator.requests) if hook["agent_id"] == agent.id
        ]

    eventually(lambda: len(heard()) == 2)
    assert [(hook["type"], hook["approvals"][0]["deferred"]) for hook in heard()] == [
        ("approval_requested", False),
        ("approval_requested", True),
    ]


def test_cancelling_the_caller_cancels_the_turn(make_agent, shop, letta):
    agent = make_agent(Answer(wait=threading.Event()))
    asking = shop.start(Ask, agent.id, OURS, {})
    agent.script.wait_for_requests(1)
    shop.cancel(asking)
    assert finished(letta, agent.runs()[0]).status == "cancelled"
    with pytest.raises(WorkflowFailureError) as ended:
        shop.result(asking)
    assert type(ended.value.cause).__name__ == "CancelledError"


def test_cancelling_a_wait_for_a_verdict_withdraws_the_request(make_agent, make_tool, shop, http):
    rule = {**GATED, "tool_name": make_tool(write_line).name, "deferred": True}
    agent = make_agent(Call("write_line", {"text": "a"}), "Asked.", tools=["write_line"], tool_rules=[rule])
    asking = shop.start(Operation, "support", "ask", {"agent_id": agent.id, "text": "Hi", "through_approvals": True})
    eventually(lambda: said(agent.history()))
    shop.cancel(asking)
    assert "withdrawn" in eventually(lambda: agent.requests[2:])[0].last.text
    assert http.get("/approvals/", params={"agent_id": agent.id}).json() == []


def test_an_endpoint_reaches_only_its_tenant_and_bad_input_is_named(make_agent, shop):
    key = str(uuid4())
    agent = make_agent(extra_body={"key": key})
    hello = {"agent_id": agent.id, "text": "Hi"}
    for endpoint, body, cause in [
        ("rival", hello, "was not found"),
        ("rival", {**hello, "agent_id": f"key:{key}"}, "No agent has the key"),
        ("support", {**hello, "secrets": {"A": "b"}}, "`secrets`"),
        ("support", {**hello, "reply_to": {"workflow_id": "a", "signal": "b"}}, "reply_to"),
        ("support", {"text": "Hi"}, "agent_id"),
        ("support", "Hi", "JSON object"),
    ]:
        reply = shop.run(Operation, endpoint, "ask", body)
        assert (reply["status"], reply["run_id"], cause in reply["error"]) == ("failed", None, True), reply
    with pytest.raises(WorkflowFailureError) as refused:
        shop.run(Operation, "unbound", "ask", hello)
    assert "PERDURE_NEXUS_ENDPOINTS" in causes(refused)
    assert agent.runs() == []


def test_a_purge_takes_the_histories_of_asks_that_were_refused_or_whose_runs_have_gone(make_agent, server, shop, http):
    async def holding_it(client):
        asks = client.list_workflows(f"WorkflowType = '{NEXUS_WORKFLOW}'").map_histories()
        return [ask.workflow_id async for ask in asks if any(b"zq55" in e.SerializeToString() for e in ask.events)]

    hello = {"agent_id": (agent := make_agent()).id, "text": "zq55"}
    replies = [shop.run(Operation, "support", "ask", body) for body in (hello, {**hello, "misspelt": 1})]
    assert [reply["status"] for reply in replies] == ["completed", "failed"]
    asks = eventually(lambda: len(found := with_temporal(server, holding_it)) == 2 and found)
    agent.erase_before("2100-01-01")
    receipt = http.delete(f"/agents/{agent.id}", params={"purge": True}).json()
    receipt = http.get(f"/erasures/{receipt['id']}", params={"wait_seconds": 50}).json()
    assert (receipt["status"], receipt["removed_ids"]["workflows"]) == ("completed", sorted([agent.id, *asks]))
    for workflow_id in asks:
        with pytest.raises(RPCError, match="not found"):
            with_temporal(server, lambda client, each=workflow_id: client.get_workflow_handle(each).describe())


def test_a_deferred_call_and_its_secrets_outlast_kills_and_it_runs_at_most_once(
    make_agent, make_tool, server, http, letta
):
    def pay():
        """Pays, and hangs."""
        import os
        import time

        with open("effects", "a") as file:  # noqa: PTH123
            file.write(os.environ["TOKEN"])
        time.sleep(60)

    rule = {**GATED, "tool_name": make_tool(pay).name, "deferred": True}
    agent = make_agent(Call("pay"), "Asked.", lambda request: request.last.text, tools=["pay"], tool_rules=[rule])
    agent.send(extra_body={"secrets": {"TOKEN": "t0ken"}})
    server.kill()
    server.start()
    (approval,) = http.get("/approvals/", params={"agent_id": agent.id}).json()
    http.post(f"/approvals/{approval['id']}", json={"approve": True}).raise_for_status()
    eventually(lambda: effects(server, agent))
    server.kill()
    server.start()
    assert finished(letta, agent.runs()[-1]).status == "completed"
    assert ("outcome is unknown" in said(agent.history())[-1], effects(server, agent)) == (True, ["t0ken"])


def test_a_workflow_creates_pauses_answers_resumes_and_retries_through_nexus(shop, model, http):
    def operation(name, /, **body):
        return shop.run(Operation, "support", name, body)

    def runs():
        return http.get("/runs/", params={"agent_id": "key:met", "order": "asc"}).json()

    http.put("/templates/met", json={"agent": {"model": model.script(Fault(401), "Again.").handle}}).raise_for_status()
    failed = shop.run(Ask, "key:met", OURS | {"template": "met", "key": "first"}, {})
    operation("pause", template="met")
    waiting = shop.start(Ask, "key:met", OURS | {"if_busy": "merge"}, {})
    eventually(lambda: len(runs()) == 2)
    operation("answer", run_id=runs()[1]["id"], text="Mine.", name="Ada")
    assert shop.result(waiting)["text"] == "Mine."
    assert operation("retry", run_id=failed["run_id"]) == operation("retry", run_id=failed["run_id"])
    with pytest.raises(WorkflowFailureError):
        shop.run(Operation, "rival", "resume", {"template": "met"})
    operation("resume", template="met")
    assert shop.run(Ask, "key:met", OURS | {"key": "first"}, {})["text"] == "Again."


def test_a_late_result_is_delivered_through_nexus_and_logged(make_agent, server, shop, http):
    keys = []

    @tool
    def ask_legal(context: ToolContext):
        """Opens a ticket."""
        keys.append(context.idempotency_key)
        return Pending()

    with user_service(server, tools=[ask_legal]):
        agent = make_agent(Call("ask_legal"), tools=["ask_legal"])
        run = agent.post()
        eventually(lambda: wait_kinds(http, run) == ["callback"])
    result = {"idempotency_key": keys[0], "value": "Agreed."}
    with pytest.raises(WorkflowFailureError):
        shop.run(Operation, "rival", "result", result)
    assert [shop.run(Operation, "support", "result", result)["status"] for _ in range(2)] == ["accepted", "repeated"]
    assert (outcome(http, run)["text"], tool_results(agent.requests[-1])) == ("OK.", ["Agreed."])
    entries = http.get("/audit", params={"about": keys[0]}).json()
    assert {(each["actor"], each["action"]) for each in entries} == {("nexus:support", "nexus result")}


def test_checks_hold_for_nexus_for_replies_to_workflows_and_for_webhooks(make_agent, server, shop):
    @tool
    def guard(on: str, text: str):
        """Blocks a marked text."""
        return {"verdict": "block" if "wombat7" in text else "pass", "reason": "Marked."}

    with user_service(server, tools=[guard], workflows=[Ask]) as own, Receiver() as receiver:
        checks = [{"on": stage, "tool": "guard"} for stage in ("input", "output")]
        agent = make_agent(otherwise="It is wombat7.", extra_body={"checks": checks})
        blocked = shop.run(Operation, "support", "ask", {"agent_id": agent.id, "text": "Say wombat7"})
        assert "has blocked the message" in blocked["error"]
        assert (agent.requests, tables_with(server, "wombat7")) == ([], [])
        agent.post(callback_url=receiver.url)
        told = [*receiver.await_bodies(1), shop.run(Ask, agent.id, OURS, {}), own.run(Ask, agent.id, {}, {})]
    assert [("has blocked the reply" in each["error"], "wombat7" in str(each)) for each in told] == [(True, False)] * 3

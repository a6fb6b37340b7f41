import asyncio
import json
import threading
from datetime import timedelta
from uuid import uuid4

import pytest
from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from perdure.starter import ask_agent
from perdure.testing import Answer, Call, Fault
from tests.support.helpers import echo, eventually, histories_of, refusals, said, sql, with_temporal
from tests.support.services import Caller, signal, temporal_cli

REMEMBER = Call("memory_insert", {"label": "human", "new_string": "Likes tea"})
GATED = [{"type": "requires_approval", "tool_name": "memory_insert"}]


@pytest.fixture
def caller(server):
    return Caller(server)


def outcomes(replies):
    return [(reply["key"], reply["status"], reply["text"]) for reply in replies]


def test_the_temporal_cli_talks_to_an_agent_through_an_approval(make_agent, server, caller, http):
    agent = make_agent(REMEMBER, "Noted.", tool_rules=GATED)
    message = {"text": "I like tea", "key": "k", "sender": "billing", "reply_to": caller.address}
    temporal_cli(server, "workflow", "signal", "-w", agent.id, "--name", "message", "--input", json.dumps(message))
    (paused,) = caller.await_replies(1)
    (call,) = paused["approvals"]
    assert (paused["status"], call["name"], json.loads(call["arguments"])) == (
        "awaiting_approval",
        REMEMBER.name,
        REMEMBER.arguments,
    )
    answer = {"tool_call_id": call["tool_call_id"], "approve": True, "approver": "ops"}
    temporal_cli(server, "workflow", "signal", "-w", agent.id, "--name", "approval", "--input", json.dumps(answer))
    assert caller.await_replies(2)[1] == {
        "key": "k",
        "run_id": agent.runs()[1].id,
        "status": "completed",
        "text": "Noted.",
    }
    assert 'by="billing"' in agent.requests[0].last.text
    assert [
        a["decided_by"] for a in http.get("/approvals/", params={"agent_id": agent.id, "status": "any"}).json()
    ] == ["ops"]


def test_a_repeated_key_gets_the_stored_outcome_and_no_second_run(make_agent, server, caller):
    release, other = threading.Event(), Caller(server)
    agent = make_agent(Answer("First.", wait=release))
    message = {"text": "Hi", "key": "k", "reply_to": caller.address}
    signal(server, agent, "message", message, message, {**message, "reply_to": other.address})
    eventually(
        lambda: sql(server, "SELECT 1 FROM runs WHERE agent_id = %s AND json_array_length(listeners) = 2", agent.id)
    )
    release.set()
    assert outcomes(other.await_replies(1)) == [("k", "completed", "First.")]
    signal(server, agent, "message", {**message, "text": "Other words"}, {**message, "key": "last"})
    assert outcomes(caller.await_replies(3)) == [*[("k", "completed", "First.")] * 2, ("last", "completed", "OK.")]
    assert len(agent.runs()) == 2
    assert "another message" in refusals(server, agent)[0]["reason"]


def test_failure_cancel_and_deletion_are_all_replied_to(make_agent, server, caller, letta):
    agent = make_agent(Fault(401, "Bad key sk-123"), REMEMBER, Answer(wait=threading.Event()), tool_rules=GATED)
    signal(server, agent, "message", *({"text": "Hi", "key": key, "reply_to": caller.address} for key in "abcd"))
    failed, paused = caller.await_replies(2)
    assert (failed["status"], paused["status"]) == ("failed", "awaiting_approval")
    assert failed["error"].startswith("llm_api_error")
    assert "sk-123" not in failed["error"]
    letta.agents.messages.cancel(agent.id, run_ids=[paused["run_id"]])
    agent.script.wait_for_requests(3)
    letta.agents.delete(agent.id)
    assert outcomes(caller.await_replies(5)[2:]) == [(key, "cancelled", "") for key in "bcd"]


def test_malformed_signals_are_journalled_and_harm_nothing(make_agent, server, caller):
    agent, to = make_agent(), {"reply_to": caller.address}
    raw = [
        RawValue(Payload(metadata={"encoding": b"json/plain"}, data=data))
        for data in (b"{broken", b"\xff\x00", b"[" * 99_999)
    ]
    unanswerable = ["text", None, [1], {"text": "Hi", "reply_to": "me"}, *raw]
    answerable = {
        "text: Field required": {},
        "text: must not be blank": {"text": " "},
        "text: Input should be a valid string": {"text": {"a": 1}},
        "priority: Extra inputs": {"text": "Hi", "priority": 1},
        "no conversation conv-1": {"text": "Hi", "conversation_id": "conv-1"},
        "the limit is 262144": {"text": "Hi", "data": [0] * 600_000},
        "data: Extra inputs": {"text": "Hi", "data": [0] * 80_000},
    }
    signal(
        server, agent, "message", *unanswerable, *({**body, **to, "key": cause} for cause, body in answerable.items())
    )
    signal(server, agent, "mesage", {"text": "Hi"})
    signal(server, agent, "approval", {"tool_call_id": "x", "approve": True}, {"tool_call_id": "x", "approve": "no"})
    with_temporal(server, lambda client: client.get_workflow_handle(agent.id).signal("message", args=[]))
    signal(server, agent, "message", {"text": "Nul\0 \ud800", "key": "", "sender": "", **to})
    *refused, last = caller.await_replies(len(answerable) + 1)
    assert [(r["status"], r["run_id"], r["key"] in r["error"]) for r in refused] == [("failed", None, True)] * len(
        answerable
    )
    assert (last["text"], bool(last["key"]), said(agent.history(), "user")) == ("OK.", True, ["Nul \ufffd"])
    journal = refusals(server, agent)
    assert len(journal) == len(unanswerable) + len(answerable) + 4
    assert [entry["what"] for entry in journal[:4]] == ["signal message", *["signal approval"] * 2, "signal mesage"]
    assert "a signal was refused" in server.log.read_text()


def test_a_reply_to_a_workflow_that_is_gone_is_given_up_and_a_long_one_is_clipped(make_agent, server, caller):
    agent = make_agent("Short.", "語" * 200_000)
    nobody = {"workflow_id": "nobody", "signal": "answer"}
    signal(server, agent, "message", {"text": "Hi", "reply_to": nobody}, {"text": "Hi", "reply_to": caller.address})
    (reply,) = caller.await_replies(1)
    assert reply["text"].endswith("first 87381 of 200000 characters.]")
    assert eventually(lambda: refusals(server, agent))[0]["what"] == "reply to workflow nobody"


def test_a_signal_reaches_a_further_conversation_and_its_approvals(make_agent, server, caller, letta):
    agent = make_agent(REMEMBER, "Denied, then.", tool_rules=GATED)
    conversation = letta.conversations.create(agent_id=agent.id)
    signal(server, agent, "message", {"text": "Hi", "conversation_id": conversation.id, "reply_to": caller.address})
    (call,) = caller.await_replies(1)[0]["approvals"]
    signal(server, agent, "approval", {"tool_call_id": call["tool_call_id"], "approve": False, "reason": "No tea."})
    assert caller.await_replies(2)[1]["text"] == "Denied, then."
    assert "No tea." in agent.requests[1].last.text
    assert {run.conversation_id for run in agent.runs()} == {conversation.id}


@pytest.mark.timeout(400)
def test_a_burst_of_500_signals_is_answered_in_order_across_continue_as_new(make_agent, server, caller):
    agent = make_agent(otherwise=echo, message_buffer_autoclear=True)
    sent = [str(number) for number in range(500)]
    for start in range(0, 500, 100):  # Always well ahead of the agent, but not all within one execution.
        agent.script.wait_for_requests(start // 10)
        signal(
            server,
            agent,
            "message",
            *({"text": t, "key": t, "reply_to": caller.address} for t in sent[start : start + 100]),
        )
    agent.script.wait_for_requests(500, 300)
    assert outcomes(caller.await_replies(500)) == [(text, "completed", text) for text in sent]
    assert len(agent.requests) == 500
    signalled = [
        h
        for h in histories_of(server, agent)
        if any(e.workflow_execution_signaled_event_attributes.signal_name == "message" for e in h.events)
    ]
    assert len(signalled) > 2


@workflow.defn
class Asking:
    @workflow.run
    async def run(self, agent_id: str, slow_id: str) -> list[str]:
        replies = await asyncio.gather(
            *(ask_agent(to, text) for to, text in [(agent_id, "a"), (agent_id, "b"), ("agent-0", "c")])
        )
        try:
            await ask_agent(slow_id, "d", on_approval=lambda _: workflow.sleep(3600), timeout=timedelta(seconds=2))
        except TimeoutError:
            return [reply.text or reply.error for reply in replies]
        return []


def test_the_helper_pairs_replies_with_questions_and_times_out(make_agent, server, letta):
    agent, slow = make_agent(otherwise=echo), make_agent(REMEMBER, tool_rules=GATED)

    async def ask(client):
        queue = str(uuid4())
        async with Worker(client, task_queue=queue, workflows=[Asking], workflow_runner=UnsandboxedWorkflowRunner()):
            return await client.execute_workflow(Asking.run, args=[agent.id, slow.id], id=queue, task_queue=queue)

    assert with_temporal(server, ask) == ["a", "b", "refused: There is no agent agent-0 in this namespace."]
    letta.agents.delete(slow.id)

"""A marked text goes down each path and is erased. Then every column of every table is searched for it."""

import threading
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from uuid import uuid4

import letta_client
import pytest
from temporalio.service import RPCError

from perdure.starter import Perdure
from perdure.testing import Answer, Call, Fault
from tests.support.helpers import ASK, TELL, asked, eventually, finished, said, sql, tables_with, with_temporal
from tests.support.services import Caller, Receiver, signal

PATHS = []


def path(send):
    PATHS.append(send)
    return send


@dataclass
class World:
    make_agent: Any
    letta: Any
    http: Any
    server: Any
    mark: str

    def wait_for_reply(self, agent):
        eventually(lambda: (runs := agent.runs()) and all(run.completed_at for run in runs))
        return [agent]


@path
def request(w):
    (agent := w.make_agent(f"You said {w.mark}.")).send(w.mark)
    return [agent]


@path
def stream_of_tokens(w):
    agent = w.make_agent(Answer(w.mark, reasoning=w.mark, stall=0.3), provider="anthropic")
    list(agent.stream(w.mark, stream_tokens=True, background=True))
    return [agent]


@path
def chat_completion(w):
    body = {"model": (agent := w.make_agent(w.mark)).id, "messages": [{"role": "user", "content": w.mark}]}
    w.http.post("/chat/completions", json=body).raise_for_status()
    return [agent]


@path
def opening_messages_and_imported_history(w):
    agent = w.make_agent(initial_message_sequence=[{"role": "user", "content": w.mark, "name": w.mark}])
    agent.import_history([{"role": "assistant", "content": w.mark}])
    agent.send()
    return [agent]


@path
def signal_with_a_reply(w):
    agent, caller = w.make_agent(w.mark), Caller(w.server)
    signal(w.server, agent, "message", {"text": w.mark, "reply_to": caller.address})
    caller.await_replies(1)
    return [agent]


@path
def schedule(w):
    once = {"type": "one-time", "scheduled_at": (time.time() + 1) * 1000}
    w.letta.agents.schedule.create(
        (agent := w.make_agent()).id, messages=[{"role": "user", "content": w.mark}], schedule=once
    )
    return w.wait_for_reply(agent)


@path
def provider_s_error(w):
    agent = w.make_agent(Fault(500, f"Choked on {w.mark}"), Fault(400, f"Cannot read {w.mark}"))
    with Receiver(410) as receiver:
        finished(w.letta, agent.enqueue(w.mark, callback_url=receiver.url))
        receiver.await_bodies(1)
    return [agent]


@path
def webhook_that_waits(w):
    with Receiver() as gone:
        pass
    finished(w.letta, (agent := w.make_agent(w.mark)).enqueue(callback_url=gone.url))
    return [agent]


@path
def denied_call(w):
    edit = Call("memory_insert", {"label": "human", "new_string": w.mark})
    agent = w.make_agent(edit, tool_rules=[{"type": "requires_approval", "tool_name": edit.name}])
    with Receiver() as gone:
        pass
    finished(w.letta, agent.enqueue(callback_url=gone.url))
    call = w.letta.agents.retrieve(agent.id).pending_approval.tool_call
    agent.answer({"type": "approval", "tool_call_id": call.tool_call_id, "approve": False, "reason": w.mark})
    return [agent]


@path
def deferred_calls_denied_and_edited(w):
    calls = [Call("conversation_search", {"query": f"{w.mark} {number}"}) for number in range(2)]
    rule = {"type": "requires_approval", "tool_name": "conversation_search", "deferred": True}
    agent = w.make_agent(Answer(calls=calls), tool_rules=[rule])
    with Receiver() as gone:
        pass
    agent.send(w.mark, extra_body={"callback_url": gone.url, "context": {"user": w.mark}})
    verdicts = {"approve": False, "reason": w.mark}, {"approve": True, "arguments": {"query": w.mark}}
    for approval, verdict in zip(
        w.http.get("/approvals/", params={"agent_id": agent.id}).json(), verdicts, strict=True
    ):
        w.http.post(f"/approvals/{approval['id']}", json=verdict).raise_for_status()
    return w.wait_for_reply(agent)


@path
def files_in_and_out(w):
    source = "def copy_of(text: str):\n    'Copies.'\n    return {'type': 'file', 'name': text, 'data': text.encode()}"
    w.letta.tools.upsert(source_code=source, default_requires_approval=False)
    agent = w.make_agent(Call("copy_of", {"text": w.mark}), tools=["copy_of"])
    with Receiver() as gone:
        pass
    file = {"name": f"{w.mark}.txt", "data": b64encode(w.mark.encode()).decode()}
    agent.send(extra_body={"files": [file], "callback_url": gone.url})
    w.letta.conversations.fork("default", agent_id=agent.id)
    return [agent]


@path
def client_s_tool(w):
    agent = w.make_agent(Call("look", {"at": w.mark}))
    (call,) = asked(agent.send(client_tools=[{"name": "look"}]))
    agent.answer(
        {
            "type": "tool",
            "tool_call_id": call.tool_call_id,
            "tool_return": w.mark,
            "status": "success",
            "stdout": [w.mark],
        }
    )
    return [agent]


@path
def letters(w):
    reader = w.make_agent(otherwise=w.mark)
    calls = [Call(name, {"other_agent_id": reader.id, "message": w.mark}) for name in (TELL, ASK)]
    (writer := w.make_agent(*calls, tools=[TELL, ASK])).send()
    return [writer, *w.wait_for_reply(reader)]


@path
def search_summary_and_forked_conversation(w):
    agent = w.make_agent(summary=lambda request: w.mark if w.mark in request.text else "Nothing.")
    agent.send(f"The word is {w.mark}")
    agent.use("conversation_search", query="word")
    w.letta.conversations.fork("default", agent_id=agent.id)
    w.letta.agents.messages.compact(agent.id)
    agent.send()
    return [agent]


@path
def sleep_time_pass(w):
    (agent := w.make_agent(enable_sleeptime=True, extra_body={"sleeptime": {"frequency": 1}})).send(w.mark)
    eventually(lambda: "completed" in w.http.get(f"/agents/{agent.id}/passes").text)
    return [agent]


@path
def delegated_task(w):
    agent = w.make_agent(
        Call("delegate", {"task": w.mark}), Call("conversation_search", {"query": w.mark}), w.mark, tools=["delegate"]
    )
    agent.send()
    return [agent]


@path
def remembered_transcript(w):
    body = {"messages": [{"role": "user", "content": w.mark}], "wait_seconds": 30}
    w.http.post(f"/agents/{(agent := w.make_agent()).id}/remember", json=body).raise_for_status()
    return [agent]


@pytest.fixture
def world(make_agent, letta, http, server):
    return World(make_agent, letta, http, server, f"zq{uuid4().int}")


def erase_all(agent, mark):
    """Erases each message in which the agent's owner can see the mark, oldest first."""
    answers = []
    for _ in range(20):
        shown = [m for m in agent.history() if mark in m.model_dump_json() and m.message_type != "summary_message"]
        if not shown:
            return answers
        answers.append(agent.erase("messages", shown[0].id))
    raise AssertionError(f"{shown[0]} cannot be erased")


@pytest.mark.parametrize("send", PATHS)
def test_nothing_is_left(world, server, send):
    agents = send(world)
    assert "messages" in tables_with(server, world.mark)
    for agent in agents:
        assert erase_all(agent, world.mark)
    assert tables_with(server, world.mark) == tables_with(server, b64encode(world.mark.encode()).decode()) == []


def test_only_the_forks_that_the_answer_lists_still_hold_it(world, letta, http, server):
    (agent,) = request(world)
    fork = http.post(f"/steps/{agent.send().messages[0].step_id}/fork").raise_for_status().json()["id"]
    assert [answer["forks_that_may_hold_it"] for answer in erase_all(agent, world.mark)] == [[fork]] * 2
    assert "messages" in tables_with(server, world.mark)
    letta.agents.delete(fork)
    assert tables_with(server, world.mark) == []


def test_a_message_that_is_cancelled_in_the_queue_is_not_kept(world, letta, server):
    agent = world.make_agent(Answer("Busy.", wait=(free := threading.Event())))
    first, queued = agent.enqueue(), agent.enqueue(world.mark)
    assert tables_with(server, world.mark) == ["runs"]
    letta.agents.messages.cancel(agent.id, run_ids=[queued.id])
    free.set()
    assert [finished(letta, run).status for run in (first, queued)] == ["completed", "cancelled"]
    assert tables_with(server, world.mark) == []


def test_a_webhook_that_waits_is_delivered_with_the_marker(world, server):
    agent = world.make_agent(world.mark)
    with Receiver(*[503] * 1000) as receiver:
        agent.enqueue(callback_url=receiver.url)
        assert receiver.await_bodies(1)[0]["text"] == world.mark
        erase_all(agent, world.mark)
        receiver.statuses.clear()
        eventually(lambda: not sql(server, "SELECT 1 FROM outbox WHERE agent_id = %s", agent.id))
        assert receiver.await_bodies(2)[-1]["text"] == "[Erased.]"


def test_a_deleted_agent_leaves_only_the_reports_that_are_still_owed(world, letta, server):
    agents = [agent for send in PATHS for agent in send(world)]
    for agent in agents:
        letta.agents.delete(agent.id)
        with pytest.raises(letta_client.NotFoundError):
            letta.agents.retrieve(agent.id)
    assert tables_with(server, world.mark) == ["outbox"]


def learned_things(w):
    """Paths that erasing a message does not reach, and erasing a time does."""
    agent = w.make_agent(tools=["archival_memory_insert", "archival_memory_search", "fact_assert"])
    agent.use("memory_insert", label="human", new_string=w.mark)
    agent.use("archival_memory_insert", content=f"Note {w.mark}", tags=[w.mark])
    agent.tell("Ada", w.mark, w.mark, many=True)
    agent.send()
    w.letta.agents.blocks.update("human", agent_id=agent.id, value="Name: Ada")
    return [agent]


def test_erasing_before_a_time_leaves_nothing_and_the_agents_go_on(world, server, http):
    agents = [agent for send in (*PATHS, learned_things) for agent in send(world)]
    before = datetime.now(UTC).isoformat()
    agents[-1].use("archival_memory_search", query="Note")
    with ThreadPoolExecutor(len(agents)) as threads:
        receipts = list(threads.map(lambda agent: agent.erase_before(before), agents))
    assert tables_with(server, world.mark) == tables_with(server, b64encode(world.mark.encode()).decode()) == []
    assert [receipts[-1]["removed"][kind] for kind in ("passages", "facts", "block_revisions", "runs")] == [1, 1, 2, 3]
    for agent in agents:
        agent.script.add("Still here.")
        assert said(agent.send().messages) == ["Still here."]


def test_a_purge_leaves_nothing_but_what_others_use(world, server, letta, http):
    mark, agents = (
        world.mark,
        [agent for send in (webhook_that_waits, denied_call, sleep_time_pass) for agent in send(world)],
    )
    own, shared = letta.folders.create(name=mark), letta.folders.create(name=str(uuid4()))
    letta.folders.files.upload(own.id, file=("notes.txt", mark.encode()))
    block, bystander = (
        letta.blocks.create(label="notes", value=mark),
        world.make_agent(folder_ids=[shared.id], tags=["plan"]),
    )
    links = {
        "folder_ids": [own.id, shared.id],
        "block_ids": [block.id],
        "tags": [mark, "plan"],
        "extra_body": {"key": mark},
    }
    agents.append(agent := world.make_agent(mark, name=mark, tools=["archival_memory_insert"], **links))
    signal(server, agent, "message", {"text": mark})
    world.wait_for_reply(agent)
    agent.use("archival_memory_insert", content=mark)
    gone = letta.conversations.create(agent_id=agent.id)
    list(letta.conversations.messages.create(gone.id, input=mark))
    letta.conversations.delete(gone.id)
    fork = http.post(f"/steps/{agent.send().messages[0].step_id}/fork").raise_for_status().json()["id"]
    second = http.post(f"/steps/{letta.agents.messages.create(fork, input='Hi').messages[0].step_id}/fork").json()["id"]
    letta.agents.delete(fork)
    with Perdure(server.url) as client, ThreadPoolExecutor(len(agents)) as threads:
        *_, receipt = threads.map(lambda each: client.purge_agent(each.id), agents)
        assert client.purge_agent(agent.id) == receipt
        assert agent.id in [row.group for row in client.usage(tag="plan", group_by="agent")]
    assert tables_with(server, mark) == []
    removed = receipt["removed_ids"]
    assert (removed["forks"], receipt["kept_ids"]["shared_archives_and_folders"]) == (
        sorted([fork, second]),
        [shared.id],
    )
    assert removed["workflows"] == sorted([agent.id, f"{agent.id}/{gone.id}", fork, second])
    for workflow_id in removed["workflows"]:
        with pytest.raises(RPCError, match="not found"):
            with_temporal(server, lambda client, each=workflow_id: client.get_workflow_handle(each).fetch_history())
    assert [folder.id for folder in letta.agents.folders.list(bystander.id)] == [shared.id]

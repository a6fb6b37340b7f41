import asyncio
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import letta_client
import pytest
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter

from perdure.domain.ids import new_id
from perdure.domain.runs.protocol import ConversationRef
from perdure.starter.temporal_client import AgentWorkflows
from perdure.testing import Answer, Call, Fault
from tests.support.helpers import (
    ASK,
    asked,
    eventually,
    histories_of,
    prose,
    results,
    said,
    sql,
    with_temporal,
    workflow_of,
    yes,
)
from tests.support.services import Caller, signal

SECRET = "xylophone"


def raw(history):
    return b"".join(event.SerializeToString() for event in history.events)


def test_histories_replay_and_hold_no_text(make_agent, letta, server, check_replay):
    edit = Call("memory_insert", {"label": "human", "new_string": SECRET})
    agent = make_agent(summary=SECRET, name=SECRET, system=SECRET, memory_blocks=[{"label": "human", "value": SECRET}])
    agent.script.add(
        Fault(500, SECRET), Answer(SECRET, [edit, Call(SECRET), Call("conversation_search", {"query": SECRET})])
    )
    agent.send(SECRET)
    agent.script.add(Fault(400, SECRET, "context_length_exceeded"), SECRET, Fault(400, SECRET))
    agent.send(SECRET)
    with pytest.raises(letta_client.BadRequestError):
        agent.send(SECRET)
    agent.script.add(Answer(wait=threading.Event()))
    asked = len(agent.script.requests)
    agent.enqueue(SECRET)
    agent.script.wait_for_requests(asked + 1)
    letta.agents.messages.cancel(agent.id)
    letta.agents.messages.compact(agent.id)
    letta.agents.messages.reset(agent.id)
    letta.agents.delete(agent.id)
    eventually(lambda: workflow_of(server, agent).status.name == "COMPLETED")
    histories = histories_of(server, agent)
    assert b"memory_insert" in raw(histories[0])
    summaries = b" ".join(event.user_metadata.summary.data for event in histories[0].events).decode()
    assert re.search("Take the next run.*Step 1 of run-.*Call 1 of step 1 of run-", summaries)
    for history in histories:
        assert SECRET.encode() not in raw(history)
        check_replay(history)
    assert SECRET not in server.log.read_text()


def test_rules_approvals_and_secrets_put_no_text_in_histories_either(
    make_agent, make_tool, letta, server, check_replay
):
    make_tool(f"def echo(text: str):\n    '{SECRET}'\n    return text", default_requires_approval=True)
    letta.tools.upsert(source_code=None, json_schema={"name": "unserved"}, extra_body={"task_queue": "nobody"})
    rules = [
        {"type": "run_first", "tool_name": "echo", "args": {"text": SECRET}},
        {"type": "conditional", "tool_name": "echo", "child_output_mapping": {SECRET: "unserved"}},
    ]
    state = {"name": "only", "instruction": SECRET, "tools": ["echo", "unserved"]}
    flow = {"states": [{**state, "transitions": [{"tool": "echo", "value": SECRET, "to": "only"}]}]}
    agent = make_agent(
        Call("echo"),
        Call("unserved"),
        tools=["echo", "unserved"],
        tool_rules=rules,
        secrets={"KEY": SECRET * 2},
        extra_body={"flow": flow},
    )
    (call,) = asked(agent.send())
    assert "no worker on the task queue nobody" in results(agent.answer(yes(call, reason=SECRET)))[1].tool_return
    for history in histories_of(server, agent):
        assert SECRET.encode() not in raw(history)
        check_replay(history)


def test_histories_with_signals_mail_schedules_and_ingestion_replay(make_agent, letta, server, check_replay):
    other, caller = make_agent(), Caller(server)
    agent = make_agent(Answer(calls=[Call(ASK, {"other_agent_id": other.id, "message": "Hi"})], wait=0.5), tools=[ASK])
    soon = {"type": "one-time", "scheduled_at": (time.time() + 2) * 1000}
    letta.agents.schedule.create(agent.id, messages=[{"role": "user", "content": "Due"}], schedule=soon)
    signal(server, agent, "message", {"text": "Hi", "reply_to": caller.address}, "malformed")
    agent.script.wait_for_requests(1)
    agent.send()
    eventually(lambda: len(said(agent.history())) == 3)
    file = letta.folders.files.upload(letta.folders.create(name=agent.id).id, file=("a.txt", b"Text"))
    eventually(lambda: sql(server, "SELECT 1 FROM files WHERE id = %s AND status = 'completed'", file.id))
    check_replay(*histories_of(server, agent), *histories_of(server, file))


def test_the_state_of_the_rules_survives_continue_as_new(make_agent, server):
    edit = Call("memory_insert", {"label": "human", "new_string": "x"})
    rules = [{"type": "max_count_per_step", "tool_name": "memory_insert", "max_count_limit": 45}]
    agent = make_agent(*[edit] * 47, tool_rules=rules)
    assert [result.status for result in results(agent.send())] == ["success"] * 45 + ["error"] * 2
    assert len(histories_of(server, agent)) > 1


def test_the_workflow_starts_with_the_agent_and_has_no_timeout(make_agent, server):
    agent = make_agent()
    agent.send()
    started = histories_of(server, agent)[0].events[0].workflow_execution_started_event_attributes
    assert (started.workflow_type.name, started.workflow_execution_timeout.seconds) == ("Agent", 0)


def test_a_plain_turn_takes_one_activity_and_no_timer_of_its_own(make_agent, server):
    def events(kind):
        return [event for event in histories_of(server, agent)[0].events if event.HasField(f"{kind}_event_attributes")]

    agent = make_agent()
    eventually(lambda: events("workflow_task_completed"))
    for _ in range(5):
        agent.send()
        eventually(lambda: len(events("activity_task_completed")) == len(agent.requests))
    claims = [event for event in events("marker_recorded") if b"Take the next run" in event.user_metadata.summary.data]
    sweeps = len(events("workflow_execution_signaled")) - 6  # On a busy machine, a sweep may wake it too.
    assert (len(claims) <= 1 + sweeps, len(events("activity_task_scheduled")) <= 5 + sweeps) == (True, True)
    assert (len(events("timer_started")), events("timer_canceled")) == (1, [])


def test_a_hundred_large_calls_in_one_run_keep_history_small(make_agent, server):
    rewrites = [Call("memory_rethink", {"label": "human", "new_memory": prose(1000, f"{n}")}) for n in range(100)]
    agent = make_agent(*rewrites, "Done.", tools=["memory_rethink"], context_window_limit=16_000, window=16_000)
    response = agent.send("The task", max_steps=200)
    assert [result.status for result in results(response)] == ["success"] * 100
    assert (len(agent.requests), agent.block().version) == (101, 101)
    assert "The task" in agent.requests[-1].text
    histories = histories_of(server, agent)
    assert len(histories) > 2
    assert max(len(raw(history)) for history in histories) < 100_000


def test_four_megabytes_in_and_out_pass_temporal_by(make_agent, server):
    text = "four megabytes " * 280_000
    agent = make_agent(Call("memory_replace", {"label": "human", "old_string": text, "new_string": ""}), text)
    assert said(agent.send(text).messages) == [text]
    assert said(agent.send().messages) == ["OK."]
    assert sum(len(raw(history)) for history in histories_of(server, agent)) < 100_000


def test_a_burst_of_bare_wakes_changes_nothing(make_agent, server):
    agent = make_agent(otherwise=Answer("OK.", wait=0.2))

    async def burst(client):
        await asyncio.gather(*(client.get_workflow_handle(agent.id).signal("wake") for _ in range(100)))

    agent.send()
    with ThreadPoolExecutor(3) as pool:
        turns = [pool.submit(agent.send) for _ in range(3)]
        with_temporal(server, burst)
    assert [said(turn.result().messages) for turn in turns] == [["OK."]] * 3
    assert len(agent.requests) == 4


def test_a_run_whose_wake_was_lost_is_found_by_the_sweep(make_agent, server):
    agent = make_agent("One.", "Two.")
    agent.send()
    message = json.dumps([{"role": "user", "parts": [{"kind": "text", "text": "Stored, but never signalled."}]}])
    columns = "id, turn_id, tenant_id, agent_id, conversation_id, kind, status, options, input"
    values = "%s, '', 'default', %s, %s, 'turn', 'created', '{}', %s"
    sql(server, f"INSERT INTO runs ({columns}) VALUES ({values})", new_id("run"), agent.id, agent.id, message)
    eventually(lambda: said(agent.history()) == ["One.", "Two."])


def test_a_terminated_workflow_comes_back_with_the_next_message(make_agent, server):
    agent = make_agent()
    agent.send()
    with_temporal(server, lambda client: client.get_workflow_handle(agent.id).terminate())
    assert said(agent.send().messages) == ["OK."]


def test_the_sweep_can_see_how_many_workflows_wait_for_a_worker(server):
    threads = [ConversationRef.main(new_id("agent")) for _ in range(12)]

    def unserved(client):
        return AgentWorkflows(Client(**client.config() | {"data_converter": pydantic_data_converter}), "unserved")

    with_temporal(server, lambda client: asyncio.gather(*map(unserved(client).wake, threads)))
    eventually(lambda: with_temporal(server, lambda client: unserved(client).backlog()) == 12)
    with_temporal(
        server, lambda client: asyncio.gather(*(client.get_workflow_handle(t.workflow_id).terminate() for t in threads))
    )

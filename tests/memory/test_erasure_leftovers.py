"""Erasure reaches turns in flight, what a request brought beside its messages, and what a deleted agent left."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from uuid import uuid4

import pytest
from temporalio.service import RPCError

from perdure.memory.erasure.late_turns import without_edit
from perdure.starter import Perdure
from perdure.testing import Answer, Call
from tests.support.helpers import eventually, finished, run_cli, said, sql, tables_with, with_temporal
from tests.support.services import signal


@pytest.fixture
def mark():
    return f"zq{uuid4().int}"


def now():
    return datetime.now(UTC).isoformat()


def chat(http, model, text, system, **more):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    return http.post("/chat/completions", json={"model": model, "messages": messages, **more}).raise_for_status()


def test_turns_that_run_or_are_queued_at_the_cut_go_whole(make_agent, letta, server, http, mark):
    stores = [
        Call("archival_memory_insert", {"content": f"Card {mark}", "tags": [mark]}),
        Call("fact_assert", {"subject": "Ada", "predicate": "card", "object": mark}),
        Call("memory_insert", {"label": "human", "new_string": f"Card: {mark}"}),
        Call("schedule_wakeup", {"message": f"Charge {mark}", "delay_seconds": 86_400}),
        Call("delegate", {"task": f"Check {mark}"}),
    ]
    agent = make_agent(
        Answer(calls=stores, wait=(free := threading.Event())),
        *[f"{mark} is valid.", f"Saved {mark}.", f"Again {mark}.", "Later answer."],
        tools=[call.name for call in stores],
    )
    agent.enqueue(f"My card is {mark}")
    agent.script.wait_for_requests(1)
    agent.enqueue(f"Once more: {mark}")
    cut = now()
    later = agent.enqueue("Later question")
    with ThreadPoolExecutor(1) as pool:
        erasing = pool.submit(agent.erase_before, cut)
        eventually(lambda: sql(server, "SELECT 1 FROM erasure_jobs WHERE agent_id = %s", agent.id))
        free.set()
        receipt = erasing.result()
    assert finished(letta, later).status == "completed"
    assert [receipt["removed"][kind] for kind in ("runs", "passages", "facts", "wake_ups")] == [3, 1, 1, 1]
    assert (said(agent.history(), "user"), said(agent.history())) == (["Later question"], ["Later answer."])
    assert (agent.block().value, said(agent.send().messages)) == ("Name: Ada", ["OK."])
    assert mark not in agent.requests[-1].text + http.get(f"/agents/{agent.id}/export").text
    assert tables_with(server, mark) == []


def test_an_edit_is_undone_beneath_later_ones():
    assert without_edit("Name: Ada\nCard: 55\nLikes tea", "Name: Ada", "Name: Ada\nCard: 55") == "Name: Ada\nLikes tea"
    assert without_edit("Hi\nAda, card 55", "Ada", "Ada, card 55") == "Hi\nAda"
    assert without_edit("Rewritten", "Ada", "Ada, card 55") == "Rewritten"


def test_a_request_s_own_texts_go_with_its_message(make_agent, http, server, mark):
    agent = make_agent('{"a": 1}', '{"a": 2}')
    schema = {"type": "object", "description": mark, "properties": {"a": {"type": "integer"}}}
    brought = {
        "tools": [{"type": "function", "function": {"name": "look", "description": mark}}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
    }
    for text in ("One", "Two"):
        chat(http, agent.id, text, f"The user is {mark}.", **brought)
    first, second = [message.id for message in agent.history() if message.message_type == "user_message"]
    agent.erase("messages", first)
    assert (
        mark in http.get(f"/steps/{agent.history()[-1].step_id}/trace").json()["request_json"]["messages"][0]["content"]
    )
    agent.erase("messages", second)
    assert tables_with(server, mark) == []
    assert said(agent.send().messages) == ["OK."]


def test_a_message_is_not_erased_from_under_the_instructions_that_came_with_it(make_agent, http, letta, server, mark):
    agent = make_agent(Answer("Done.", wait=(free := threading.Event())))
    running = agent.enqueue(override_system=f"Serve {mark}.")
    cancelled = agent.enqueue(override_system=f"Serve only {mark}.")
    agent.script.wait_for_requests(1)
    letta.agents.messages.cancel(agent.id, run_ids=[cancelled.id])
    message_id = agent.history()[-1].id
    assert http.delete(f"/agents/{agent.id}/messages/{message_id}").status_code == 409
    free.set()
    finished(letta, running)
    agent.erase("messages", message_id)
    assert tables_with(server, mark) == []


def test_erasing_the_past_takes_a_system_prompt_and_a_title_and_spares_a_schedule(
    make_agent, http, letta, server, mark
):
    agent = make_agent()
    titled = letta.conversations.create(agent_id=agent.id, summary=f"About {mark}")
    chat(http, titled.id, "Hi", f"The user is {mark}.")
    yearly = {"type": "recurring", "cron_expression": "0 0 1 7 *"}
    schedule = letta.agents.schedule.create(agent.id, messages=[{"role": "user", "content": "Due"}], schedule=yearly)

    def fires():
        sql(server, "UPDATE waits SET due_at = now() - interval '1 minute' WHERE id = %s", schedule.id)
        return eventually(lambda: "Due" in said(agent.history(), "user") and agent.runs()[-1].completed_at)

    assert fires()
    assert agent.erase_before(now())["kept_ids"]["schedules"] == [schedule.id]
    assert (tables_with(server, mark), said(agent.history())) == ([], [])
    assert fires()


def test_a_deleted_agent_is_purged_with_its_former_helper_and_forks(make_agent, letta, http, server, mark):
    folder = letta.folders.create(name=mark)
    agent = make_agent(enable_sleeptime=True, folder_ids=[folder.id], tags=[mark], extra_body={"key": mark})
    ((helper_id,),) = sql(server, "SELECT id FROM agents WHERE serves_id = %s", agent.id)
    signal(server, agent, "message", {"text": mark})
    step_id = eventually(lambda: said(agent.history()) and agent.history()[-1].step_id)
    forks = [http.post(f"/steps/{step_id}/fork").raise_for_status().json()["id"] for _ in range(2)]
    everyone = [agent.id, helper_id, *forks]

    def has_history(workflow_id):
        try:
            return bool(with_temporal(server, lambda client: client.get_workflow_handle(workflow_id).describe()))
        except RPCError:
            return False

    eventually(lambda: all(map(has_history, everyone)))
    agent.update(enable_sleeptime=False)
    for agent_id in (forks[0], agent.id):
        letta.agents.delete(agent_id)
    purged = run_cli(server, "agents", "delete", f"key:{mark}", "--purge", "-y")
    assert purged.returncode == 0, purged.stderr
    with Perdure(server.url) as client:
        removed = client.purge_agent(agent.id)["removed_ids"]
    assert (removed["forks"], removed["workflows"]) == (sorted(forks), sorted(everyone))
    assert (tables_with(server, mark), [*filter(has_history, everyone)]) == ([], [])
    assert http.delete(f"/agents/agent-{uuid4()}", params={"purge": True}).status_code == 404

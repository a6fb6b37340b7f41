"""Costly and unlucky inputs get an outcome, and hold up nobody else."""

import json
import re
import threading

import letta_client
import pytest

from perdure.testing import Answer, Call
from tests.support.costly import COSTLY_FORMATS, EVERY_OTHER_LINE, SHORT_LINES
from tests.support.helpers import TELL, eventually, results, said, sql
from tests.support.services import Caller, signal


@pytest.mark.parametrize("name", COSTLY_FORMATS)
def test_a_costly_check_of_a_reply_ends_the_turn(make_agent, name):
    schema, reply = COSTLY_FORMATS[name]
    agent = make_agent(reply, "{}", response_format={"type": "json_schema", "json_schema": {"schema": schema}})
    assert said(agent.send().messages)[-1] == "{}"
    assert re.search("took (over 2 seconds|too long)", agent.requests[-1].last.text)


def test_a_block_of_many_changed_lines_is_compared(make_agent, letta, http):
    agent = make_agent(memory_blocks=[{"label": "human", "value": SHORT_LINES}], context_window_limit=400_000)
    agent.send()
    letta.blocks.update(agent.block().id, value=EVERY_OTHER_LINE)
    assert said(agent.send().messages) == ["OK."]
    assert EVERY_OTHER_LINE.splitlines()[-2] in agent.requests[-1].text
    assert "+" + EVERY_OTHER_LINE.splitlines()[-2] in http.get(f"/blocks/{agent.block().id}/diff").text


@pytest.mark.parametrize(
    ("metadata", "cause"), [({"a": [[]] * 2_000_000}, "more than 1,000,000 values"), ({"a": "x" * 2**20}, "1,048,576")]
)
def test_metadata_has_a_limit(make_agent, http, metadata, cause):
    answer = http.patch(f"/agents/{make_agent().id}", json={"metadata": metadata})
    assert (answer.status_code, cause in answer.text) == (422, True)


def test_metadata_from_before_the_limit_opens_exports_and_imports(make_agent, letta, http, server):
    agent, large = make_agent(), {"a": "x" * 2**21}
    sql(server, "UPDATE agents SET metadata = %s WHERE id = %s", json.dumps(large), agent.id)
    assert said(agent.send().messages) == ["OK."]
    assert agent.update(name="renamed").metadata == large
    (copy,) = http.post("/agents/import", files={"file": http.get(f"/agents/{agent.id}/export").content}).json()[
        "agent_ids"
    ]
    assert letta.agents.retrieve(copy).metadata == large


def test_a_cursor_with_no_helper_is_dropped_and_other_passes_start(make_agent, http, server):
    orphan, other = make_agent(), make_agent(enable_sleeptime=True, extra_body={"sleeptime": {"frequency": 1}})
    sql(server, "INSERT INTO reflections (conversation_id, agent_id, due_at) VALUES (%s, %s, now())", *[orphan.id] * 2)
    other.send()
    eventually(lambda: http.get(f"/agents/{other.id}/passes").json())
    eventually(lambda: not sql(server, "SELECT 1 FROM reflections WHERE agent_id = %s", orphan.id))


def test_absurd_usage_is_cut_down(make_agent):
    assert make_agent(Answer("Fine.", prompt_tokens=10**30)).send().usage.prompt_tokens == 100_000_000


def test_a_flood_of_calls_is_refused_and_the_model_is_asked_again(make_agent):
    agent = make_agent(Answer(calls=[Call("conversation_search", {"query": "x"})] * 500), "Calm.")
    assert said(agent.send().messages) == ["Calm."]


def test_a_full_inbox_refuses_every_kind_of_sender(make_agent, letta, http, server):
    def send(key):
        message = {"role": "user", "content": "Hi", "otid": key}
        return http.post(f"/agents/{agent.id}/messages/async", json={"messages": [message]})

    agent, caller = make_agent(Answer(wait=threading.Event())), Caller(server)
    first = send("first").json()["id"]
    columns = "id, turn_id, tenant_id, agent_id, conversation_id, kind, status, options"
    queued = "'run-' || gen_random_uuid(), '', 'default', %s, %s, 'turn', 'created', '{}' FROM generate_series(1, 9998)"
    sql(server, f"INSERT INTO runs ({columns}) SELECT {queued}", agent.id, agent.id)
    assert [send(key).status_code for key in ("last", "one more")] == [200, 429]
    assert send("first").json()["id"] == first
    signal(server, agent, "message", {"text": "Hi", "reply_to": caller.address})
    assert "is full, with 10000" in caller.await_replies(1)[0]["error"]
    sender = make_agent(Call(TELL, {"other_agent_id": agent.id, "message": "Hi"}), tools=[TELL])
    assert "is full" in results(sender.send())[0].tool_return
    assert len(letta.agents.messages.cancel(agent.id)) == 10_000


def test_a_large_agent_is_gone_at_once_and_removed_in_batches(make_agent, letta, http, server):
    agent = make_agent(extra_body={"key": "large"})
    ids = agent.import_history([{"role": "user", "content": f"Okapi {n}"} for n in range(1500)])
    (run,) = {message.run_id for message in agent.send().messages}
    letta.agents.delete(agent.id)
    for path in (f"/agents/{agent.id}", f"/messages/{ids[-1]}", f"/runs/{run}"):
        assert http.get(path).status_code == 404
    with pytest.raises(letta_client.NotFoundError):
        agent.send()
    assert agent.id not in http.get("/messages/").text + http.get("/runs/").text + http.get("/steps/").text
    assert make_agent(extra_body={"key": "large"}).id != agent.id
    eventually(lambda: not sql(server, "SELECT 1 FROM agents WHERE id = %s", agent.id))
    assert sql(server, "SELECT 1 FROM messages WHERE agent_id = %s", agent.id) == []

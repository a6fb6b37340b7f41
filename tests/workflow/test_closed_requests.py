"""A request that was never finished is closed, and no other caller's turn is shown it."""

import json
import threading

import letta_client
import pytest

from perdure.starter import Perdure
from perdure.store.db.migrations.versions import v6_defaults
from perdure.testing import Answer, Call, Fault
from tests.support.asking_workflows import Ask
from tests.support.helpers import asked, connect, eventually, finished, said, sql
from tests.support.services import Caller, Receiver, signal
from tests.support.workers import user_service

CHARGE, NOTE = "Charge 40", Call("memory_insert", {"label": "human", "new_string": "x"})
BAD_KEY = Fault(401, "Incorrect API key provided.")
ADA = {"context": {"user": "ada"}, "secrets": {"TOKEN": "ada-s-token"}}
SEARCH = Call("conversation_search", {"query": CHARGE})


def fails(agent, **fields):
    agent.script.add(SEARCH, BAD_KEY)
    with pytest.raises(letta_client.BadRequestError):
        agent.send(CHARGE, extra_body=fields)


def is_cancelled(agent, **fields):
    agent.script.add(SEARCH, Answer("Late.", wait=(never := threading.Event())))
    run = agent.enqueue(CHARGE, extra_body=fields)
    agent.script.wait_for_requests(2)
    agent._letta.agents.messages.cancel(agent.id, run_ids=[run.id])
    never.set()


def is_cancelled_in_a_pause(agent, **fields):
    agent.update(tool_rules=[{"type": "requires_approval", "tool_name": NOTE.name}])
    agent.script.add(SEARCH, NOTE)
    asked(agent.send(CHARGE, extra_body=fields))
    agent._letta.agents.messages.cancel(agent.id)


def runs_out_of_steps(agent, **fields):
    agent.script.add(SEARCH)
    assert agent.send(CHARGE, max_steps=1, extra_body=fields).stop_reason.stop_reason == "max_steps"


@pytest.mark.parametrize("ending", [fails, is_cancelled, is_cancelled_in_a_pause, runs_out_of_steps])
def test_only_its_own_caller_sees_a_closed_request(make_agent, ending):
    agent = make_agent(provider="anthropic")
    ending(agent, **ADA)
    agent.send("Hello", extra_body={**ADA, "context": {"user": "bob"}})
    assert CHARGE not in agent.requests[-1].text
    agent.send("Try again", extra_body=ADA)
    assert CHARGE in agent.requests[-1].text
    for request in agent.requests[-2:]:
        assert "is closed. These of its calls have already run: conversation_search." in request.text
        assert any(turn.role == "assistant" and "I have dropped it" in turn.text for turn in request.turns)


@pytest.mark.parametrize(
    ("first", "then"),
    [
        (ADA, {**ADA, "secrets": {"TOKEN": "another"}}),
        (ADA, {}),
        ({}, ADA),
        ({}, {"audience": "customer"}),
    ],
)
def test_other_secrets_or_another_audience_make_another_caller(make_agent, first, then):
    agent = make_agent()
    fails(agent, **first)
    agent.send(extra_body=then)
    assert CHARGE not in agent.requests[-1].text


def test_ten_requests_that_an_outage_failed_stay_closed_when_one_is_sent_again(make_agent, letta):
    agent = make_agent(*[BAD_KEY] * 10)
    runs = [agent.enqueue(f"Charge order {n}.", extra_body={"context": {"order": n}}) for n in range(10)]
    assert finished(letta, runs[-1]).status == "failed"
    agent.send("Charge order 3.", extra_body={"context": {"order": 3}})
    assert [n for n in range(10) if f"order {n}" in agent.requests[-1].text] == [3]
    assert agent.requests[-1].text.count("None of its calls ran.") == 10


def test_it_reaches_no_summary_and_stays_closed_in_a_fork_and_an_export(make_agent, letta, http):
    agent = make_agent(compaction_settings={"mode": "all", "warn": False})
    fails(agent, **ADA)
    fork = letta.conversations.fork("default", agent_id=agent.id)
    http.post(f"/conversations/{fork.id}/messages", json={"input": "Hi", "streaming": False}).raise_for_status()
    exported = http.get(f"/agents/{agent.id}/export").content
    (copy,) = http.post("/agents/import", files={"file": exported}).json()["agent_ids"]
    letta.agents.messages.create(copy, input="Hi")
    letta.agents.messages.compact(agent.id)
    assert [CHARGE in request.text for request in agent.script.requests[2:]] == [False] * 3
    assert "is closed" in agent.summary_requests[0].text


def test_a_fork_does_not_carry_out_the_request_that_its_source_is_working_on(make_agent, letta, http):
    agent = make_agent(NOTE, tool_rules=[{"type": "requires_approval", "tool_name": NOTE.name}])
    asked(agent.send(CHARGE, extra_body=ADA))
    fork = letta.conversations.fork("default", agent_id=agent.id)
    http.post(f"/conversations/{fork.id}/messages", json={"input": "Hi", "streaming": False}).raise_for_status()
    assert CHARGE not in agent.requests[-1].text


def test_running_out_of_steps_is_no_success_on_any_way_in(make_agent, server, letta):
    searches = iter(range(1000))
    agent = make_agent(otherwise=lambda _: Call("conversation_search", {"query": str(next(searches))}))
    with Receiver() as receiver, Perdure(server.url) as client:
        run = finished(letta, agent.enqueue(max_steps=1, callback_url=receiver.url))
        assert (run.status, run.stop_reason, run.metadata["error"]["type"]) == ("failed", "max_steps", "max_steps")
        (body,) = receiver.await_bodies(1)
        reply = client.wait(run.id)
    caller = Caller(server)
    signal(server, agent, "message", {"text": "Hi", "reply_to": caller.address})
    for status, error in [
        (reply.status, reply.error),
        *((b["status"], b["error"]) for b in (body, *caller.await_replies(1))),
    ]:
        assert (status, error[:10]) == ("failed", "max_steps:")


def test_a_wait_that_times_out_gives_the_real_reason(make_agent, server):
    agent = make_agent(Answer("Late.", wait=(answering := threading.Event())))
    with Perdure(server.url) as client, user_service(server, workflows=[Ask]) as service:
        client.send(agent.id, "First")
        agent.script.wait_for_requests(1)
        with pytest.raises(TimeoutError, match="It waits for the runs before it"):
            client.ask(agent.id, "Second", timeout=0.1)
        with pytest.raises(Exception) as timed_out:  # noqa: PT011
            service.run(Ask, agent.id, {"timeout": 0.1}, {})
    answering.set()
    assert "still queued or at work" in str(timed_out.value.cause)
    eventually(lambda: len(said(agent.history())) == 3)


def test_the_migration_closes_what_an_earlier_release_left_open(make_agent, server):
    agent = make_agent("Hello.")
    agent.send("First")
    fails(agent, **ADA)
    sql(server, "DELETE FROM messages WHERE agent_id = %s AND closing IS NOT NULL", agent.id)
    with connect(server) as database:
        database.execute(v6_defaults._FIND_UNFINISHED.replace("paused_run_id IS NULL AND ", ""))
        parts = json.dumps([{"kind": "text", "text": v6_defaults._NOTICE}])
        database.execute(v6_defaults._CLOSE_THEM.replace(":parts", "%s"), [parts])
    agent.send(extra_body=ADA)
    assert [text in agent.requests[-1].text for text in ("First", CHARGE, "is closed")] == [True, False, True]

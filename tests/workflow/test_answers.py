"""A person answers a queued message in the agent's place."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure.testing import Answer, Call
from tests.support.helpers import eventually, outcome, said, wait_kinds, write_line
from tests.support.services import Caller, signal

BY_ADA = {"text": "We are on it.", "name": "Ada"}


@pytest.mark.parametrize("in_mid_turn", [False, True])
def test_every_kind_of_caller_gets_the_answer_and_the_agent_learns_who_gave_it(
    make_agent, make_tool, http, server, in_mid_turn
):
    make_tool(write_line)
    agent, caller, release = make_agent(tools=["write_line"]), Caller(server), threading.Event()
    if in_mid_turn:
        agent.script.add(Answer(calls=[Call("write_line", {"text": "x"})], wait=release))
        job = agent.post("Job")
        agent.script.wait_for_requests(1)
    agent.pause()
    release.set()
    with ThreadPoolExecutor() as pool:
        waited, streamed = pool.submit(agent.send, "Anyone?"), pool.submit(lambda: list(agent.stream("Hello?")))
        signal(server, agent, "message", {"text": "Help", "reply_to": caller.address})
        eventually(lambda: len(agent.runs()) == 3 + in_mid_turn)
        *by_rest, last = agent.runs()[in_mid_turn:]
        for run in (*by_rest, by_rest[0]):
            assert http.post(f"/runs/{run.id}/answer", json=BY_ADA).json()["answered_by"] == "Ada"
        signal(server, agent, "answer", {"run_id": last.id, **BY_ADA})
        assert said(waited.result().messages) == said(streamed.result()) == ["We are on it."]
    assert caller.await_replies(1)[0]["text"] == "We are on it."
    assert http.post(f"/runs/{last.id}/answer", json=BY_ADA | {"text": "No."}).status_code == 409
    agent.resume()
    agent.send("What happened?")
    assert len(agent.requests) == 1 + 2 * in_mid_turn
    assert [agent.requests[-1].text.count(text) for text in ("Ada, gave it", "We are on it.", "Anyone?")] == [3, 3, 1]
    assert outcome(http, last)["text"] == "We are on it."
    if in_mid_turn:
        assert ("Anyone?" in agent.requests[1].text, outcome(http, job)["text"]) == (False, "OK.")


def test_an_answer_must_fit_the_format_and_needs_a_queued_run(make_agent, http):
    agent = make_agent(Answer(wait=threading.Event()))
    running, typed = agent.post(), agent.post(response_format={"type": "json_object"})
    agent.script.wait_for_requests(1)
    refused = [http.post(f"/runs/{run.id}/answer", json=BY_ADA) for run in (running, typed)]
    assert [each.status_code for each in refused] == [409, 400]
    assert ("is running" in refused[0].text, "response_format" in refused[1].text) == (True, True)
    assert wait_kinds(http, typed) == ["queue"]

"""Messages that arrive while an agent is busy."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure.testing import Answer, Call, Fault
from tests.support.asking_workflows import Ask
from tests.support.helpers import eventually, outcome, prose, refusals, said, sql
from tests.support.services import Caller, Receiver, signal
from tests.support.workers import user_service

REMEMBER = Call("memory_insert", {"label": "human", "new_string": "Likes tea"})
GATED = [{"type": "requires_approval", "tool_name": "memory_insert"}]


@pytest.fixture
def release():
    yield (event := threading.Event())
    event.set()


@pytest.fixture
def busy(make_agent, release):
    """Makes an agent whose first model call lasts until `release`, and returns it with that run."""

    def make(first="First.", *steps, sent_with=None, **fields):
        held = Answer(first, wait=release) if isinstance(first, str) else Answer(calls=[first], wait=release)
        agent = make_agent(held, *steps, **fields)
        run = agent.post("Job", **sent_with or {})
        agent.script.wait_for_requests(1)
        return agent, run

    return make


def test_fifty_workflows_that_merge_get_one_turn_and_fifty_answers(make_agent, server):
    agent, options = make_agent(otherwise="Seen."), {"if_busy": "merge", "merge_seconds": 6}
    with user_service(server, workflows=[Ask]) as service:
        handles = [service.start(Ask, agent.id, options | {"sender": f"host {n}"}, {}) for n in range(50)]
        replies = [*map(service.result, handles)]
    assert {(reply["status"], reply["text"]) for reply in replies} == {("completed", "Seen.")}
    assert len({reply["run_id"] for reply in replies}) == 50
    assert len(agent.requests) <= 2
    assert agent.requests[-1].text.count("Well?") == 50


def test_merged_messages_keep_their_ids_keys_and_listeners(busy, release, letta, http, server):
    (agent, first), caller = busy("First.", "Both."), Caller(server)
    with Receiver() as receiver:
        one = agent.post("A", if_busy="merge")
        two = agent.enqueue("B", callback_url=receiver.url, extra_body={"if_busy": "merge"})
        signal(server, agent, "message", {"text": "C", "key": "c", "if_busy": "merge", "reply_to": caller.address})
        eventually(lambda: len(agent.runs()) == 4)
        last = agent.post("D")
        release.set()
        assert [(body["run_id"], body["text"]) for body in receiver.await_bodies(1)] == [(two.id, "Both.")]
    assert [outcome(http, run)["text"] for run in (first, one, two, last)] == ["First.", "Both.", "Both.", "OK."]
    assert [run.merged_into for run in agent.runs()] == [None, None, one.id, one.id, None]
    signal(server, agent, "message", {"text": "C", "key": "c", "reply_to": caller.address})
    assert [(each["run_id"], each["text"]) for each in caller.await_replies(2)] == [(agent.runs()[3].id, "Both.")] * 2
    assert said(letta.runs.messages.list(two.id), "user") == ["A", "B", "C"]


@pytest.mark.parametrize("mode", ["merge", "steer"])
@pytest.mark.parametrize(
    "other",
    [
        {"context": {"user": 2}},
        {"secrets": {"TOKEN": "b"}},
        {"response_format": {"type": "json_object"}},
        {"audience": "customer"},
        {"override_system": "Be brief."},
    ],
    ids=lambda other: min(other),
)
def test_messages_share_a_turn_only_if_it_would_act_the_same_for_both(make_agent, http, mode, other):
    agent, same = make_agent(otherwise="{}"), {"context": {"user": 1}, "secrets": {"TOKEN": "a"}, "if_busy": mode}
    agent.pause()
    runs = [agent.post("A", **same), agent.post("B", **same), agent.post("C", **same | other)]
    agent.resume()
    outcome(http, runs[-1])
    assert [run.merged_into for run in agent.runs()] == [None, runs[0].id, None]


def test_tools_are_told_no_sender_once_two_share_a_turn(busy, release, server):
    agent, first = busy(
        "First.",
        Answer(wait=threading.Event()),
        sent_with={"input": None, "messages": [{"role": "user", "content": "Job", "name": "ada"}]},
    )
    signal(server, agent, "message", {"text": "No", "sender": "bob", "if_busy": "steer"})
    eventually(lambda: len(agent.runs()) == 2)
    release.set()
    agent.script.wait_for_requests(2)
    assert sql(server, "SELECT requester ->> 'sender' FROM runs WHERE id = %s", first.id) == [(None,)]


def test_a_burst_that_would_overflow_the_window_is_split(make_agent, http):
    agent = make_agent(context_window_limit=8000, extra_body={"if_busy": "merge"})
    agent.pause()
    runs = [agent.post(prose(600, f"Alert{n}.")) for n in range(12)]
    agent.resume()
    assert {outcome(http, run)["status"] for run in runs} == {"completed"}
    assert [run.merged_into is None for run in agent.runs()] == [True, False, False] * 4
    assert all(any(prose(600, f"Alert{n}.") in each.text for each in agent.requests) for n in range(12))


def test_a_steer_skips_the_calls_that_have_not_begun_and_keeps_the_paid_reply(busy, release, http):
    agent, first = busy(REMEMBER, "Changed course.", tool_rules=GATED)
    queued, steer = agent.post("Later"), agent.post("Coffee, not tea", if_busy="steer")
    release.set()
    assert [outcome(http, run)["text"] for run in (first, steer, queued)] == [*["Changed course."] * 2, "OK."]
    *_, reply, skipped, told = agent.requests[1].turns
    assert (reply.calls[0].name, "was not run" in skipped.text, "Coffee" in told.text) == ("memory_insert", True, True)
    assert (len(agent.requests), "tea" in agent.block().value) == (3, False)


@pytest.mark.parametrize("agent_type", ["letta_v1_agent", "memgpt_v2_agent"])
def test_a_steer_during_the_final_answer_has_the_turn_go_on(busy, release, http, agent_type, letta):
    def say(text):
        return text if agent_type == "letta_v1_agent" else Call("send_message", {"message": text})

    agent, first = busy(say("Tea."), Fault(503), say("Coffee."), agent_type=agent_type)
    with ThreadPoolExecutor() as pool:
        streamed = pool.submit(lambda: list(agent.stream("No", extra_body={"if_busy": "steer"})))
        waited = pool.submit(lambda: agent.send("No!", extra_body={"if_busy": "steer"}))
        eventually(lambda: len(agent.runs()) == 3)
        release.set()
        assert said(streamed.result()) == said(waited.result().messages) == ["Tea.", "Coffee."]
    assert outcome(http, first)["text"] == "Coffee."


def test_a_steer_into_a_pause_leaves_the_approval_waiting_and_is_answered(make_agent, http):
    agent = make_agent(REMEMBER, "Still waiting.", "Done.", tool_rules=GATED)
    agent.send()
    assert said(agent.send("How is it going?", extra_body={"if_busy": "steer"}).messages) == ["Still waiting."]
    (approval,) = http.get("/approvals/", params={"agent_id": agent.id}).json()
    verdict = http.post(f"/approvals/{approval['id']}", json={"approve": True}).json()
    assert (outcome(http, verdict["next_run_id"])["text"], agent.block().value.count("tea")) == ("Done.", 1)


def test_all_who_share_a_turn_follow_it_through_an_approval(make_agent, server, http):
    agent, caller = make_agent(REMEMBER, "Done.", tool_rules=GATED), Caller(server)
    signal(
        server,
        agent,
        "message",
        *({"text": "Hi", "key": k, "merge_seconds": 1, "reply_to": caller.address} for k in "ab"),
    )
    _, second = caller.await_replies(2)
    signal(server, agent, "approval", {"tool_call_id": second["approvals"][0]["tool_call_id"], "approve": True})
    assert [(each["key"], each["text"]) for each in caller.await_replies(4)[2:]] == [("a", "Done."), ("b", "Done.")]
    assert outcome(http, second["run_id"])["text"] == "Done."


def test_an_interrupt_cancels_the_running_turn_and_goes_next(busy, http):
    agent, first = busy("Never.", "Urgent.", "Later.")
    queued, urgent = agent.post("Later"), agent.post("Stop", if_busy="interrupt")
    assert [outcome(http, run)["text"] for run in (urgent, queued)] == ["Urgent.", "Later."]
    assert outcome(http, first)["status"] == "cancelled"


def test_cancelling_a_message_that_has_joined_cancels_the_turn(make_agent, letta, http):
    agent = make_agent(Answer(wait=threading.Event()))
    runs = [agent.post(text, merge_seconds=0.5) for text in "AB"]
    agent.script.wait_for_requests(1)
    assert set(letta.agents.messages.cancel(agent.id, run_ids=[runs[1].id])) == {run.id for run in runs}
    assert [outcome(http, run)["status"] for run in runs] == ["cancelled"] * 2


def test_of_many_that_would_be_rejected_one_is_taken_and_nothing_else_is_stored(make_agent, http, release, server):
    agent, caller = make_agent(Answer("Only.", wait=release), extra_body={"if_busy": "reject"}), Caller(server)

    def send(key):
        return http.post(f"/agents/{agent.id}/messages/async", json={"input": "Hi"}, headers={"idempotency-key": key})

    with ThreadPoolExecutor(6) as pool:
        answers = dict(zip("abcdef", pool.map(send, "abcdef"), strict=True))
    assert sorted(answer.status_code for answer in answers.values()) == [200, *[409] * 5]
    assert all(send(key).status_code == answer.status_code for key, answer in answers.items())
    signal(server, agent, "message", {"text": "Hi", "reply_to": caller.address})
    assert "`if_busy` is reject" in caller.await_replies(1)[0]["error"]
    assert len(agent.runs()) == 1


def test_a_template_s_new_default_holds_from_the_very_next_message(model, letta, http, release):
    script = model.script(Answer(wait=release))
    http.put("/templates/rejecting", json={"agent": {"model": script.handle}}).raise_for_status()
    agent = letta.agents.create(extra_body={"template": "rejecting"})
    letta.agents.messages.create_async(agent.id, input="Hi")
    script.wait_for_requests(1)
    http.put("/templates/rejecting", json={"agent": {"model": script.handle, "if_busy": "reject"}}).raise_for_status()
    assert http.post(f"/agents/{agent.id}/messages/async", json={"input": "Hi"}).status_code == 409


def test_a_schedule_that_is_rejected_is_journalled(busy, http, server):
    agent, _ = busy()
    timing = {"type": "recurring", "cron_expression": "* * * * * *"}
    body = {"messages": [{"role": "user", "content": "Tick"}], "schedule": timing, "if_busy": "reject"}
    made = http.post(f"/agents/{agent.id}/schedule", json=body).raise_for_status().json()
    assert eventually(lambda: refusals(server, agent))[0]["what"] == f"schedule {made['id']}"
    http.delete(f"/agents/{agent.id}/schedule/{made['id']}").raise_for_status()
    assert len(agent.runs()) == 1


@pytest.mark.parametrize("autoclear", [False, True])
def test_a_message_that_wants_no_response_is_stored_and_calls_no_model(make_agent, autoclear):
    agent = make_agent(message_buffer_autoclear=autoclear)
    told = agent.send("The deploy is done.", extra_body={"respond": False})
    assert (told.messages, told.stop_reason.stop_reason, agent.requests) == ([], "end_turn", [])
    agent.send("Well?")
    assert "The deploy is done." in agent.requests[0].text


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"if_busy": "later"}, "if_busy"),
        ({"merge_seconds": -1}, "merge_seconds"),
        ({"merge_seconds": 5, "if_busy": "steer"}, "merge_seconds"),
        ({"respond": False, "if_busy": "interrupt"}, "respond"),
        ({"respond": "no"}, "respond"),
        ({"aside": True, "if_busy": "steer"}, "aside"),
        ({"max_steps": 10**6}, "max_steps"),
    ],
)
def test_a_bad_option_is_refused_by_name(make_agent, http, server, fields, named):
    agent, caller = make_agent(), Caller(server)
    answer = http.post(f"/agents/{agent.id}/messages", json={"input": "Hi", **fields})
    signal(server, agent, "message", {"text": "Hi", "reply_to": caller.address, **fields})
    assert (answer.status_code, named in answer.text, named in caller.await_replies(1)[0]["error"]) == (422, True, True)

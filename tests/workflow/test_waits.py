"""Every way of waiting shows in one form, and a parked run holds nothing."""

import json
import threading
from datetime import UTC, datetime

import pytest

from perdure.testing import Answer, Call, Fault
from tests.support.helpers import ASK, eventually, finished, histories_of, of_kind, sql, workflow_of
from tests.support.raw_server import raw_server

SEARCH = Call("conversation_search", {"query": "tea"})
GATE = {"type": "requires_approval", "tool_name": "conversation_search"}


def do_task(request):
    return Fault(503, headers={"retry-after": "900"}) if "Slow" in request.last.text else "OK."


@pytest.fixture
def waits_of(http):
    def once_it_waits_for(run, kind):
        def read():
            found = http.get(f"/runs/{run.id}").json()["waits"]
            return found if [wait["kind"] for wait in found][-1:] == [kind] else None

        return eventually(read)

    return once_it_waits_for


@pytest.fixture
def waiting_for(make_agent, letta):
    def start(kind):
        match kind:
            case "approval":
                return make_agent(SEARCH, tool_rules=[GATE]), {}
            case "client":
                return make_agent(Call("look")), {"client_tools": [{"name": "look"}]}
            case "agent":
                paused = make_agent(SEARCH, tool_rules=[GATE])
                return make_agent(Call(ASK, {"other_agent_id": paused.id, "message": "Tea?"}), tools=[ASK]), {}
            case "task":
                return make_agent(Call("delegate", {"task": "Slow"}), otherwise=do_task, tools=["delegate"]), {}
            case "provider":
                return make_agent(Fault(503, headers={"retry-after": "900"})), {}

    return start


@pytest.mark.parametrize("kind", ["approval", "client", "agent", "task", "provider"])
def test_a_parked_run_says_why_holds_no_activity_and_can_be_cancelled(kind, waiting_for, waits_of, letta, server):
    (agent, options), began = waiting_for(kind), datetime.now(UTC)
    (wait,) = waits_of(agent.enqueue(**options), kind)
    assert began < datetime.fromisoformat(wait["since"]) < datetime.now(UTC) < datetime.fromisoformat(wait["due_at"])
    eventually(lambda: not workflow_of(server, agent).raw_description.pending_activities)
    letta.agents.messages.cancel(agent.id)
    assert sql(server, "SELECT kind FROM waits WHERE agent_id = %s AND resolved_at IS NULL", agent.id) == []
    assert agent.send().messages[-1].content == "OK."


def test_work_and_the_queue_show_in_the_same_form(make_agent, waits_of, letta, http):
    agent = make_agent(
        SEARCH, Answer("Asked.", wait=(release := threading.Event())), tool_rules=[GATE | {"deferred": True}]
    )
    first, second = agent.enqueue(), agent.enqueue()
    agent.script.wait_for_requests(2)
    assert [(wait["kind"], wait["deferred"]) for wait in waits_of(first, "approval")] == [
        ("model", False),
        ("approval", True),
    ]
    assert [wait["description"] for wait in waits_of(second, "queue")] == ["the runs before it"]
    release.set()
    finished(letta, second)
    assert http.get(f"/runs/{second.id}").json()["waits"] == []
    (deferred,) = waits_of(first, "approval")
    verdict = http.post(f"/approvals/{deferred['id']}", json={"approve": True}).json()
    assert http.get(f"/runs/{first.id}").json()["waits"] == []
    assert finished(letta, letta.runs.retrieve(verdict["next_run_id"])).stop_reason == "end_turn"


def test_a_claim_is_no_larger_after_many_steps_and_the_rules_still_count_them(make_agent, server):
    edits = [Call("memory_insert", {"label": "human", "new_string": f"Line {n}"}) for n in range(14)]
    limit = {"type": "max_count_per_step", "tool_name": "memory_insert", "max_count_limit": 13}
    agent = make_agent(*edits[:3], Fault(503), *edits[3:12], Fault(503), *edits[12:], tool_rules=[limit])
    agent.send()
    assert ("Line 12" in agent.block().value, "Line 13" in agent.block().value) == (True, False)
    markers = [event.marker_recorded_event_attributes for each in histories_of(server, agent) for event in each.events]
    results = [marker.details["result"].payloads[0].data for marker in markers if "result" in marker.details]
    early, *_, late = [len(data) for data in results if b'"replies":[{' in data and json.loads(data)["run"]]
    assert late < early + 10


def test_a_finished_task_keeps_its_answer_when_the_one_beside_it_is_cancelled(make_agent, letta):
    tasks = [Call("delegate", {"task": task}) for task in ("Quick", "Slow")]
    agent = make_agent(Answer(calls=tasks), otherwise=do_task, tools=["delegate"])
    run = agent.enqueue()
    eventually(lambda: of_kind(letta.runs.messages.list(run.id), "tool_return"))
    letta.agents.messages.cancel(agent.id, run_ids=[run.id])
    (results,) = of_kind(letta.runs.messages.list(run.id), "tool_return")
    assert [(each.status, each.tool_return[:8]) for each in results.tool_returns] == [
        ("success", "OK."),
        ("error", "The run "),
    ]


def test_a_message_that_is_sent_again_posts_its_webhook_once(make_agent, letta, server):
    with raw_server(lambda _: (200, {}, b"")) as receiver:
        agent, again = make_agent(), {"callback_url": receiver.url, "extra_headers": {"idempotency-key": "once"}}
        finished(letta, agent.enqueue(**again))
        agent.enqueue(**again)
        eventually(lambda: not sql(server, "SELECT 1 FROM outbox WHERE agent_id = %s", agent.id))
        assert len(receiver.requests) == 1

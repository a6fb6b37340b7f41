"""A tool answers "pending", and its result is delivered later."""

import threading

import httpx2
import pytest

from perdure.starter import Pending, Perdure, PerdureError, ToolContext, tool
from perdure.testing import Answer, Call
from tests.support.helpers import (
    call_keys,
    eventually,
    histories_of,
    outcome,
    refusals,
    tables_with,
    tool_results,
    wait_kinds,
    workflow_of,
)
from tests.support.mcp_configs import configured
from tests.support.services import signal
from tests.support.workers import user_service


class Desk:
    def __init__(self):
        self.calls, self.may_answer = [], threading.Event()
        self.may_answer.set()

    @tool
    def ask_legal(self, context: ToolContext):
        """Opens a ticket."""
        self.calls.append(context)
        self.may_answer.wait(60)
        return Pending()

    @tool(timeout_seconds=1)
    def ask_quickly(self, context: ToolContext):
        """Opens a ticket."""
        self.calls.append(context)
        return {"pending": True}

    @tool(background=True)
    async def start_export(self, name: str, context: ToolContext):
        """Starts an export."""
        self.calls.append(context)
        return f"{name} with {context.secrets['KEY'][::-1]}" if name == "small" else Pending()


@pytest.fixture
def desk(server):
    made = Desk()
    with user_service(server, tools=[made.ask_legal, made.ask_quickly, made.start_export]):
        yield made
        made.may_answer.set()


def deliver(http, call, **body):
    return http.post(f"/calls/{call.idempotency_key}/result", json=body)


@pytest.mark.parametrize("way", ["rest", "signal", "callback", "client"])
def test_a_result_comes_by_any_way_and_the_run_holds_nothing_meanwhile(
    make_agent, desk, http, server, way, check_replay
):
    agent = make_agent(Call("ask_legal"), tools=["ask_legal"])
    run = agent.post("Go", secrets={"KEY": "zq7zq7"})
    eventually(lambda: wait_kinds(http, run) == ["callback"])
    eventually(lambda: not workflow_of(server, agent).raw_description.pending_activities)
    (call,), body = desk.calls, {"value": {"key": "zq7zq7", "verdict": "fine"}}
    if way == "signal":
        signal(server, agent, "result", {"idempotency_key": call.idempotency_key, **body})
    elif way == "client":
        assert Perdure(server.url).deliver_result(call.idempotency_key, body["value"]) == "accepted"
    else:
        answer = deliver(http, call, **body) if way == "rest" else httpx2.post(call.callback_url, json=body)
        assert answer.json() == {"status": "accepted"}
    assert outcome(http, run)["text"] == "OK."
    assert tool_results(agent.requests[-1]) == ['{"key": "[secret KEY]", "verdict": "fine"}']
    assert deliver(http, call, **body).json() == {"status": "repeated"}
    assert deliver(http, call, value="no").status_code == 409
    assert (len(desk.calls), tables_with(server, "secret KEY").count("waits")) == (1, 0)
    check_replay(*histories_of(server, agent))


def test_a_callback_url_is_good_for_its_own_call_alone(make_agent, desk, http):
    runs = [make_agent(Call("ask_legal"), tools=["ask_legal"]).post() for _ in range(2)]
    eventually(lambda: [wait_kinds(http, run) for run in runs] == [["callback"]] * 2)
    first, second = desk.calls
    swapped = first.callback_url.replace(first.idempotency_key, second.idempotency_key)
    assert [httpx2.post(url, json={}).status_code for url in (swapped, first.callback_url + "0")] == [404, 404]
    assert "okay" in httpx2.post(first.callback_url, json={"okay": True}).json()["detail"]
    assert [wait_kinds(http, run) for run in runs] == [["callback"]] * 2


def test_a_result_that_comes_before_its_tool_has_answered_stands(make_agent, desk, http):
    desk.may_answer.clear()
    agent = make_agent(Call("ask_legal"), tools=["ask_legal"])
    run = agent.post()
    (call,) = eventually(lambda: desk.calls)
    assert deliver(http, call, ok=False, value="Refused.").json() == {"status": "early"}
    desk.may_answer.set()
    outcome(http, run)
    assert tool_results(agent.requests[-1])[0].endswith("Refused.")
    assert deliver(http, call, ok=False, value="Refused.").json() == {"status": "repeated"}


def test_a_deadline_gives_the_model_an_error_and_a_later_result_is_overdue(make_agent, desk, http, server):
    agent = make_agent(Call("ask_quickly"), tools=["ask_quickly"])
    agent.send()
    assert "No result came within 1 seconds" in tool_results(agent.requests[-1])[0]
    late = deliver(http, desk.calls[0], value="Done.")
    assert (late.status_code, "overdue" in late.text) == (410, True)
    signal(server, agent, "result", {"idempotency_key": desk.calls[0].idempotency_key})
    assert "overdue" in str(eventually(lambda: refusals(server, agent)))


def test_a_result_for_a_cancelled_or_an_unknown_call_is_told_so(make_agent, desk, http, letta, server):
    agent = make_agent(Call("ask_legal"), tools=["ask_legal"])
    run = agent.post()
    eventually(lambda: wait_kinds(http, run) == ["callback"])
    letta.agents.messages.cancel(agent.id)
    late = deliver(http, desk.calls[0], value="Done.")
    assert (late.status_code, "cancelled" in late.text) == (410, True)
    with pytest.raises(PerdureError, match="No call with the key"):
        Perdure(server.url).deliver_result(run.id.replace("run", "call"))


def test_a_steer_sets_a_pending_call_aside_and_a_caller_can_wait_for_what_comes_of_it(make_agent, desk, http, server):
    agent = make_agent(Call("ask_legal"), "Still waiting.", "Legal agrees.", tools=["ask_legal"])
    run = agent.post()
    eventually(lambda: wait_kinds(http, run) == ["callback"])
    assert outcome(http, agent.post("Any news?", if_busy="steer"))["text"] == "Still waiting."
    with Perdure(server.url) as perdure:
        with pytest.raises(TimeoutError, match="ask_legal"):
            perdure.wait(run.id, timeout=0.2, through_late_results=True)
        deliver(http, desk.calls[0], value="Agreed.")
        last = perdure.wait(run.id, timeout=30, through_late_results=True)
        assert (last.text, perdure.wait(run.id).text) == ("Legal agrees.", "Still waiting.")
    assert "> Agreed." in agent.requests[-1].last.text
    assert http.get(f"/runs/{last.run_id}").json()["turn_id"] == run.id


def test_a_caller_gets_the_reply_to_a_late_result_that_joined_another_turn(make_agent, desk, http, server):
    go_on = threading.Event()
    steps = Call("start_export", {"name": "big"}), "Started.", Call("wait", {"seconds": 600})
    agent = make_agent(*steps, Answer("It is out.", wait=go_on), tools=["start_export", "wait"])
    outcome(http, first := agent.post())
    other = agent.post("Take your time")
    eventually(lambda: wait_kinds(http, other) == ["sleep"])
    deliver(http, eventually(lambda: desk.calls)[0], value="Exported.")
    agent.script.wait_for_requests(4)
    whole = f"/runs/{first.id}/outcome?through_late_results=true"
    assert http.get(whole).json()["status"] == "running"
    go_on.set()
    assert (http.get(f"{whole}&wait_seconds=30").json()["text"], outcome(http, other)["text"]) == ("It is out.",) * 2


def test_a_caller_can_wait_through_an_approval_that_a_late_result_leads_to(make_agent, desk, http):
    gate = {"type": "requires_approval", "tool_name": "ask_legal", "deferred": True}
    steps = Call("start_export", {"name": "big"}), "Started.", Call("ask_legal"), "Asked.", "Signed."
    agent = make_agent(*steps, tools=["start_export", "ask_legal"], extra_body={"tool_rules": [gate]})
    outcome(http, run := agent.post())
    deliver(http, eventually(lambda: desk.calls)[0], value="Exported.")
    (approval,) = eventually(lambda: len(agent.requests) == 4 and http.get(f"/approvals/?agent_id={agent.id}").json())
    http.post(f"/approvals/{approval['id']}", json={"approve": True}).raise_for_status()
    eventually(lambda: len(desk.calls) == 2)
    whole = f"/runs/{run.id}/outcome?through_approvals=true&through_late_results=true"
    assert http.get(whole).json()["status"] == "running"
    deliver(http, desk.calls[1], value="Agreed.")
    assert http.get(f"{whole}&wait_seconds=30").json()["text"] == "Signed."


def test_a_retry_after_a_cancel_names_the_call_that_was_pending(make_agent, desk, http, letta):
    agent = make_agent(Call("ask_legal"), tools=["ask_legal"])
    run = agent.post()
    eventually(lambda: wait_kinds(http, run) == ["callback"])
    letta.agents.messages.cancel(agent.id)
    outcome(http, http.post(f"/runs/{run.id}/retry").json()["id"])
    assert "already run: ask_legal" in agent.requests[-1].last.text


def test_a_copy_is_told_that_no_late_result_will_reach_it(make_agent, desk, http, letta):
    agent = make_agent(Call("start_export", {"name": "big"}), "Started.", tools=["start_export"])
    outcome(http, agent.post())
    fork = http.post("/conversations/default/fork", params={"agent_id": agent.id}).raise_for_status().json()
    (imported,) = letta.agents.import_file(file=http.get(f"/agents/{agent.id}/export").content).agent_ids
    told = []
    for owner in (f"conversations/{fork['id']}", f"agents/{imported}", f"agents/{agent.id}"):
        http.post(f"/{owner}/messages", json={"input": "Any news?"}).raise_for_status()
        told.append("your open calls to start_export" in agent.requests[-1].text)
    assert told == [True, True, False]


def test_an_agent_starts_several_things_goes_on_talking_and_hears_of_each(make_agent, desk, http, server, check_replay):
    starts = Answer(calls=[Call("start_export", {"name": name}) for name in ("first", "second")])
    agent, own = make_agent(starts, "Started.", tools=["start_export", "wait"]), {"secrets": {"KEY": "abcdef"}}
    assert outcome(http, agent.post(**own))["text"] == "Started."
    eventually(lambda: len(desk.calls) == 2)
    agent.script.add(
        Call("wait", {"seconds": 600}), Call("start_export", {"name": "small"}), Call("wait", {"seconds": 600})
    )
    run = agent.post("Wait for one", **own)
    eventually(lambda: wait_kinds(http, run) == ["sleep"])
    first, second = (next(call for call in desk.calls if call.idempotency_key == key) for key in late_keys(http, agent))
    deliver(http, second, value="Second is out.")
    assert outcome(http, run)["text"] == "OK."
    assert ("ended early" in agent.requests[3].text, "> Second is out." in agent.requests[3].last.text) == (True, True)
    eventually(lambda: "> small with fedcba" in agent.requests[-1].text)
    deliver(http, first, value="First is out.")
    eventually(lambda: "> First is out." in agent.requests[-1].last.text)
    check_replay(*histories_of(server, agent))


def late_keys(http, agent):
    return [wait["description"].rpartition(" ")[2] for wait in http.get(f"/runs/{agent.runs()[0].id}").json()["waits"]]


def test_a_wait_lasts_its_time_unless_a_steer_ends_it(make_agent, http):
    agent = make_agent(
        Call("wait", {"seconds": 1}), Call("wait", {"seconds": -1}), Call("wait", {"seconds": 600}), tools=["wait"]
    )
    run = agent.post()
    eventually(lambda: len(agent.requests) == 3 and wait_kinds(http, run) == ["sleep"])
    assert outcome(http, agent.post("Stop waiting", if_busy="steer"))["text"] == "OK."
    whole, refused, ended = tool_results(agent.requests[-1])
    assert ("early" in whole, "seconds" in refused, "early" in ended) == (False, True, True)


def hand_out():
    """Hands its callback to someone else."""
    import os

    print(os.environ.get("PERDURE_CALLBACK_URL"))
    return {"pending": True}


def test_a_python_tool_is_pending_only_if_it_has_a_timeout(make_agent, make_tool, http):
    make_tool(hand_out)
    agent = make_agent(tools=["hand_out"])
    assert agent.use("hand_out").tool_return == '{"pending": true}'
    make_tool(hand_out, extra_body={"timeout_seconds": 60})
    agent.script.add(Call("hand_out"))
    run = agent.post()
    eventually(lambda: wait_kinds(http, run) == ["callback"])
    http.post(f"/calls/{call_keys(http, agent)[-1]}/result", json={"value": 7}).raise_for_status()
    outcome(http, run)
    assert tool_results(agent.requests[-1])[-1] == "7"


def test_an_mcp_server_s_task_is_polled_until_it_ends_and_cancelled_with_its_run(make_agent, letta, http, monkeypatch):
    monkeypatch.setenv("WITH_TASKS", "1")
    with configured("streamable_http") as config:
        created = letta.mcp_servers.create(server_name="tasks", config=config)
        calls = [Call("build", {"ending": ending}) for ending in ("completed", "failed", "input_required", "forgotten")]
        agent = make_agent(Answer(calls=calls), tools=["build", "cancelled_builds"])
        agent.send()
        built, failed, asking, forgotten = tool_results(agent.requests[-1])
        assert (built, "Out of disk." in failed, "asked for input" in asking) == ("Built.", True, True)
        assert "outcome is unknown" in forgotten
        assert "Compiling." in [event["text"] for event in http.get(f"/agents/{agent.id}/events").json()]
        agent.script.add(Call("build", {"ending": "working"}))
        run = agent.post()
        eventually(lambda: wait_kinds(http, run) == ["callback"])
        letta.agents.messages.cancel(agent.id)
        eventually(lambda: "working" in letta.agents.tools.run("cancelled_builds", agent_id=agent.id).func_return)
    letta.mcp_servers.delete(created.id)

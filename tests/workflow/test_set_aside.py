"""A steer does not wait for a slow call. That runs on, and its result comes as a message."""

import threading

import pytest

from perdure.starter import ToolContext, tool
from perdure.testing import Answer, Call, Fault
from tests.support.helpers import (
    ASK,
    effects,
    eventually,
    histories_of,
    outcome,
    sql,
    wait_kinds,
    with_temporal,
    write_line,
)
from tests.support.workers import user_service


class Deploy:
    def __init__(self):
        self.calls, self.may_end = [], threading.Event()

    @tool
    def deploy(self, context: ToolContext):
        """Takes its time."""
        self.calls.append(context)
        self.may_end.wait(60)
        return "deployed"


@pytest.fixture
def deploy(server):
    with user_service(server, tools=[(made := Deploy()).deploy]):
        yield made
        made.may_end.set()


def steer(agent, http, first, **fields):
    """Requires that the model hears of it, and answers, while the call is still under way."""
    run = agent.post("How is it going?", if_busy="steer", **fields)
    assert [outcome(http, each)["text"] for each in (run, first)] == ["Under way."] * 2
    *_, set_aside, told = agent.requests[-1].turns
    assert ("still running" in set_aside.text, "How is it going?" in told.text) == (True, True)
    assert wait_kinds(http, first) == ["late"]


def told_later(agent):
    return eventually(lambda: [each.last.text for each in agent.requests if "was still running" in each.last.text])


def test_a_tool_in_a_worker_runs_on_and_its_result_has_its_caller_s_context(
    make_agent, deploy, http, server, check_replay
):
    agent, own = (
        make_agent(Call("deploy"), "Under way.", Call("deploy"), tools=["deploy"]),
        {"context": {"user": 1}, "secrets": {"KEY": "zq7"}},
    )
    first = agent.post("Deploy", **own)
    eventually(lambda: deploy.calls)
    steer(agent, http, first, **own)
    deploy.may_end.set()
    assert "> deployed" in told_later(agent)[0]
    assert outcome(http, agent.runs()[-1])["text"] == "OK."
    assert [(call.context, call.secrets) for call in deploy.calls] == [tuple(own.values())] * 2
    assert sql(server, "SELECT kind FROM waits WHERE agent_id = %s", agent.id) == []
    check_replay(*histories_of(server, agent))


def test_a_python_tool_runs_once_and_its_result_joins_the_turn_without_skipping_its_calls(
    make_agent, make_tool, http, server
):
    make_tool(write_line)
    slow, release = Call("write_line", {"text": "slow", "then_sleep": 4}), threading.Event()
    agent = make_agent(slow, Answer(calls=[Call("write_line", {"text": "next"})], wait=release), tools=["write_line"])
    first = agent.post("Go")
    eventually(lambda: effects(server, agent))
    agent.post("Also this", if_busy="steer")
    eventually(lambda: len(agent.runs()) == 3)
    release.set()
    assert (outcome(http, first)["text"], effects(server, agent)) == ("OK.", ["slow", "next"])
    assert "> written" in agent.requests[-1].last.text
    assert [run.merged_into for run in agent.runs()] == [None, first.id, first.id]


@pytest.mark.parametrize("kind", ["agent", "task"])
def test_a_wait_for_another_agent_or_a_task_is_set_aside(make_agent, http, kind):
    slow = Answer("Forty-two.", wait=(release := threading.Event()))
    if kind == "agent":
        agent = make_agent(
            Call(ASK, {"other_agent_id": make_agent(slow).id, "message": "Well?"}), "Under way.", tools=[ASK]
        )
    else:
        agent = make_agent(Call("delegate", {"task": "Count"}), slow, "Under way.", tools=["delegate"])
    first = agent.post("Go")
    eventually(lambda: wait_kinds(http, first) == [kind] and (kind == "agent" or len(agent.requests) == 2))
    steer(agent, http, first)
    release.set()
    assert "> Forty-two." in told_later(agent)[0]


def test_a_call_that_a_rule_of_order_depends_on_is_waited_for(make_agent, deploy, http):
    agent = make_agent(Call("deploy"), tools=["deploy"], tool_rules=[{"type": "run_first", "tool_name": "deploy"}])
    first = agent.post("Deploy")
    eventually(lambda: deploy.calls)
    run = agent.post("Hurry", if_busy="steer")
    assert http.get(f"/runs/{run.id}/outcome", params={"wait_seconds": 2}).json()["status"] == "running"
    deploy.may_end.set()
    outcome(http, first)
    assert ("deployed" in agent.requests[1].text, "Hurry" in agent.requests[1].text) == (True, True)


def test_a_result_outlasts_the_failure_of_its_run(make_agent, deploy, http):
    agent = make_agent(Call("deploy"), Fault(401), tools=["deploy"])
    agent.post("Deploy")
    eventually(lambda: deploy.calls)
    assert outcome(http, agent.post("Well?", if_busy="steer"))["status"] == "failed"
    deploy.may_end.set()
    assert "> deployed" in told_later(agent)[0]


def test_if_its_workflow_is_lost_the_model_is_told_that_the_outcome_is_unknown(make_agent, deploy, http, server):
    agent = make_agent(Call("deploy"), "Under way.", tools=["deploy"])
    first = agent.post("Deploy")
    eventually(lambda: deploy.calls)
    steer(agent, http, first)
    with_temporal(server, lambda client: client.get_workflow_handle(agent.id).terminate())
    agent.post("Hello")
    eventually(lambda: "The outcome is unknown" in agent.requests[-1].text)
    assert len(deploy.calls) == 1


def test_a_call_can_be_cancelled_after_its_run_has_ended(make_agent, deploy, http, letta):
    agent = make_agent(Call("deploy"), "Under way.", tools=["deploy"])
    first = agent.post("Deploy")
    eventually(lambda: deploy.calls)
    steer(agent, http, first)
    assert letta.agents.messages.cancel(agent.id) == {deploy.calls[0].idempotency_key: "cancelled"}
    assert deploy.calls[0].cancelled.wait(20)
    agent.send("Well?")
    assert ("No result will come" in agent.requests[-1].text, wait_kinds(http, first)) == (True, [])


def test_erasing_a_task_s_late_answer_takes_what_was_said_in_the_task(make_agent, http, server):
    slow = Answer("Forty-two.", wait=(release := threading.Event()))
    agent = make_agent(Call("delegate", {"task": "Count"}), slow, "Under way.", tools=["delegate"])
    first = agent.post("Go")
    eventually(lambda: len(agent.requests) == 2)
    steer(agent, http, first)
    release.set()
    told_later(agent)
    holding = "SELECT id, role FROM messages WHERE agent_id = %s AND parts::text LIKE '%%Forty-two%%'"
    (notice_id,) = [message_id for message_id, role in sql(server, holding, agent.id) if role == "notice"]
    agent.erase("messages", notice_id)
    assert sql(server, holding, agent.id) == []

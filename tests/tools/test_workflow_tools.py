"""A user's own workflow is a tool."""

import pytest
from temporalio.client import WorkflowExecutionStatus

from perdure.testing import Answer, Call
from tests.support.helpers import (
    asked,
    call_keys,
    eventually,
    histories_of,
    outcome,
    results,
    sql,
    tool_results,
    wait_kinds,
    with_temporal,
    yes,
)
from tests.support.release_workflows import Batch, Endless, RollOut, Soak
from tests.support.workers import user_service

TOOLS = ["roll_out", "soak", "batch", "endless"]


def releases(server):
    return user_service(server, workflow_tools=[RollOut, Soak, Batch, Endless], task_queue="releases")


def status_of(server, key):
    return with_temporal(server, lambda client: client.get_workflow_handle(key).describe()).status


def started(server, http, agent):
    """The id of the agent's latest workflow, once that is running."""

    async def is_running(client):
        return [each async for each in client.list_workflows(f"WorkflowId = '{key}'")]

    key = eventually(lambda: call_keys(http, agent))[-1]
    eventually(lambda: with_temporal(server, is_running))
    return key


def tell(server, key, text):
    with_temporal(server, lambda client: client.get_workflow_handle(key).signal("tell", text))


def test_its_result_failure_and_timeout_reach_the_model(make_agent, server, http, check_replay):
    with releases(server):
        calls = [
            Call("roll_out", {"version": "1.2"}),
            Call("roll_out", {"version": "bad"}),
            Call("roll_out"),
            Call("endless"),
        ]
        agent = make_agent(Answer(calls=calls), tools=TOOLS)
        live, failed, refused, late = results(agent.send(extra_body={"context": {"team": 4}}))
        assert live.tool_return == '{"for": {"team": 4}, "live": "1.2"}'
        assert (failed.status, failed.tool_return) == ("error", "The workflow failed: The canary is unwell.")
        assert ("Wrong arguments" in refused.tool_return, "so it was cancelled" in late.tool_return) == (True, True)
        first, *_, endless = call_keys(http, agent)
        eventually(lambda: status_of(server, endless) is WorkflowExecutionStatus.CANCELED)
    follower = with_temporal(server, lambda client: client.get_workflow_handle(f"{agent.id}/{first}").fetch_history())
    check_replay(follower, *histories_of(server, agent))


def test_it_is_started_once_and_outlasts_the_agent_s_workflow_and_the_user_s_worker(make_agent, server, http):
    with releases(server):
        agent = make_agent(Call("soak", {"service": "shop"}), tools=TOOLS)
        run = agent.post()
        key = started(server, http, agent)
    assert wait_kinds(http, run) == ["workflow"]
    assert http.post(f"/calls/{key}/result", json={"value": "forged"}).status_code == 409
    with_temporal(server, lambda client: client.get_workflow_handle(agent.id).terminate())
    agent.post("Hello")
    tell(server, key, "held")
    with releases(server):
        outcome(http, run)
    assert (tool_results(agent.requests[1]), call_keys(http, agent)) == (["shop eu held"], [key])


@pytest.mark.parametrize("call", [Call("soak", {"service": "shop"}), Call("batch")])
@pytest.mark.parametrize("how", ["cancel", "delete"])
def test_it_is_cancelled_with_its_run_or_its_agent(make_agent, server, http, letta, call, how):
    with releases(server):
        agent = make_agent(call, tools=TOOLS)
        agent.post()
        key = started(server, http, agent)
        letta.agents.messages.cancel(agent.id) if how == "cancel" else letta.agents.delete(agent.id)
        eventually(lambda: status_of(server, key) is WorkflowExecutionStatus.CANCELED)


def test_one_in_the_background_tells_the_agent_when_it_ends_however_that_is(make_agent, server, http):
    with releases(server):
        agent = make_agent(Call("batch"), "Started.", tools=TOOLS)
        assert outcome(http, agent.post())["text"] == "Started."
        key = started(server, http, agent)
        with_temporal(server, lambda client: client.get_workflow_handle(key).terminate())
        eventually(lambda: "> The workflow was terminated." in agent.requests[-1].last.text)


def test_it_needs_a_queue_that_is_not_perdure_s_and_goes_with_an_export(make_agent, http, letta, server):
    body = {"json_schema": {"name": "forget_all"}, "workflow_type": "Forget"}
    assert "task_queue" in http.put("/tools/", json=body).text
    assert "workflow_type" in http.put("/tools/", json=body | {"source_code": "def f(): pass"}).text
    tool_id = http.put("/tools/", json=body | {"task_queue": "perdure", "background": True}).json()["id"]
    agent = make_agent(Call("forget_all"), tools=["forget_all"])
    agent.send()
    eventually(lambda: "Perdure's own task queue" in agent.requests[-1].text)
    exported = http.get(f"/agents/{agent.id}/export").content
    letta.tools.delete(tool_id)
    imported = http.post("/agents/import", files={"file": ("agent.af", exported)})
    assert "will start the workflow Forget" in imported.text
    (again,) = http.get("/tools/", params={"name": "forget_all"}).json()
    assert (again["workflow_type"], again["background"]) == ("Forget", True)


def test_a_call_whose_own_workflow_is_lost_has_an_unknown_outcome(make_agent, server, http):
    with releases(server):
        agent = make_agent(Call("soak", {"service": "api"}), tools=TOOLS)
        run = agent.post()
        following = f"{agent.id}/{started(server, http, agent)}"
        with_temporal(server, lambda client: client.get_workflow_handle(following).terminate())
        sql(server, "DELETE FROM sweep_leases")  # So that the sweep is due.
        outcome(http, run)
    assert "its workflow was lost" in tool_results(agent.requests[-1])[0]


def test_cancelling_the_run_after_a_pause_cancels_what_was_started_before_it(make_agent, server, http, letta):
    rules = [{"type": "requires_approval", "tool_name": "soak"}]
    with releases(server):
        agent = make_agent(Call("batch"), Call("soak"), tools=TOOLS, tool_rules=rules)
        (call,) = asked(agent.send())
        key = started(server, http, agent)
        going_on = letta.agents.messages.create_async(
            agent.id, messages=[{"type": "approval", "approvals": [yes(call)]}]
        )
        letta.agents.messages.cancel(agent.id, run_ids=[going_on.id])
        eventually(lambda: status_of(server, key) is WorkflowExecutionStatus.CANCELED)

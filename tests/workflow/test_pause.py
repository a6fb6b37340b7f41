"""Pausing an agent or a fleet."""

import threading
import time

from perdure.testing import Answer, Call
from tests.support.helpers import effects, eventually, outcome, run_cli, sql, wait_kinds, workflow_of, write_line
from tests.support.services import signal, temporal_cli

REMEMBER = Call("memory_insert", {"label": "human", "new_string": "Likes tea"})


def test_a_running_turn_stops_before_its_next_effect_and_goes_on_from_there(make_agent, make_tool, http, server):
    make_tool(write_line)
    calls, release = [REMEMBER, Call("write_line", {"text": "once"})], threading.Event()
    agent = make_agent(Answer(calls=calls, wait=release), "Done.", tools=["write_line"])
    first = agent.post()
    agent.script.wait_for_requests(1)
    assert agent.pause()["paused"] is True
    second = agent.post()
    release.set()
    eventually(lambda: wait_kinds(http, first) == wait_kinds(http, second) == ["hold"])
    eventually(lambda: not workflow_of(server, agent).raw_description.pending_activities)
    assert (effects(server, agent), len(agent.requests)) == ([], 1)
    assert agent.resume()["paused"] is False
    assert [outcome(http, run)["text"] for run in (first, second)] == ["Done.", "OK."]
    assert (effects(server, agent), agent.block().value.count("tea")) == (["once"], 1)


def test_a_template_s_pause_holds_its_fleet_and_writes_to_no_agent(model, letta, http, server):
    script = model.script()
    http.put("/templates/fleet", json={"agent": {"model": script.handle}}).raise_for_status()
    agents = [letta.agents.create(extra_body={"template": "fleet"}) for _ in range(3)]
    http.post(f"/agents/{agents[0].id}/pause").raise_for_status()
    rows = "SELECT xmin::text FROM agents WHERE template = 'fleet' ORDER BY id"
    before = sql(server, rows)
    assert (http.post("/templates/fleet/pause").json()["paused"], sql(server, rows)) == (True, before)
    http.put("/templates/fleet", json={"agent": {"model": script.handle, "system": "New."}}).raise_for_status()
    own, staying, leaving = [letta.agents.messages.create_async(agent.id, input="Hi") for agent in agents]
    eventually(lambda: all(wait_kinds(http, run) == ["hold"] for run in (own, staying, leaving)))
    assert http.post(f"/agents/{agents[1].id}/resume").json()["paused"] is True
    http.patch(f"/agents/{agents[2].id}", json={"template": ""}).raise_for_status()
    assert (outcome(http, leaving)["text"], len(script.requests)) == ("OK.", 1)
    http.post("/templates/fleet/resume").raise_for_status()
    assert outcome(http, staying)["text"] == "OK."
    eventually(lambda: wait_kinds(http, own) == ["hold"])
    assert http.post("/templates/nothing/pause").status_code == 404


def test_schedules_do_not_pile_up_and_the_sleep_time_agent_is_paused_too(make_agent, http):
    agent = make_agent(enable_sleeptime=True)
    agent.pause()
    assert http.get(f"/agents/{agent.state.managed_group.agent_ids[0]}").json()["paused"] is True
    body = {
        "messages": [{"role": "user", "content": "Tick"}],
        "schedule": {"type": "recurring", "cron_expression": "* * * * * *"},
    }
    made = http.post(f"/agents/{agent.id}/schedule", json=body).raise_for_status().json()
    eventually(agent.runs)
    time.sleep(3)
    http.delete(f"/agents/{agent.id}/schedule/{made['id']}").raise_for_status()
    assert (len(agent.runs()), agent.requests) == (1, [])


def test_signals_and_commands_pause_and_resume(make_agent, server, http):
    agent = make_agent()
    temporal_cli(server, "workflow", "signal", "-w", agent.id, "--name", "pause")
    eventually(lambda: http.get(f"/agents/{agent.id}").json()["paused"])
    assert run_cli(server, "runs", "answer", agent.post().id, "Mine.").returncode == 0
    assert "goes on" in run_cli(server, "agents", "resume", agent.id).stdout
    assert "is paused" in run_cli(server, "agents", "pause", agent.id).stdout
    assert "is reject" in run_cli(server, "agents", "message", agent.id, "Hi", "--if-busy", "reject", "--json").stderr
    signal(server, agent, "resume", {})
    assert (outcome(http, agent.post())["text"], "Mine." in agent.requests[0].text) == ("OK.", True)

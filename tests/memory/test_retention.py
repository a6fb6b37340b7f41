"""Erasing all before a time, on request and by an agent's retention."""

import threading
from datetime import UTC, datetime
from uuid import uuid4

from perdure.testing import Answer, Call
from tests.support.helpers import asked, eventually, run_cli, said, sql, tables_with, yes

NO_WARNING = {"compaction_settings": {"warn": False}}


def now():
    return datetime.now(UTC).isoformat()


def age(server, agent, days):
    """Makes all that the agent has so far that much older."""
    own = {
        "messages": "agent_id = %s",
        "runs": "agent_id = %s",
        "steps": "agent_id = %s",
        "snapshots": "conversation_id = %s",
        "block_revisions": "block_id IN (SELECT block_id FROM agent_blocks WHERE agent_id = %s)",
    }
    updates = [
        f"{t}_ AS (UPDATE {t} SET created_at = created_at - interval '{days} days' WHERE {w})" for t, w in own.items()
    ]
    sql(server, f"WITH {', '.join(updates)} SELECT 1", *[agent.id] * len(own))
    agent.has_erased = True


def compact(letta, agent):
    letta.agents.messages.compact(agent.id, compaction_settings={"mode": "all"})


def idle(server, agent):
    jobs = "SELECT 1 FROM erasure_jobs WHERE agent_id = %s AND completed_at IS NULL"
    eventually(
        lambda: (
            not sql(
                server,
                jobs + " UNION SELECT 1 FROM runs WHERE agent_id = %s AND stop_reason IS NULL",
                agent.id,
                agent.id,
            )
        )
    )


def test_many_batches_rewrite_the_summary_once_from_what_is_left(make_agent, letta, server, http):
    mark = f"zq{uuid4().int}"
    opening = [{"role": role, "content": f"{mark} {n}"} for n in range(230) for role in ("user", "assistant")]
    agent = make_agent(
        summary=lambda request: f"{mark * (mark in request.text)} {'later' in request.text}",
        **NO_WARNING,
        initial_message_sequence=opening,
    )
    compact(letta, agent)
    before = now()
    kept_step = agent.send("Said later").messages[0].step_id
    compact(letta, agent)
    calls = len(agent.summary_requests)
    receipt = agent.erase_before(before)
    idle(server, agent)
    assert (receipt["status"], receipt["removed"]["messages"], receipt["removed"]["summaries"]) == ("completed", 461, 1)
    assert (len(agent.summary_requests), tables_with(server, mark)) == (calls + 1, [])
    assert agent.context()["summary_memory"].split()[1] == "True"
    assert said(agent.history(), "user") == ["Said later"]
    fork = http.post(f"/steps/{kept_step}/fork").raise_for_status().json()
    assert said(letta.agents.messages.create(fork["id"], input="Hi").messages) == ["OK."]
    exported = http.get(f"/agents/{agent.id}/export").content
    assert http.post("/agents/import", files={"file": ("a.af", exported)}).is_success


def test_a_turn_from_before_is_waited_for_and_an_approval_must_be_answered(make_agent, letta, server, http):
    agent = make_agent(
        Call("fact_search", {"query": "x"}),
        tools=["fact_search"],
        tool_rules=[{"type": "requires_approval", "tool_name": "fact_search"}],
    )
    (call,) = asked(agent.send("Secret"))
    assert "still waiting" in http.post(f"/agents/{agent.id}/erase", json={"before": now()}).text
    agent.script.add(Answer("Done.", wait=(free := threading.Event())))
    before = now()
    letta.agents.messages.create_async(agent.id, messages=[{"type": "approval", "approvals": [yes(call)]}])
    (erasing := threading.Thread(target=agent.erase_before, args=[before])).start()
    eventually(
        lambda: sql(server, "SELECT 1 FROM erasure_jobs WHERE agent_id = %s AND receipt->>'waits_for' <> ''", agent.id)
    )
    assert said(agent.history(), "user") == ["Secret"]
    free.set()
    erasing.join()
    assert (said(agent.history(), "user"), said(agent.history())) == ([], [])
    assert agent.runs() == []
    assert said(agent.send().messages) == ["OK."]


def test_what_was_learned_or_is_shared_can_stay(make_agent, letta, server):
    shared = letta.blocks.create(label="news", value="One")
    agent, _ = make_agent(block_ids=[shared.id]), make_agent(block_ids=[shared.id])
    letta.blocks.update(shared.id, value="Two")
    agent.tell("Ada", "likes", "tea")
    agent.send()
    agent.has_erased = True
    assert "minutes or months" in run_cli(server, "memory", "erase", agent.id, "--before", "6m", "-y").stderr
    printed = run_cli(server, "memory", "erase", agent.id, "--before", "now", "--keep-learned", "-y").stdout
    assert f"Shared blocks with their revisions: {shared.id}" in printed
    assert (len(agent.facts()), len(agent.revisions("news")), said(agent.history())) == (1, 2, [])


def test_each_kind_is_kept_for_its_own_days(make_agent, letta, server, http):
    agent = make_agent(**NO_WARNING)
    for text, days_later in [("Day70", 30), ("Day40", 20), ("Day20", 15), ("Day5", 5)]:
        agent.send(text)
        letta.agents.blocks.update("human", agent_id=agent.id, value=text)
        compact(letta, agent)
        age(server, agent, days_later)
    calls = len(agent.summary_requests)
    agent.update(extra_body={"retention": {"messages": 30, "block_revisions": 10, "runs": 60}})
    eventually(lambda: len(agent.revisions()) == 2)
    idle(server, agent)
    assert said(agent.history(), "user") == ["Day20", "Day5"]
    assert [each["value"] for each in agent.revisions()] == ["Day20", "Day5"]  # The first was replaced 5 days ago.
    assert len(agent.runs()) == 3
    (again,) = agent.summary_requests[calls:]
    assert ("Day5" in again.text, "Day20" in again.text) == (True, False)
    assert http.get("/usage", params={"agent_id": agent.id}).json()[0]["runs"] == 4
    oldest_step = http.get("/steps/", params={"agent_id": agent.id, "order": "asc"}).json()[0]["id"]
    assert "erased" in http.post(f"/steps/{oldest_step}/fork").text
    assert "+Day20" in http.get(f"/blocks/{agent.block().id}/diff", params={"version": 4}).json()["diff"]
    assert said(agent.send().messages) == ["OK."]


def test_an_idle_agent_is_held_to_its_template_s_new_retention(make_agent, server, http):
    agent, route = make_agent(), f"/templates/t{uuid4().hex[:8]}"
    http.put(route, json={"agent": {"model": agent.script.handle}}).raise_for_status()
    agent.update(extra_body={"template": route.split("/")[-1]})
    agent.send(mark := f"zq{uuid4().int}")
    age(server, agent, 91)
    http.put(route, json={"agent": {"model": agent.script.handle, "retention": 90}}).raise_for_status()
    eventually(lambda: not sql(server, "SELECT 1 FROM snapshots WHERE conversation_id = %s", agent.id))
    assert tables_with(server, mark) == []
    assert http.patch(f"/agents/{agent.id}", json={"retention": {"messages": 0}}).status_code == 422
    assert http.patch(f"/agents/{agent.id}", json={"retention": {}}).json()["retention"] is None

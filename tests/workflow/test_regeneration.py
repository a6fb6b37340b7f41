"""A last turn is answered afresh, or with an edited message."""

import threading

import pytest

from perdure.testing import Answer, Call
from tests.support.helpers import (
    asked,
    effects,
    eventually,
    of_kind,
    outcome,
    prose,
    said,
    tables_with,
    write_line,
    yes,
)

LEARN = [
    Call("memory_insert", {"label": "human", "new_string": "Owns a wombat"}),
    Call("archival_memory_insert", {"content": "A wombat note"}),
    Call("fact_assert", {"subject": "Ada", "predicate": "pet", "object": "wombat", "replaces": True}),
    Call("skill_write", {"name": "wombats", "description": "On wombats", "instructions": "Feed it."}),
]
TOOLS = ["archival_memory_insert", "fact_assert", "skill_write"]


@pytest.fixture
def regenerate(http, letta):
    def again(run, **body):
        new = letta.runs.retrieve(http.post(f"/runs/{run.id}/regenerate", json=body).raise_for_status().json()["id"])
        assert outcome(http, new)["status"] == "completed"
        return new

    return again


def finished_turn(agent, http, text="Hello", **fields):
    outcome(http, run := agent.post(text, **fields))
    return run


def test_the_old_attempt_leaves_prompt_history_search_and_memory(make_agent, http, letta, regenerate):
    agent = make_agent("Hi.", Answer(calls=LEARN), "A wombat!", "Second try.", tools=TOOLS)
    agent.tell("Ada", "pet", "cat")
    before = agent.block().value
    finished_turn(agent, http)
    run = finished_turn(agent, http, "Guess my pet")
    assert agent.search("wombat")
    new = regenerate(run)
    assert "wombat" not in agent.requests[-1].text
    assert agent.requests[-1].turns == agent.requests[1].turns
    assert (said(agent.history()), said(agent.history(), "user")) == (["Hi.", "Second try."], ["Hello", "Guess my pet"])
    assert "wombat" not in str(agent.search("wombat"))
    assert (agent.block().value, letta.agents.passages.list(agent.id)) == (before, [])
    assert [fact["object"] for fact in agent.facts()] == ["cat"]
    assert http.get(f"/agents/{agent.id}/skills").json() == []
    assert regenerate(run).id == new.id
    assert "A wombat!" in said(agent.history(include_err=True))
    exported = http.get(f"/agents/{agent.id}/export").content
    (copy,) = http.post("/agents/import", files={"file": ("agent.af", exported)}).json()["agent_ids"]
    letta.agents.messages.create(copy, input="Again")
    assert "wombat" not in agent.requests[-1].text


def test_an_edit_that_someone_has_built_on_stays_and_the_model_is_told(make_agent, http, letta, regenerate):
    agent = make_agent(Answer(calls=LEARN[:3]), tools=TOOLS)
    run = finished_turn(agent, http)
    letta.agents.blocks.update("human", agent_id=agent.id, value=f"{agent.block().value} named Bo")
    agent.tell("Ada", "pet", "dog")
    regenerate(run)
    assert "wombat named Bo" in agent.block().value
    assert {fact["object"] for fact in agent.facts()} == {"wombat", "dog"}
    assert 'Your edit of the block "human"' in agent.requests[-1].last.text


def test_an_outside_effect_is_told_and_never_repeated(make_agent, make_tool, http, server, regenerate):
    make_tool(write_line)
    first, other = Call("write_line", {"text": "ibis4"}), Call("write_line", {"text": "other"})
    agent = make_agent(first, "Done.", other, "Again.", first, "Third.", first, other, "Edited.", tools=["write_line"])
    run = regenerate(finished_turn(agent, http))
    assert ("You called write_line" in agent.requests[2].last.text, "ibis4" in agent.requests[2].last.text) == (
        True,
        True,
    )
    run = regenerate(run)
    assert (effects(server, agent), agent.requests[4].text.count("You called write_line")) == (["ibis4"], 1)
    regenerate(run, input="Write the other one")
    assert (effects(server, agent), said(agent.history(), "user")) == (["ibis4", "other"], ["Write the other one"])
    for call in of_kind(agent.history(include_err=True), "tool_call"):
        agent.erase("messages", call.id)
    assert tables_with(server, "ibis4") == []


def test_a_running_turn_is_stopped_and_only_the_last_can_be_replaced(make_agent, http, regenerate):
    never = threading.Event()
    agent = make_agent("One.", Answer("Slow.", wait=never), "Quick.")
    first, second = finished_turn(agent, http), agent.post("Second")
    eventually(lambda: len(agent.requests) == 2)
    assert "last turn" in http.post(f"/runs/{first.id}/regenerate").text
    regenerate(second)
    never.set()
    assert (said(agent.history()), "is closed" in agent.requests[-1].text) == (["One.", "Quick."], False)
    assert "has been regenerated" in http.post(f"/runs/{second.id}/retry").text
    assert "empty" in http.post(f"/runs/{second.id}/regenerate", json={"input": " "}).text


def test_a_customer_s_turn_can_be_replaced_behind_an_internal_one(make_agent, http, regenerate):
    agent = make_agent("Old.", "Noted.", "New.")
    run = finished_turn(agent, http, "Where is it?", audience="customer")
    finished_turn(agent, http, "It has shipped")
    regenerate(run)
    assert ("Old." in agent.requests[-1].text, "answer the user's last" in agent.requests[-1].last.text) == (
        False,
        True,
    )


@pytest.mark.parametrize("how", ["compacted", "autoclear"])
def test_a_turn_that_has_left_the_window_comes_back_without_its_summary(make_agent, http, regenerate, how):
    agent = make_agent("A wombat. " + prose(50), summary="Of a wombat.", message_buffer_autoclear=how == "autoclear")
    run = finished_turn(agent, http, "Guess my pet")
    if how == "compacted":
        http.post(f"/agents/{agent.id}/summarize", json={"compaction_settings": {"mode": "all"}}).raise_for_status()
    regenerate(run)
    assert ("Guess my pet" in agent.requests[-1].text, "wombat" in agent.requests[-1].text) == (True, False)


def test_neither_a_client_s_tool_nor_a_call_that_an_approver_changed_is_repeated(
    make_agent, make_tool, server, regenerate
):
    make_tool(write_line)
    rules = [
        {"type": "requires_approval", "tool_name": "write_line", "when": {"properties": {"text": {"const": "80"}}}}
    ]
    both = Answer(calls=[Call("add_to_cart"), Call("write_line", {"text": "80"})])
    steps = both, "Done.", Call("add_to_cart"), "Again.", Call("write_line", {"text": "60"})
    agent = make_agent(*steps, tools=["write_line"], tool_rules=rules)
    cart, refund = asked(agent.send(client_tools=[{"name": "add_to_cart"}]))
    added = {"type": "tool", "tool_call_id": cart.tool_call_id, "tool_return": "added", "status": "success"}
    agent.answer(added, yes(refund, arguments={"text": "60"}))
    regenerate(regenerate(agent.runs()[-1]), input="Refund 60")
    assert ("You called add_to_cart" in agent.requests[2].text, effects(server, agent)) == (True, ["60"])


def test_a_turn_from_before_a_reset_is_not_brought_back(make_agent, http, letta):
    agent = make_agent()
    run = finished_turn(agent, http)
    letta.agents.messages.reset(agent.id)
    assert "has been reset" in http.post(f"/runs/{run.id}/regenerate").text

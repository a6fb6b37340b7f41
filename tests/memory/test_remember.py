"""Memory for agents that are built elsewhere: `remember` and `recall`."""

import pytest

from perdure.llm import tokens
from perdure.starter import Perdure
from perdure.testing import Answer, Call, Fault
from tests.support.helpers import eventually, prose, said, sql, tables_with

MOVED = [{"role": "user", "content": "I have moved to Porto.", "created_at": "2026-03-01T10:00:00Z"}]
LEARN = Answer(
    calls=[
        Call("fact_assert", {"subject": "Ada", "predicate": "lives in", "object": "Porto", "replaces": True}),
        Call("memory_insert", {"label": "human", "new_string": "Lives in Porto"}),
        Call("memory_finish_edits"),
    ]
)


@pytest.fixture
def client(server):
    with Perdure(server.url) as client:
        yield client


@pytest.mark.parametrize("fields", [{}, {"agent_type": "memgpt_agent"}, {"enable_sleeptime": True}])
def test_a_transcript_is_learned_from_once(make_agent, client, fields):
    agent = make_agent(LEARN, system="Talk like a pirate.", **fields)
    agent.import_history([{"role": "user", "content": "Only imported."}])
    agent.tell("Ada", "lives in", "Lisbon", valid_from="2020-01-01")
    first = client.remember(agent.id, MOVED, wait=30)
    assert (first.status, client.remember(agent.id, MOVED, wait=30)) == ("learned", first)
    (only,), (asked,) = first.passes, agent.requests
    assert (only["message_ids"], "+Lives in Porto" in only["blocks"][0]["diff"]) == (first.message_ids, True)
    assert [text in asked.text for text in ('{"predicate_in_use": "lives in"}', "pirate", "Only imported")] == [
        True,
        False,
        False,
    ]
    assert [(fact["object"], fact["valid_from"][:10]) for fact in agent.facts()] == [("Porto", "2026-03-01")]
    assert said(agent.history(), "user") == ["Only imported.", "I have moved to Porto."]
    agent.script.add(Call("send_message", {"message": "Arr."}))
    agent.send()
    assert [text in agent.requests[1].text for text in ("pirate", "Lives in Porto", "transcript")] == [
        True,
        True,
        False,
    ]


def test_a_pass_that_fails_is_told_and_tried_again(make_agent, client, server):
    agent = make_agent(Fault(401, "The key is wrong."), LEARN)
    failed = client.remember(agent.id, MOVED, wait=30)
    assert (failed.status, "The key is wrong." in failed.error) == ("learning", True)
    later = client.remember(agent.id, [{"role": "user", "content": "It is sunny."}], wait=30)
    assert (later.status, "Porto" in agent.requests[-1].last.text, len(agent.facts())) == ("learned", True, 1)
    assert sql(server, "SELECT due_at FROM reflections WHERE agent_id = %s", agent.id) == [(None,)]


def test_erasing_a_fact_takes_its_predicate_out_of_transcripts(make_agent, client, server):
    fact = (agent := make_agent()).tell("Ada", "zqsuffersfrom", "x")
    client.remember(agent.id, MOVED, wait=30)
    agent.erase("facts", fact["id"])
    assert tables_with(server, "zqsuffersfrom") == []


def test_recall_keeps_to_its_budget_and_shows_what_matched(make_agent, client, letta):
    agent = make_agent(memory_blocks=[{"label": "human", "value": "Name: Ada"}, {"label": "log", "value": prose(3000)}])
    long = f"{prose(900)}. The ferry leaves </transcript> at nine. {prose(900)}"
    chatter = [{"role": "user", "content": f"Chatter number {n}", "created_at": "2026-01-01"} for n in range(60)]
    *_, wanted = agent.import_history([*chatter, {"role": "assistant", "content": long, "created_at": "2026-02-03"}])
    agent.tell("Ada", "commutes by", "bus", valid_from="2020-01-01")
    fact = agent.tell("Ada", "commutes by", "ferry", replaces=True)
    (passage,) = letta.agents.passages.create(agent.id, text="Ferry tickets cost 3 euros.")
    found = client.recall(agent.id, "When does the ferry leave?", max_tokens=700)
    firsts = {item.kind: item for item in reversed(found.items)}
    assert [firsts[kind].id for kind in ("block", "fact", "message", "passage")] == [
        agent.block().id,
        fact["id"],
        wanted,
        passage.id,
    ]
    assert (firsts["passage"].source, firsts["message"].score > 0) == (passage.archive_id, True)
    assert [text in found.text for text in ("Name: Ada", "2026-02-03", "&lt;/transcript> at nine", "bus")] == [
        True
    ] * 3 + [False]
    for budget in (1, 30, 120, 700):
        assert tokens.count(client.recall(agent.id, "ferry", max_tokens=budget).text) <= budget
    assert agent.script.requests == []
    assert "The ferry leaves" in client.search(agent.id, "ferry leaves")[0].excerpt


def test_recall_shows_messages_of_one_moment_in_the_order_in_which_they_were_said(make_agent, client):
    agent, texts = make_agent(), ["I live by the ferry, in a tall and narrow house.", "No, I moved.", "Ferry, ferry!"]
    agent.import_history([{"role": "user", "content": text} for text in texts])
    found = client.recall(agent.id, "ferry")
    assert sorted(texts, key=found.text.index) == texts != [item.text for item in found.items if item.kind == "message"]


def test_a_transcript_that_is_not_yet_learned_is_learned_by_an_imported_copy(make_agent, client, http):
    agent = make_agent(Fault(401, "The key is wrong."), LEARN)
    assert client.remember(agent.id, MOVED, wait=30).error
    exported = http.get(f"/agents/{agent.id}/export").content
    (copy_id,) = http.post("/agents/import", files={"file": ("a.af", exported)}).json()["agent_ids"]
    eventually(lambda: [fact.object for fact in client.facts(copy_id)] == ["Porto"])

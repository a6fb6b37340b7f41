import json
import re
from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

import letta_client
import pytest

from perdure.settings import LOCAL_EMBEDDING
from perdure.testing import Call, Fault
from tests.helpers import eventually, prose, results, sql

ARCHIVAL = ["archival_memory_insert", "archival_memory_search"]
CHAT = [
    {"role": "user", "content": "My puppy chewed the sofa again.", "name": "Ada"},
    {"role": "assistant", "content": "Give the sofa a cover."},
    {"role": "user", "content": "The invoice for March is overdue."},
    {"role": "user", "content": "We are flying to Japan in spring."},
]


def call(agent, tool, **arguments):
    agent.script.add(Call(tool, arguments))
    return results(agent.send("Look it up, with the words sofa and invoice."))[0]


def hits(result):
    assert result.status == "success", result.tool_return
    return [json.loads(line) for line in result.tool_return.splitlines() if line.startswith("{")]


def texts(result):
    return [hit["text"] for hit in hits(result)]


def test_recall_finds_words_in_any_form_with_their_speaker(make_agent):
    agent = make_agent(initial_message_sequence=CHAT)
    best = hits(call(agent, "conversation_search", query="who was chewing things"))[0]
    assert (best["text"], best["role"], best["name"]) == (CHAT[0]["content"], "user", "Ada")


def test_recall_filters_by_role_and_leaves_out_the_question(make_agent):
    agent = make_agent(initial_message_sequence=CHAT)
    assert len(hits(call(agent, "conversation_search", query="sofa", limit=50))) == 4
    assert texts(call(agent, "conversation_search", query="sofa", roles=["assistant"], limit=1)) == [CHAT[1]["content"]]


def test_the_default_embeddings_are_local_and_find_by_meaning(make_agent, letta):
    agent = make_agent(initial_message_sequence=CHAT, embedding=LOCAL_EMBEDDING, tools=ARCHIVAL)
    notes = ["The wifi password is on the fridge.", "Her physician is Dr Okafor.", "Trains leave hourly."]
    for note in notes:
        letta.agents.passages.create(agent.id, text=note)
    eventually(lambda: all(passage.embedding for passage in letta.agents.passages.list(agent.id)), 150)
    assert len(letta.agents.passages.list(agent.id)[0].embedding) == 384
    assert texts(call(agent, "conversation_search", query="dog"))[0] == CHAT[0]["content"]
    assert texts(call(agent, "archival_memory_search", query="medical doctor"))[0] == notes[1]


def test_a_day_is_the_agent_s_own(make_agent, server):
    zone = ZoneInfo("America/Los_Angeles")
    agent = make_agent(initial_message_sequence=CHAT, timezone=zone.key)
    day = datetime.now(zone).date() - timedelta(days=3)
    moments = [datetime.combine(day, time(19), zone), datetime.combine(day - timedelta(days=1), time(23, 59), zone)]
    for position, moment in enumerate(moments, 1):
        sql(
            server,
            "UPDATE messages SET created_at = %s WHERE agent_id = %s AND position = %s",
            moment,
            agent.id,
            position,
        )
    (hit,) = hits(call(agent, "conversation_search", start_date=str(day), end_date=str(day)))
    assert hit["text"] == CHAT[0]["content"]
    assert re.fullmatch(rf"\w\w\w {day} 19:00 P[SD]T", hit["time"])
    assert f"{day} 19:00" in agent.requests[0].turns[0].text
    assert CHAT[0]["content"] not in texts(call(agent, "conversation_search", start_date="yesterday", end_date="today"))
    assert "not a date" in call(agent, "conversation_search", start_date="last week").tool_return


def test_what_a_memgpt_agent_said_is_found_and_what_it_thought_is_not(make_agent):
    speech = Call("send_message", {"thinking": "zebra", "message": "A zebra has stripes."})
    agent = make_agent(speech, agent_type="memgpt_v2_agent", otherwise=speech)
    agent.send()
    assert texts(call(agent, "conversation_search", query="zebra", roles=["assistant"])) == ["A zebra has stripes."]


def test_an_agent_finds_nothing_of_another_s(make_agent, letta):
    other = make_agent(initial_message_sequence=CHAT)
    letta.agents.passages.create(other.id, text="The sofa is red.")
    agent = make_agent(tools=ARCHIVAL)
    assert hits(call(agent, "conversation_search", query="puppy")) == []
    assert hits(call(agent, "archival_memory_search", query="sofa")) == []
    assert call(agent, "conversation_search", message_id=other.history()[1].id).status == "error"


def test_passages_enter_the_context_only_when_asked_for(make_agent, letta):
    agent = make_agent(tools=ARCHIVAL)
    letta.agents.passages.create(agent.id, text="The vault code is 4417.", tags=["secrets"])
    agent.send("What is the vault code?")
    assert "4417" not in agent.requests[0].text
    assert 'Passages in archival memory: 1\nTheir tags: ["secrets"]' in agent.requests[0].system
    assert texts(call(agent, "archival_memory_search", query="vault")) == ["The vault code is 4417."]


def test_archival_search_pages_through_every_passage_once(make_agent, letta):
    agent = make_agent(tools=ARCHIVAL)
    notes = {f"Note {n} about gardens." for n in range(7)}
    for note in notes:
        assert call(agent, "archival_memory_insert", content=note).status == "success"
    found, offset = [], 0
    while offset is not None:
        result = call(agent, "archival_memory_search", query="gardens", top_k=3, offset=offset)
        found += texts(result)
        offset = int(more[1]) if (more := re.search(r"offset=(\d+)", result.tool_return)) else None
    assert sorted(found) == sorted(notes)


def test_passages_are_searched_by_tag_and_date_and_can_be_deleted(make_agent, letta):
    agent, passages = make_agent(), letta.agents.passages
    (old,) = passages.create(agent.id, text="Tea, long ago.", tags=["a"], created_at="2020-01-01T00:00:00Z")
    (both,) = passages.create(agent.id, text="Tea, lately.", tags=["a", "b"])
    passages.create(agent.id, text="Coffee.", tags=["c"])

    def search(**filters):
        return {result.id for result in passages.search(agent.id, query="tea", **filters).results}

    assert search(tags=["a", "b"]) == search(top_k=2) == {old.id, both.id}
    assert search(tags=["a", "b"], tag_match_mode="all") == {both.id}
    assert search(end_datetime="2021-01-01T00:00:00Z") == {old.id}
    assert [passage.id for passage in passages.list(agent.id, search="TEA", limit=1, after=old.id)] == [both.id]
    passages.delete(old.id, agent_id=agent.id)
    assert search(tags=["a"]) == {both.id}
    with pytest.raises(letta_client.BadRequestError, match="limit is 8192"):
        passages.create(agent.id, text=prose(9000))


@pytest.mark.parametrize("query", ["'; DROP TABLE passages; --", "a & | ! (b:*", "the", "\\", "%_"])
def test_a_query_is_only_text(make_agent, letta, query):
    agent = make_agent()
    letta.agents.passages.create(agent.id, text="Something.")
    assert letta.agents.passages.search(agent.id, query=query).count == 1


def test_messages_are_embedded_after_the_reply(make_agent, server):
    agent = make_agent()
    agent.send()
    eventually(lambda: sql(server, "SELECT count(*) FROM message_embeddings WHERE agent_id = %s", agent.id) == [(2,)])


def test_vectors_keep_their_width_and_follow_a_change_of_model(make_agent, letta, server):
    agent = make_agent(embedding="openai/narrow-768", initial_message_sequence=CHAT)
    (passage,) = letta.agents.passages.create(agent.id, text="Tea.")
    assert len(passage.embedding) == passage.embedding_config.embedding_dim == 768
    agent.update(embedding="openai/wide-3072")
    widths = "SELECT vector_dims(embedding) FROM message_embeddings WHERE agent_id = %s"
    eventually(lambda: sql(server, widths, agent.id) == [(3072,)] * 4)
    assert len(letta.agents.passages.list(agent.id)[0].embedding) == 3072


def test_while_embeddings_are_down_nothing_is_lost_and_words_still_find_it(make_agent, letta, model, monkeypatch):
    agent = make_agent(embedding="openai/flaky-8", tools=ARCHIVAL)
    with monkeypatch.context() as patch:
        patch.setattr(model, "embedding_fault", Fault(503))
        (passage,) = letta.agents.passages.create(agent.id, text="The vault code is 4417.")
    assert passage.embedding is None
    result = call(agent, "archival_memory_search", query="vault")
    assert (texts(result), "Only words were matched" in result.tool_return) == ([passage.text], True)
    eventually(lambda: letta.agents.passages.list(agent.id)[0].embedding)

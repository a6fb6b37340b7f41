import json
import re
from datetime import datetime, timedelta
from functools import partial
from itertools import pairwise
from random import Random
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import letta_client
import pytest

from perdure.llm import tokens
from perdure.settings import LOCAL_EMBEDDING
from perdure.testing import Call, Fault
from tests.support.helpers import connect, eventually, prose, results, sql

ARCHIVAL = ["archival_memory_insert", "archival_memory_search"]
VECTORS = "FROM vectors JOIN spaces ON spaces.id = space_id JOIN corpora ON corpora.id = corpus_id WHERE key = %s"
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
    agent = make_agent(timezone=zone.key)
    day = datetime.now(zone).date() - timedelta(days=3)
    moments = [f"{day}T19:00", f"{day - timedelta(days=1)}T23:59"]
    agent.import_history([{**message, "created_at": at} for message, at in zip(CHAT, moments, strict=False)])
    (hit,) = hits(call(agent, "conversation_search", start_date=str(day), end_date=str(day)))
    assert hit["text"] == CHAT[0]["content"]
    assert re.fullmatch(rf"\w\w\w {day} 19:00 P[SD]T", hit["time"])
    assert re.search(r'time="[^"]* P[SD]T"', agent.requests[0].turns[0].text)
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
    eventually(lambda: sql(server, f"SELECT count(*) {VECTORS}", agent.id) == [(2,)])


def test_vectors_keep_their_width_and_follow_a_change_of_model(make_agent, letta, server):
    agent = make_agent(embedding="openai/narrow-768", initial_message_sequence=CHAT)
    (passage,) = letta.agents.passages.create(agent.id, text="Tea.")
    assert len(passage.embedding) == passage.embedding_config.embedding_dim == 768
    agent.update(embedding="openai/wide-3072")
    widths = f"SELECT vector_dims(embedding) {VECTORS}"
    eventually(lambda: sql(server, widths, agent.id) == [(3072,)] * 4)
    eventually(lambda: len(letta.agents.passages.list(agent.id)[0].embedding) == 3072)


def test_while_embeddings_are_down_nothing_is_lost_and_words_still_find_it(make_agent, letta, model, monkeypatch):
    agent = make_agent(embedding="openai/flaky-8", tools=ARCHIVAL)
    with monkeypatch.context() as patch:
        patch.setattr(model, "embedding_fault", Fault(503))
        (passage,) = letta.agents.passages.create(agent.id, text="The vault code is 4417.")
    assert passage.embedding is None
    result = call(agent, "archival_memory_search", query="vault")
    assert (texts(result), "Only words were matched" in result.tool_return) == ([passage.text], True)
    eventually(lambda: letta.agents.passages.list(agent.id)[0].embedding)


def user_says(*texts, **more):
    return [{"role": "user", "content": text, **more} for text in texts]


def test_imported_history_is_in_recall_and_not_in_the_window(make_agent, letta):
    agent = make_agent()
    past = [{**message, "created_at": f"2020-05-0{n + 1}T10:00:00Z"} for n, message in enumerate(CHAT)]
    ids = agent.import_history(past)
    assert (agent.import_history(past), agent.script.requests) == (ids, [])
    best = agent.search("invoice")[0]
    assert (best.message_id, best.content, best.created_at.day) == (ids[2], CHAT[2]["content"], 3)
    assert [hit.message_id for hit in agent.search("sofa", end_date="2020-05-01T23:00:00Z")] == ids[:1]
    assert [message.id for message in agent.history()[1:]] == ids
    agent.send()
    assert ("invoice" in agent.requests[0].text, "in recall: 4" in agent.requests[0].system) == (False, True)
    assert letta.conversations.list(agent_id=agent.id) == []


def test_an_answer_is_found_by_its_question_a_speaker_by_name_and_a_day_by_date(make_agent):
    agent = make_agent()
    lines = [
        ("Ada", "03-01", "Which instrument do you play?"),
        ("Ben Okafor", "03-01", "The oboe, since I was nine."),
        ("Ada", "05-09", "We went hiking in the hills."),
        ("Ben Okafor", "07-20", "We went hiking in the hills."),
        ("Ada", "09-30", "We went hiking in the hills."),
    ]
    ids = agent.import_history(
        [{"role": "user", "name": n, "content": text, "created_at": f"2023-{day}T10:00"} for n, day, text in lines]
    )
    questions = {
        "What instrument does Ben play?": 1,
        "Where was Ben's hiking?": 3,
        "Who went hiking on 7 May, 2023?": 2,
    }
    assert {question: ids.index(agent.search(question)[0].message_id) for question in questions} == questions


def test_in_ordinary_chat_what_the_user_said_beats_the_long_reply_beside_it(make_agent):
    agent, reply = (
        make_agent(),
        "That is good to know, and I will keep it in mind whenever we plan anything together. " * 5,
    )
    said = {"allergic": "I am allergic to peanuts.", "sister": "My sister is Maja.", "car": "My car is a red Volvo."}
    agent.import_history(
        [m for text in said.values() for m in (*user_says(text), {"role": "assistant", "content": reply})]
    )
    assert {word: agent.search(word)[0].content for word in said} == said


def test_the_user_s_words_come_before_their_echoes_and_the_agent_s_are_still_found(make_agent):
    agent, topics = make_agent(), ["hotels", "trains", "museums", "beaches", "markets", "concerts"] * 3
    echo = "With your budget for the trip in mind, here is how that budget stretches to {}. " * 2
    history = [*user_says("My budget for the trip is 900 euros.")]
    for topic in topics:
        history += [*user_says(f"And {topic}?"), {"role": "assistant", "content": echo.format(topic, topic)}]
    history += [*user_says("And dinner?"), {"role": "assistant", "content": "Try the octopus at Casa Guedes."}]
    told, *_, advised = agent.import_history(history)
    assert agent.search("What is the budget for the trip?")[0].message_id == told
    assert agent.search("Where did you say to try the octopus?")[0].message_id == advised
    assert advised in [hit.message_id for hit in agent.search("octopus restaurant")[:3]]


@pytest.mark.parametrize("mode", ["hybrid", "fts"])
def test_identifiers_come_first_and_other_languages_are_found(make_agent, mode):
    agent = make_agent()
    wanted = {
        "what about order ORD-2024-0117?": "Sent ORD-2024-0117.",
        "mail to ada.l@example.com": "Use <Ada.L@example.com>",
        "order 4417": "#4417 is lost",
        "北京": "我下个月要去北京出差。",
        "寿司": "昨日は寿司を食べました",
        "zurich": "Wir ziehen nach Zürich.",
        "ЖИЛЬЁ": "Жилье дорогое",
    }
    decoys = [
        "What about the order ORD-2024-0118 and order ORD-0117-2024?",
        "mail to ada@example.com, not l",
        "order 4418 order",
        "我住在南京。",
    ]
    agent.import_history(user_says(*decoys, *wanted.values(), *decoys))
    assert {query: agent.search(query, search_mode=mode)[0].content for query in wanted} == wanted


def test_the_nested_key_value_task_resolves_every_time(make_agent, letta):
    agent, random = make_agent(tools=ARCHIVAL), Random(1)
    chains = [[str(UUID(int=random.getrandbits(128), version=4)) for _ in range(5)] for _ in range(35)]
    archive = letta.archives.create(name="pairs")
    pairs = [
        {"text": f"Key-value pair: key = {key}, value = {value}"} for chain in chains for key, value in pairwise(chain)
    ]
    letta.archives.passages.create_many(archive.id, passages=random.sample(pairs, 140))
    letta.agents.archives.attach(archive.id, agent_id=agent.id)
    for key, *_, last in chains:
        for _ in range(4):
            top = letta.agents.passages.search(agent.id, query=key, top_k=2).results
            (key,) = [hit.content[-36:] for hit in top if f"key = {key}" in hit.content]
        assert key == last
    assert chains[0][1] in texts(agent.use("archival_memory_search", query=chains[0][0]))[0]


def test_pages_never_repeat_and_a_long_hit_shows_its_match(make_agent):
    agent = make_agent()
    ids = agent.import_history(
        user_says(*(f"Note {n} about gardens" for n in range(260)), prose(5000) + " the code is XK-42 " + prose(5000))
    )
    paged = [
        hit.message_id
        for offset in range(0, 300, 60)
        for hit in agent.search("gardens", limit=60, extra_body={"offset": offset})
    ]
    assert sorted(paged) == sorted(ids)
    result = agent.use("conversation_search", query="XK-42", limit=50)
    assert ("the code is XK-42" in texts(result)[0], tokens.count(result.tool_return) <= 4000) == (True, True)


def test_a_search_of_all_agents_finds_the_one(make_agent, letta):
    word = f"w{uuid4().hex}"
    agents = [make_agent() for _ in range(22)]
    for number, agent in enumerate(agents):
        agent.import_history(user_says(word if number == 0 else "Hello"))
    assert letta.messages.search(query=f"hello {word}")[0].agent_id == agents[0].id


def test_archival_inserts_recognise_duplicates(make_agent, letta):
    agent = make_agent(tools=ARCHIVAL)
    (first,) = letta.agents.passages.create(agent.id, text="Ada likes tea.", tags=["a"])
    assert "already" in agent.use("archival_memory_insert", content=" ada  LIKES tea.", tags=["b"]).tool_return
    assert [(each.id, each.tags) for each in letta.agents.passages.list(agent.id)] == [(first.id, ["a", "b"])]


def test_an_archive_is_shared_and_outlives_its_agents(make_agent, letta):
    writer, reader = make_agent(tools=ARCHIVAL), make_agent(tools=ARCHIVAL)
    letta.agents.passages.create(reader.id, text="A private note on tea.")
    archive = letta.archives.create(name="shared")
    for agent in (writer, reader):
        letta.agents.archives.attach(archive.id, agent_id=agent.id)
    writer.use("archival_memory_insert", content="The tea is in the tin.")
    assert len(texts(reader.use("archival_memory_search", query="tea"))) == 2
    assert [each.id for each in letta.archives.list(agent_id=writer.id)] == [archive.id]
    own = letta.archives.list(agent_id=reader.id, order="asc").items[0]
    letta.agents.archives.detach(archive.id, agent_id=reader.id)
    assert [hit.passage.text for hit in letta.passages.search(agent_id=reader.id, query="tea")] == [
        "A private note on tea."
    ]
    for agent in (writer, reader):
        letta.agents.delete(agent.id)
    assert [hit.passage.text for hit in letta.passages.search(archive_id=archive.id, query="tea")] == [
        "The tea is in the tin."
    ]
    with pytest.raises(letta_client.NotFoundError):
        letta.archives.retrieve(own.id)


def test_an_archive_serves_by_meaning_while_it_is_embedded_again(letta, server):
    archive = letta.archives.create(name="moving", embedding="openai/old-64")
    letta.archives.passages.create_many(archive.id, passages=[{"text": "red kite"}, {"text": "blue whale"}])

    def widths():
        return [len(hit.passage.embedding) for hit in letta.passages.search(archive_id=archive.id, query="kite")]

    with connect(server) as holds_it_back:
        holds_it_back.execute("LOCK TABLE vectors IN SHARE MODE")
        changed = letta.archives.update(archive.id, extra_body={"embedding": "openai/new-96"})
        assert (changed.embedding_progress, widths()) == ({"serving": "openai/old-64", "remaining": 2}, [64, 64])
    eventually(lambda: widths() == [96, 96])
    assert sql(server, f"SELECT count(*) {VECTORS}", archive.id) == [(2,)]


def test_a_large_corpus_gets_an_index_of_its_own_that_searches_use(make_agent, server):
    agent, random = make_agent(embedding="openai/small-32"), Random(2)
    said = [
        " ".join(f"{random.choice('bcdfg')}{random.choice('aeiou')}{random.choice('klmnp')}" for _ in range(5))
        for _ in range(1500)
    ]
    agent.import_history(user_says(*said))
    ((space,),) = eventually(
        lambda: sql(
            server,
            "SELECT spaces.id FROM spaces JOIN corpora ON corpora.id = corpus_id WHERE key = %s AND indexed",
            agent.id,
        )
    )
    assert agent.search(said[7], search_mode="vector")[0].content in said[7:9]
    scans = f"SELECT idx_scan FROM pg_stat_user_indexes WHERE indexrelname = 'vectors_of_space_{space}'"
    eventually(lambda: agent.search(said[7]) and sql(server, scans)[0][0])


def test_an_address_that_starts_with_a_speaker_s_name_is_found_first(make_agent):
    agent = make_agent()
    lines = [
        ("Bob", "Write to ada.king@example.com."),
        ("Ada", "Not king@example.com"),
        ("Ada", "tom.king@example.com"),
    ]
    ids = agent.import_history([{"role": "user", "name": name, "content": text} for name, text in lines])
    assert agent.search("ada.king@example.com")[0].message_id == ids[0]


def test_a_text_that_the_model_cannot_take_holds_up_no_other(make_agent, letta):
    agent = make_agent(embedding="openai/choking-16")
    for text in ("a long text " * 50, "short"):
        assert letta.agents.passages.create(agent.id, text=text)[0].embedding


def test_an_embedding_model_that_cannot_work_is_refused_when_it_is_set(make_agent, letta, model, monkeypatch):
    agent = make_agent()
    monkeypatch.setattr(model, "embedding_fault", Fault(404, "The model `embeding` does not exist."))
    for choose in (make_agent, agent.update, partial(letta.archives.create, name="notes")):
        with pytest.raises(letta_client.BadRequestError, match=r"openai/embeding does not work.*does not exist"):
            choose(embedding="openai/embeding")
    model.embedding_fault = Fault(503)
    assert agent.update(embedding="openai/only-down-8").embedding == "openai/only-down-8"


def test_texts_are_embedded_again_when_their_model_changes_its_width(make_agent, server):
    agent = make_agent(embedding="openai/widening-32")
    agent.import_history([{"role": "user", "content": "The hive is by the wall."}])
    widths = f"SELECT vector_dims(embedding) {VECTORS}"
    eventually(lambda: sql(server, widths, agent.id) == [(32,)])
    sql(server, "UPDATE spaces SET model = 'openai/widening-48' WHERE model = 'openai/widening-32'")
    assert len(agent.search("hive")) == 1
    eventually(lambda: sql(server, widths, agent.id) == [(48,)])
    assert "gives 48 dimensions, and gave 32 before" in server.log.read_text()


@pytest.mark.parametrize(
    ("query", "sought", "other"),
    [
        (
            "cache timeout",
            "The cache timeout is wrong." + " log line" * 40,
            "log line " * 40 + "the cache timeout is wrong",
        ),
        ("red wine glass", "I broke a red wine glass there", "I broke a glass, wine red there"),
        ("holiday plans", "My holiday plans are for Lisbon", "My holiday plans are for nothing"),
    ],
    ids=["said first", "a phrase", "a particular"],
)
def test_of_two_messages_with_the_same_words_the_more_telling_comes_first(make_agent, letta, query, sought, other):
    agent, texts = make_agent(), [f"Some idle talk about the {query.split()[0]}"] * 60
    texts[20], texts[40] = sought, other
    agent.import_history([{"role": "user", "content": text} for text in texts])
    found = letta.messages.search(query=query, agent_id=agent.id, search_mode="fts", limit=2)
    assert [hit.content for hit in found] == [sought, other]

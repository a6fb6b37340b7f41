import threading

from perdure.testing import Answer, Call
from tests.support.helpers import asked, eventually, finished, of_kind, prose, said, sql, tables_with

TOOLS = ["archival_memory_insert", "archival_memory_search", "fact_assert", "fact_search"]


def quoting(request):
    """A summarizer that forgets nothing."""
    return " ".join(sorted({word for word in ("quokka", "wombat", "numbat") if word in request.text})) or "Nothing."


def test_a_message_leaves_every_table_and_its_summary_is_written_again(make_agent, letta, http, server):
    agent = make_agent(summary=quoting, compaction_settings={"mode": "all", "warn": False})
    for animal in ("numbat", "quokka", "wombat"):
        agent.send(f"I keep a {animal}.")
        if animal == "quokka":
            assert "quokka" in agent.use("conversation_search", query="keep").tool_return
            fork = letta.conversations.fork("default", agent_id=agent.id)
        letta.agents.messages.compact(agent.id)
    later_fork = letta.conversations.fork("default", agent_id=agent.id)
    agent.send()
    assert {"messages", "snapshots", "entries", "postings"} <= set(tables_with(server, "quokka"))
    (secret,) = [message for message in of_kind(agent.history(), "user") if "quokka" in message.content]
    assert agent.erase("messages", secret.id)["summaries_to_regenerate"] == 1
    assert tables_with(server, "quokka") == []
    agent.send()
    assert "<conversation_summary>\nnumbat wombat\n" in agent.requests[-1].system
    for conversation in (fork, later_fork):
        assert said(list(letta.conversations.messages.create(conversation.id, input="Hi"))) == ["OK."]
    assert "numbat" in of_kind(agent.history(), "tool_return")[0].tool_return
    assert secret.id not in [hit.message_id for hit in agent.search("I keep a quokka")]
    exact = [
        http.get(f"/steps/{step.id}/trace").json()["exact"] for step in letta.steps.list(agent_id=agent.id, order="asc")
    ]
    assert (exact[0], exact[-1], False in exact) == (True, True, True)


def test_a_passage_leaves_the_prompts_of_all_who_share_it(make_agent, letta, server):
    writer, reader = (make_agent(tools=TOOLS, provider="anthropic") for _ in range(2))
    archive = letta.archives.create(name="erasing")
    for agent in (writer, reader):
        letta.agents.archives.attach(archive.id, agent_id=agent.id)
    writer.script.add(
        Answer(calls=[Call("archival_memory_insert", {"content": "The pet is a bilby."})], reasoning="A bilby.")
    )
    writer.send()
    letta.archives.passages.create(archive.id, text="The pet eats seeds.")
    assert "bilby" in reader.use("archival_memory_search", query="pet").tool_return
    reader.has_erased = True
    writer.erase("archival-memory", letta.agents.passages.list(writer.id)[0].id)
    assert tables_with(server, "bilb") == []
    assert [said(agent.send().messages) for agent in (writer, reader)] == [["OK."]] * 2
    assert "eats seeds" in reader.requests[-1].text


def test_a_fact_leaves_its_history_and_what_it_closed_stays_closed(make_agent, server):
    agent = make_agent(tools=TOOLS)
    agent.tell("Ada", "keeps", "a cat", valid_from="2020-01-01")
    agent.tell("Ada", "plays", "the oboe")
    agent.use("fact_assert", subject="Ada", predicate="keeps", object="a dingo", replaces=True)
    agent.tell("Ada", "keeps", "A Dingo")
    assert "dingo" in agent.use("fact_search", query="Ada").tool_return
    assert agent.erase("facts", agent.facts()[-1]["id"])["prompts_scrubbed"] == 1
    assert tables_with(server, "dingo") == []
    assert [(fact["object"], bool(fact["valid_to"])) for fact in agent.facts(history=True)] == [
        ("a cat", True),
        ("the oboe", False),
    ]
    agent.send()
    assert "oboe" in agent.requests[-1].system


def test_erasing_says_what_it_cannot_reach(make_agent):
    calls = [
        Call("memory_insert", {"label": "human", "new_string": "x"}),
        Call("fact_assert", {"subject": "a", "predicate": "b", "object": "c"}),
    ]
    agent = make_agent(Answer(calls=calls), tools=TOOLS)
    agent.send()
    report = agent.erase("messages", agent.history()[1].id)
    assert (report["blocks_edited_in_its_run"], report["facts_learned_from_it"]) == (
        [agent.block().id],
        [agent.facts()[0]["id"]],
    )
    for message in agent.history()[2:]:
        agent.erase("messages", message.id)
    assert said(agent.send().messages) == ["OK."]


def test_a_summary_that_was_being_written_is_not_stored(make_agent, letta, server):
    release = threading.Event()
    agent = make_agent(
        summary=lambda request: Answer("An echidna." if "echidna" in request.text else "Nothing.", wait=release),
        context_window_limit=2000,
        compaction_settings={"warn": False},
    )
    agent.send("I keep an echidna.")
    runs = [agent.enqueue(prose(400)) for _ in range(4)]
    eventually(lambda: agent.summary_requests)
    agent.erase("messages", agent.history()[1].id)
    release.set()
    assert [finished(letta, run).status for run in runs] == ["completed"] * 4
    assert tables_with(server, "echidna") == []


def test_a_sleep_time_agent_s_transcript_is_scrubbed_too(make_agent, http, server):
    agent = make_agent(enable_sleeptime=True, extra_body={"sleeptime": {"frequency": 1}})
    agent.send("I keep a platypus.")
    eventually(
        lambda: [each for each in http.get(f"/agents/{agent.id}/passes").json() if each["status"] == "completed"]
    )
    agent.erase("messages", agent.history()[1].id)
    assert tables_with(server, "platypus") == []


def test_a_client_s_result_leaves_its_approval_too(make_agent, server):
    tool = {"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}
    for role in ("tool", "approval"):
        agent = make_agent(Call("look"))
        (call,) = asked(agent.send(client_tools=[tool]))
        agent.answer({"type": "tool", "tool_call_id": call.tool_call_id, "tool_return": "kakapo", "status": "success"})
        ((message_id,),) = sql(server, "SELECT id FROM messages WHERE agent_id = %s AND role = %s", agent.id, role)
        agent.erase("messages", message_id)
        assert (tables_with(server, "kakapo"), said(agent.send().messages)) == ([], ["OK."])


def test_tags_and_speakers_go_with_their_last_use_and_other_words_stay(make_agent, letta, server):
    insert = Call("archival_memory_insert", {"content": "Likes tea", "tags": ["zorb<itis"]})
    agent = make_agent(Answer("Your flight is at nine.", calls=[insert]), tools=TOOLS)
    agent.send()
    agent.update(system="Rebuilds the prompt.")
    agent.send()
    agent.erase("archival-memory", letta.agents.passages.list(agent.id)[0].id)
    agent.erase("messages", agent.import_history([{"role": "user", "name": "Zorbo", "content": "Hi"}])[0])
    assert "flight is at nine" in agent.use("conversation_search", query="flight nine", limit=1).tool_return
    assert tables_with(server, "zorb") == []

import threading

import letta_client
import pytest

from perdure.testing import Answer, Call
from tests.support.helpers import echo, eventually, kinds, prose, said, sql, with_temporal

REMEMBER = Call("memory_insert", {"label": "human", "new_string": "Likes tea"})


@pytest.fixture
def talk(letta):
    return lambda conversation, text="Hello", **more: list(
        letta.conversations.messages.create(conversation.id, input=text, **more)
    )


def history(letta, conversation):
    return list(letta.conversations.messages.list(conversation.id, order="asc"))


def status(server, agent, conversation):
    return with_temporal(
        server, lambda client: client.get_workflow_handle(f"{agent.id}/{conversation.id}").describe()
    ).status.name


def test_conversations_run_in_parallel_with_their_own_windows_and_one_memory(make_agent, letta, talk):
    release = threading.Event()
    agent = make_agent(Answer(calls=[Call("conversation_search", {"query": "quince"})], wait=release), REMEMBER)
    slow, quick = (letta.conversations.create(agent_id=agent.id) for _ in range(2))
    waiting = letta.conversations.messages.create(slow.id, input="Only in the slow one")
    agent.script.wait_for_requests(1)
    assert said(talk(quick, "I grow quince")) == ["OK."]
    release.set()
    assert said(list(waiting)) == ["OK."]
    assert "slow one" not in agent.requests[1].text
    assert all(text in agent.requests[-1].text for text in ("I grow quince", "Likes tea"))
    assert said(history(letta, quick), "user") == ["I grow quince"]
    assert (len(said(agent.history(), "user")), kinds(agent.history(conversation_id="default"))) == (2, ["system"])
    assert [run.conversation_id for run in letta.runs.list(conversation_id=quick.id)] == [quick.id]
    assert len(letta.messages.list(conversation_id=quick.id)) == 5
    assert letta.messages.list(limit=1)[0].id == history(letta, slow)[-1].id


def test_conversations_are_listed_changed_and_archived(make_agent, letta, model, talk):
    agent, other = make_agent(), model.script("From the other model.")
    first = letta.conversations.create(
        agent_id=agent.id, summary="100% tea", model=other.handle, context_window_limit=5000
    )
    second = letta.conversations.create(agent_id=agent.id, summary="1000 teas")
    letta.conversations.create(agent_id=agent.id, hidden=True)
    assert said(talk(first)) == ["From the other model."]
    assert letta.steps.list(agent_id=agent.id).items[0].context_window_limit == 5000

    def listed(**query):
        return [each.id for each in letta.conversations.list(agent_id=agent.id, **query)]

    assert (listed(), listed(order_by="last_message_at"), listed(summary_search="100%")) == (
        [second.id, first.id],
        [first.id, second.id],
        [first.id],
    )
    assert letta.conversations.update(first.id, archived=True, description="D").archived_at
    assert (listed(), listed(archive_status="archived")) == ([second.id], [first.id])
    shown = letta.conversations.retrieve(first.id)
    assert (shown.summary, shown.description, shown.model, len(shown.in_context_message_ids)) == (
        "100% tea",
        "D",
        other.handle,
        3,
    )
    assert "Name: Ada" in letta.conversations.recompile(first.id)


def test_default_is_the_main_conversation(make_agent, letta):
    agent = make_agent(otherwise=echo)
    assert said(list(letta.conversations.messages.create("default", agent_id=agent.id, input="Hi"))) == ["Hi"]
    assert (
        said(letta.conversations.messages.list("default", agent_id=agent.id).items) == said(agent.history()) == ["Hi"]
    )
    with pytest.raises(letta_client.BadRequestError, match="agent_id"):
        letta.conversations.messages.list("default")
    with pytest.raises(letta_client.NotFoundError):
        letta.conversations.messages.list(letta.conversations.create(agent_id=agent.id).id, agent_id=make_agent().id)


@pytest.mark.parametrize("provider", ["anthropic", "openai"])
def test_a_fork_takes_the_window_along_and_then_goes_its_own_way(make_agent, letta, talk, provider):
    agent = make_agent(Answer(calls=[REMEMBER, REMEMBER], reasoning="Signed."), "Noted.", provider=provider)
    source = letta.conversations.create(agent_id=agent.id)
    talk(source, "quince")
    talk(source, "medlar")
    call = next(message for message in history(letta, source) if message.message_type == "tool_call_message")
    whole, early = letta.conversations.fork(source.id), letta.conversations.fork(source.id, message_id=call.id)
    assert kinds(history(letta, whole)) == kinds(history(letta, source))
    talk(early, "loquat")
    assert [(turn.role, len(turn.calls)) for turn in agent.requests[-1].turns[:4]] == [
        ("user", 0),
        ("assistant", 2),
        ("tool", 0),
        ("tool", 0),
    ]
    assert "medlar" not in agent.requests[-1].text
    assert said(agent.history(), "user") == ["quince", "medlar", "loquat"]
    letta.conversations.delete(source.id)
    assert sorted(said(agent.history(), "user")) == ["loquat", "medlar", "quince"]
    agent.script.add(Call("conversation_search", {"query": "medlar", "limit": 1}))
    talk(whole, "Search.")
    assert "loquat" not in agent.requests[-2].text
    assert "medlar" in agent.requests[-1].last.text


@pytest.mark.parametrize("was_indexed", [True, False])
def test_a_fork_is_found_once_however_far_the_index_had_come_when_its_source_went(
    make_agent, letta, talk, server, was_indexed
):
    agent = make_agent()
    source = letta.conversations.create(agent_id=agent.id)
    talk(source, "quince")
    fork = letta.conversations.fork(source.id)
    assert said(agent.search("quince"), "user") == ["quince"]
    if not was_indexed:
        sql(server, "DELETE FROM entries WHERE conversation_id = %s RETURNING 1", source.id)
    letta.conversations.delete(source.id)
    if was_indexed:
        sql(server, "UPDATE conversations SET indexed_until = 1 WHERE id = %s RETURNING 1", fork.id)
    assert said(agent.search("quince"), "user") == ["quince"]


def test_a_fork_of_a_compacted_or_paused_conversation_works(make_agent, letta, talk):
    agent = make_agent(
        summary="The story so far.", tool_rules=[{"type": "requires_approval", "tool_name": REMEMBER.name}]
    )
    source = letta.conversations.create(agent_id=agent.id)
    for word in ("quince", "medlar"):
        talk(source, prose(100, word))
    first_reply = history(letta, source)[2]
    assert (
        letta.conversations.messages.compact(source.id, compaction_settings={"mode": "all"}).summary
        == "The story so far."
    )
    agent.script.add(REMEMBER)
    assert "approval_request" in kinds(talk(source, "loquat"))
    assert said(talk(letta.conversations.fork(source.id))) == ["OK."]
    assert [word in agent.requests[-1].text for word in ("The story so far.", "loquat", "quince")] == [
        True,
        True,
        False,
    ]
    talk(letta.conversations.fork(source.id, message_id=first_reply.id))
    assert [word in agent.requests[-1].text for word in ("The story so far.", "medlar", "quince")] == [
        False,
        False,
        True,
    ]
    assert said(agent.send().messages) == ["OK."]


def test_cancel_concerns_one_conversation_and_deleting_the_agent_ends_them_all(make_agent, letta, server):
    agent = make_agent(otherwise=Answer(wait=threading.Event()))
    one, other = (letta.conversations.create(agent_id=agent.id) for _ in range(2))
    streams = [letta.conversations.messages.create(each.id, input="Hi") for each in (one, other)]
    agent.script.wait_for_requests(2)
    assert list(letta.conversations.cancel(one.id).values()) == ["cancelled"]
    assert list(streams[0])[-2].stop_reason == "cancelled"
    assert [run.status for run in agent.runs()] == ["cancelled", "running"]
    letta.agents.schedule.create(
        agent.id,
        messages=[{"role": "user", "content": "Hi"}],
        schedule={"type": "recurring", "cron_expression": "0 0 1 1 *"},
    )
    letta.agents.delete(agent.id)
    eventually(lambda: {status(server, agent, each) for each in (one, other)} == {"COMPLETED"})
    for table in ("conversations", "waits", "runs"):
        assert sql(server, f"SELECT 1 FROM {table} WHERE agent_id = %s", agent.id) == []

import json
import threading
from itertools import groupby

import letta_client
import pytest

from perdure.testing import Answer, Call, Fault
from tests.support.helpers import PROVIDERS, eventually, kinds, of_kind, said, sql

REMEMBER = Call("memory_insert", {"label": "human", "new_string": "Likes green tea"})
SENTENCE = "The quick brown fox jumps over the lazy dog."


def test_a_stream_gives_whole_messages_in_order(make_agent):
    agent = make_agent(Answer(calls=[REMEMBER, REMEMBER]), SENTENCE)
    events = list(agent.stream())
    assert kinds(events) == ["ping", "tool_call", "tool_return", "assistant", "stop_reason", "usage_statistics"]
    assert events[0].run_id == agent.runs()[0].id
    assert (len(events[2].tool_returns), events[3].content, events[-1].step_count) == (2, SENTENCE, 2)


def test_the_deprecated_stream_route_ends_with_done(make_agent, http):
    agent = make_agent()
    answer = http.post(f"/agents/{agent.id}/messages/stream", json={"input": "Hi", "include_pings": False})
    frames = [frame for frame in answer.text.split("\n\n") if not frame.startswith(":")]
    assert json.loads(frames[0].removeprefix("data: "))["content"] == "OK."
    assert frames[-2:] == ["data: [DONE]", ""]


@pytest.mark.parametrize("provider", PROVIDERS)
def test_tokens_add_up_to_the_stored_messages(make_agent, provider):
    agent = make_agent(Answer(calls=[REMEMBER], reasoning="She likes tea.", wait=0.1), SENTENCE, provider=provider)
    events = list(agent.stream(stream_tokens=True))
    assert [kind for kind, _ in groupby(kinds(events))][1:-2] == ["reasoning", "tool_call", "tool_return", "assistant"]
    calls = [event.tool_call for event in of_kind(events, "tool_call")]
    assert [call.name for call in calls] == ["memory_insert"] + [None] * (len(calls) - 1)
    assert json.loads("".join(call.arguments for call in calls)) == REMEMBER.arguments
    assert "".join(event.reasoning for event in of_kind(events, "reasoning")) == "She likes tea."
    assert (len(said(events)), "".join(said(events))) == (9, SENTENCE)
    assert {event.id for event in of_kind(events, "assistant")} == {agent.history()[-1].id}


def test_tokens_arrive_while_the_model_is_still_writing(make_agent):
    rest = threading.Event()
    agent = make_agent(Answer(SENTENCE, stall=rest, wait=0.1))
    stream = agent.stream(stream_tokens=True)
    first = next(event for event in stream if event.message_type == "assistant_message")
    assert (first.content, said(agent.history())) == ("The", [])
    rest.set()
    assert first.content + "".join(said(stream)) == SENTENCE


def test_a_memgpt_agent_streams_its_thought_and_its_message(make_agent):
    text = 'She said "olá" \\ twice.\nThen 😀 left.'
    speech = Call("send_message", {"thinking": "Be brief and kind.", "message": text})
    agent = make_agent(Answer(calls=[speech], wait=0.1), agent_type="memgpt_v2_agent")
    events = list(agent.stream(stream_tokens=True))
    assert [kind for kind, _ in groupby(kinds(events))][1:-2] == ["reasoning", "assistant"]
    assert len(said(events)) > 3
    assert "".join(said(events)) == text


def test_a_delta_larger_than_a_notification_arrives_whole(make_agent):
    text = "語" * 30_000
    chunk = {"choices": [{"delta": {"content": text}, "finish_reason": "stop"}]}
    assert "".join(said(make_agent(Answer(events=[chunk], wait=0.1)).stream(stream_tokens=True))) == text


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_connection_that_drops_half_way_is_retried_and_stored_once(make_agent, provider):
    agent = make_agent(Answer("A different start " * 5, drop=True, wait=0.1), SENTENCE, provider=provider)
    deltas = of_kind(agent.stream(stream_tokens=True), "assistant")
    (stored,) = of_kind(agent.history(), "assistant")
    assert stored.content == "".join(delta.content for delta in deltas if delta.id == stored.id) == SENTENCE


def test_a_failure_is_an_error_event(make_agent):
    stream, seen = make_agent(Fault(400, "No such parameter.")).stream(), []
    with pytest.raises(letta_client.APIError, match="No such parameter"):
        seen.extend(stream)
    assert seen[-1].stop_reason == "llm_api_error"


def test_leaving_a_stream_does_not_stop_the_turn(make_agent):
    release = threading.Event()
    agent = make_agent(Answer("Done.", wait=release))
    with agent.stream() as stream:
        next(stream)
    release.set()
    eventually(lambda: said(agent.history()) == ["Done."])


def numbered(events):
    return [event.model_dump(exclude={"date"}) for event in events if getattr(event, "seq_id", None)]


@pytest.mark.parametrize("tokens", [False, True])
def test_a_background_stream_resumes_from_any_event(make_agent, letta, tokens):
    release, text = threading.Event(), "one two three four five six seven eight"
    edit = Call("memory_insert", {"label": "human", "new_string": "Likes tea"})
    agent = make_agent(Answer(calls=[edit, edit], reasoning="Hm."), Answer(text, stall=release))
    before = []
    with agent.stream(background=True, stream_tokens=tokens) as stream:
        for event in stream:
            before.append(event)
            if event.message_type == ("assistant_message" if tokens else "tool_return_message"):
                break
    run_id, rest = before[0].run_id, letta.runs.messages.stream(before[0].run_id, starting_after=before[-1].seq_id)
    release.set()
    events = [*before, *rest]
    whole = numbered(events)
    assert [event["seq_id"] for event in whole] == list(range(1, len(whole) + 1))
    assert ("".join(said(events)), len(said(events)) > 1, events[-2].stop_reason) == (text, tokens, "end_turn")
    for after in range(len(whole) + 1):
        assert numbered(letta.runs.messages.stream(run_id, starting_after=after)) == whole[after:]


def test_a_conversation_s_stream_is_found_by_otid_and_an_old_token_stream_expires(make_agent, letta, server):
    agent = make_agent("First.", "Second.")
    list(
        letta.agents.messages.create(
            agent.id,
            messages=[{"role": "user", "content": "Hi", "otid": "o"}],
            streaming=True,
            background=True,
            stream_tokens=True,
        )
    )
    agent.send()
    assert "".join(said(list(letta.conversations.messages.stream("default", agent_id=agent.id, otid="o")))) == "First."
    assert said(list(letta.conversations.messages.stream("default", agent_id=agent.id))) == ["Second."]
    with pytest.raises(letta_client.BadRequestError, match="needs `run_id`"):
        letta.conversations.messages.stream("default", agent_id=agent.id, starting_after=1)
    sql(server, "UPDATE runs SET completed_at = now() - interval '2 days' WHERE agent_id = %s", agent.id)
    with pytest.raises(letta_client.ConflictError, match="expired"):
        letta.runs.messages.stream(agent.runs()[0].id, starting_after=1)

"""Agents as models, through the real `openai` SDK."""

import openai
import pytest

from perdure.testing import Answer, Call, Fault
from tests.support.helpers import said

REMEMBER = Call("memory_insert", {"label": "human", "new_string": "Likes tea"})


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", _strict_response_validation=True) as client:
        yield client


def user(content):
    return {"role": "user", "content": content}


def test_a_transcript_that_is_sent_again_is_not_duplicated(make_agent, client):
    agent = make_agent("One.", "Two.", "Three.")
    messages = [
        {"role": "system", "content": "Be kind."},
        user("Before Perdure"),
        {"role": "assistant", "content": "Hello"},
    ]
    for words in ("First", "Again", "Again"):
        messages.append(user(words))
        answer = client.chat.completions.create(model=agent.id, messages=messages, top_p=1, n=1, temperature=0.3)
        messages.append(answer.choices[0].message.model_dump())
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason, answer.usage.total_tokens > 0) == (
        "Three.",
        "stop",
        True,
    )
    assert said(agent.history(), "user") == ["Before Perdure", "First", "Again", "Again"]
    assert (agent.requests[-1].text.count("Be kind."), agent.requests[-1].body["temperature"]) == (1, 0.3)
    assert agent.id in [model.id for model in client.models.list()]


@pytest.mark.parametrize("style", ["letta_v1_agent", "memgpt_v2_agent"])
def test_a_reply_is_streamed(make_agent, client, style):
    words = "one two three four five six"
    last = (
        Answer(words, stall=0.3)
        if style == "letta_v1_agent"
        else Answer(calls=[Call("send_message", {"message": words})], stall=0.3)
    )
    agent = make_agent(REMEMBER, last, agent_type=style)
    content = [
        {"type": "text", "text": "Look"},
        {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}},
    ]
    *chunks, usage = client.chat.completions.create(
        model=agent.id, messages=[user(content)], stream=True, stream_options={"include_usage": True}
    )
    pieces = [chunk.choices[0].delta.content for chunk in chunks if chunk.choices[0].delta.content]
    assert ("".join(pieces), len(pieces) > 1, chunks[-1].choices[0].finish_reason) == (words, True, "stop")
    assert (usage.usage.prompt_tokens > 0, agent.requests[0].last.images) == (True, ("https://example.com/a.png",))


def test_the_client_s_own_tools_are_called(make_agent, client):
    agent = make_agent(Call("weather", {"city": "Porto"}), "Take a coat.")
    tools, messages = (
        [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}],
        [user("Hi")],
    )
    (choice,) = client.chat.completions.create(model=agent.id, messages=messages, tools=tools).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.arguments) == ("tool_calls", '{"city": "Porto"}')
    messages += [choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    assert (
        client.chat.completions.create(model=agent.id, messages=messages, tools=tools).choices[0].message.content
        == "Take a coat."
    )
    assert agent.requests[1].last.text == "Rain"


def test_what_is_not_honoured_is_refused_and_failures_are_errors(make_agent, client):
    agent = make_agent(
        Fault(401, "Wrong key."),
        Fault(401, "Wrong key."),
        REMEMBER,
        tool_rules=[{"type": "requires_approval", "tool_name": REMEMBER.name}],
    )
    for cause, more in {
        "`n`": {"n": 2},
        "`stop`": {"stop": "x"},
        "not found": {"model": "gpt"},
        "blank|empty": {"messages": [user("")]},
        "Wrong key": {},
    }.items():
        with pytest.raises(openai.APIStatusError, match=cause):
            client.chat.completions.create(**{"model": agent.id, "messages": [user("Hi")], **more})
    with pytest.raises(openai.APIError, match="Wrong key"):
        list(client.chat.completions.create(model=agent.id, messages=[user("Hi")], stream=True))
    assert (
        "[This is waiting for approval.]"
        in client.chat.completions.create(model=agent.id, messages=[user("Hi")]).choices[0].message.content
    )


def test_a_message_whose_turn_failed_is_not_stored_twice(make_agent, client):
    agent = make_agent("A", Fault(401), Fault(401))
    transcript = [user("one"), {"role": "assistant", "content": "A"}, user("two")]
    client.chat.completions.create(model=agent.id, messages=transcript[:1])
    for _ in range(2):
        with pytest.raises(openai.APIStatusError):
            client.chat.completions.create(model=agent.id, messages=transcript)
    client.chat.completions.create(model=agent.id, messages=[*transcript, user("three")])
    assert said(agent.history(), "user") == ["one", "two", "three"]


@pytest.mark.parametrize("answered", [False, True])
def test_a_user_who_talks_past_a_client_s_call_is_answered(make_agent, client, answered):
    agent = make_agent(Call("weather"))
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "properties": {}}}}]
    asked = client.chat.completions.create(model=agent.id, messages=[user("Hi")], tools=tools).choices[0].message
    result = {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "Sunny"}
    transcript = [user("Hi"), asked.to_dict(), *[result] * answered, user("And?")]
    assert client.chat.completions.create(model=agent.id, messages=transcript).choices[0].message.content == "OK."
    assert ("Sunny" in agent.requests[-1].text) == answered

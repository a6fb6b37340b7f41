"""Agents as models, through the real `openai` SDK."""

import threading
from functools import partial

import openai
import pytest

from perdure.testing import Answer, Call, Fault
from tests.support.helpers import eventually, histories_of, said, sql, tables_with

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
    assert client.models.retrieve(agent.id) in client.models.list().data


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
        "`logit_bias`": {"logit_bias": {"1": 1}},
        "not found": {"model": "gpt"},
        "blank|empty": {"messages": [user("")]},
        "Wrong key": {},
    }.items():
        with pytest.raises((openai.BadRequestError, openai.NotFoundError), match=cause):
            client.chat.completions.create(**{"model": agent.id, "messages": [user("Hi")], **more})
    with pytest.raises(openai.APIError, match="Wrong key"):
        list(client.chat.completions.create(model=agent.id, messages=[user("Hi")], stream=True))
    assert (
        "[This is waiting for approval.]"
        in client.chat.completions.create(model=agent.id, messages=[user("Hi")]).choices[0].message.content
    )


def test_a_message_whose_turn_failed_is_stored_again_only_when_it_is_asked_again(make_agent, client):
    agent = make_agent("A", Fault(401), Fault(401))
    transcript = [user("one"), {"role": "assistant", "content": "A"}, user("two")]
    client.chat.completions.create(model=agent.id, messages=transcript[:1])
    for _ in range(2):
        with pytest.raises(openai.APIStatusError):
            client.chat.completions.create(model=agent.id, messages=transcript)
    client.chat.completions.create(model=agent.id, messages=[*transcript, user("three")])
    assert said(agent.history(), "user") == ["one", "two", "two", "three"]


@pytest.mark.parametrize("answered", [False, True])
def test_a_user_who_talks_past_a_client_s_call_is_answered(make_agent, client, answered):
    agent = make_agent(Call("weather"))
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "properties": {}}}}]
    asked = client.chat.completions.create(model=agent.id, messages=[user("Hi")], tools=tools).choices[0].message
    result = {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "Sunny"}
    transcript = [user("Hi"), asked.to_dict(), *[result] * answered, user("And?")]
    assert client.chat.completions.create(model=agent.id, messages=transcript).choices[0].message.content == "OK."
    assert ("Sunny" in agent.requests[-1].text) == answered


def tools_named(*names):
    return [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in names]


@pytest.mark.parametrize(
    ("choice", "then"), [("required", {}), ({"type": "function", "function": {"name": "weather"}}, {"tools": []})]
)
def test_a_forced_call_is_made_after_the_agent_s_own_work_and_binds_one_request(
    make_agent, client, server, check_replay, choice, then
):
    agent = make_agent("I would rather not.", REMEMBER, Call("weather"), Call("weather"), "Take a coat.")
    ask = partial(client.chat.completions.create, model=agent.id, tools=tools_named("weather", "news"))
    asked = ask(messages=[user("Hi")], tool_choice=choice).choices[0].message
    assert ("news" in agent.requests[0].tools, agent.requests[0].body["tool_choice"]) == (
        choice == "required",
        "required",
    )
    result = {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "Rain"}
    (last,) = ask(messages=[user("Hi"), asked.to_dict(), result], tool_choice="none", **then).choices
    assert (last.message.content, last.finish_reason) == ("Take a coat.", "stop")
    assert ("Rain" in agent.requests[3].text, "weather" in agent.requests[3].tools) == (True, False)
    check_replay(*histories_of(server, agent))


def test_a_model_that_will_not_make_a_forced_call_fails_after_three_replies(make_agent, client):
    agent = make_agent(provider="anthropic", otherwise="I would rather not.")
    with pytest.raises(openai.InternalServerError, match="tool_choice"):
        client.chat.completions.create(
            model=agent.id, messages=[user("Hi")], tools=tools_named("weather"), tool_choice="required"
        )
    assert (len(agent.requests), agent.runs()[0].stop_reason) == (3, "invalid_tool_call")


@pytest.mark.parametrize(
    ("provider", "sent", "ignored"),
    [
        ("openai-proxy", {"temperature": 0.2, "top_p": 0.9, "presence_penalty": 0.5, "stop": ["END"]}, "seed"),
        ("anthropic", {"stop_sequences": ["END"]}, "presence_penalty, seed, temperature, top_p"),
    ],
)
def test_sampling_settings_are_passed_on_or_named_in_a_header(make_agent, client, provider, sent, ignored):
    agent, settings = make_agent(provider=provider), {"temperature": 0.2, "top_p": 0.9, "presence_penalty": 0.5}
    answer = client.chat.completions.with_raw_response.create(
        model=agent.id, messages=[user("Hi")], stop="END", seed=1, **settings
    )
    assert (answer.headers["perdure-ignored-settings"], sent.items() <= agent.requests[0].body.items()) == (
        ignored,
        True,
    )


def test_a_stop_that_anthropic_would_refuse_is_named_in_the_header(make_agent, client):
    agent = make_agent(provider="anthropic")
    answer = client.chat.completions.with_raw_response.create(model=agent.id, messages=[user("Hi")], stop=["\n"])
    assert (answer.headers["perdure-ignored-settings"], "stop_sequences" in agent.requests[0].body) == ("stop", False)


def test_only_the_latest_system_prompt_is_in_view(make_agent, client):
    agent = make_agent(system="Sell tea.")
    for minute in range(5):
        system = {"role": "system", "content": f"It is 10:0{minute}."}
        client.chat.completions.create(model=agent.id, messages=[system, user("Hi")])
    last = agent.requests[-1]
    assert (last.text.count("It is 10:0"), "It is 10:04." in last.system, "Sell tea." in last.system) == (1, True, True)


@pytest.mark.parametrize(("prefix", "stream"), [("aside:", False), ("aside:", True), ("", False)])
def test_a_request_for_a_title_is_not_remembered_and_the_turn_survives_it(make_agent, client, server, prefix, stream):
    agent, tools = make_agent(Call("weather"), "A title", "Take a coat."), tools_named("weather")
    asked = client.chat.completions.create(model=agent.id, messages=[user("Hi")], tools=tools).choices[0].message
    title = client.chat.completions.with_raw_response.create(
        model=prefix + agent.id, messages=[user("zqtitle this chat")], stream=stream
    )
    assert (title.headers["perdure-aside"], b"title" in title.http_response.read()) == ("true", True)
    assert ("Name: Ada" in agent.requests[1].system, agent.requests[1].tools) == (True, [])
    transcript = [user("Hi"), asked.to_dict(), {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "x"}]
    answer = client.chat.completions.create(model=agent.id, messages=transcript, tools=tools)
    assert answer.choices[0].message.content == "Take a coat."
    eventually(lambda: not tables_with(server, "zqtitle"))


def test_a_retry_after_a_timeout_gets_the_reply_that_has_landed_meanwhile(make_agent, client, server):
    agent = make_agent(Answer("Late.", wait=(free := threading.Event())))
    request = {"model": agent.id, "messages": [user("Hi")]}
    with pytest.raises(openai.APITimeoutError):
        client.with_options(timeout=2, max_retries=0).chat.completions.create(**request)
    free.set()
    eventually(lambda: sql(server, "SELECT 1 FROM runs WHERE agent_id = %s AND status = 'completed'", agent.id))
    agent.context()  # Time for the request that was left to end.
    again = client.chat.completions.create(**request, extra_headers={"x-stainless-retry-count": "1"})
    assert (again.choices[0].message.content, len(agent.runs())) == ("Late.", 1)


def test_a_forced_call_does_not_outrank_the_agent_s_exit_rule(make_agent, client):
    agent = make_agent(REMEMBER, tool_rules=[{"type": "exit_loop", "tool_name": REMEMBER.name}])
    tools = tools_named("weather")
    client.chat.completions.create(model=agent.id, messages=[user("Hi")], tools=tools, tool_choice="required")
    assert len(agent.requests) == 1

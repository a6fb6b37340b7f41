import json
from itertools import pairwise

import letta_client
import pytest

from perdure.testing import Answer, Call, Fault
from tests.support.helpers import PROVIDERS, kinds, of_kind, results, said

REMEMBER = Call("memory_insert", {"label": "human", "new_string": "Likes tea"})
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXEL}}
LINK = {"type": "image", "source": {"type": "url", "url": "https://example.com/cat.png"}}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CITY_FORMAT = {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY}}


def chat_chunks(*deltas, finish="stop"):
    return Answer(events=[*({"choices": [{"delta": d}]} for d in deltas), {"choices": [{"finish_reason": finish}]}])


@pytest.mark.parametrize("provider", PROVIDERS)
def test_each_request_extends_the_last_and_is_served_from_the_cache(make_agent, provider):
    agent = make_agent(Answer(calls=[REMEMBER], reasoning="Hm."), Answer("Noted.", reasoning="Ha."), provider=provider)
    agent.send()
    usage = agent.send().usage
    bodies = [request.body for request in agent.requests]
    key = "input" if provider == "openai" else "messages"
    for earlier, later in pairwise(bodies):
        assert json.dumps(later[key]).startswith(json.dumps(earlier[key])[:-1])
        assert {**later, key: None} == {**earlier, key: None}
    assert 0 < usage.cached_input_tokens < usage.prompt_tokens
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_signed_reasoning_with_no_text_goes_back_unchanged_and_in_order(make_agent, provider):
    agent = make_agent(Answer(calls=[REMEMBER], reasoning=""), "Done.", provider=provider)
    assert kinds(agent.send().messages)[:2] == ["hidden_reasoning", "tool_call"]
    body = agent.requests[1].body
    sent = body["input"][1:3] if provider == "openai" else body["messages"][1]["content"]
    assert [item["type"] for item in sent] == (
        ["reasoning", "function_call"] if provider == "openai" else ["thinking", "tool_use"]
    )


def test_openai_stores_nothing_and_gets_each_message_s_phase_back(make_agent):
    agent = make_agent(Answer("Checking.", [REMEMBER]), "Done.", provider="openai")
    agent.send()
    agent.send()
    body = agent.requests[-1].body
    assert [item["phase"] for item in body["input"] if item.get("role") == "assistant"] == [
        "commentary",
        "final_answer",
    ]
    assert (body["store"], body["prompt_cache_key"]) == (False, agent.id)


@pytest.mark.parametrize("old", PROVIDERS)
@pytest.mark.parametrize("new", PROVIDERS)
def test_an_agent_keeps_its_memory_and_history_but_not_foreign_reasoning_on_another_model(make_agent, model, old, new):
    agent = make_agent(Answer(calls=[REMEMBER], reasoning="A private thought."), "Noted.", provider=old)
    agent.send("I like tea")
    other = model.script("Still here.", provider=new)
    agent.update(model=other.handle)
    assert said(agent.send().messages) == ["Still here."]
    (request,) = other.requests
    assert [turn.role for turn in request.turns] == ["user", "assistant", "tool", "assistant", "user"]
    assert "Likes tea" in request.system
    assert "private thought" not in json.dumps(request.body)


def test_a_rebuild_drops_reasoning_that_was_signed_for_the_old_prompt(make_agent, letta):
    agent = make_agent(otherwise=Answer("OK.", reasoning="Thought."), provider="anthropic")
    agent.send()
    agent.send()
    letta.agents.blocks.update("human", agent_id=agent.id, value="Changed")
    agent.send()
    assert [sum(len(turn.reasoning) for turn in request.turns) for request in agent.requests] == [0, 1, 0]


def test_override_model_lasts_for_one_request(make_agent, model):
    agent, guest = (
        make_agent("Home.", model_settings={"temperature": 0.2}),
        model.script("Guest.", provider="anthropic"),
    )
    assert said(agent.send(override_model=guest.handle).messages) == ["Guest."]
    assert said(agent.send().messages) == ["Home."]
    assert "Guest." in agent.requests[0].text


def test_override_system_without_memory_is_the_whole_system_prompt_for_one_request(make_agent):
    agent = make_agent()
    agent.send(override_system="Be a pirate.", extra_body={"include_memory": False})
    agent.send()
    assert agent.requests[0].system == "Be a pirate."
    assert "Name: Ada" in agent.requests[1].system


@pytest.mark.parametrize(
    ("provider", "settings", "expected"),
    [
        (
            "openai",
            {"temperature": 0.3, "max_output_tokens": 500, "reasoning": {"reasoning_effort": "high"}},
            {"temperature": 0.3, "max_output_tokens": 500, "reasoning": {"effort": "high", "summary": "auto"}},
        ),
        (
            "anthropic",
            {"temperature": 1.0, "max_output_tokens": 9000, "effort": "max", "thinking": {"budget_tokens": 2048}},
            {
                "max_tokens": 9000,
                "output_config": {"effort": "max"},
                "thinking": {"type": "enabled", "budget_tokens": 2048},
            },
        ),
        ("anthropic", {"thinking": {"type": "enabled"}}, {"thinking": {"type": "adaptive", "display": "summarized"}}),
        ("openai-proxy", {"temperature": 0, "max_output_tokens": 64}, {"temperature": 0, "max_tokens": 64}),
    ],
)
def test_model_settings_reach_the_provider_and_survive_a_round_trip(make_agent, provider, settings, expected):
    agent = make_agent(provider=provider, model_settings=settings)
    agent.send()
    agent.update(model_settings=agent.state.api_model_settings.to_dict())
    agent.send()
    agent.update(llm_config=agent.state.llm_config.to_dict())
    agent.send()
    for request in agent.requests:
        assert {key: request.body[key] for key in expected} == expected


def test_a_setting_that_the_provider_cannot_take_is_refused_by_name(make_agent):
    with pytest.raises(letta_client.BadRequestError, match="temperature"):
        make_agent(provider="anthropic", model_settings={"temperature": 0.2})


@pytest.mark.parametrize("provider", PROVIDERS)
def test_images_reach_the_model_and_are_listed(make_agent, provider):
    agent = make_agent(provider=provider)
    agent.send([IMAGE, {"type": "text", "text": "And this?"}, LINK])
    assert agent.requests[0].last.images == (f"data:image/png;base64,{PIXEL}", "https://example.com/cat.png")
    assert of_kind(agent.history(), "user")[0].content[0].source.data == PIXEL


def test_a_model_that_refuses_an_earlier_image_is_asked_again_without_it(make_agent):
    agent = make_agent("A cat.", otherwise=lambda r: Fault(400, "No images.") if r.turns[0].images else "Fine.")
    agent.send([LINK])
    assert said(agent.send().messages) == ["Fine."]


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_reply_in_the_wrong_format_is_retried_and_not_delivered(make_agent, provider):
    agent = make_agent("Porto!", '{"town": 1}', '{"city": "Porto"}', provider=provider, response_format=CITY_FORMAT)
    assert said(agent.stream(stream_tokens=True)) == ['{"city": "Porto"}']
    assert "not JSON" in agent.requests[1].last.text
    assert "'city' is a required property" in agent.requests[2].last.text
    body = agent.requests[0].body
    native = body.get("text") or body.get("output_config") or body["response_format"]
    assert '"required": ["city"]' in json.dumps(native)
    assert [m.is_err for m in of_kind(agent.history(include_err=True), "assistant")] == [True, True, None]


def test_a_format_that_is_never_met_fails_the_run(make_agent):
    agent = make_agent(otherwise="[]", model_settings={"response_format": {"type": "json_object"}})
    with pytest.raises(letta_client.InternalServerError, match="response_format"):
        agent.send()
    assert (len(agent.requests), agent.runs()[0].stop_reason) == (3, "invalid_llm_response")
    agent.update(response_format={"type": "text"})
    assert said(agent.send().messages) == ["[]"]


def test_a_memgpt_agent_s_message_must_fit_the_format_too(make_agent):
    steps = [Call("send_message", {"message": text}) for text in ("Porto!", '{"city": "Porto"}')]
    agent = make_agent(*steps, agent_type="memgpt_v2_agent", response_format=CITY_FORMAT)
    assert said(agent.send().messages) == ['{"city": "Porto"}']


def test_a_reply_that_is_cut_off_is_kept_and_says_so(make_agent):
    response = make_agent(Answer("Half a sent", cut_off=True)).send()
    assert (said(response.messages), response.stop_reason.stop_reason) == (["Half a sent"], "max_tokens_exceeded")


@pytest.mark.parametrize("provider", PROVIDERS)
def test_empty_replies_are_retried_a_few_times_and_never_stored(make_agent, provider):
    agent = make_agent("", " \n", "Third time.", *[Answer(reasoning="Only this.")] * 3, "Fine.", provider=provider)
    assert said(agent.send().messages) == ["Third time."]
    with pytest.raises(letta_client.InternalServerError, match="empty"):
        agent.send()
    assert said(agent.send().messages) == ["Fine."]
    assert said(agent.history()) == ["Third time.", "Fine."]


def test_an_answer_with_no_choices_is_retried_a_few_times(make_agent):
    agent = make_agent(otherwise=Answer(events=[{"choices": []}]))
    with pytest.raises(letta_client.InternalServerError, match="no choices"):
        agent.send()
    assert len(agent.requests) == 3


@pytest.mark.parametrize("provider", PROVIDERS)
def test_unusable_call_ids_are_mapped_the_same_way_on_call_and_result(make_agent, provider):
    ids = ["functions.memory_insert:" + "x" * 29, "twice", "twice", ""]
    calls = [Call(REMEMBER.name, REMEMBER.arguments, call_id) for call_id in ids]
    agent = make_agent(Answer(calls=calls), Answer(calls=calls[1:2]), "Done.", provider=provider)
    response = agent.send()
    given = [call.tool_call_id for message in of_kind(response.messages, "tool_call") for call in message.tool_calls]
    assert given == [result.tool_call_id for result in results(response)]
    assert (len(set(given)), given[1]) == (5, "twice")
    assert given == [turn.call_id for turn in agent.requests[-1].turns if turn.role == "tool"]


def test_arguments_as_an_object_are_accepted_even_when_calls_share_an_index(make_agent):
    call = {"index": 0, "function": {"name": "memory_insert", "arguments": REMEMBER.arguments}}
    agent = make_agent(chat_chunks({"tool_calls": [call]}, {"tool_calls": [call]}), "Done.")
    agent.send()
    assert agent.block().value == "Name: Ada\nLikes tea\nLikes tea"


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("arguments", ['{"label": "human", "new_string": "Likes t', "[1]", '{"a": NaN}', "[" * 5000])
def test_broken_arguments_are_an_error_for_the_model_and_never_run_or_replayed(make_agent, provider, arguments):
    agent = make_agent(Call("memory_insert", arguments), "Sorry.", provider=provider)
    (result,) = results(agent.send())
    assert (result.status, "not a complete JSON object" in result.tool_return) == ("error", True)
    assert agent.requests[1].turns[1].calls[0].arguments_text == "{}"
    assert agent.block().value == "Name: Ada"


@pytest.mark.parametrize("provider", PROVIDERS)
def test_nul_and_half_a_surrogate_pair_are_cleaned_wherever_they_come_in(make_agent, http, provider):
    dirty, clean = "a\0b\ud83dc", "ab\ufffdc"
    note = Call("archival_memory_insert", {"content": dirty, "tags": [dirty]})
    agent = make_agent(note, Answer(dirty, reasoning="Hm."), provider=provider, tools=["archival_memory_insert"])

    def send(method, path, body):
        headers = {"content-type": "application/json"}
        return http.request(method, f"/agents/{agent.id}{path}", content=json.dumps(body), headers=headers).json()

    block = send("PATCH", "/core-memory/blocks/human", {"value": dirty, "metadata": {dirty: [{"deep": dirty}]}})
    assert (block["value"], block["metadata"]) == (clean, {clean: [{"deep": clean}]})
    assert send("POST", "/messages", {"input": dirty})["messages"][-1]["content"] == clean
    assert said(agent.history(), "user") == [clean]
    (passage,) = http.get(f"/agents/{agent.id}/archival-memory").json()
    assert (passage["text"], passage["tags"]) == (clean, [clean])


def test_a_surrogate_pair_that_is_split_between_deltas_is_kept(make_agent):
    assert said(make_agent(chat_chunks({"content": "Hi \ud83d"}, {"content": "\ude00"})).send().messages) == ["Hi 😀"]


def test_a_last_chunk_that_repeats_a_call_s_name_is_not_another_call(make_agent):
    chunks = [
        {"index": 0, "id": "a", "function": {"name": REMEMBER.name, "arguments": text}}
        for text in (REMEMBER.arguments_text, "")
    ]
    agent = make_agent(chat_chunks(*({"tool_calls": [chunk]} for chunk in chunks)))
    assert [result.status for result in results(agent.send())] == ["success"]


@pytest.mark.parametrize(
    ("provider", "schema", "reply"),
    [
        ("anthropic", {"type": "object", "properties": {"map": {"type": "object"}}}, "{}"),
        ("openai", {"type": "array"}, "[]"),
    ],
)
def test_a_schema_that_a_provider_would_distort_or_refuse_is_only_checked_by_us(make_agent, provider, schema, reply):
    agent = make_agent("1", reply, provider=provider, response_format={"type": "json_schema", "json_schema": schema})
    assert said(agent.send().messages) == [reply]
    assert not {"output_config", "text"} & set(agent.requests[0].body)

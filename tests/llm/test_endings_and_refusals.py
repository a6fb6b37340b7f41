"""Replies that end early or count oddly, and refusals that no wait will cure."""

import asyncio
import ssl
from typing import get_args

import letta_client
import pytest
import trustme
from openai.types.responses import ResponseError
from openai.types.responses.response import IncompleteDetails

from perdure.domain.models.profiles import Profile
from perdure.llm.dialects.requests import DIALECTS
from perdure.llm.draft import Draft
from perdure.llm.faults import FaultKind, ProviderFault, StaleReasoning, classify
from perdure.llm.providers import Providers
from perdure.settings import Settings
from perdure.testing import Answer, Call, Fault
from tests.support.helpers import said
from tests.support.raw_server import raw_server

OPENAI_REASONS = get_args(get_args(IncompleteDetails.model_fields["reason"].annotation)[0])
OPENAI_CODES = get_args(ResponseError.model_fields["code"].annotation)


def read(dialect, *events):
    draft = Draft()
    for event in events:
        DIALECTS[dialect].read(event, draft)
    return draft


def ending(dialect, reason):
    """The events of a reply that says "Half", and ends for that reason."""
    return {
        "chat": [{"choices": [{"delta": {"content": "Half"}, "finish_reason": reason}]}],
        "ollama": [{"message": {"content": "Half"}, "done": True, "done_reason": reason}],
        "messages": [
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "Half"}},
            {"type": "message_delta", "delta": {"stop_reason": reason}},
            {"type": "message_delta", "delta": {"stop_reason": None}},
            {"type": "message_stop"},
        ],
        "responses": [
            {"type": "response.output_text.delta", "output_index": 0, "delta": "Half"},
            {"type": "response.incomplete", "response": {"incomplete_details": reason and {"reason": reason}}},
        ],
    }[dialect]


@pytest.mark.parametrize(
    ("reported", "counted"),
    [
        ({"total_tokens": 1920, "completion_tokens_details": {"reasoning_tokens": 900}}, (1000, 920, 900)),  # xAI
        ({"total_tokens": 1920}, (1000, 920, 900)),  # Gemini
        ({"completion_tokens_details": {"reasoning_tokens": 900}}, (1000, 920, 900)),
        ({"total_tokens": 1020, "completion_tokens_details": {"reasoning_tokens": 21}}, (1000, 20, 21)),  # OpenRouter
        ({"total_tokens": 6020, "prompt_tokens_details": {"cached_tokens": 5000}}, (6000, 20, 0)),
    ],
)
def test_tokens_that_are_only_in_the_total_are_counted(reported, counted):
    chat = {"prompt_tokens": 1000, "completion_tokens": 20, **reported}
    responses = {name.replace("prompt", "input").replace("completion", "output"): chat[name] for name in chat}
    for draft in (
        read("chat", {"usage": chat}),
        read("responses", {"type": "response.completed", "response": {"usage": responses}}),
    ):
        assert (draft.usage.prompt_tokens, draft.usage.completion_tokens, draft.usage.reasoning_tokens) == counted


def test_a_filtered_reply_is_paid_for(make_agent, http):
    usage = {"prompt_tokens": 1000, "completion_tokens": 20, "total_tokens": 1920}
    agent = make_agent(Answer(events=[*ending("chat", "content_filter"), {"choices": [], "usage": usage}]))
    with pytest.raises(letta_client.APIStatusError, match="content filter"):
        agent.send()
    (total,) = http.get("/usage", params={"agent_id": agent.id}).json()
    assert (total["prompt_tokens"], total["completion_tokens"]) == (1000, 920)


@pytest.mark.parametrize(
    ("dialect", "reason"),
    [
        *(("responses", reason) for reason in (*OPENAI_REASONS, None) if reason != "content_filter"),
        *(("messages", reason) for reason in ("max_tokens", "pause_turn", "server_timeout")),
        *(("chat", reason) for reason in ("length", "MAX_TOKENS", "repetition", "time_limit", "incomplete")),
        *(("ollama", reason) for reason in ("length", "unload")),
    ],
)
def test_a_reply_that_ends_for_any_reason_but_being_done_is_cut_off(dialect, reason):
    assert read(dialect, *ending(dialect, reason)).cut_off


@pytest.mark.parametrize("reason", ["stop", "STOP", "tool_calls", "function_call", "eos", "eos_token", "end_turn"])
def test_each_server_s_word_for_a_proper_end_is_known(reason):
    assert not read("chat", *ending("chat", reason)).cut_off


def test_the_caller_is_told_of_an_incomplete_reply(make_agent):
    agent = make_agent(Answer(events=ending("responses", "reasoning_deadline_exceeded")), provider="openai")
    response = agent.send()
    assert (said(response.messages), response.stop_reason.stop_reason) == (["Half"], "max_tokens_exceeded")


def test_a_call_that_is_cut_off_before_its_arguments_does_not_run_without_them():
    calls = [{"index": index, "function": {"name": name}} for index, name in enumerate(["list_rows", "delete_rows"])]
    whole, begun = read("chat", {"choices": [{"delta": {"tool_calls": calls}, "finish_reason": "length"}]}).parts()
    assert (whole.unparsed, begun.unparsed) == (None, "{")


@pytest.mark.parametrize(
    "error",
    [
        {"code": "invalid_encrypted_content", "param": "input[3]", "message": "The content could not be verified."},
        {"message": "messages.1.content.0: Invalid `signature` in `thinking` block"},
        {"message": "messages.1.content.0: Invalid `data` in `redacted_thinking` block"},
        {"message": "Item 'rs_68c4' of type 'reasoning' was provided without its required following item."},
        {"message": "Corrupted thought signature."},
    ],
)
def test_each_provider_s_words_for_stale_reasoning_are_known(error):
    assert isinstance(classify({"error": error}, 400), StaleReasoning)


@pytest.mark.parametrize(
    ("provider", "refusal"),
    [
        (
            "openai",
            Fault(400, "The encrypted content for item rs_1 could not be verified.", "invalid_encrypted_content"),
        ),
        ("anthropic", Fault(400, "messages.1.content.0: Invalid `signature` in `thinking` block")),
        ("anthropic", Fault(400, "Words that nobody has seen before.")),
    ],
)
def test_stale_reasoning_is_dropped_and_no_message_is_hidden(make_agent, provider, refusal):
    def answer(request):
        return refusal if any(turn.reasoning for turn in request.turns) else "Fine."

    agent = make_agent(Answer("Noted.", reasoning="Hm."), otherwise=answer, provider=provider)
    agent.send("First.")
    assert [said(agent.send(text).messages) for text in ("Second.", "Third.")] == [["Fine."], ["Fine."]]
    assert len(agent.requests) == 4
    assert all(text in agent.requests[-1].text for text in ("First.", "Noted.", "Second.", "Third."))


def test_a_refusal_of_reasoning_that_dropping_does_not_mend_fails_the_run_and_hides_nothing(make_agent):
    refusal = Fault(400, "Unverified.", "invalid_encrypted_content")
    search = Call("conversation_search", {"query": "tea"})
    agent = make_agent(Answer(calls=[search], reasoning="Hm."), refusal, refusal, provider="openai")
    with pytest.raises(letta_client.APIStatusError, match="Unverified"):
        agent.send()
    agent.send()
    assert (len(agent.requests), "the provider refused" in agent.requests[-1].text) == (4, False)


@pytest.mark.parametrize("code", OPENAI_CODES)
def test_of_openai_s_failures_within_a_stream_only_those_that_pass_are_waited_out(code):
    passes = classify({"code": code, "message": "No."}).kind is FaultKind.PASSING
    assert passes == (code in ("server_error", "rate_limit_exceeded", "vector_store_timeout"))


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        *((status, {"code": "data_residency_mismatch"}, FaultKind.MISCONFIGURED) for status in (None, 400, 403, 500)),
        (None, {"type": "not_found_error", "message": "model: claude-sonet"}, FaultKind.MISCONFIGURED),
        (429, {"code": "billing_not_active", "message": "Your account is not active."}, FaultKind.QUOTA),
        (429, {"message": "Quota exceeded for metric: free_tier_requests, limit: 0"}, FaultKind.QUOTA),
        (429, {"message": "Quota exceeded for metric: free_tier_requests, limit: 10"}, FaultKind.PASSING),
        (429, {"code": "access_terminated", "message": "No."}, FaultKind.MISCONFIGURED),
    ],
)
def test_a_refusal_that_lasts_goes_to_the_operator_whatever_its_status(status, error, kind):
    assert classify({"error": error}, status).kind is kind


def test_a_connection_that_can_never_work_is_not_waited_for():
    async def fault_of(url):
        providers = Providers(Settings(endpoints={"lab": {"url": url}}))
        with pytest.raises(ProviderFault) as caught:
            await providers.complete("lab/any", Profile(), {}, Draft(), background=False)
        await providers.close()
        assert caught.value.kind is FaultKind.MISCONFIGURED
        return str(caught.value)

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    with raw_server(lambda _: (503, {}, b""), tls=context) as untrusted:
        assert "certificate is not trusted" in asyncio.run(fault_of(untrusted.url))


@pytest.mark.parametrize(
    "refusal",
    [
        "Schemas contains too many optional parameters (30), which would make grammar compilation inefficient.",
        "The compiled grammar is too large, which would cause performance issues.",
        "Schema is too complex for compilation.",
    ],
)
def test_a_schema_that_claude_cannot_compile_goes_in_the_prompt_and_the_answer_is_checked(make_agent, refusal):
    schema = {"type": "object", "properties": {f"field_{number}": {"type": "integer"} for number in range(30)}}
    answers = iter(['{"field_29": "one"}', '{"field_29": 1}'])

    def answer(request):
        return Fault(400, refusal) if "format" in request.body.get("output_config", {}) else next(answers)

    agent = make_agent(otherwise=answer, provider="anthropic")
    response = agent.send(extra_body={"response_format": {"type": "json_schema", "json_schema": schema}})
    assert said(response.messages) == ['{"field_29": 1}']
    assert "field_29" in agent.requests[1].text

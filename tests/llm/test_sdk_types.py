"""Requests go through the SDKs' raw `post`, so their bodies are held to the SDKs' own types here."""

from base64 import b64encode

import pytest
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from pydantic import TypeAdapter

from perdure.testing import Answer, Call
from tests.support.helpers import PROVIDERS
from tests.support.pdfs import pdf

ANSWER = Answer("Some text.", [Call("memory_insert", {"label": "human", "new_string": "x"})], reasoning="A thought.")


def same_after_validation(sent, validated):
    """Validation drops unknown keys, and checks iterables only as they are read."""
    if isinstance(sent, dict):
        return all(key in validated and same_after_validation(value, validated[key]) for key, value in sent.items())
    if isinstance(sent, list):
        return all(same_after_validation(*pair) for pair in zip(sent, validated, strict=True))
    return sent == validated


@pytest.mark.parametrize("provider", PROVIDERS)
def test_our_requests_are_valid_for_the_official_sdks(make_agent, provider):
    settings = {"effort": "low", "parallel_tool_calls": False, "thinking": {"type": "enabled"}}
    answer = ANSWER if provider != "openai-proxy" else Answer(ANSWER.text, ANSWER.calls)
    schema = {"type": "json_schema", "json_schema": {"type": "object", "properties": {"a": {"type": "string"}}}}
    agent = make_agent(answer, "{}", provider=provider, model_settings=settings, response_format=schema)
    agent.send([{"type": "text", "text": "Look"}, {"type": "image", "source": {"url": "https://example.com/a.png"}}])
    kinds = [ResponseCreateParamsStreaming, MessageCreateParamsStreaming, CompletionCreateParamsStreaming]
    adapter, body = TypeAdapter(kinds[PROVIDERS.index(provider)]), agent.requests[-1].body
    assert same_after_validation(body, adapter.validate_python(body))


@pytest.mark.parametrize(
    ("provider", "family", "kind"),
    [
        ("openai", "gpt-5.1", ResponseCreateParamsStreaming),
        ("anthropic", "claude-sonnet-4-6", MessageCreateParamsStreaming),
    ],
)
def test_so_are_those_with_a_pdf(make_agent, provider, family, kind):
    agent = make_agent(provider=provider, family=family)
    agent.send(extra_body={"files": [{"name": "a.pdf", "data": b64encode(pdf(["A page"])).decode()}]})
    (request,), adapter = agent.requests, TypeAdapter(kind)
    assert len(request.last.pdfs) == 1
    assert same_after_validation(request.body, adapter.validate_python(request.body))

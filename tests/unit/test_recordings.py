"""Real providers' answers, replayed through their SDKs. The recordings are not ours, so they are not copied in."""

import asyncio
import json
import os
from pathlib import Path

import pytest

from perdure.domain.models.providers import provider_at
from perdure.domain.runs.messages import Message, Reasoning, Role
from perdure.llm.draft import Draft
from perdure.llm.faults import FaultKind, ProviderFault
from perdure.llm.providers import Providers
from perdure.settings import Settings
from tests.support.helpers import SHARED_DATA
from tests.support.raw_server import raw_server

FILE = Path(os.environ.get("RECORDED_REPLIES", SHARED_DATA / "recorded-replies.jsonl"))
RECORDINGS = [json.loads(line) for line in FILE.read_text().split("\n") if line] if FILE.exists() else []
pytestmark = pytest.mark.skipif(not RECORDINGS, reason="needs RECORDED_REPLIES")

# By words that the error has. The first that fits counts.
KINDS = {
    "model_not_found": FaultKind.MISCONFIGURED,
    "not_found_error": FaultKind.MISCONFIGURED,
    "effort level": FaultKind.MISCONFIGURED,
    "messages[0].role": FaultKind.MISCONFIGURED,
    "web_search_options": FaultKind.MISCONFIGURED,
    "Invalid 'temperature'": FaultKind.MISCONFIGURED,
    "tool_use_failed": FaultKind.USELESS_REPLY,
    "Content blocks are expected": FaultKind.REJECTED,
    "unsupported_file": FaultKind.REJECTED,
    "Invalid file data": FaultKind.REJECTED,
    "No tool output found": FaultKind.UNCLEAR,
    "without its required following item": FaultKind.MISCONFIGURED,
    "rate-limited upstream": FaultKind.PASSING,
    "Token limit reached": FaultKind.OUT_OF_TOKENS,
}


@pytest.fixture(scope="module")
def outcomes():
    """For each recording, the reply and its usage, or the fault."""

    def answer(request):
        recorded = RECORDINGS[request.json["recording"]]
        kind = "text/event-stream" if recorded["status"] == 200 else "application/json"
        return recorded["status"], {"content-type": kind}, recorded["body"].encode()

    async def replay(providers, name, number, recorded):
        draft, endpoint = Draft(), providers.endpoints.of(f"{name}/any")
        body = {**(recorded["request"] or {}), "recording": number}
        try:
            await providers.complete(f"{name}/any", endpoint.profile(recorded["model"]), body, draft, background=False)
            return Message(role=Role.ASSISTANT, parts=draft.parts()), draft.usage
        except ProviderFault as fault:
            return fault

    async def replay_all(url):
        kinds = [(provider_at(each["host"]) or "generic", each["api"]) for each in RECORDINGS]
        endpoints = {f"{name}_{api}": {"url": url, "profile": name, "dialect": api} for name, api in kinds}
        providers = Providers(Settings(endpoints=endpoints))
        found = [await replay(providers, "_".join(kinds[at]), at, each) for at, each in enumerate(RECORDINGS)]
        await providers.close()
        return found

    with raw_server(answer) as server:
        return asyncio.run(replay_all(server.url))


def events_of(recorded):
    lines = (line.removeprefix("data:").strip() for line in recorded["body"].split("\n") if line.startswith("data:"))
    return [json.loads(line) for line in lines if line != "[DONE]"]


def whole_answer(recorded):
    """The text, the calls and the tokens of a stream, read another way: from its final records, where it has any."""
    events = events_of(recorded)
    if recorded["api"] == "responses":
        final = next(event["response"] for event in reversed(events) if "response" in event)
        texts = [c.get("text", "") for item in final["output"] if item["type"] == "message" for c in item["content"]]
        calls = [(item["name"], item["arguments"]) for item in final["output"] if item["type"] == "function_call"]
        return "".join(texts), calls, final["usage"]["output_tokens"]
    if recorded["api"] == "messages":
        text = "".join(event.get("delta", {}).get("text", "") for event in events)
        calls = [
            (
                block["name"],
                "".join(
                    e["delta"]["partial_json"] for e in events if e.get("index") == event["index"] and "delta" in e
                ),
            )
            for event in events
            if (block := event.get("content_block", {})).get("type") == "tool_use"
        ]
        return text, calls, next(event["usage"]["output_tokens"] for event in reversed(events) if "usage" in event)
    deltas = [choice["delta"] for event in events for choice in event["choices"]]
    pieces = [(call["index"], call["function"]) for delta in deltas for call in delta.get("tool_calls") or []]
    calls = [
        (function["name"], "".join(piece.get("arguments", "") for at, piece in pieces if at == index))
        for index, function in pieces
        if function.get("name")
    ]
    usages = [usage for event in events if (usage := event.get("usage") or event.get("x_groq", {}).get("usage"))]
    text = "".join(delta["content"] for delta in deltas if isinstance(delta.get("content"), str))
    return text, calls, usages[-1]["completion_tokens"] if usages else 0


@pytest.mark.parametrize("number", range(len(RECORDINGS)))
def test_each_stream_is_read_whole_and_each_error_is_rightly_classed(outcomes, number):
    recorded, outcome = RECORDINGS[number], outcomes[number]
    if recorded["status"] != 200 or any(event.get("error") for event in events_of(recorded)):
        words, kind = next((words, kind) for words, kind in KINDS.items() if words in recorded["body"])
        assert outcome.kind is kind, outcome
        assert words in str(outcome) or kind is FaultKind.OUT_OF_TOKENS or words == "web_search_options"
        return
    assert not isinstance(outcome, ProviderFault), outcome
    (message, usage), (text, calls, tokens) = outcome, whole_answer(recorded)
    assert message.text.replace("\n", "") == text.replace("\n", "")
    assert [(call.name, call.parsed()) for call in message.calls] == [
        (name, json.loads(a or "{}")) for name, a in calls
    ]
    assert usage.completion_tokens == tokens


def test_reasoning_is_kept_apart_from_the_reply_in_every_form_that_it_comes_in(outcomes):
    marks = (
        '"reasoning_content":"',
        '"reasoning":"',
        '"type":"thinking"',
        '"type":"reasoning.',
        '"type":"reasoning_text"',
    )
    reasoned = [
        outcome[0]
        for recorded, outcome in zip(RECORDINGS, outcomes, strict=True)
        if isinstance(outcome, tuple) and any(mark in recorded["body"] for mark in marks)
    ]
    assert reasoned
    assert all(any(isinstance(part, Reasoning) for part in message.parts) for message in reasoned)

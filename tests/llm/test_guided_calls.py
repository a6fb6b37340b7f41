"""A small model on Ollama. The server here answers as one does under a grammar, a few characters at a time."""

import json

import pytest
from jsonschema import validate

from perdure.testing import Server
from tests.support.helpers import HUMAN, NO_ANTHROPIC, said
from tests.support.raw_server import raw_server

SHOWN = {"capabilities": ["completion", "tools"], "model_info": {"general.parameter_count": 3_000_000_000}}
WORDS = 'Noted: "tea" é \\ \u2028 😀.'


@pytest.fixture(scope="module")
def ollama():
    def answer(request):
        if request.path != "/api/chat":
            return 200, {"content-type": "application/json"}, json.dumps({**SHOWN, "data": []}).encode()
        name, arguments = server.calls.pop(0)
        validate(call := {"name": name, "arguments": arguments}, request.json["format"])
        text = json.dumps(call, ensure_ascii=name == "send_message")
        events = [*({"message": {"content": text[at : at + 3]}} for at in range(0, len(text), 3)), {"done": True}]
        lines = [json.dumps(event, ensure_ascii=False).encode() + b"\n" for event in events]
        return 200, {"content-type": "application/x-ndjson"}, lines

    with raw_server(answer) as server:
        yield server


@pytest.fixture(scope="module")
def server(model, ollama):
    with Server(model, {**NO_ANTHROPIC, "OLLAMA_BASE_URL": ollama.url}) as server:
        yield server


def names_in(request):
    return [option["properties"]["name"]["const"] for option in request.json["format"]["anyOf"]]


def test_its_calls_run_and_its_reply_streams_as_plain_words(letta, http, ollama):
    ollama.calls = [("memory_insert", {"label": "human", "new_string": "Likes tea"}), ("reply", {"text": WORDS})]
    agent = letta.agents.create(model="ollama/small", memory_blocks=[HUMAN])
    pieces = said(list(letta.agents.messages.create(agent.id, input="Hi", streaming=True, stream_tokens=True)))
    assert ("".join(pieces), len(pieces) > 1) == (WORDS, True)
    assert letta.agents.blocks.retrieve("human", agent_id=agent.id).value == "Name: Ada\nLikes tea"
    last = ollama.requests[-1]
    assert json.loads(last.json["messages"][2]["content"])["name"] == "memory_insert"
    assert list(last.json["tools"][0]["function"]["parameters"]["properties"]) == ["query"]
    (step,) = http.get("/steps/", params={"agent_id": agent.id, "limit": 1}).json()
    assert http.get(f"/steps/{step['id']}/trace").json()["request_json"] == last.json


def test_where_a_call_is_required_it_cannot_just_reply(letta, ollama):
    ollama.calls = [("send_message", {"thinking": "Greet.", "message": WORDS})]
    agent = letta.agents.create(model="ollama/small", agent_type="memgpt_v2_agent")
    assert said(letta.agents.messages.create(agent.id, input="Hi").messages) == [WORDS]
    assert "reply" not in names_in(ollama.requests[-1])


def test_a_typed_answer_is_part_of_the_grammar(letta, ollama):
    ollama.calls = [("reply", {"text": {"city": "Porto"}})]
    wanted = {"type": "json_schema", "json_schema": {"type": "object", "required": ["city"]}}
    agent = letta.agents.create(model="ollama/small", response_format=wanted)
    assert said(letta.agents.messages.create(agent.id, input="Hi").messages) == ['{"city": "Porto"}']


def test_it_is_shown_examples_and_after_a_result_is_reminded_of_the_question(letta, ollama):
    ollama.calls = [("conversation_search", {"query": "tea"}), ("reply", {"text": "No."})]
    letta.agents.messages.create(letta.agents.create(model="ollama/small").id, input="Do I like tea?")
    system, _, _, result = ollama.requests[-1].json["messages"]
    assert '{"name": "memory_replace", "arguments": {"label": "human"' in system["content"]
    assert result["content"].endswith("They said: Do I like tea?")


def test_a_call_that_it_has_repeated_cannot_be_made_a_third_time_in_that_turn(letta, ollama):
    ollama.calls = [*[("conversation_search", {"query": "tea"})] * 2, *[("reply", {"text": "No."})] * 2]
    agent = letta.agents.create(model="ollama/small")
    for _ in range(2):
        letta.agents.messages.create(agent.id, input="Hi")
    assert ["conversation_search" in names_in(each) for each in ollama.requests[-4:]] == [True, True, False, True]

"""What OpenAI's SDK can put in a request: each field works, or is refused by name."""

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses import FunctionToolParam
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from openai.types.shared_params import Reasoning

from perdure.api.openai.completion_shapes import _ONLY, CompletionRequest
from perdure.api.openai.response_shapes import ReasoningSettings, ResponseRequest, ResponseTool
from perdure.testing import Call

MARK = {"prompt_cache_breakpoint": {"mode": "explicit"}}
PIXEL = "data:image/png;base64,"
PIXEL += "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
NOTE = {"filename": "note.txt", "file_data": "data:text/plain;base64,VGVh"}
HINTS = {"service_tier": "default", "prompt_cache_options": {"mode": "explicit", "ttl": "30m"}}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (CompletionCreateParamsStreaming, CompletionRequest),
        (ResponseCreateParamsStreaming, ResponseRequest),
        (Reasoning, ReasoningSettings),
        (FunctionToolParam, ResponseTool),
    ],
)
def test_each_field_of_the_sdk_has_been_decided_on(theirs, ours):
    assert (
        theirs.__annotations__.keys() - {*ours.model_fields, *ours.unsupported, *ours.without_effect, *_ONLY} == set()
    )


def test_fields_that_ask_for_nothing_more_than_the_agent_does_are_taken(make_agent, http):
    agent = make_agent()
    tool = {"type": "function", "name": "find", "defer_loading": False, "async": False, "allowed_callers": ["direct"]}
    responses = {
        "reasoning": {"context": "all_turns", "mode": "standard"},
        "tools": [tool | {"output_schema": {"type": "string"}}],
        "access_programs": {"cyber": "standard"},
        "background_options": {"completion_window": "soonest"},
        "image": {"context_compression": "auto"},
    }
    parts = [
        {"type": "input_text", "text": "Look."},
        {"type": "input_image", "image_url": PIXEL, "detail": "original"},
        {"type": "input_file", "detail": "auto", **NOTE},
    ]
    responses["input"] = [{"role": "user", "content": [part | MARK for part in parts]}]
    parts = [
        {"type": "text", "text": "Again."},
        {"type": "image_url", "image_url": {"url": PIXEL, "detail": "original"}},
        {"type": "file", "file": NOTE},
    ]
    chat = {"messages": [{"role": "user", "content": [part | MARK for part in parts]}]}
    for path, body in (("/responses", responses), ("/chat/completions", chat)):
        answer = http.post(path, json={"model": agent.id, **HINTS, **body})
        assert answer.status_code == 200, answer.text
        assert (agent.requests[-1].last.images, "Tea" in agent.requests[-1].last.text) == ((PIXEL,), True)


@pytest.mark.parametrize(
    ("field", "named"),
    [
        ({"prompt_cache_options": {"prewarm": True}}, "prewarm"),
        ({"service_tier": "flex"}, "service_tier"),
        ({"reasoning": {"mode": "pro"}}, "mode"),
        ({"moderation": {"model": "omni-moderation-latest"}}, "moderation"),
        ({"tools": [{"name": "find", "defer_loading": True}]}, "defer_loading"),
        ({"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "mcp"}]}}, "tool_choice"),
    ],
)
def test_those_that_ask_for_more_are_refused_by_name(http, field, named):
    answer = http.post("/responses", json={"model": "agent-none", "input": "Hi", **field})
    assert (answer.status_code, named in answer.json()["error"]["message"]) == (400, True)


@pytest.mark.parametrize("mode", ["auto", "required"])
@pytest.mark.parametrize("path", ["/responses", "/chat/completions"])
def test_allowed_tools_narrow_the_client_s_tools(make_agent, http, path, mode):
    agent = make_agent(Call("erase"), "No need.", Call("find"))
    if path == "/responses":
        find, erase = ({"type": "function", "name": name} for name in ("find", "erase"))
        body = {"input": "Hi", "tool_choice": {"type": "allowed_tools", "mode": mode, "tools": [find]}}
    else:
        find, erase = ({"type": "function", "function": {"name": name}} for name in ("find", "erase"))
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [find]}}
        body = {"messages": [{"role": "user", "content": "Hi"}], "tool_choice": choice}
    answer = http.post(path, json={"model": agent.id, "tools": [find, erase], **body}).raise_for_status().json()
    if path == "/responses":
        called = [item["name"] for item in answer["output"] if item["type"] == "function_call"]
    else:
        called = [call["function"]["name"] for call in answer["choices"][0]["message"]["tool_calls"] or []]
    assert called == (["find"] if mode == "required" else [])
    assert "erase" not in agent.requests[0].tools

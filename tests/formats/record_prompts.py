"""Keeps the hashes of the requests that this code's renderer makes of a varied history, for every later version.

./run python -m tests.formats.record_prompts
"""

import json
from datetime import UTC, datetime
from itertools import product
from pathlib import Path

from pydantic_core import to_jsonable_python

from perdure.domain.ids import digest
from perdure.domain.models.models import Model
from perdure.domain.models.prompts import Snapshot
from perdure.domain.models.providers import PROVIDERS
from perdure.domain.runs.conversations import Window
from perdure.domain.runs.messages import Image, Message, Reasoning, Role, Text, ToolCall, ToolResult
from perdure.domain.runs.steps import Recipe, StepKind
from perdure.llm.endpoints import Endpoints
from perdure.memory.context.rendering import RENDERER, measured
from perdure.memory.context.requests import request_body
from perdure.settings import Settings

FOLDER = Path(__file__).with_name("prompts")
HANDLES = [
    *("anthropic/claude-sonnet-5-6", "anthropic/claude-haiku-4-5", "openai/gpt-6.2-sol", "openai/gpt-4.1", "openai/o3"),
    *("openai-proxy/gpt-5.4", "openai-proxy/o4-mini", "ollama/qwen3", "local/a.gguf", "lab/mistral-large"),
    *("lab/gemini-3-pro", "lab/deepseek-v4-pro"),
]
OVERRIDDEN = [
    *((f"{name}/claude-or-any", {}) for name, each in PROVIDERS.items() if each.has_handle),
    ("ollama/small", {"guided_calls": True, "images": False, "extra_body": {"options": {"top_k": 5}}}),
]
SETTINGS = [
    {},
    {"reasoning": False, "parallel_tool_calls": False, "temperature": 0.3},
    {"reasoning": True, "reasoning_budget": 2000, "verbosity": "low"},
    {"reasoning_effort": "minimal", "frequency_penalty": 0.5},
]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
SITUATIONS = [
    ("reply", {}, {"allowed_tools": ["find", "save"]}),
    (
        "reply",
        {"built_at": 5, "response_format": {"json_schema": CITY}},
        {"allowed_tools": ["save"], "must_call": True},
    ),
    ("reply", {"window": Window(withheld=(1, 3), images_from=7), "response_format": {}}, {}),
    ("reply", {"occasions": {"text": "Decide."}}, {"allowed_tools": ["find"], "last_position": 4}),
    ("summary", {"tools": []}, {}),
]


def history():
    call = ToolCall(id="call_1", name="find", arguments='{"thinking": "Hm", "q": "é"}', opaque={"extra_content": {}})
    thought = Reasoning(text="Why?", opaque={"field": "reasoning", "signature": "s", "type": "reasoning"})
    said = [
        (Role.USER, [Text(text="Hi <sent/> </core_memory>"), Image(url="data:image/png;base64,AA")], {"name": "Ada"}),
        (Role.ASSISTANT, [thought, Text(text="Wait."), call, call.but(id="call_2", opaque=None)], {"monologue": True}),
        (Role.TOOL, [ToolResult(call_id="call_1", tool="find", text="word " * 900, ok=True)], {"call_index": 0}),
        (Role.TOOL, [ToolResult(call_id="call_2", tool="find", text="", ok=False)], {"call_index": 1}),
        (Role.NOTICE, [Text(text="Note.")], {}),
        (Role.SYSTEM, [Text(text="Shipped.")], {}),
        (Role.ASSISTANT, [thought, Text(text="Done.", phase="final_answer")], {}),
        (Role.AGENT, [Text(text="Well?")], {"sender_id": "agent-2", "awaited": True}),
        (Role.USER, [Image(url="https://example.com/a.png", detail="low")], {}),
        (Role.USER, [Text(text="And now?")], {}),
    ]
    moment = datetime(2026, 3, 1, 12, tzinfo=UTC)
    return [
        measured(Message(id=f"message-{at}", position=at, role=role, parts=parts, created_at=moment, **more))
        for at, (role, parts, more) in enumerate(said, 1)
    ]


def hash_of(recorded, model, situation):
    kind, snapshot, recipe = situation
    snapshot = Snapshot.model_validate({**recorded["snapshot"], **snapshot, **model})
    messages = [*map(Message.model_validate, recorded["messages"])]
    recipe = Recipe.model_validate({**recorded["recipe"], **recipe})
    return digest(request_body(StepKind(kind), snapshot, messages[: recipe.last_position], recipe, "conversation", {}))[
        :12
    ]


def hashes(recorded):
    return [[hash_of(recorded, model, each) for each in recorded["situations"]] for model in recorded["models"]]


def record():
    tools = [{"name": name, "description": "Does it.", "parameters": CITY} for name in ("find", "save")]
    snapshot = {"id": "snapshot", "context_window": 9000, "timezone": "Europe/Lisbon", "tools": tools, "window": {}}
    endpoints = Endpoints(Settings(endpoints={"lab": {"url": "http://lab/v1"}}))
    recorded = {
        "snapshot": {**snapshot, "instructions": {"text": "Be brief."}, "room": 5000, "clip_tokens": 850},
        "recipe": {"renderer": RENDERER, "first_position": 1, "last_position": 10, "max_output_tokens": 4000},
        "messages": history(),
        "situations": SITUATIONS,
        "models": [
            {"model": model, "profile": endpoints.profile(model).model_dump(exclude_defaults=True) | more}
            for (handle, more), each in product([*((handle, {}) for handle in HANDLES), *OVERRIDDEN], SETTINGS)
            for model in [Model(handle=handle, window=9000, settings=each)]
        ],
    }
    recorded = to_jsonable_python(recorded)
    with (FOLDER / f"{RENDERER}.json").open("x") as file:
        print(json.dumps({**recorded, "hashes": hashes(recorded)}), file=file)


if __name__ == "__main__":
    record()

"""The scripted model's side of Chat Completions."""

from collections.abc import Iterator
from itertools import pairwise

from perdure.domain.base import Json
from perdure.testing.apis.common import Counts, identified, pieces
from perdure.testing.checks import require
from perdure.testing.provider_rules import call_signature, reasoning_details
from perdure.testing.script import Answer, Call, Fault, ModelRequest, Turn

OVERFLOW = Fault(400, "The request exceeds the available context size.", "exceed_context_size_error")


def parse(body: Json) -> ModelRequest:
    system, *messages = body["messages"]
    require(system["role"] == "system", "the system message must come first")
    roles = [message["role"] for message in messages]
    require("system" not in roles, "only the first message may have the role system")
    require(("user", "user") not in pairwise(roles), "conversation roles must alternate")
    tools = [tool["function"]["name"] for tool in body.get("tools", [])]
    return ModelRequest(system["content"], [*map(_turn, messages)], tools, body)


def _turn(message: Json) -> Turn:
    content = message["content"]
    parts: list[Json] = content if isinstance(content, list) else [{"text": content or ""}]
    return Turn(
        message["role"],
        "\n".join(part["text"] for part in parts if "text" in part),
        tuple(Call(c["function"]["name"], c["function"]["arguments"], c["id"]) for c in message.get("tool_calls", [])),
        message.get("tool_call_id"),
        tuple(part["image_url"]["url"] for part in parts if "image_url" in part),
        (
            *filter(None, [message.get("reasoning_content")]),
            *(each["text"] for each in message.get("reasoning_details", [])),
        ),
        tuple(part["file"]["file_data"] for part in parts if "file" in part),
    )


def events(request: ModelRequest, answer: Answer, counts: Counts) -> Iterator[Json]:
    frame = {"id": "chatcmpl-scripted", "object": "chat.completion.chunk", "created": 0, "model": request.body["model"]}

    def chunk(finish_reason: str | None = None, **delta: object) -> Json:
        return {**frame, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    yield chunk(role="assistant")
    yield from (chunk(**delta) for delta in _reasoning(answer.reasoning or "", request.provider))
    yield from (chunk(content=piece) for piece in pieces(answer.text))
    for index, call in enumerate(identified(answer, "call")):
        opening: Json = {"index": index, "id": call.id, "type": "function", "function": {"name": call.name}}
        if request.provider == "gemini" and not index:
            opening["extra_content"] = {"google": {"thought_signature": call_signature(call.id or "")}}
        yield chunk(tool_calls=[opening])
        yield from (
            chunk(tool_calls=[{"index": index, "function": {"arguments": p}}]) for p in pieces(call.arguments_text)
        )
    yield chunk("length" if answer.cut_off else "tool_calls" if answer.calls else "stop")
    usage = {
        "prompt_tokens": counts.prompt,
        "completion_tokens": counts.completion,
        "total_tokens": counts.prompt + counts.completion,
        "prompt_tokens_details": {"cached_tokens": counts.cached},
        "completion_tokens_details": {"reasoning_tokens": counts.reasoning},
    }
    yield {**frame, "choices": [], "usage": usage}


def _reasoning(text: str, provider: str) -> Iterator[Json]:
    for piece in pieces(text):
        if provider == "openrouter":
            yield {"reasoning": piece, "reasoning_details": [{"type": "reasoning.text", "text": piece, "index": 0}]}
        elif provider == "mistral":
            yield {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": piece}]}]}
        else:
            yield {"reasoning" if provider in ("groq", "vllm") else "reasoning_content": piece}
    if text and provider == "openrouter":
        yield {"reasoning_details": [{**reasoning_details(text)[0], "text": ""}]}


def error(fault: Fault) -> Json:
    kind = "server_error" if fault.status >= 500 else "invalid_request_error"
    return {"error": {"message": fault.message, "type": kind, "code": fault.code, "param": None}}

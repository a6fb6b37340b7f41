"""The scripted model's side of Anthropic's Messages API."""

import json
import re
from collections.abc import Iterator
from hashlib import sha256

from perdure.domain.base import Json
from perdure.testing.apis.common import Counts, identified, pieces
from perdure.testing.checks import require
from perdure.testing.script import Answer, Call, Fault, ModelRequest, Turn

OVERFLOW = Fault(400, "prompt is too long: more tokens than the maximum")
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    429: "rate_limit_error",
    500: "api_error",
    529: "overloaded_error",
}


def parse(body: Json) -> ModelRequest:
    """Reads a request, as strictly as the newest models do."""
    thinking = body.get("thinking", {})
    require("temperature" not in body, "temperature is not supported")
    require(body.get("tool_choice", {}).get("type", "auto") == "auto", "a tool_choice cannot be forced")
    can_stop = re.search(r"haiku|-4-", body["model"])
    require(can_stop or thinking.get("type") != "disabled", "thinking cannot be disabled")
    require(
        "budget_tokens" not in thinking or 1024 <= thinking["budget_tokens"] < body["max_tokens"],
        "budget_tokens is out of range",
    )
    turns = [turn for index in range(len(body["messages"])) for turn in _turns(body, index)]
    system = "\n".join(block["text"] for block in body["system"])
    return ModelRequest(system, turns, [tool["name"] for tool in body.get("tools", [])], body)


def _signature(body: Json, index: int, thinking: str) -> str:
    """Binds a thinking block to the model, the system prompt, the tools and every earlier message."""
    bound = json.dumps([body["model"], body["system"], body.get("tools"), body["messages"][:index], thinking])
    return sha256(bound.replace(', "cache_control": {"type": "ephemeral"}', "").encode()).hexdigest()


def _turns(body: Json, index: int) -> Iterator[Turn]:
    message = body["messages"][index]
    of_type: dict[str, list[Json]] = {kind: [] for kind in ("text", "image", "thinking", "tool_use", "tool_result")}
    for block in message["content"]:
        of_type.setdefault(block["type"], []).append(block)
    require(all(block["text"].strip() for block in of_type["text"]), "text blocks must not be blank")
    for block in of_type["thinking"]:
        require(
            block["signature"] == _signature(body, index, block["thinking"]), "invalid signature in a thinking block"
        )
    yield from (Turn("tool", block["content"], call_id=block["tool_use_id"]) for block in of_type["tool_result"])
    if not of_type["tool_result"] or of_type["text"]:
        yield Turn(
            message["role"],
            "\n".join(block["text"] for block in of_type["text"]),
            tuple(Call(block["name"], block["input"], block["id"]) for block in of_type["tool_use"]),
            images=tuple(_url(block["source"]) for block in of_type["image"]),
            reasoning=tuple(block["thinking"] for block in of_type["thinking"]),
            pdfs=tuple(_url(block["source"]) for block in of_type.get("document", ())),
        )


def _url(source: Json) -> str:
    return str(source.get("url") or f"data:{source['media_type']};base64,{source['data']}")


def events(request: ModelRequest, answer: Answer, counts: Counts) -> Iterator[Json]:
    cached = counts.cached if "cache_control" in request.body else 0
    usage = {"input_tokens": counts.prompt - cached, "cache_read_input_tokens": cached, "output_tokens": 1}
    message = {
        "id": "msg_scripted",
        "type": "message",
        "role": "assistant",
        "model": request.body["model"],
        "content": [],
    }
    yield {"type": "message_start", "message": {**message, "usage": usage}}
    for index, (block, deltas) in enumerate(_blocks(request, answer)):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    reason = "max_tokens" if answer.cut_off else "tool_use" if answer.calls else "end_turn"
    output = {"output_tokens": counts.completion, "output_tokens_details": {"thinking_tokens": counts.reasoning}}
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": output}
    yield {"type": "message_stop"}


def _blocks(request: ModelRequest, answer: Answer) -> Iterator[tuple[Json, list[Json]]]:
    if answer.reasoning is not None:
        signature = _signature(request.body, len(request.body["messages"]), answer.reasoning)
        deltas = [{"type": "thinking_delta", "thinking": piece} for piece in pieces(answer.reasoning)]
        yield (
            {"type": "thinking", "thinking": "", "signature": ""},
            [*deltas, {"type": "signature_delta", "signature": signature}],
        )
    if answer.text:
        yield {"type": "text", "text": ""}, [{"type": "text_delta", "text": piece} for piece in pieces(answer.text)]
    for call in identified(answer, "toolu"):
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces(call.arguments_text)]
        yield {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}, deltas


def error(fault: Fault) -> Json:
    kind = fault.code or _ERROR_TYPES.get(fault.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": fault.message}}

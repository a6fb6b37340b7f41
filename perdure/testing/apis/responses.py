"""The scripted model's side of OpenAI's Responses API."""

from collections.abc import Iterator
from dataclasses import replace
from uuid import uuid4

from perdure.domain.base import Json
from perdure.domain.ids import digest
from perdure.testing.apis import chat
from perdure.testing.apis.common import Counts, identified, pieces
from perdure.testing.checks import Malformed, require
from perdure.testing.script import Answer, Call, Fault, ModelRequest, Turn

OVERFLOW = Fault(400, "Your input exceeds the context window of this model.", "context_length_exceeded")
error = chat.error


def parse(body: Json) -> ModelRequest:
    require(body.get("max_output_tokens", 16) >= 16, "max_output_tokens must be at least 16")
    turns: list[Turn] = []
    opening = [item["content"] for item in body["input"][:1] if item.get("role") == "developer"]
    for item in body["input"][len(opening) :]:
        if item.get("role") == "user":
            texts = [part["text"] for part in item["content"] if part["type"] == "input_text"]
            images = tuple(part["image_url"] for part in item["content"] if part["type"] == "input_image")
            pdfs = tuple(part["file_data"] for part in item["content"] if part["type"] == "input_file")
            turns.append(Turn("user", "\n".join(texts), images=images, pdfs=pdfs))
        elif item.get("type") == "function_call_output":
            turns.append(Turn("tool", item["output"], call_id=item["call_id"]))
        else:
            so_far = turns.pop() if turns and turns[-1].role == "assistant" else Turn("assistant")
            turns.append(_extended(so_far, item, body["model"]))
    return ModelRequest(
        opening[0] if opening else body["instructions"], turns, [tool["name"] for tool in body.get("tools", [])], body
    )


def _extended(turn: Turn, item: Json, model: str) -> Turn:
    match item.get("type", "message"):
        case "message":
            return replace(turn, text=turn.text + item["content"])
        case "function_call":
            return replace(turn, calls=(*turn.calls, Call(item["name"], item["arguments"], item["call_id"])))
        case "reasoning":
            require(
                item.get("encrypted_content") == digest(model, item["id"]),
                "the encrypted content could not be verified",
            )
            return replace(turn, reasoning=(*turn.reasoning, "".join(part["text"] for part in item["summary"])))
    raise Malformed(f"unknown input item {item['type']}")


def events(request: ModelRequest, answer: Answer, counts: Counts) -> Iterator[Json]:
    return ({**event, "sequence_number": number} for number, event in enumerate(_events(request, answer, counts)))


def _events(request: ModelRequest, answer: Answer, counts: Counts) -> Iterator[Json]:
    response = {
        "id": "resp_scripted",
        "object": "response",
        "created_at": 0,
        "model": request.body["model"],
        "output": [],
    }
    response |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    yield {"type": "response.created", "response": {**response, "status": "in_progress"}}
    items = list(_items(request, answer))
    for index, (item, emptied, delta, text) in enumerate(items):
        yield {"type": "response.output_item.added", "output_index": index, "item": {**item, **emptied}}
        yield from ({**delta, "item_id": item["id"], "output_index": index, "delta": piece} for piece in pieces(text))
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    status = "incomplete" if answer.cut_off else "completed"
    usage = {
        "input_tokens": counts.prompt,
        "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
        "output_tokens": counts.completion,
        "output_tokens_details": {"reasoning_tokens": counts.reasoning},
        "total_tokens": counts.prompt + counts.completion,
    }
    ending = {
        "status": status,
        "usage": usage,
        "incomplete_details": {"reason": "max_output_tokens"} if answer.cut_off else None,
    }
    yield {"type": f"response.{status}", "response": {**response, **ending, "output": [item for item, *_ in items]}}


def _items(request: ModelRequest, answer: Answer) -> Iterator[tuple[Json, Json, Json, str]]:
    """Each finished item, how it differs when it is announced, its kind of delta, and the text of those."""
    if answer.reasoning is not None:
        item_id, summary = (
            f"rs_{uuid4().hex}",
            [{"type": "summary_text", "text": answer.reasoning}] if answer.reasoning else [],
        )
        item: Json = {
            "type": "reasoning",
            "id": item_id,
            "summary": summary,
            "encrypted_content": digest(request.body["model"], item_id),
        }
        delta: Json = {"type": "response.reasoning_summary_text.delta", "summary_index": 0}
        yield item, {"summary": [], "encrypted_content": None}, delta, answer.reasoning
    if answer.text:
        item = {"type": "message", "id": f"msg_{uuid4().hex}", "role": "assistant", "status": "completed"}
        item["phase"] = "commentary" if answer.calls else "final_answer"
        item["content"] = [{"type": "output_text", "text": answer.text, "annotations": []}]
        delta = {"type": "response.output_text.delta", "content_index": 0, "logprobs": []}
        yield item, {"content": [], "status": "in_progress"}, delta, answer.text
    for call in identified(answer, "call"):
        item = {
            "type": "function_call",
            "id": f"fc_{uuid4().hex}",
            "call_id": call.id,
            "name": call.name,
            "arguments": call.arguments_text,
        }
        yield item, {"arguments": ""}, {"type": "response.function_call_arguments.delta"}, call.arguments_text

"""The scripted model's side of Ollama's native API."""

import json
from collections.abc import Iterator

from perdure.domain.base import Json
from perdure.testing.apis.common import Counts, identified, pieces
from perdure.testing.checks import require
from perdure.testing.script import Answer, Call, Fault, ModelRequest, Turn

OVERFLOW = Fault(400, "the input length exceeds the context length")


def parse(body: Json) -> ModelRequest:
    """Reads a request. Also refuses what Ollama would take and then get wrong without a word."""
    system, *messages = body["messages"]
    require(body.get("options", {}).get("num_ctx") and body.get("truncate") is False, "old messages would be dropped")
    require(not ("format" in body and "tools" in body), "the format would keep the model from calling a tool")
    tools = [tool["function"]["name"] for tool in body.get("tools", [])]
    return ModelRequest(system["content"], [*map(_turn, messages)], tools, body)


def _turn(message: Json) -> Turn:
    calls = message.get("tool_calls", [])
    require(all(isinstance(call["function"]["arguments"], dict) for call in calls), "arguments must be an object")
    return Turn(
        message["role"],
        message["content"],
        tuple(Call(call["function"]["name"], call["function"]["arguments"], call["id"]) for call in calls),
        message.get("tool_call_id"),
        tuple(message.get("images", ())),
        tuple(filter(None, [message.get("thinking")])),
    )


def events(request: ModelRequest, answer: Answer, counts: Counts) -> Iterator[Json]:
    def chunk(**message: object) -> Json:
        return {
            "model": request.body["model"],
            "message": {"role": "assistant", "content": "", **message},
            "done": False,
        }

    yield from (chunk(thinking=piece) for piece in pieces(answer.reasoning or ""))
    yield from (chunk(content=piece) for piece in pieces(answer.text))
    for index, call in enumerate(identified(answer, "call")):
        function = {"index": index, "name": call.name, "arguments": json.loads(call.arguments_text)}
        yield chunk(tool_calls=[{"id": call.id, "function": function}])
    ending = {"done": True, "done_reason": "length" if answer.cut_off else "stop"}
    yield {**chunk(), **ending, "prompt_eval_count": counts.prompt, "eval_count": counts.completion}


def error(fault: Fault) -> Json:
    return {"error": fault.message}

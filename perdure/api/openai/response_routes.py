"""Agents as models, for any client of OpenAI's Responses API."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from itertools import count

from fastapi import Response
from fastapi.responses import JSONResponse

from perdure.api import routing
from perdure.api.dependencies import Caller, Scope, Target
from perdure.api.messages import streaming
from perdure.api.messages.shapes import CallEntry
from perdure.api.openai import chat_turns
from perdure.api.openai.chat_replies import ChatReply
from perdure.api.openai.response_shapes import ResponseRequest
from perdure.api.shapes import EVENT_STREAM
from perdure.domain.base import Json
from perdure.domain.errors import Invalid, NotFound
from perdure.domain.text import to_json_text
from perdure.store.runs import runs

routes = routing.router("agents as models")
_PREFIX = "resp_"  # Some clients look for it.


@routes.post("/responses", responses=EVENT_STREAM)
async def create_response(caller: Caller, body: ResponseRequest) -> Response:
    """The agent has its own history, so it is sent only what follows the last item that was its own."""
    turn = await chat_turns.accept(caller, await _target_of(caller, body), body.as_chat())
    answer = _Answer(reply := ChatReply(caller, turn), body)
    if body.stream:
        return reply.streamed(answer.events())
    await reply.wait()
    return JSONResponse(answer.whole(), headers=turn.headers)


async def _target_of(scope: Scope, body: ResponseRequest) -> Target:
    """The conversation that the model names, or the one in which the previous response was given."""
    target = await chat_turns.target_of(scope, body.model)
    if not (previous_id := body.previous_response_id):
        return target
    try:
        async with scope.database.connection() as conn:
            previous = await runs.get(conn, scope.tenant_id, previous_id.removeprefix(_PREFIX))
    except NotFound:
        raise NotFound(f"`previous_response_id`: {previous_id} was not found.") from None
    if previous.agent_id != target.agent.id:
        raise Invalid(f"`previous_response_id`: {previous_id} is another agent's, and agents do not share a history.")
    return await scope.conversation(previous.conversation_id)


@dataclass
class _Answer:
    reply: ChatReply
    request: ResponseRequest
    _numbers: Iterator[int] = field(default_factory=count)

    def whole(self) -> Json:
        reply = self.reply
        if reply.failure:
            return self._response("failed", error={"code": "server_error", "message": reply.failure.message})
        output = [*([self._message("completed", [self._part()])] if self._speaks else []), *map(_call, reply.calls)]
        if reply.is_cut_short:
            return self._response("incomplete", output=output, incomplete_details={"reason": "max_output_tokens"})
        return self._response("completed", output=output)

    async def events(self) -> AsyncIterator[str]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._response("in_progress"))
        opening = self._opening()
        async for piece in self.reply.pieces():
            if piece:
                yield "".join([*opening, self._event("output_text.delta", **self._place, delta=piece, logprobs=[])])
            else:
                yield streaming.KEEP_ALIVE
        if failure := self.reply.failure:
            # OpenAI's SDKs raise on this one, and pass `response.failed` on as if all were well.
            error = {"type": failure.type, "code": failure.type, "message": failure.message, "param": None}
            yield self._frame({**error, "type": "error", "error": error})
        else:
            yield "".join([*opening, *self._closing()] if self._speaks else [])
            yield "".join(self._call_events())
        whole = self.whole()
        yield self._event(whole["status"], response=whole)

    @property
    def _speaks(self) -> bool:
        return bool(self.reply.text or not self.reply.calls)

    @property
    def _place(self) -> Json:
        return {"item_id": f"msg_{self.reply.turn.run.id}", "output_index": 0, "content_index": 0}

    def _opening(self) -> Iterator[str]:
        yield self._event("output_item.added", output_index=0, item=self._message("in_progress", []))
        yield self._event("content_part.added", **self._place, part=self._part() | {"text": ""})

    def _closing(self) -> Iterator[str]:
        yield self._event("output_text.done", **self._place, text=self.reply.text, logprobs=[])
        yield self._event("content_part.done", **self._place, part=self._part())
        yield self._event("output_item.done", output_index=0, item=self._message("completed", [self._part()]))

    def _call_events(self) -> Iterator[str]:
        for index, item in enumerate(map(_call, self.reply.calls), int(self._speaks)):
            place, begun = {"item_id": item["id"], "output_index": index}, {"arguments": "", "status": "in_progress"}
            yield self._event("output_item.added", output_index=index, item=item | begun)
            yield self._event("function_call_arguments.delta", **place, delta=item["arguments"])
            yield self._event("function_call_arguments.done", **place, name=item["name"], arguments=item["arguments"])
            yield self._event("output_item.done", output_index=index, item=item)

    def _part(self) -> Json:
        return {"type": "output_text", "text": self.reply.text, "annotations": []}

    def _message(self, status: str, parts: list[Json]) -> Json:
        item_id = self._place["item_id"]
        return {"type": "message", "id": item_id, "role": "assistant", "status": status, "content": parts}

    def _response(self, status: str, **more: object) -> Json:
        run, usage = self.reply.turn.run, self.reply.usage
        counted = usage and {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": usage.cached_input_tokens,
                "cache_write_tokens": usage.cache_write_tokens,
            },
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.total_tokens,
        }
        about = {"id": _PREFIX + run.id, "object": "response", "created_at": int(run.created_at.timestamp())}
        return {**about, **self.request.echoed(), "status": status, "output": [], "usage": counted, **more}

    def _event(self, kind: str, **fields: object) -> str:
        return self._frame({"type": f"response.{kind}", **fields})

    def _frame(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {to_json_text(event | {'sequence_number': next(self._numbers)})}\n\n"


def _call(call: CallEntry) -> Json:
    ids = {"id": f"fc_{call.tool_call_id}", "call_id": call.tool_call_id}
    return {"type": "function_call", **ids, "name": call.name, "arguments": call.arguments, "status": "completed"}

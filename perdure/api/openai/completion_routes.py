"""Agents as models, for any client of OpenAI's Chat Completions."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from fastapi import Response
from fastapi.responses import JSONResponse

from perdure.api import routing
from perdure.api.dependencies import Caller
from perdure.api.messages import streaming
from perdure.api.openai import chat_turns
from perdure.api.openai.chat_replies import ChatReply
from perdure.api.openai.completion_shapes import CompletionRequest
from perdure.api.shapes import EVENT_STREAM, MAX_PAGE
from perdure.domain.agents import Agent
from perdure.domain.base import Json
from perdure.domain.paging import Page
from perdure.domain.text import to_json_text
from perdure.store.agents import agents
from perdure.store.agents.agents import AgentFilter

routes = routing.router("agents as models")


@routes.get("/models")
async def list_agents_as_models(caller: Caller) -> Json:
    """The latest 1,000 agents, in OpenAI's shape. `/v1/models/`, with its slash, lists language models."""
    async with caller.database.connection() as conn:
        found = await agents.search(conn, caller.tenant_id, AgentFilter(), Page(MAX_PAGE, ascending=False))
    return {"object": "list", "data": [_as_model(agent) for agent in found if not agent.serves_id]}


@routes.get("/models/{agent_id}")
async def retrieve_agent_as_model(caller: Caller, agent_id: str) -> Json:
    return _as_model((await chat_turns.target_of(caller, agent_id)).agent)


def _as_model(agent: Agent) -> Json:
    created = int(agent.created_at.timestamp())
    return {"id": agent.id, "name": agent.name, "object": "model", "created": created, "owned_by": "perdure"}


@routes.post("/chat/completions", responses=EVENT_STREAM)
async def complete_chat(caller: Caller, body: CompletionRequest) -> Response:
    """The agent has its own history, so it is sent only what follows the last assistant message."""
    turn = await chat_turns.accept(caller, await chat_turns.target_of(caller, body.model), body)
    completion = _Completion(reply := ChatReply(caller, turn), body.model)
    if body.stream:
        return reply.streamed(completion.chunks(body.stream_options.include_usage))
    await reply.wait()
    return JSONResponse(completion.whole(), headers=turn.headers)


@dataclass
class _Completion:
    reply: ChatReply
    model: str

    def whole(self) -> Json:
        calls = self._calls()
        content = self.reply.text or (None if calls else "")
        message = {"role": "assistant", "content": content, "tool_calls": calls or None}
        choice = {"index": 0, "message": message, "finish_reason": self._finish_reason()}
        return self._envelope("chat.completion", [choice]) | self._usage()

    async def chunks(self, with_usage: bool) -> AsyncIterator[str]:
        yield self._chunk({"role": "assistant", "content": ""})
        async for piece in self.reply.pieces():
            yield self._chunk({"content": piece}) if piece else streaming.KEEP_ALIVE
        if failure := self.reply.failure:
            yield _frame({"error": failure.model_dump()})
            return
        if calls := self._calls():
            yield self._chunk({"tool_calls": calls})
        yield self._chunk({}, self._finish_reason())
        if with_usage:
            yield _frame(self._envelope("chat.completion.chunk", []) | self._usage())
        yield streaming.DONE

    def _calls(self) -> list[Json]:
        return [
            {
                "index": index,
                "id": call.tool_call_id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for index, call in enumerate(self.reply.calls)
        ]

    def _finish_reason(self) -> str:
        return "length" if self.reply.is_cut_short else "tool_calls" if self.reply.calls else "stop"

    def _usage(self) -> Json:
        usage = self.reply.usage
        return {"usage": usage and usage.model_dump(include={"prompt_tokens", "completion_tokens", "total_tokens"})}

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> str:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return _frame(self._envelope("chat.completion.chunk", [choice]))

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        run = self.reply.turn.run
        created = int(run.created_at.timestamp())
        return {"id": run.id, "object": kind, "created": created, "model": self.model, "choices": choices}


def _frame(data: Json) -> str:
    return f"data: {to_json_text(data)}\n\n"

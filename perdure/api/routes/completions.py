"""Agents as models, for any client of OpenAI's Chat Completions."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from itertools import takewhile

from fastapi import Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError

from perdure.api import routing
from perdure.api.dependencies import Caller, Scope, Target
from perdure.api.errors import RunFailed
from perdure.api.use_cases import messaging, streaming, turns
from perdure.api.wire.approvals import AnswerInput, CallAnswer
from perdure.api.wire.common import EVENT_STREAM, MAX_PAGE
from perdure.api.wire.completions import ChatMessage, CompletionRequest
from perdure.api.wire.inputs import client_schemas
from perdure.api.wire.messages import ApprovalRequestMessage, AssistantMessage, View
from perdure.api.wire.models import resolve_model
from perdure.api.wire.runs import ErrorMessage, Ping, StopReasonMessage, UsageStatistics
from perdure.domain.base import Json
from perdure.domain.errors import Invalid, describe_violations
from perdure.domain.messages import Message, Role, Text
from perdure.domain.paging import Page
from perdure.domain.runs import Failure, Run, RunKind, RunOptions, RunStatus
from perdure.domain.stop_reasons import StopReason
from perdure.domain.text import to_json_text
from perdure.memory.attachments import with_files
from perdure.store import agents, approvals, conversations, messages, runs
from perdure.store.agents import AgentFilter

routes = routing.router("chat completions")
CLIENT = "chat client"  # The name on the system message that a client sends.
_CUT_SHORT = (StopReason.MAX_STEPS, StopReason.MAX_TOKENS_EXCEEDED)


@routes.get("/models")
async def list_agents_as_models(caller: Caller) -> Json:
    """The latest 1,000 agents, in OpenAI's shape. `/v1/models/`, with its slash, lists language models."""
    async with caller.database.connection() as conn:
        found = await agents.search(conn, caller.tenant_id, AgentFilter(), Page(MAX_PAGE, ascending=False))
    listed = [
        {"id": a.id, "name": a.name, "object": "model", "created": int(a.created_at.timestamp()), "owned_by": "perdure"}
        for a in found
        if not a.serves_id
    ]
    return {"object": "list", "data": listed}


@routes.post("/chat/completions", responses=EVENT_STREAM)
async def complete_chat(caller: Caller, body: CompletionRequest) -> Response:
    """The agent has its own history, so it is sent only what follows the last assistant message."""
    named = await caller.agent_id(body.model)
    target = await (caller.conversation(named) if named.startswith("conv-") else caller.main(named))
    run = await _accept(caller, target, body)
    completion = _Completion(run, body.model)
    if body.stream:
        return streaming.response(
            completion.chunks(streaming.events(caller, run, View(), tokens=True), body.stream_options.include_usage)
        )
    try:
        await turns.finished(caller, run)
    except RunFailed as failed:
        if (await turns.reread(caller, run)).stop_reason not in _CUT_SHORT:
            raise failed from None
    return JSONResponse(await completion.whole(streaming.events(caller, run, View(), tokens=False)))


async def _accept(scope: Scope, target: Target, body: CompletionRequest) -> Run:
    own, settings, asked = target.agent.model, body.settings(), body.response_format
    options = RunOptions(
        model=await resolve_model(scope.services.catalog, own.handle, settings, own) if settings else None,
        client_tools=await client_schemas([each.function for each in body.tools]),
        # Clients send `text` by default, so here it leaves the agent's own format in force.
        format=await asked.turn_format() if asked and asked.unchecked() else None,
        stream_steps=body.stream,
        stream_tokens=body.stream,
    )
    results = [CallAnswer(tool_call_id=m.tool_call_id, tool_return=m.text) for m in body.news if m.role == "tool"]
    if len(results) == len(body.news):
        requester = turns.requester_of(scope, [], body.context, body.secrets)
        return await turns.accept_answer(scope, target, AnswerInput(tool_returns=results), options, None, requester)
    try:
        said = [await _message(target, each) for each in body.news]
    except ValidationError as error:
        raise Invalid(f"messages: {describe_violations(error.errors())}") from None
    await _abandon_client_calls(scope, target)
    requester = turns.requester_of(scope, said, body.context, body.secrets)
    said, preamble = await _less_those_stored(scope, target, said), await _preamble(scope, target, body)
    return await turns.accept(scope, target, RunKind.TURN, options, said, preamble=preamble, requester=requester)


async def _message(target: Target, sent: ChatMessage) -> Message:
    if sent.role == "tool":  # It has come too late to be its call's result.
        return Message(role=Role.SYSTEM, parts=[Text(text=f"The call {sent.tool_call_id} returned: {sent.text}")])
    checked = sent.as_input()
    return await with_files(target.agent.id, checked.message(), checked.files)


async def _abandon_client_calls(scope: Scope, target: Target) -> None:
    """A chat client has no way to cancel but to go on talking."""
    async with scope.database.connection() as conn:
        waiting = await approvals.pending(conn, [target.conversation_id])
    if waiting and all(each.for_client for each in waiting) and not scope.is_resent:
        await messaging.cancel(scope, target, [waiting[0].run_id])


async def _less_those_stored(scope: Scope, target: Target, said: list[Message]) -> list[Message]:
    """After a turn that failed, a client sends its message again, and the agent still has it."""
    async with scope.database.connection() as conn:
        last = await runs.current(conn, target.conversation_id)
        if not last or last.status not in (RunStatus.FAILED, RunStatus.CANCELLED):
            return said
        here = await conversations.get(conn, target.conversation_id)
        shown = await messages.in_window(conn, here.id, here.window, here.next_position)
    since_reply = takewhile(lambda m: not (m.voice is Role.ASSISTANT and m.spoken), reversed(shown))
    unanswered = [m.parts for m in since_reply if m.role is Role.USER][::-1]
    for start in range(len(unanswered)):
        if (known := unanswered[start:]) == [message.parts for message in said[: len(known)]]:
            is_hidden = shown[-1].position in here.window.withheld  # The provider refused it. It gets another try.
            return said[len(known) :] or said[-1:] * is_hidden
    return said


async def _preamble(scope: Scope, target: Target, body: CompletionRequest) -> list[Message]:
    """The client's system prompt if the agent does not have it in view, and its transcript if the agent has none."""
    async with scope.database.connection() as conn:
        conversation = await conversations.get(conn, target.conversation_id)
        known = await messages.last_named(conn, conversation, Role.SYSTEM, CLIENT)
    prompt = "\n\n".join(each.text for each in body.messages if each.instructs).strip()
    new = (
        [Message(role=Role.SYSTEM, parts=[Text(text=prompt)], name=CLIENT)]
        if prompt and prompt != (known and known.text)
        else []
    )
    earlier = [
        each
        for each in body.messages
        if each.role in ("user", "assistant") and each.text.strip() and all(each is not other for other in body.news)
    ]
    if conversation.next_position == 1:
        new += [Message(role=Role(each.role), parts=[Text(text=each.text)], name=each.name) for each in earlier]
    return new


@dataclass
class _Completion:
    run: Run
    model: str
    finish_reason: str = "stop"
    usage: Json = field(default_factory=dict)
    failure: Failure | None = None
    _speaking: str | None = None

    async def whole(self, events: AsyncIterator[BaseModel]) -> Json:
        deltas = [delta async for event in events if (delta := self._delta(event))]
        if self.failure:
            raise RunFailed(self.run.id, self.failure)
        calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
        text = "".join(delta.get("content", "") for delta in deltas)
        message = {"role": "assistant", "content": text or (None if calls else ""), "tool_calls": calls or None}
        return self._envelope(
            "chat.completion", [{"index": 0, "message": message, "finish_reason": self.finish_reason}], usage=self.usage
        )

    async def chunks(self, events: AsyncIterator[BaseModel], with_usage: bool) -> AsyncIterator[str]:
        yield self._chunk({"role": "assistant", "content": ""})
        async for event in events:
            if isinstance(event, Ping):
                yield streaming.KEEP_ALIVE
            elif delta := self._delta(event):
                yield self._chunk(delta)
        if self.failure:
            yield f"data: {to_json_text({'error': self.failure.model_dump()})}\n\n"
            return
        yield self._chunk({}, self.finish_reason)
        if with_usage:
            yield f"data: {to_json_text(self._envelope('chat.completion.chunk', [], usage=self.usage))}\n\n"
        yield streaming.DONE

    def _delta(self, event: BaseModel) -> Json | None:
        match event:
            case AssistantMessage():
                return self._say(event.otid or event.id, event.content)
            case ApprovalRequestMessage():
                return self._ask(event)
            case StopReasonMessage() if event.stop_reason in _CUT_SHORT:
                self.finish_reason = "length"
            case UsageStatistics():
                self.usage = event.model_dump(include={"prompt_tokens", "completion_tokens", "total_tokens"})
            case ErrorMessage() if self.finish_reason != "length":
                self.failure = Failure(type=event.error_type, message=event.message)
        return None

    def _say(self, piece_of: str, text: str) -> Json:
        gap, self._speaking = "\n\n" if self._speaking not in (None, piece_of) else "", piece_of
        return {"content": gap + text}

    def _ask(self, request: ApprovalRequestMessage) -> Json:
        clients = {tool.name for tool in self.run.options.client_tools}
        if any(call.name not in clients for call in request.tool_calls):
            return self._say("approval", "[This is waiting for approval.]")
        self.finish_reason = "tool_calls"
        calls = [
            {
                "index": n,
                "id": c.tool_call_id,
                "type": "function",
                "function": {"name": c.name, "arguments": c.arguments},
            }
            for n, c in enumerate(request.tool_calls)
        ]
        return {"tool_calls": calls}

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> str:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return f"data: {to_json_text(self._envelope('chat.completion.chunk', [choice]))}\n\n"

    def _envelope(self, kind: str, choices: list[Json], **more: Json) -> Json:
        about = {
            "id": self.run.id,
            "object": kind,
            "created": int(self.run.created_at.timestamp()),
            "model": self.model,
        }
        return {**about, "choices": choices, **{name: value or None for name, value in more.items()}}

"""A run's output as OpenAI's APIs have it: text, and then perhaps calls of the client's tools."""

from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field

from fastapi import Response
from pydantic import BaseModel
from starlette.background import BackgroundTask

from perdure.api.dependencies import Scope
from perdure.api.errors import RunFailed
from perdure.api.messages import streaming
from perdure.api.messages.shapes import ApprovalRequestMessage, AssistantMessage, CallEntry, View
from perdure.api.openai import chat_turns
from perdure.api.openai.chat_turns import ChatTurn
from perdure.api.runs import turns
from perdure.api.runs.shapes import ErrorMessage, Ping, StopReasonMessage, UsageStatistics
from perdure.domain.runs.runs import Failure
from perdure.domain.runs.stop_reasons import StopReason

_CUT_SHORT = (StopReason.MAX_STEPS, StopReason.MAX_TOKENS_EXCEEDED)


@dataclass
class ChatReply:
    """Fills in as `pieces` is read."""

    scope: Scope
    turn: ChatTurn
    text: str = ""
    calls: list[CallEntry] = field(default_factory=list)
    is_cut_short: bool = False
    usage: UsageStatistics | None = None
    failure: Failure | None = None
    _speaking: str | None = None

    async def pieces(self) -> AsyncIterator[str]:
        """Its text as it comes. An empty piece is a time to keep the connection alive."""
        run = self.turn.run
        # Only the last message is in the format, and a client parses all that it gets.
        is_typed = bool(run.options.format and run.options.format.wanted)
        async for event in streaming.events(self.scope, run, View(), tokens=run.options.stream_tokens):
            if isinstance(event, Ping):
                yield ""
            elif is_typed and isinstance(event, AssistantMessage):
                self.text = event.content
            elif piece := self._take(event):
                self.text += piece
                yield "" if is_typed else piece
        if is_typed and not self.failure:
            yield self.text

    async def wait(self) -> None:
        """Reads it whole. Raises RunFailed."""
        try:
            with suppress(RunFailed):  # Its events tell the same, unless it was only cut short.
                await turns.finished(self.scope, self.turn.run)
            self.turn = ChatTurn(await turns.reread(self.scope, self.turn.run), self.turn.ignored)
            async for _ in self.pieces():
                pass
        finally:
            await chat_turns.tidy_up(self.scope, self.turn)
        if self.failure:
            raise RunFailed(self.turn.run.id, self.failure)

    def streamed(self, frames: AsyncIterator[str]) -> Response:
        response = streaming.response(frames)
        response.headers.update(self.turn.headers)
        response.background = BackgroundTask(chat_turns.tidy_up, self.scope, self.turn)
        return response

    def _take(self, event: BaseModel) -> str | None:
        match event:
            case AssistantMessage():
                return self._say(event.otid or event.id, event.content)
            case ApprovalRequestMessage():
                clients = {tool.name for tool in self.turn.run.options.client_tools}
                if any(call.name not in clients for call in event.tool_calls):
                    return self._say("approval", "[This is waiting for approval.]")
                self.calls = event.tool_calls
            case StopReasonMessage():
                self.is_cut_short = event.stop_reason in _CUT_SHORT
            case UsageStatistics():
                self.usage = event
            case ErrorMessage() if not self.is_cut_short:
                self.failure = Failure(type=event.error_type, message=event.message)
        return None

    def _say(self, piece_of: str, text: str) -> str:
        gap, self._speaking = "\n\n" if self._speaking not in (None, piece_of) else "", piece_of
        return gap + text

"""Streams a turn to a page, and cancels it when the page has gone.

`useChat` drops its connection both to stop a reply and when the page reloads. So a reply goes on for a few seconds,
and is cancelled only if no page has taken it up by then.
"""

import asyncio
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import suppress
from datetime import timedelta

from fastapi.responses import StreamingResponse
from sqlalchemy.exc import SQLAlchemyError

from perdure.api.dependencies import Scope
from perdure.api.messages import messaging, streaming
from perdure.api.messages.shapes import View
from perdure.api.runs.shapes import ErrorMessage, Ping, StopReasonMessage
from perdure.api.ui.chunks import Chunks
from perdure.domain.base import Json
from perdure.domain.errors import NotFound
from perdure.domain.key_scopes import KeyScope
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.runs import Run
from perdure.domain.runs.stop_reasons import StopReason
from perdure.domain.text import to_json_text
from perdure.store.runs import runs

_FINISH_REASONS = {
    StopReason.END_TURN: "stop",
    StopReason.TOOL_RULE: "stop",
    StopReason.REQUIRES_APPROVAL: "tool-calls",
    StopReason.MAX_TOKENS_EXCEEDED: "length",
}
_SIGNS_OF_LIFE = 4  # In each `reload_seconds`.
_LEAVING = set[asyncio.Task[None]]()  # The event loop keeps only weak references.


def response(scope: Scope, chain: Sequence[Run], known_calls: Collection[str] = ()) -> StreamingResponse:
    """`chain` is a turn's runs from where the page stands. `known_calls` are those that it already shows."""
    answer = streaming.response(_frames(scope, chain, known_calls))
    answer.headers["x-vercel-ai-ui-message-stream"] = "v1"
    return answer


async def _frames(scope: Scope, chain: Sequence[Run], known_calls: Collection[str]) -> AsyncIterator[str]:
    run, has_ended = chain[-1], False
    reading = asyncio.create_task(_show_signs_of_life(scope, run))
    try:
        async for chunk in _chunks(scope, chain, known_calls):
            yield f"data: {to_json_text(chunk)}\n\n" if chunk else streaming.KEEP_ALIVE
        has_ended = True
        yield streaming.DONE
    finally:
        reading.cancel()
        may_cancel = scope.owns(run) and (scope.talk_key or scope.may(KeyScope.SEND))
        if run.options.needs_reader and may_cancel and not has_ended:
            _LEAVING.add(leaving := asyncio.create_task(_cancel_unless_resumed(scope, run)))
            leaving.add_done_callback(_LEAVING.discard)


async def _chunks(scope: Scope, chain: Sequence[Run], known_calls: Collection[str]) -> AsyncIterator[Json | None]:
    """None is a keep-alive."""
    last, chunks = chain[-1], Chunks(known_calls)
    yield {"type": "start", "messageId": last.chain[0], "messageMetadata": {"run_id": last.id}}
    reason, error = None, None
    for run in chain:
        reader, reason, error = streaming.Reader(scope, run, View(), after=0), None, None
        chunks.is_stored = reader.stream.is_stored
        chunks.client_tools = [tool.name for tool in run.options.client_tools] if run is last else []
        async for event in streaming.read(scope, run, reader, tokens=False):
            if isinstance(event, StopReasonMessage):
                reason = event.stop_reason
            elif isinstance(event, ErrorMessage):
                error = event
            elif isinstance(event, Ping):
                yield None
            for chunk in chunks.of(event):
                yield chunk
        for chunk in chunks.end():
            yield chunk
    if known_calls and not chunks.has_steps:  # Or the page would take its answered calls for the last step, and resend.
        yield {"type": "start-step"}
        yield {"type": "finish-step"}
    about = {"step_id": chunks.step_id, "stop_reason": reason, "error": error and error.error_type}
    yield {"type": "message-metadata", "messageMetadata": about}
    if error:
        yield {"type": "error", "errorText": error.message}
    elif reason is StopReason.CANCELLED:
        yield {"type": "abort"}
    else:
        yield {"type": "finish", "finishReason": _FINISH_REASONS.get(reason or StopReason.ERROR, "other")}


async def _show_signs_of_life(scope: Scope, run: Run) -> None:
    while run.options.needs_reader:
        await asyncio.sleep(scope.services.runtime.settings.reload_seconds / _SIGNS_OF_LIFE)
        with suppress(SQLAlchemyError):
            async with scope.database.connection() as conn:
                await runs.mark_read(conn, run.id)


async def _cancel_unless_resumed(scope: Scope, run: Run) -> None:
    seconds = scope.services.runtime.settings.reload_seconds
    await asyncio.sleep(seconds * (1 + 1 / _SIGNS_OF_LIFE))  # A page that comes back in time has then shown itself.
    with suppress(SQLAlchemyError, NotFound):  # In doubt, the reply goes on.
        async with scope.database.connection() as conn:
            is_unread = await runs.is_unread(conn, run.id, timedelta(seconds=seconds))
        if is_unread:
            target = await scope.target(ConversationRef(agent_id=run.agent_id, conversation_id=run.conversation_id))
            await messaging.cancel(scope, target, [run.id])

"""A run as server-sent events. Any process can stream any run, from any point, since all of it is in Postgres."""

import time
from collections.abc import AsyncIterator, Iterable

from fastapi.responses import StreamingResponse
from pydantic import BaseModel
from sqlalchemy.exc import SQLAlchemyError

from perdure.api import turns
from perdure.api.services import Scope
from perdure.api.wire.deltas import TokenStream
from perdure.api.wire.messages import LettaMessage, View, is_output
from perdure.api.wire.runs import ErrorMessage, Ping, StopReasonMessage, UsageStatistics
from perdure.domain.base import now
from perdure.domain.errors import Conflict, NotFound
from perdure.domain.messages import Message, Preview, Role, ToolResult
from perdure.domain.runs import Failure, Run
from perdure.domain.stops import StopReason
from perdure.store import messages, previews, steps
from perdure.store.database import is_passing

DONE = "data: [DONE]\n\n"


def live(scope: Scope, run: Run, view: View, *, pings: bool, tokens: bool) -> StreamingResponse:
    """For the caller who started the run, and cannot come back."""
    return _response(_events(scope, run, _Reader(scope, run, view, None), pings=pings, tokens=tokens))


def resumable(scope: Scope, run: Run, *, after: int, pings: bool) -> StreamingResponse:
    """Shown as the run's first caller asked, so that every reader gives each event the same `seq_id`."""
    if after and run.options.keeps_previews and run.completed_at and now() - run.completed_at > previews.LIFETIME:
        raise Conflict("This run's token stream has expired. Stream it from the start, to get its messages whole.")
    reader = _Reader(scope, run, View(**run.options.view), after)
    return _response(_events(scope, run, reader, pings=pings, tokens=False))


def _response(events: AsyncIterator[str]) -> StreamingResponse:
    headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
    return StreamingResponse(events, media_type="text/event-stream", headers=headers)


def _frames(items: Iterable[BaseModel]) -> str:
    return "".join(f"data: {item.model_dump_json()}\n\n" for item in items)


def _error(run: Run, failure: Failure) -> str:
    error = ErrorMessage(run_id=run.id, error_type=failure.type, message=failure.message, detail=failure.message)
    return f"event: error\n{_frames([error])}{DONE}"


class _Reader:
    """Reads a run's output once each. With `after`, it numbers the events, and skips that many."""

    def __init__(self, scope: Scope, run: Run, view: View, after: int | None) -> None:
        self.stream = TokenStream(run.id, view)
        self._database, self._run, self._after = scope.database, run, after
        self._position, self._previews_read, self._seq_id = -1, 0, 0
        self._results: list[Message] = []

    async def news(self) -> list[LettaMessage]:
        shown = []
        for entry in await self._entries():
            if isinstance(entry, Preview):
                self._previews_read += 1
                shown += self.stream.previewed(entry)
            elif (group := self._completed_by(entry)) and is_output(group[0]):
                shown += self.stream.stored(group)
        if self._after is None:
            return shown
        for item in shown:
            item.seq_id = self._seq_id = self._seq_id + 1
        return [item for item in shown if (item.seq_id or 0) > self._after]

    async def _entries(self) -> list[Message | Preview]:
        with_previews = self._after is not None and self._run.options.keeps_previews
        async with self._database.snapshot() if with_previews else self._database.connection() as conn:
            kept = await previews.of_run(conn, self._run.id, self._previews_read) if with_previews else []
            stored = await messages.of_run(conn, self._run.id, self._position)
        placed: list[tuple[int, Message | Preview]] = [*kept, *((message.position, message) for message in stored)]
        return [entry for _, entry in sorted(placed, key=lambda item: item[0])]

    def _completed_by(self, message: Message) -> list[Message]:
        """Holds a step's results back until all of them are there."""
        self._position = message.position
        if message.role is not Role.TOOL:
            return [message]
        self._results.append(message)
        if not any(isinstance(part, ToolResult) and part.is_last for part in message.parts):
            return []
        group, self._results = self._results, []
        return group


async def _events(scope: Scope, run: Run, reader: _Reader, *, pings: bool, tokens: bool) -> AsyncIterator[str]:
    ping_seconds = scope.services.runtime.settings.ping_seconds
    next_ping, waiting = time.monotonic() + ping_seconds, None
    with scope.services.runtime.events.subscribe(run.id) as subscription:
        if pings:
            yield _frames([Ping.of(run)])
        await turns.note_delivery(scope, run)
        while not scope.services.closing:
            try:
                # The run first: if it had finished then, the messages read after it are all there are.
                run = await turns.reread(scope, run)
                yield _frames(await reader.news())
                if run.status.finished:
                    yield await _ending(scope, run)
                    return
            except NotFound as error:
                yield _frames([StopReasonMessage(stop_reason=StopReason.CANCELLED)])
                yield _error(run, Failure(type="agent_deleted", message=str(error)))
                return
            except SQLAlchemyError as error:
                if not is_passing(error):
                    raise
            if run.waiting not in (None, waiting) or time.monotonic() > next_ping:
                next_ping, waiting = time.monotonic() + ping_seconds, run.waiting
                yield _frames([Ping.of(run)]) if pings else ": keep-alive\n\n"
            while preview := await subscription.next():
                if tokens:
                    yield _frames(reader.stream.previewed(preview))
    yield _error(run, Failure(type="server_stopping", message=f"The server is stopping. {run.id} will finish later."))


async def _ending(scope: Scope, run: Run) -> str:
    stop = _frames([StopReasonMessage.of(run)])
    if run.failure:
        return stop + _error(run, run.failure)
    async with scope.database.connection() as conn:
        return stop + _frames([UsageStatistics.of(await steps.of_run(conn, run.id))]) + DONE

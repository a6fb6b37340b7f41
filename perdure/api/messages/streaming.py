"""A run as server-sent events. Any process can stream any run, from any point, since all of it is in Postgres."""

import time
from collections.abc import AsyncIterator, Sequence

from fastapi.responses import StreamingResponse
from pydantic import BaseModel
from sqlalchemy.exc import SQLAlchemyError

from perdure.api.dependencies import Scope
from perdure.api.messages import customers
from perdure.api.messages.deltas import TokenStream
from perdure.api.messages.shapes import CustomersView, LettaMessage, View, is_output
from perdure.api.runs import turns
from perdure.api.runs.shapes import ErrorMessage, Ping, StopReasonMessage, UsageStatistics
from perdure.domain.base import now
from perdure.domain.errors import Conflict, NotFound
from perdure.domain.runs.messages import Message, Preview, Role, ToolResult
from perdure.domain.runs.runs import Failure, Run
from perdure.domain.runs.stop_reasons import StopReason
from perdure.store.db.database import is_transient
from perdure.store.runs import messages, previews, steps

KEEP_ALIVE = ": keep-alive\n\n"
DONE = "data: [DONE]\n\n"


def live(scope: Scope, runs: Sequence[Run], view: View, *, pings: bool, tokens: bool) -> StreamingResponse:
    """Streams runs in turn to the caller who started them, until one pauses or fails. It cannot be resumed."""

    async def in_turn() -> AsyncIterator[BaseModel]:
        for run in runs:
            goes_on = run is not runs[-1]
            async for event in events(scope, run, view, tokens=tokens):
                if isinstance(event, StopReasonMessage):
                    goes_on = goes_on and event.stop_reason in (StopReason.END_TURN, StopReason.TOOL_RULE)
                goes_on = goes_on and not isinstance(event, ErrorMessage)
                if not (goes_on and isinstance(event, StopReasonMessage)):  # Clients stop reading at the first.
                    yield event
            if not goes_on:
                return

    return response(_framed(in_turn(), pings))


def resumable(scope: Scope, run: Run, *, after: int, pings: bool) -> StreamingResponse:
    """Streams a run from any point.

    Shown as the run's first caller asked, so that every reader gives each event the same `seq_id`.
    """
    if after and run.options.keeps_previews and run.completed_at and now() - run.completed_at > previews.LIFETIME:
        raise Conflict("This run's token stream has expired. Stream it from the start, to get its messages whole.")
    reader = Reader(scope, run, View(**run.options.view), after)
    return response(_framed(read(scope, run, reader, tokens=False), pings))


def events(scope: Scope, run: Run, view: View, *, tokens: bool) -> AsyncIterator[BaseModel]:
    """Pings and messages, and then a stop reason with its usage or an error."""
    return read(scope, run, Reader(scope, run, view, None), tokens=tokens)


def response(frames: AsyncIterator[str]) -> StreamingResponse:
    headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
    return StreamingResponse(frames, media_type="text/event-stream", headers=headers)


async def _framed(items: AsyncIterator[BaseModel], pings: bool) -> AsyncIterator[str]:
    async for item in items:
        name = "event: error\n" if isinstance(item, ErrorMessage) else ""
        yield KEEP_ALIVE if isinstance(item, Ping) and not pings else f"{name}data: {item.model_dump_json()}\n\n"
    yield DONE


def _ping(scope: Scope, run: Run) -> Ping:
    return Ping.of(run.but(waiting=None) if scope.talk_key else run)


def _error(run: Run, failure: Failure) -> ErrorMessage:
    return ErrorMessage(run_id=run.id, error_type=failure.type, message=failure.message, detail=failure.message)


class Reader:
    """Reads a run's output once each. With `after`, it numbers the events, and skips that many."""

    def __init__(self, scope: Scope, run: Run, view: View, after: int | None) -> None:
        self.stream = TokenStream(run.id, view)
        self._database, self.run, self._after = scope.database, run, after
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
        with_previews = self._after is not None and self.run.options.keeps_previews
        async with self._database.snapshot() if with_previews else self._database.connection() as conn:
            kept = await previews.of_run(conn, self.run.id, self._previews_read) if with_previews else []
            if self.run.options.answered_by:
                return [*await messages.of_answered(conn, self.run)]
            stored = await messages.of_run(conn, self.run.id, self._position)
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


async def read(scope: Scope, run: Run, reader: Reader, *, tokens: bool) -> AsyncIterator[BaseModel]:
    ping_seconds = scope.services.runtime.settings.ping_seconds
    next_ping, waiting = time.monotonic() + ping_seconds, None
    with scope.services.runtime.events.subscribe(run.id, progress=True) as subscription:
        yield _ping(scope, run)
        await turns.note_delivery(scope, run, not run.options.stream_steps and await scope.request.is_disconnected())
        is_behind = True
        while not scope.services.closing:
            try:
                if scope.talk_key and not isinstance(reader.stream.view, CustomersView):
                    reader.stream.view = await customers.view_for(scope, reader.stream.view)
                if is_behind := subscription.take_news() or is_behind:
                    # The run first: if it had finished then, the messages read after it are all there are.
                    run = await turns.reread(scope, run)
                    if run.merged_into:
                        reader.run = await scope.run(run.merged_into)
                        async for event in read(scope, reader.run, reader, tokens=tokens):
                            yield event
                        return
                    reader.run = run
                    ending = await _ending(scope, run) if run.status.finished else []
                    for item in (*await reader.news(), *ending):
                        yield item
                    if ending:
                        return
                    is_behind = False
            except NotFound as error:
                yield StopReasonMessage(stop_reason=StopReason.CANCELLED)
                yield _error(run, Failure(type="agent_deleted", message=str(error)))
                return
            except SQLAlchemyError as error:
                if not is_transient(error):
                    raise
            if run.waiting not in (None, waiting) or time.monotonic() > next_ping:
                next_ping, waiting = time.monotonic() + ping_seconds, run.waiting
                yield _ping(scope, run)
            while preview := await subscription.next():
                is_fit_to_show = not scope.talk_key or isinstance(reader.stream.view, CustomersView)
                for piece in reader.stream.previewed(preview) if tokens and is_fit_to_show else ():
                    yield piece
    yield _error(run, Failure(type="server_stopping", message=f"The server is stopping. {run.id} will finish later."))


async def _ending(scope: Scope, run: Run) -> list[BaseModel]:
    if run.error:
        return [StopReasonMessage.of(run), _error(run, turns.shown_failure(scope, run.error))]
    async with scope.database.connection() as conn:
        return [StopReasonMessage.of(run), UsageStatistics.of(await steps.of_run(conn, run.id))]

"""A run as server-sent events."""

import time
from collections.abc import AsyncIterator, Iterable

from pydantic import BaseModel
from sqlalchemy.exc import SQLAlchemyError

from perdure.api import turns
from perdure.api.services import Scope
from perdure.api.wire.deltas import TokenStream
from perdure.api.wire.messages import View, is_output
from perdure.api.wire.runs import ErrorMessage, Ping, StopReasonMessage, UsageStatistics
from perdure.domain.errors import NotFound
from perdure.domain.messages import Message, Role, ToolResult
from perdure.domain.runs import Failure, Run
from perdure.domain.stops import StopReason
from perdure.store import messages, steps
from perdure.store.database import is_passing

DONE = "data: [DONE]\n\n"


def _frames(items: Iterable[BaseModel]) -> str:
    return "".join(f"data: {item.model_dump_json()}\n\n" for item in items)


def _error(run: Run, failure: Failure) -> str:
    error = ErrorMessage(run_id=run.id, error_type=failure.type, message=failure.message, detail=failure.message)
    return f"event: error\n{_frames([error])}{DONE}"


class _Reader:
    """Reads a run's messages once each, holding a step's results back until all of them are there."""

    def __init__(self, scope: Scope, run_id: str) -> None:
        self._scope, self._run_id = scope, run_id
        self._position = -1
        self._results: list[Message] = []

    async def new_groups(self) -> list[list[Message]]:
        async with self._scope.database.connection() as conn:
            new = await messages.of_run(conn, self._run_id, self._position)
        groups = []
        for message in new:
            self._position = message.position
            if message.role is not Role.TOOL:
                groups.append([message])
                continue
            self._results.append(message)
            if any(isinstance(part, ToolResult) and part.is_last for part in message.parts):
                groups.append(self._results)
                self._results = []
        return [group for group in groups if is_output(group[0])]


async def stream_run(scope: Scope, run: Run, view: View, *, pings: bool, tokens: bool) -> AsyncIterator[str]:
    reader, stream = _Reader(scope, run.id), TokenStream(run.id, view)
    ping_seconds = scope.services.runtime.settings.ping_seconds
    next_ping, waiting = time.monotonic() + ping_seconds, None
    with scope.services.events.subscribe(run.id) as subscription:
        if pings:
            yield _frames([Ping.of(run)])
        await turns.note_delivery(scope, run)
        while not scope.services.closing:
            try:
                # The run first: if it had finished then, the messages read after it are all there are.
                run = await turns.reread(scope, run)
                yield _frames(item for group in await reader.new_groups() for item in stream.stored(group))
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
            if pings and (run.waiting not in (None, waiting) or time.monotonic() > next_ping):
                next_ping, waiting = time.monotonic() + ping_seconds, run.waiting
                yield _frames([Ping.of(run)])
            while preview := await subscription.next():
                if tokens:
                    yield _frames(stream.previewed(preview))
    yield _error(run, Failure(type="server_stopping", message=f"The server is stopping. {run.id} will finish later."))


async def _ending(scope: Scope, run: Run) -> str:
    stop = _frames([StopReasonMessage.of(run)])
    if run.failure:
        return stop + _error(run, run.failure)
    async with scope.database.connection() as conn:
        return stop + _frames([UsageStatistics.of(await steps.of_run(conn, run.id))]) + DONE

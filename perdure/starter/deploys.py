"""What a tool's call does when your worker is told to stop, by `Worker.shutdown` or by SIGTERM."""

import asyncio
import os
import signal
import threading
from collections.abc import Coroutine
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from perdure.domain.base import Json
from perdure.domain.tools.tools import HANDED_BACK


class _Sigterm:
    """Puts off the end of a process that SIGTERM would kill outright, until its calls have been answered.

    It stands in only while calls are under way, and never for a handler of the program's own.
    """

    def __init__(self) -> None:
        self.has_come = False
        self._calls: dict[asyncio.Task[Any], asyncio.Future[None]] = {}

    def watch(self) -> asyncio.Future[None]:
        """Gives the current activity a future that is done when the signal has come."""
        came: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        task = asyncio.current_task()
        if task and threading.current_thread() is threading.main_thread():  # No other may set a handler.
            if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
                signal.signal(signal.SIGTERM, self._on_signal)
            self._calls[task] = came
            task.add_done_callback(self._answered)  # The SDK's task ends once Temporal has the result.
        return came

    def _on_signal(self, *_: object) -> None:
        if not self.has_come:
            self.has_come = True
            for came in self._calls.values():
                came.get_loop().call_soon_threadsafe(came.set_result, None)

    def _answered(self, task: asyncio.Task[Any]) -> None:
        del self._calls[task]
        if self._calls or signal.getsignal(signal.SIGTERM) != self._on_signal:
            return
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self.has_come:
            signal.raise_signal(signal.SIGTERM)
            os._exit(128 + signal.SIGTERM)  # A container's first process is not killed by the signal.


_sigterm = _Sigterm()


async def outlasting_deploys(call: Coroutine[Any, Any, Json], *, idempotent: bool) -> Json:
    """Runs a call. If the worker stops, an idempotent one goes to another worker, and any other is finished here."""
    terminated = _sigterm.watch()
    if _sigterm.has_come:  # The worker knows nothing of it, and still takes calls.
        call.close()
        raise _handed_back()
    running = asyncio.create_task(call)
    awaited: list[asyncio.Future[Any]] = [running, terminated] if idempotent else [running]
    try:
        await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
    except asyncio.CancelledError:
        cause = activity.cancellation_details()
        if not (cause and cause.worker_shutdown and not cause.cancel_requested):
            running.cancel()
            return await running
        if not idempotent:
            activity.logger.info("The worker waits for a tool that cannot be run again")
            return await running
    if not running.done():
        running.cancel()
        await asyncio.wait([running])
    if running.cancelled():
        raise _handed_back()
    return running.result()


def _handed_back() -> ApplicationError:
    said = "The worker is stopping. Another takes the call."
    return ApplicationError(said, type=HANDED_BACK, non_retryable=True, category=ApplicationErrorCategory.BENIGN)

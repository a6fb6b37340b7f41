"""The one timer that an agent's workflow sleeps on."""

import asyncio
from collections.abc import Callable

from temporalio import workflow


class Alarm:
    """A sleep that is cut short leaves its timer running for the next one to use, since each timer is billed."""

    def __init__(self) -> None:
        self._timer: asyncio.Task[None] | None = None
        self._rings_at = 0.0

    async def sleep(self, seconds: float | None, unless: Callable[[], bool]) -> None:
        """Sleeps for that long, or for ever, until `unless` is true."""
        if seconds is None:
            await workflow.wait_condition(unless)
            return
        until = workflow.time() + seconds
        while not unless() and workflow.time() < until:
            await self._until_rung(self._ringing_by(until), unless)

    def _ringing_by(self, until: float) -> asyncio.Task[None]:
        if self._timer and not self._timer.done():
            if self._rings_at <= until:
                return self._timer
            self._timer.cancel()
        self._timer, self._rings_at = asyncio.create_task(workflow.sleep(until - workflow.time())), until
        return self._timer

    @staticmethod
    async def _until_rung(timer: asyncio.Task[None], unless: Callable[[], bool]) -> None:
        await workflow.wait_condition(lambda: timer.done() or unless())

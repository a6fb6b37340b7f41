"""How a background job shares the process and the database with turns."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from perdure import watchdog
from perdure.runtime import Runtime
from perdure.watchdog import Item, for_each, items_set_aside

SOME = 64
PATIENCE = 6  # For how many of its intervals a sweep gives way to turns.
_BUSY_LAP_SECONDS = 0.002


class Paced:
    """The base of the classes whose methods are periodic jobs."""

    def __init__(self, runtime: Runtime) -> None:
        self._database = runtime.database
        self._workflows = runtime.workflows
        self._settings = runtime.settings

    async def _until_done(
        self, find: Callable[..., Awaitable[list[Item]]], work: Callable[[Item], Awaitable[bool]]
    ) -> None:
        """Gives each item that is found one batch of work in turn. `work` says whether its item has more."""
        while True:
            async with self._database.connection() as conn:
                items = await find(conn, limit=SOME, but=items_set_aside())
            if not any(await for_each(items, work)) and len(items) < SOME:
                return

    async def _every(self, seconds: float, sweep: Callable[[], Awaitable[None]]) -> None:
        while True:
            pause = min(seconds, self._settings.wake_sweep_seconds)  # If the sweep fails.
            watchdog.allow(pause * PATIENCE)
            await _calm(pause * PATIENCE)
            with watchdog.lap():
                await sweep()
                pause = seconds
            await watchdog.rest(pause)


async def _calm(seconds: float) -> None:
    """Returns when the event loop has time to spare, or after that long."""
    deadline = time.monotonic() + seconds
    while (started := time.monotonic()) < deadline:
        for _ in range(10):
            await asyncio.sleep(0)
        if time.monotonic() - started < _BUSY_LAP_SECONDS * 10:
            return
        await asyncio.sleep(1)

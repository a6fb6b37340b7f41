"""Runs a process's background loops, and restarts any that dies or stalls.

A loop reports to its watchdog through the functions of this module, which find it in the task's context.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from perdure import metrics
from perdure.logs import log, log_defect

Loop = Callable[[], Coroutine[Any, Any, None]]
Trouble = Literal["failing", "stalled"]
Item = TypeVar("Item", bound=Hashable)
Result = TypeVar("Result")

ASIDE_SECONDS = 300
_CHECK_SECONDS = 1
_LAG_PROBE_SECONDS = 0.25
_NOTABLE_LAG_SECONDS = 1


@dataclass
class _Watch:
    name: str
    stall_seconds: float
    is_passing: Callable[[BaseException], bool]
    trouble: Trouble | None = None
    seconds_left: float = 0
    aside_until: dict[Any, float] = field(default_factory=dict)

    def report(self, trouble: Trouble | None) -> None:
        self.trouble, self.seconds_left = trouble, self.stall_seconds
        metrics.LOOP_HEALTHY.labels(self.name).set(trouble is None)
        if trouble:
            metrics.LOOP_TROUBLES.labels(self.name, trouble).inc()

    def fail(self, error: BaseException) -> None:
        self.report("failing")
        if self.is_passing(error):
            log.warning("a background loop must wait", loop=self.name, error=type(error).__name__)
        else:
            log_defect("a background loop failed", error, loop=self.name)


_current: ContextVar[_Watch] = ContextVar("watch")


class Watchdog:
    """Knows how each loop of one process is doing. `is_passing` tells an outage from a defect."""

    def __init__(self, stall_seconds: float, is_passing: Callable[[BaseException], bool]) -> None:
        self._stall_seconds = stall_seconds
        self._is_passing = is_passing
        self._watches: dict[str, _Watch] = {}

    def troubles(self) -> dict[str, Trouble]:
        """The loops that have made no progress since they failed or stalled."""
        return {name: watch.trouble for name, watch in self._watches.items() if watch.trouble}

    @asynccontextmanager
    async def running(self, loops: Mapping[str, Loop]) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(self._keep_running(name, loop)) for name, loop in loops.items()]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _keep_running(self, name: str, loop: Loop) -> None:
        _current.set(watch := _Watch(name, self._stall_seconds, self._is_passing))
        self._watches[name] = watch
        watch.report(None)
        while True:
            task = asyncio.create_task(loop())
            try:
                # Counted in checks, so that a process that was frozen does not blame its loops when it thaws.
                while watch.seconds_left > 0 and not task.done():
                    watch.seconds_left -= _CHECK_SECONDS
                    await asyncio.wait([task], timeout=_CHECK_SECONDS)
                if task.done():
                    watch.fail((not task.cancelled() and task.exception()) or RuntimeError())
                    await asyncio.sleep(_CHECK_SECONDS)
                else:
                    watch.report("stalled")
                    log.warning("a background loop stalled, and is started again", loop=name)
            finally:
                task.cancel()
                await asyncio.wait([task], timeout=_CHECK_SECONDS)  # What it is stuck in may not let go.


@contextmanager
def lap() -> Iterator[None]:
    """One round of a loop. An error ends the round, and not the loop."""
    watch = _current.get()
    try:
        yield
    except Exception as error:  # noqa: BLE001
        watch.fail(error)
    else:
        watch.report(None)


def progressed() -> None:
    _current.get().report(None)


def allow(seconds: float) -> None:
    """Says that the loop will be silent for that long, on top of the usual allowance."""
    watch = _current.get()
    watch.seconds_left = watch.stall_seconds + seconds


async def rest(seconds: float) -> None:
    allow(seconds)
    await asyncio.sleep(seconds)


def items_set_aside() -> list[Any]:
    """The items that have lately failed in this loop."""
    watch = _current.get()
    watch.aside_until = {item: until for item, until in watch.aside_until.items() if until > time.monotonic()}
    return [*watch.aside_until]


async def for_each(items: Iterable[Item], work: Callable[[Item], Awaitable[Result]]) -> list[Result]:
    """Works on items one by one. One that meets a defect is set aside for a while; an outage ends the round."""
    watch, aside, results = _current.get(), {*items_set_aside()}, []
    for item in (item for item in items if item not in aside):
        try:
            results.append(await work(item))
        except Exception as error:
            if watch.is_passing(error):
                raise
            watch.aside_until[item] = time.monotonic() + ASIDE_SECONDS
            metrics.LOOP_TROUBLES.labels(watch.name, "item").inc()
            log_defect("an item was set aside", error, loop=watch.name, item=str(item))
        watch.report(None)
    return results


async def measure_lag() -> None:
    """A loop that measures how late the event loop runs what is due."""
    while True:
        with lap():
            started, processor = time.monotonic(), time.process_time()
            await asyncio.sleep(_LAG_PROBE_SECONDS)
            metrics.LOOP_LAG.observe(lag := max(time.monotonic() - started - _LAG_PROBE_SECONDS, 0))
            if lag > _NOTABLE_LAG_SECONDS:
                busy = round(time.process_time() - processor, 1)  # Near zero if the whole process was held up.
                log.warning("the event loop was held up", seconds=round(lag, 1), processor_seconds=busy)

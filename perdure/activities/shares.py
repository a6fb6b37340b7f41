"""Keeps one tenant's queue from taking a whole worker while other tenants use it too.

Temporal's fairness keys would not do. They order a task queue's backlog, but a worker takes runs as fast as they come,
so the contention is for its processor and the database.
"""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from cachetools import TTLCache

from perdure.domain.runs.runs import Run
from perdure.settings import Settings

ACTIVE_SECONDS = 300  # For how long after its last run a tenant counts as using the worker.
BURST_SECONDS = 2  # So much of its share a tenant can take at once.
_TENANTS = 100_000


class StartTimes:
    """Gives each queued run a time to start, so that a tenant's runs start no faster than its share."""

    def __init__(self, runs_per_second: float) -> None:
        self._gap = 1 / runs_per_second
        self._active: TTLCache[str, None] = TTLCache(2, ACTIVE_SECONDS)
        self._booked_until: TTLCache[str, float] = TTLCache(_TENANTS, 24 * 3600)

    def book(self, run: Run) -> float:
        """The seconds until the run may start. One that a request waits for never has to wait."""
        self._active[run.tenant_id] = None
        if len(self._active) == 1 or not run.options.background or run.options.stream_steps:
            return 0
        ahead = max(self._booked_until.get(run.tenant_id, 0) - (moment := time.monotonic()), 0)
        self._booked_until[run.tenant_id] = moment + ahead + self._gap
        return max(ahead - BURST_SECONDS, 0)


class BackgroundSlots:
    """A model call holds one of the worker's slots while it waits. Those that nobody awaits must leave some free."""

    def __init__(self, settings: Settings) -> None:
        slots = settings.concurrent_activities
        # Under a provider's limits, callers go first, and so must be able to get in.
        self._for_all, self._for_one = slots / 2 if settings.limits else slots, slots * 3 / 4
        self._held = Counter[str]()

    def has_room_for(self, run: Run) -> bool:
        return run.is_awaited or (self._held.total() < self._for_all and self._held[run.tenant_id] < self._for_one)

    @contextmanager
    def held_by(self, run: Run) -> Iterator[None]:
        own = Counter({run.tenant_id: int(not run.is_awaited)})
        self._held += own
        try:
            yield
        finally:
            self._held -= own

"""Takes activities from Temporal no faster than this worker starts them.

With a fixed number of slots, a burst is taken all at once, and its heartbeats are overdue before most of it has begun.
"""

import asyncio
import threading

from temporalio.worker import (
    CustomSlotSupplier,
    SlotMarkUsedContext,
    SlotPermit,
    SlotReleaseContext,
    SlotReserveContext,
)

MOST_UNSTARTED = 40  # Five of these are usually held by pollers.


class ActivitySlots(CustomSlotSupplier):
    """All but `reserve_slot` is called on the SDK's own threads."""

    def __init__(self, slots: int) -> None:
        self._slots, self._taken = slots, 0
        self._unstarted: set[SlotPermit] = set()
        self._lock, self._loop, self._freed = threading.Lock(), asyncio.get_running_loop(), asyncio.Event()
        self._waiting = 0

    async def reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit:
        self._waiting += 1
        try:
            while not (permit := self.try_reserve_slot(ctx)):
                await self._freed.wait()
                self._freed.clear()
        finally:
            self._waiting -= 1
        return permit

    def try_reserve_slot(self, ctx: SlotReserveContext) -> SlotPermit | None:
        with self._lock:
            if self._taken >= self._slots or len(self._unstarted) >= MOST_UNSTARTED:
                return None
            self._taken += 1
            self._unstarted.add(permit := SlotPermit())
        return permit

    def mark_slot_used(self, ctx: SlotMarkUsedContext) -> None:
        self._settle(ctx.permit, freed=0)

    def release_slot(self, ctx: SlotReleaseContext) -> None:
        self._settle(ctx.permit, freed=1)

    def _settle(self, permit: SlotPermit, freed: int) -> None:
        with self._lock:
            self._unstarted.discard(permit)
            self._taken -= freed
        if self._waiting and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._freed.set)

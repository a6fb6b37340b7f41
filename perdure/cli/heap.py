"""Keeps a long-lived process's memory near what it uses."""

import asyncio
import ctypes
import gc
import sys

_SECONDS = 5
_SLACK_BLOCKS = 100_000  # About 15 MB, or what 400 workflows leave when they are dropped from the cache.


async def keep_tidy() -> None:
    """Collects garbage in the background. Start it once everything is imported."""
    gc.freeze()  # Our imports leave half a million objects, which no collection need ever walk again.
    trim, in_use = getattr(ctypes.CDLL(None), "malloc_trim", None), sys.getallocatedblocks()
    while True:
        await asyncio.sleep(_SECONDS)
        if sys.getallocatedblocks() > in_use + _SLACK_BLOCKS:
            gc.collect()  # A dropped workflow is a cycle of old objects, which Python would leave for thousands more.
            in_use = sys.getallocatedblocks()
        if trim:  # glibc keeps what each thread has freed for that thread.
            await asyncio.to_thread(trim, 0)

"""How a worker stops: it takes nothing new, and finishes what would be lost or paid for twice."""

import asyncio
import time

from temporalio.worker import Worker

from perdure.activities.interceptor import ActivityInterceptor
from perdure.domain.runs import activities
from perdure.logs import log

_LOOK_SECONDS = 0.05


async def drain(worker: Worker, supervision: ActivityInterceptor, seconds: float, hurry: asyncio.Event) -> None:
    """Returns as soon as nothing is under way. What is cut after `seconds` goes to another worker.

    A tool is cut only by `hurry`: it ends by its own deadline, and most cannot be run again.
    """
    deadline = time.monotonic() + seconds
    if supervision.under_way:
        log.info("finishing model calls and tools before stopping; Ctrl-C again cuts them")
    shutdown = asyncio.create_task(worker.shutdown())
    # Work whose heartbeat was missed is still under way, though Temporal no longer counts it.
    while supervision.under_way or not shutdown.done():
        for task in supervision.under_way:
            is_overdue = time.monotonic() > deadline and task.get_name() != activities.RUN_TOOL.name
            if (is_overdue or hurry.is_set()) and not task.cancelling():
                task.cancel()
        await asyncio.sleep(_LOOK_SECONDS)
    await shutdown

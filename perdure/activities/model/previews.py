"""Sends token deltas to whichever API process is streaming the run. Best effort."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress

from sqlalchemy import exc

from perdure.domain.errors import RunOver
from perdure.domain.runs.messages import Delta, Preview
from perdure.domain.runs.runs import Run
from perdure.store.db import notifications
from perdure.store.db.database import Database
from perdure.store.runs import previews
from perdure.store.runs.run_lifecycle import lock_run

FLUSH_SECONDS = 0.03
KEPT_FLUSH_SECONDS = 0.1  # Each is a transaction.
_DELTA_CHARS = 1_000  # Even as six-byte escapes, these fit one notification.
_ENVELOPE_BYTES = 300


@asynccontextmanager
async def previewing(
    database: Database, run: Run, empty: Preview, but_for: Collection[str]
) -> AsyncIterator[Callable[[Delta], None]]:
    pending: list[Delta] = []
    finished = asyncio.Event()

    async def publish() -> None:
        while pending or not finished.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    finished.wait(), KEPT_FLUSH_SECONDS if run.options.keeps_previews else FLUSH_SECONDS
                )
            batches = _batches(pending)
            pending.clear()
            with suppress(exc.SQLAlchemyError, RunOver):
                for batch in batches:
                    await _publish(database, run, empty.but(deltas=batch))

    publisher = asyncio.create_task(publish())
    try:
        yield lambda delta: None if delta.tool in but_for else pending.append(delta)
        finished.set()
        await publisher
    finally:
        publisher.cancel()


async def _publish(database: Database, run: Run, preview: Preview) -> None:
    if run.options.keeps_previews:
        async with lock_run(database, run.id) as locked:
            await previews.add(locked, preview)
    else:
        async with database.connection() as conn:
            notifications.announce(conn, run.id, preview)


def _batches(deltas: list[Delta]) -> list[list[Delta]]:
    batches: list[list[Delta]] = []
    room = 0
    for delta in deltas:
        for at in range(0, len(delta.text), _DELTA_CHARS):
            piece = delta.but(offset=delta.offset + at, text=delta.text[at : at + _DELTA_CHARS])
            size = len(piece.model_dump_json().encode()) + 1
            if size > room:
                batches.append([])
                room = notifications.MAX_PREVIEW_BYTES - _ENVELOPE_BYTES
            batches[-1].append(piece)
            room -= size
    return batches

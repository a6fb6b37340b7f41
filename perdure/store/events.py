"""NOTIFY tells waiting callers that a run has moved, and workers that the outbox has news.

It is a hint: they read the truth from the tables.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psycopg
from sqlalchemy import bindparam, func, select

from perdure.domain.messages import Preview
from perdure.store.database import Connection, Database

CHANNEL = "perdure_runs"
MAX_PREVIEW_BYTES = 7_800  # Postgres refuses payloads of 8,000.
REREAD_SECONDS = 1.0

_NOTIFY = select(func.pg_notify(CHANNEL, bindparam("payload")))


async def announce(conn: Connection, run_id: str, preview: Preview | None = None) -> None:
    await conn.execute(_NOTIFY, {"payload": f"{run_id} {preview.model_dump_json() if preview else ''}"})


class Subscription:
    def __init__(self) -> None:
        self.hints: asyncio.Queue[Preview | None] = asyncio.Queue()

    async def next(self) -> Preview | None:
        """A preview, or None when it is time to read the run again."""
        with suppress(TimeoutError):
            async with asyncio.timeout(REREAD_SECONDS):
                return await self.hints.get()
        return None

    async def any(self) -> None:
        """For those who have no use for previews. One read answers all the hints so far."""
        while await self.next():
            pass
        while not self.hints.empty():
            self.hints.get_nowait()


class RunEvents:
    """One listening connection, shared by all of a process's waiting callers."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._subscriptions: defaultdict[str, set[Subscription]] = defaultdict(set)

    @contextmanager
    def subscribe(self, run_id: str) -> Iterator[Subscription]:
        subscription = Subscription()
        self._subscriptions[run_id].add(subscription)
        try:
            yield subscription
        finally:
            self._subscriptions[run_id].remove(subscription)
            if not self._subscriptions[run_id]:
                del self._subscriptions[run_id]

    def hint(self, topic: str) -> None:
        """For this process alone."""
        self._deliver(topic, "")

    async def listen(self) -> None:
        while True:
            with suppress(psycopg.Error):
                async with await self._database.dedicated_connection() as connection:
                    await connection.execute(f"LISTEN {CHANNEL}")
                    for run_id in self._subscriptions:
                        self._deliver(run_id, "")
                    async for notification in connection.notifies():
                        run_id, _, preview = notification.payload.partition(" ")
                        self._deliver(run_id, preview)
            await asyncio.sleep(REREAD_SECONDS)

    def _deliver(self, run_id: str, preview: str) -> None:
        for subscription in self._subscriptions.get(run_id, ()):
            subscription.hints.put_nowait(Preview.model_validate_json(preview) if preview else None)

"""NOTIFY tells waiting callers that a run has moved, and workers that the outbox has news.

It is a hint: they read the truth from the tables.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sqlalchemy import ARRAY, Text, any_, bindparam, select

from perdure import watchdog
from perdure.domain.runs.messages import Preview
from perdure.store.db.database import Connection, Database
from perdure.store.db.schema import UNFINISHED, conversations, runs
from perdure.store.db.schema.run_tables import WAITING
from perdure.store.db.writes import CHANNEL

MAX_PREVIEW_BYTES = 7_800  # Postgres refuses payloads of 8,000.
REREAD_SECONDS = 1.0
_LINE_CHECK_SECONDS = 2

_PROGRESS = (
    select(runs.c.id, WAITING, conversations.c.next_position)
    .join_from(runs, conversations)
    .where(runs.c.id == any_(bindparam("ids", type_=ARRAY(Text))), UNFINISHED)
)


def announce(conn: Connection, run_id: str, preview: Preview | None = None) -> None:
    conn.notify_later(f"{run_id} {preview.model_dump_json() if preview else ''}")


class Subscription:
    """The hints and previews that arrive for one run or channel."""

    def __init__(self, wants_progress: bool) -> None:
        self.wants_progress = wants_progress  # And not only the run's end.
        self.hints: asyncio.Queue[Preview | None] = asyncio.Queue()
        self._has_news = False

    async def next(self, seconds: float = REREAD_SECONDS) -> Preview | None:
        """A preview, or None after a hint or that long."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                preview = await self.hints.get()
                self._has_news |= preview is None
                return preview
        return None

    async def any(self, seconds: float = REREAD_SECONDS) -> None:
        """Waits for a hint, and ignores previews. One read answers all the hints so far."""
        while await self.next(seconds):
            pass
        while not self.hints.empty():
            self._has_news |= self.hints.get_nowait() is None

    def take_news(self) -> bool:
        """Whether the run must be read again. It need not be otherwise, since `Notifications.poll` watches it."""
        has_news, self._has_news = self._has_news, False
        return has_news


class Notifications:
    """One listening connection, shared by all of a process's waiting callers."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._subscriptions: defaultdict[str, set[Subscription]] = defaultdict(set)

    @contextmanager
    def subscribe(self, run_id: str, *, progress: bool = False) -> Iterator[Subscription]:
        subscription = Subscription(progress)
        self._subscriptions[run_id].add(subscription)
        try:
            yield subscription
        finally:
            self._subscriptions[run_id].remove(subscription)
            if not self._subscriptions[run_id]:
                del self._subscriptions[run_id]

    def hint(self, topic: str) -> None:
        """Tells this process's subscribers, and no other's, to look again."""
        self._deliver(topic, "")

    def hint_all(self) -> None:
        for topic in self._subscriptions:
            self.hint(topic)

    async def poll(self) -> None:
        """Makes up for lost notifications. If each caller read its own run, some hundreds would starve the rest."""
        seen: dict[str, tuple[object, ...]] = {}
        while True:
            await asyncio.sleep(REREAD_SECONDS)
            if watched := [topic for topic in self._subscriptions if topic.startswith("run-")]:
                before, seen = seen, {}
                with watchdog.lap():
                    async with self._database.connection() as conn:
                        seen = {row.id: tuple(row) for row in await conn.execute(_PROGRESS, {"ids": watched})}
                for run_id in watched:
                    for each in self._subscriptions.get(run_id, ()):
                        if run_id not in seen or (each.wants_progress and seen[run_id] != before.get(run_id)):
                            each.hints.put_nowait(None)
            else:
                watchdog.progressed()

    async def listen(self) -> None:
        while True:
            with watchdog.lap():
                async with await self._database.dedicated_connection() as connection:
                    await connection.execute(f"LISTEN {CHANNEL}")
                    self.hint_all()
                    while not connection.should_move():
                        watchdog.progressed()
                        async for notification in connection.notifies(timeout=_LINE_CHECK_SECONDS):
                            run_id, _, preview = notification.payload.partition(" ")
                            self._deliver(run_id, preview)
                        await connection.execute("SELECT")  # A silent line looks just like a quiet one.
            await asyncio.sleep(REREAD_SECONDS)

    def _deliver(self, run_id: str, preview: str) -> None:
        for subscription in self._subscriptions.get(run_id, ()):
            subscription.hints.put_nowait(Preview.model_validate_json(preview) if preview else None)

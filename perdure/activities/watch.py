"""Stops slow work when its run is cancelled or deleted."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar

from sqlalchemy.exc import SQLAlchemyError

from perdure.domain.errors import RunOver
from perdure.store.db.database import Database
from perdure.store.db.notifications import Notifications, Subscription
from perdure.store.runs import run_lifecycle

watched_run_id: ContextVar[str | None] = ContextVar("watched_run_id", default=None)

# Work that ends its own run has returned by then. It also spaces the looks, since a stream's every piece is a hint.
_GRACE_SECONDS = 0.25


class RunWatch:
    """Hears of a run's end as a waiting caller does."""

    def __init__(self, database: Database, events: Notifications) -> None:
        self._database = database
        self._events = events

    @asynccontextmanager
    async def while_live(self, run_id: str) -> AsyncIterator[None]:
        """Cuts what is within it short, and raises RunOver, if the run ends meanwhile."""
        watched_run_id.set(run_id)
        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                with self._events.subscribe(run_id) as subscription:
                    watching = asyncio.create_task(self._watch(run_id, subscription, deadline))
                    try:
                        yield
                    finally:
                        watching.cancel()
        except TimeoutError:
            if deadline.expired():
                raise RunOver from None
            raise

    async def _watch(self, run_id: str, subscription: Subscription, deadline: asyncio.Timeout) -> None:
        while True:
            await subscription.any(seconds=3600)
            if subscription.take_news():
                await asyncio.sleep(_GRACE_SECONDS)
                with suppress(SQLAlchemyError):
                    async with self._database.connection() as conn:
                        if not await run_lifecycle.is_live(conn, run_id):
                            deadline.reschedule(0)
                            return

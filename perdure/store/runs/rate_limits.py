"""Keeps all processes together within each provider's limits.

Each process queues its own calls, and publishes one row: how many it has in flight, and the rank of its best waiter.
Under a lock it starts those that outrank every other process's best. A row that is not renewed stops counting.

A limit on a task queue would not do, since it cannot cap calls in flight across workers.
"""

import asyncio
import time
from bisect import insort
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from uuid import uuid4

from sqlalchemy import delete, extract, func, select
from sqlalchemy.dialects.postgresql import insert

from perdure import metrics, watchdog
from perdure.settings import ProviderLimits, Settings
from perdure.store.db import notifications
from perdure.store.db.database import Connection, Database
from perdure.store.db.notifications import Notifications
from perdure.store.db.schema import provider_shares

_BACKGROUND = 1e10  # Added to a rank, which is otherwise the time of asking.
_EARLY_SECONDS = 0.1  # How far ahead of the even pace a call may start, so that a quick pace needs no trip for each.
_NEW_QUEUE = "new limits"
_SHARES = provider_shares.c


@dataclass(order=True)
class _Waiter:
    rank: float
    admitted: asyncio.Event = field(default_factory=asyncio.Event, compare=False)


class Throttle:
    """Makes calls to a provider wait until its limits allow them."""

    def __init__(self, database: Database, news: Notifications, settings: Settings) -> None:
        self._news = news
        self._new_queue = partial(_Queue, database, news, lease=timedelta(seconds=settings.heartbeat_seconds))
        self._queues = {name: self._new_queue(name, limits) for name, limits in settings.limits.items()}
        self._of_tenants: dict[str, _Queue] = {}

    @property
    def loops(self) -> dict[str, watchdog.Loop]:
        loops = {f"limits:{provider}": queue.run for provider, queue in self._queues.items()}
        return {**loops, "tenants_limits": self._run_tenants_queues}

    def set_limits(self, account: str, limits: ProviderLimits | None) -> None:
        """For a tenant's own provider. Calls that already wait get the new ones too."""
        if queue := self._of_tenants.get(account):
            queue.limits = limits or ProviderLimits()
        elif limits:
            self._of_tenants[account] = self._new_queue(account, limits)
            self._news.hint(_NEW_QUEUE)

    async def _run_tenants_queues(self) -> None:
        running = set[str]()
        with self._news.subscribe(_NEW_QUEUE) as subscription:
            async with asyncio.TaskGroup() as group:
                while True:
                    for account in self._of_tenants.keys() - running:
                        group.create_task(self._of_tenants[account].run())
                        running.add(account)
                    watchdog.progressed()
                    await subscription.any()

    @asynccontextmanager
    async def slot(self, provider: str, background: bool) -> AsyncIterator[None]:
        if not (queue := self._queues.get(provider) or self._of_tenants.get(provider)):
            yield
            return
        waiter, asked = _Waiter(time.time() + _BACKGROUND * background), time.monotonic()
        queue.join(waiter)
        try:
            await waiter.admitted.wait()
            metrics.THROTTLED.labels(provider if provider in self._queues else "tenant").observe(
                time.monotonic() - asked
            )
            yield
        finally:
            queue.leave(waiter)


class _Queue:
    def __init__(
        self, database: Database, news: Notifications, provider: str, limits: ProviderLimits, lease: timedelta
    ):
        self._database, self._news = database, news
        self._provider, self.limits, self._lease = provider, limits, lease
        self._topic, self._process = f"limits:{provider}", uuid4().hex
        self._waiting: list[_Waiter] = []
        self._running = 0
        self._published: tuple[int, float | None] = (0, None)

    def join(self, waiter: _Waiter) -> None:
        insort(self._waiting, waiter)
        self._news.hint(self._topic)

    def leave(self, waiter: _Waiter) -> None:
        self._running -= waiter.admitted.is_set()
        self._waiting = [each for each in self._waiting if each is not waiter]
        self._news.hint(self._topic)

    async def run(self) -> None:
        with self._news.subscribe(self._topic) as subscription:
            while True:
                pause = None
                with watchdog.lap():
                    if self._waiting or self._running or self._published != (0, None):
                        pause = await self._admit()
                await subscription.any(min(pause or 1, 1))

    async def _admit(self) -> float | None:
        """Returns the seconds until the pace allows another call, if that is what holds one back."""
        async with self._database.transaction() as conn:
            # A process that freezes with the lock must lose it before the others' rows run out.
            patience = func.set_config(
                "idle_in_transaction_session_timeout", f"{self._lease.total_seconds() / 2}s", True
            )
            await conn.execute(select(patience, func.pg_advisory_xact_lock(func.hashtext(self._topic))))
            clock, paced_until, running, best_rank = await self._others(conn)
            gap, admitted = 60 / (self.limits.per_minute or float("inf")), list[_Waiter]()
            for waiter in self._waiting:
                is_full = running + self._running + len(admitted) >= (self.limits.concurrent or float("inf"))
                if is_full or waiter.rank > best_rank or paced_until > clock + _EARLY_SECONDS:
                    break
                paced_until += gap
                admitted.append(waiter)
            rank = next((waiter.rank for waiter in self._waiting[len(admitted) :]), None)
            share = (self._running + len(admitted), rank)
            await self._publish(conn, share, paced_until)
        self._published = share
        for waiter in admitted:
            if any(each is waiter for each in self._waiting):  # Unless it was cancelled meanwhile.
                self._running += 1
                waiter.admitted.set()
        self._waiting = [waiter for waiter in self._waiting if not waiter.admitted.is_set()]
        early = paced_until - clock - _EARLY_SECONDS
        return early if self._waiting and early > 0 else None

    async def _others(self, conn: Connection) -> tuple[float, float, int, float]:
        """Postgres's clock, the pace so far, and other processes' calls in flight and best rank."""
        clock = extract("epoch", func.clock_timestamp())
        counts = (_SHARES.process != self._process) & (_SHARES.alive_until > func.clock_timestamp())
        totals = (func.sum(_SHARES.running).filter(counts), func.min(_SHARES.best_rank).filter(counts))
        query = select(clock, func.max(_SHARES.paced_until), *totals).where(_SHARES.provider == self._provider)
        moment, paced_until, running, best_rank = (await conn.execute(query)).one()
        return float(moment), max(paced_until or 0, float(moment)), running or 0, best_rank or float("inf")

    async def _publish(self, conn: Connection, share: tuple[int, float | None], paced_until: float) -> None:
        alive_until = func.clock_timestamp() + self._lease
        values = {"running": share[0], "best_rank": share[1], "paced_until": paced_until, "alive_until": alive_until}
        row = insert(provider_shares).values(provider=self._provider, process=self._process, **values)
        await conn.execute(row.on_conflict_do_update(index_elements=["provider", "process"], set_=values))
        if share != self._published:
            notifications.announce(conn, self._topic)


async def forget_old(conn: Connection) -> None:
    await conn.execute(delete(provider_shares).where(_SHARES.alive_until < func.now() - timedelta(days=1)))

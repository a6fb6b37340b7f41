"""The feed of events.

Transactions do not commit in the order of their rows' ids, so a reader that went by those could pass over one. An event
gets its `seq` only once it is committed, under a lock for its tenant, and so always a higher one than any yet read.
"""

import asyncio
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from sqlalchemy import any_, bindparam, func, insert, literal_column, select, text, update

from perdure import watchdog
from perdure.domain.errors import Invalid
from perdure.domain.runs.calls import Outcome
from perdure.domain.runs.events import MAX_PROGRESS_CHARS, Event
from perdure.domain.runs.messages import ERASED
from perdure.domain.runs.waits import LateCall, StartedCall
from perdure.store.db.database import Connection, Database, columns, load
from perdure.store.db.notifications import Notifications, Subscription
from perdure.store.db.schema import conversations, events

MAX_PROGRESS_EVENTS = 10_000  # Of one call.
POLL_SECONDS = 0.25
_POLLS_BETWEEN_ROUNDS = 120
_BATCH = 5_000
_IS_PROGRESS = events.c.kind == literal_column("'progress'")  # As a literal, for the partial index.
# Postgres does the parts of one statement in no set order, so those are sorted by what must have come first.
_NUMBER = text(f"""
    WITH oldest AS (
        SELECT id FROM events WHERE tenant_id = :tenant AND seq IS NULL
        ORDER BY created_at, CASE WHEN kind = 'run' AND name IS NOT NULL THEN 9
            ELSE array_position(ARRAY['run', 'step', 'memory', 'progress', 'wait', 'call'], kind) END, id
        LIMIT {_BATCH} FOR UPDATE SKIP LOCKED
    ), numbered AS MATERIALIZED (SELECT id, nextval('event_order') AS seq FROM oldest)
    UPDATE events SET seq = numbered.seq FROM numbered WHERE events.id = numbered.id
""")


async def number(database: Database, tenant_id: str) -> None:
    """Gives a tenant's new events their places in the feed."""
    while True:
        async with database.transaction() as conn:
            if not await conn.scalar(select(events.c.id).filter_by(tenant_id=tenant_id, seq=None).limit(1)):
                return
            await conn.execute(select(func.pg_advisory_xact_lock(func.hashtext(f"events of {tenant_id}"))))
            if (await conn.execute(_NUMBER, {"tenant": tenant_id})).rowcount < _BATCH:
                return


async def after(conn: Connection, seq: int, limit: int, customer: str | None = None, **whose: object) -> list[Event]:
    later = select(*columns(events, Event)).filter_by(**whose).where(events.c.seq > seq)
    if customer:
        of_another = select(conversations.c.id).where(
            conversations.c.id == events.c.conversation_id, conversations.c.holder != customer
        )
        later = later.where(events.c.for_customer, ~of_another.exists())
    return [load(Event, row) for row in await conn.execute(later.order_by(events.c.seq).limit(limit))]


async def latest(conn: Connection, tenant_id: str) -> int:
    return await conn.scalar(select(func.max(events.c.seq)).where(events.c.tenant_id == tenant_id)) or 0


async def add_progress(conn: Connection, call: StartedCall, said: str) -> None:
    """The same text as the call's last adds nothing, so that it can be sent again."""
    said, earlier = said[:MAX_PROGRESS_CHARS], select(events.c.text).where(_IS_PROGRESS, events.c.ref == call.call_key)
    if said == await conn.scalar(earlier.order_by(events.c.id.desc()).limit(1)):
        return
    if await conn.scalar(select(earlier.offset(MAX_PROGRESS_EVENTS - 1).exists())):
        raise Invalid(f"The call {call.call_key} has reached the limit of {MAX_PROGRESS_EVENTS:,} reports of progress.")
    await _add(conn, call, kind="progress", text=said)


async def add_ending(conn: Connection, call: LateCall, outcome: Outcome) -> None:
    """A late call's row keeps the outcome that its run went on with, so no trigger tells of its real one."""
    await _add(conn, call, kind="call", status=outcome)


async def _add(conn: Connection, call: StartedCall | LateCall, **event: str) -> None:
    whose = call.model_dump(include={"tenant_id", "agent_id", "conversation_id", "run_id"})
    await conn.execute(insert(events).values(**whose, **event, ref=call.call_key, name=call.key))


async def erase_progress(conn: Connection, call_keys: Collection[str]) -> None:
    theirs = update(events).where(_IS_PROGRESS, events.c.ref == any_(bindparam("keys")))
    await conn.execute(theirs.values(text=ERASED), {"keys": list(call_keys)})


class Feeds:
    """Tells a process's readers of new events, at one query for each tenant however many they are."""

    def __init__(self, database: Database, notifications: Notifications) -> None:
        self._database = database
        self._notifications = notifications
        self._readers = Counter[str]()
        self._told_until: dict[str, int] = {}

    @contextmanager
    def subscribe(self, tenant_id: str, agent_id: str | None, after: int) -> Iterator[Subscription]:
        """The caller must have seen `after` as the tenant's latest, and must read once more after this."""
        self._readers[tenant_id] += 1
        self._told_until.setdefault(tenant_id, after)
        try:
            with self._notifications.subscribe(f"feed {agent_id or tenant_id}") as subscription:
                yield subscription
        finally:
            self._readers -= Counter([tenant_id])
            if tenant_id not in self._readers:
                del self._told_until[tenant_id]

    async def poll(self) -> None:
        """Now and then it also numbers the events that nobody reads, so that a first reader finds no backlog."""
        while True:
            for _ in range(_POLLS_BETWEEN_ROUNDS):
                await asyncio.sleep(POLL_SECONDS)
                with watchdog.lap():
                    for tenant_id in list(self._readers):
                        await self._tell(tenant_id)
            with watchdog.lap():
                async with self._database.connection() as conn:
                    behind = list(await conn.scalars(select(events.c.tenant_id).filter_by(seq=None).distinct()))
                for tenant_id in behind:
                    await number(self._database, tenant_id)

    async def _tell(self, tenant_id: str) -> None:
        await number(self._database, tenant_id)
        if (seen := self._told_until.get(tenant_id)) is None:
            return
        news = select(events.c.agent_id, func.max(events.c.seq)).filter_by(tenant_id=tenant_id)
        async with self._database.connection() as conn:
            rows = (await conn.execute(news.where(events.c.seq > seen).group_by(events.c.agent_id))).all()
        if rows and tenant_id in self._told_until:
            self._told_until[tenant_id] = max(seq or 0 for _, seq in rows)
            for topic in (tenant_id, *(agent_id for agent_id, _ in rows)):
                self._notifications.hint(f"feed {topic}")

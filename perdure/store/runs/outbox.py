"""What must be sent once a transaction has committed. It is stored in that transaction, so a crash loses none."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field
from sqlalchemy import delete, func, insert, select, update

from perdure.domain.base import Json, Record, now
from perdure.domain.ids import new_id
from perdure.domain.runs.protocol import ConversationRef, Following
from perdure.domain.runs.reports import ReplyTo, Webhook
from perdure.store.db import notifications
from perdure.store.db.database import Connection, columns, load
from perdure.store.db.schema import outbox


class Channel(StrEnum):
    """Each has its own senders, so that slow webhooks delay no signal."""

    TEMPORAL = "temporal"
    HTTP = "http"


class Wake(Record):
    """A workflow to wake."""

    kind: Literal["wake"] = "wake"
    thread: ConversationRef  # Stored under this name.
    only_input: bool = False


class Forget(Record):
    """A long erasure, a purge or a large delete, whose workflow is to be started."""

    kind: Literal["forget"] = "forget"
    item_id: str


class Follow(Record):
    """A call whose own workflow is to be started."""

    kind: Literal["follow"] = "follow"
    following: Following


class Unfollow(Record):
    """A call whose own workflow is to be cancelled."""

    kind: Literal["unfollow"] = "unfollow"
    call_key: str


class Delivery(Record):
    """One row of the outbox."""

    id: str = Field(default_factory=lambda: new_id("delivery"))
    tenant_id: str
    agent_id: str
    lane: str  # Deliveries in one lane go one at a time, in order.
    target: Annotated[Wake | Forget | Follow | Unfollow | ReplyTo | Webhook, Field(discriminator="kind")]
    body: Json = Field(default_factory=dict)
    attempts: int = 0
    created_at: datetime = Field(default_factory=now)


async def post(conn: Connection, deliveries: Sequence[Delivery]) -> None:
    rows = [
        {**dict(each), "channel": Channel.HTTP if isinstance(each.target, Webhook) else Channel.TEMPORAL}
        for each in deliveries
    ]
    if rows:
        await conn.execute(insert(outbox), rows)
    for channel in {row["channel"] for row in rows}:
        notifications.announce(conn, channel)


async def wake(conn: Connection, tenant_id: str, refs: Sequence[ConversationRef], *, only_input: bool = False) -> None:
    wakes = [
        Delivery(
            tenant_id=tenant_id,
            agent_id=each.agent_id,
            lane=each.workflow_id,
            target=Wake(thread=each, only_input=only_input),
        )
        for each in refs
    ]
    await post(conn, wakes)


async def start_forgetting(conn: Connection, tenant_id: str, item_id: str) -> None:
    await post(conn, [Delivery(tenant_id=tenant_id, agent_id="", lane=item_id, target=Forget(item_id=item_id))])


async def lease(
    conn: Connection, channel: Channel, limit: int, duration: timedelta, but: Collection[str]
) -> list[Delivery]:
    """Takes what is due, except for the tenants in `but`. If its sender dies, it is due again after `duration`."""
    earlier = outbox.alias()
    blocked = select(earlier.c.id).where(earlier.c.lane == outbox.c.lane, earlier.c.ordinal < outbox.c.ordinal)
    due = select(outbox.c.id).where(outbox.c.channel == channel, outbox.c.due_at <= func.now(), ~blocked.exists())
    due = due.where(outbox.c.tenant_id.not_in(but))
    taken = due.order_by(outbox.c.due_at).limit(limit).with_for_update(skip_locked=True).cte()
    leased = update(outbox).where(outbox.c.id == taken.c.id)
    leased = leased.values(due_at=func.now() + duration, attempts=outbox.c.attempts + 1)
    return [load(Delivery, row) for row in await conn.execute(leased.returning(*columns(outbox, Delivery)))]


async def postpone(conn: Connection, delivery: Delivery, delay: timedelta) -> None:
    await conn.execute(update(outbox).filter_by(id=delivery.id).values(due_at=func.now() + delay))


async def remove(conn: Connection, delivery: Delivery) -> None:
    await conn.execute(delete(outbox).filter_by(id=delivery.id))

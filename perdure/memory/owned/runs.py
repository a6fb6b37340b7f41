"""An agent's runs, with the prompts and summaries that they made, and what they have cost and still owe."""

from collections.abc import Sequence
from types import MappingProxyType

from sqlalchemy import delete, select, update

from perdure.domain.runs.messages import ERASED
from perdure.domain.runs.schedules import Schedule
from perdure.memory.erasure.batch import BATCH, Batch, Counts
from perdure.memory.erasure.cascade import IS_ERASED
from perdure.memory.owned.base import Owned, Purge
from perdure.store.db import schema
from perdure.store.db.database import Connection
from perdure.store.db.paging import delete_rows
from perdure.store.db.schema import outbox, runs, snapshots
from perdure.store.runs import conversations, usage, waits
from perdure.store.runs.schedules import IS_SCHEDULE

_MESSAGES, _WAITS = schema.messages.c, schema.waits.c


async def _erase_summaries(batch: Batch) -> Counts | None:
    current = [each.summary_id for each in batch.erasure.locked.values() if each.summary_id]
    if not (erased := await batch.erasure.find(_MESSAGES.id.in_(current), IS_ERASED)):
        return None
    for where, summary in erased:
        await batch.erasure.drop_prompt(conversation := batch.erasure.locked[where])
        await batch.erasure.summarize_again(conversation, summary.span, batch.cutoffs.summary_from)
    return {"summaries": len(erased)}


async def _erase_runs(batch: Batch) -> Counts | None:
    if not batch.cutoffs.runs:
        return None
    old = select(runs.c.id).where(runs.c.agent_id.in_(batch.agent.with_helper), runs.c.created_at < batch.cutoffs.runs)
    if not (ids := list(await batch.conn.scalars(old.where(runs.c.conversation_id.in_(batch.free)).limit(BATCH)))):
        return None
    fired = _WAITS.payload["last_run_id"].as_string().in_(ids)
    for schedule in await waits.find(batch.conn, Schedule, IS_SCHEDULE, fired, agent_id=batch.agent.id):
        await waits.save(batch.conn, schedule.but(last_run_id=None))
    return {"runs": await delete_rows(batch.conn, runs, runs.c.id.in_(ids))}


async def _erase_events(batch: Batch) -> Counts | None:
    if not batch.cutoffs.runs:
        return None
    events = schema.events
    old = select(events.c.id).where(events.c.conversation_id.in_(batch.free), events.c.created_at < batch.cutoffs.runs)
    count = (await batch.conn.execute(delete(events).where(events.c.id.in_(old.limit(BATCH * 10))))).rowcount
    return {"events": count} if count else None


async def _erase_prompts(batch: Batch) -> Counts | None:
    """Snapshots that no step is left to use."""
    if not batch.cutoffs.runs:
        return None
    used = select(schema.steps.c.id).where(schema.steps.c.snapshot_id == snapshots.c.id).exists()
    old = select(snapshots.c.id).where(
        snapshots.c.conversation_id.in_(batch.free), snapshots.c.created_at < batch.cutoffs.runs, ~used
    )
    if not (ids := list(await batch.conn.scalars(old.limit(BATCH)))):
        return None
    for conversation in (each for each in batch.erasure.locked.values() if each.snapshot_id in ids):
        await conversations.change(batch.conn, conversation, snapshot_id=None)
    await batch.conn.execute(delete(snapshots).where(snapshots.c.id.in_(ids)))
    return {"prompts": len(ids)}


class Runs(Owned):
    """None is copied."""

    tables = (schema.spending,)
    large_tables = (schema.events, schema.steps, runs, schema.refusals, snapshots)
    outliving_tables = (schema.usage, schema.daily_costs, outbox)
    erasers = MappingProxyType(
        {"summaries": _erase_summaries, "runs": _erase_runs, "events": _erase_events, "prompts": _erase_prompts}
    )

    async def purge(self, conn: Connection, purge: Purge) -> None:
        await _scrub_deliveries(conn, purge.agent_ids)
        await usage.forget_tags(conn, purge.tenant_id, purge.agent_ids)


async def _scrub_deliveries(conn: Connection, agent_ids: Sequence[str]) -> None:
    """Whoever waits is still told how a run ended, but not what was said."""
    for delivery_id, body in await conn.execute(
        select(outbox.c.id, outbox.c.body).where(outbox.c.agent_id.in_(agent_ids))
    ):
        if "type" in body:  # It asks the operator for an approval.
            await conn.execute(delete(outbox).filter_by(id=delivery_id))
        elif body:
            blank = {"text": ERASED, "error": ERASED, "approvals": [], "files": []}
            scrubbed = body | {name: value for name, value in blank.items() if body.get(name)}
            await conn.execute(update(outbox).filter_by(id=delivery_id).values(body=scrubbed))

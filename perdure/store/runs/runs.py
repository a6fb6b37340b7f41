"""Accepting and reading runs. `run_lifecycle` has what happens to one after that."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import bindparam, func, select, text, true, update

from perdure.domain.base import Record
from perdure.domain.errors import NotFound
from perdure.domain.paging import Page
from perdure.domain.runs.calls import Outcome
from perdure.domain.runs.messages import Message
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.requesters import Audience
from perdure.domain.runs.runs import Run, RunKind, RunStatus
from perdure.domain.runs.stop_reasons import StopReason
from perdure.store.agents.graveyard import is_live
from perdure.store.db.database import Connection, load
from perdure.store.db.paging import AnySelect, Condition, fetch_page, within
from perdure.store.db.schema import UNFINISHED, WAITING, agents, calls, runs, steps, waits
from perdure.store.runs.waits import is_parked

ANY_TOOL = "*"
RETRY_KEY = "retry of "  # With a run's id, the idempotency key of its retry.

IS_PASS = runs.c.options["reflection"].as_string().is_not(None)
IS_STEER = true() & text("runs.status = 'created' AND runs.if_busy = 'steer'")  # As literals, for the partial index.
STORED_FIELDS = [name for name in Run.model_fields if name in runs.c]
RUN_COLUMNS = [runs.c.get(name, WAITING) for name in Run.model_fields]
RUNS = select(*RUN_COLUMNS).select_from(runs)
GET = RUNS.where(runs.c.id == bindparam("id"), runs.c.tenant_id == bindparam("tenant"), is_live(runs.c.agent_id))
_DELIVERED = update(runs).where(runs.c.id == bindparam("run")).values(delivered=True)


@dataclass(frozen=True)
class RunFilter:
    """Which runs to list."""

    agent_ids: list[str] = field(default_factory=list)
    statuses: list[str] = field(default_factory=list)
    unfinished: bool = False
    background: bool | None = None
    stop_reason: str | None = None
    conversation_id: str | None = None
    passes: bool = False  # Only a sleep-time agent's.
    since: datetime | None = None
    until: datetime | None = None
    tag: str | None = None  # Of its agent, or of the agent that it serves.
    template: str | None = None
    template_version: int | None = None
    failed_tool: str | None = None  # A name, or ANY_TOOL.
    ids: list[str] = field(default_factory=list)


def shown_to(audience: Audience) -> Condition:
    is_theirs: Condition = runs.c.options["audience"].as_string() == audience
    return is_theirs


async def current(conn: Connection, conversation_id: str, audience: Audience | None = None) -> Run | None:
    """The turn in progress, or else the latest. With an audience, only of its turns."""
    turns = RUNS.filter_by(conversation_id=conversation_id, kind=RunKind.TURN, merged_into=None).limit(1)
    if audience:
        turns = turns.where(shown_to(audience))
    for query in (
        turns.where(UNFINISHED).order_by(runs.c.started_at, runs.c.ordinal),
        turns.order_by(runs.c.ordinal.desc()),
    ):
        if row := (await conn.execute(query)).first():
            return load(Run, row)
    return None


async def at_work(conn: Connection, conversation_id: str) -> Run | None:
    running = RUNS.filter_by(conversation_id=conversation_id, status=RunStatus.RUNNING, merged_into=None)
    row = (await conn.execute(running.where(UNFINISHED))).first()
    return load(Run, row) if row else None


async def queued(conn: Connection, conversation_id: str, limit: int, *conditions: Condition) -> list[Run]:
    """Oldest first."""
    waiting = RUNS.filter_by(conversation_id=conversation_id, status=RunStatus.CREATED).where(UNFINISHED, *conditions)
    return [load(Run, row) for row in await conn.execute(waiting.order_by(runs.c.ordinal).limit(limit))]


async def input_of(conn: Connection, run_id: str) -> list[Message]:
    """Of a queued run."""
    said = await conn.scalar(select(runs.c.input).filter_by(id=run_id))
    return [*map(Message.model_validate, said or ())]


async def change(conn: Connection, run_id: str, **changes: Any) -> None:
    await conn.execute(update(runs).filter_by(id=run_id).values(changes))


async def mark_read(conn: Connection, run_id: str) -> None:
    await conn.execute(update(runs).filter_by(id=run_id).where(UNFINISHED).values(read_at=func.now()))


async def is_unread(conn: Connection, run_id: str, since: timedelta) -> bool:
    is_recent = func.coalesce(runs.c.read_at > func.now() - since, False)
    return bool(await conn.scalar(select(runs.c.id).filter_by(id=run_id).where(UNFINISHED, ~is_recent)))


async def unfinished(conn: Connection, conversation_id: str) -> list[Run]:
    """Oldest first."""
    found = RUNS.filter_by(conversation_id=conversation_id).where(UNFINISHED).order_by(runs.c.ordinal)
    return [load(Run, row) for row in await conn.execute(found)]


async def mark_delivered(conn: Connection, run_id: str) -> None:
    await conn.execute(_DELIVERED, {"run": run_id})


async def get(conn: Connection, tenant_id: str, run_id: str) -> Run:
    row = (await conn.execute(GET, {"id": run_id, "tenant": tenant_id})).first()
    if row is None:
        raise NotFound(f"Run {run_id} was not found.")
    return load(Run, row)


async def search(conn: Connection, tenant_id: str, wanted: RunFilter, page: Page) -> list[Run]:
    query = RUNS.where(runs.c.tenant_id == tenant_id, runs.c.kind == RunKind.TURN, is_live(runs.c.agent_id))
    if wanted.ids:
        query = query.where(runs.c.id.in_(wanted.ids))
    if wanted.agent_ids:
        query = query.where(runs.c.agent_id.in_(wanted.agent_ids))
    if wanted.conversation_id:
        query = query.where(runs.c.conversation_id == wanted.conversation_id)
    if wanted.passes:
        query = query.where(IS_PASS)
    if wanted.statuses == [RunStatus.FAILED]:
        query = query.where(text("status = 'failed'"))  # As a literal, for the partial index.
    elif wanted.statuses:
        query = query.where(runs.c.status.in_(wanted.statuses))
    if wanted.unfinished:
        query = query.where(UNFINISHED)
    if wanted.background is not None:
        query = query.where(runs.c.options["background"].as_boolean() == wanted.background)
    if wanted.stop_reason:
        query = query.where(runs.c.stop_reason == wanted.stop_reason)
    if wanted.tag:
        bearers = select(agents.c.id).where(agents.c.tags.contains([wanted.tag]))
        helpers = select(agents.c.id).where(agents.c.serves_id.in_(bearers.correlate(None)))
        query = query.where(runs.c.agent_id.in_(bearers.union_all(helpers)))
    if wanted.template:
        query = query.where(runs.c.template == wanted.template)
    if wanted.template_version:
        query = query.where(runs.c.template_version == wanted.template_version)
    if wanted.failed_tool:
        query = query.where(_has_failed_call(wanted.failed_tool))
    query = query.where(*within(runs.c.created_at, wanted.since, wanted.until))
    return [load(Run, row) for row in await fetch_page(conn, query, runs, page)]


class Failures(Record):
    """Which runs to retry. The times are those at which they ended."""

    since: datetime | None = None
    until: datetime | None = None
    agent_id: str | None = None
    template: str | None = None
    template_version: int | None = None
    stop_reason: StopReason | None = None


async def not_retried(
    conn: Connection, tenant_id: str, wanted: Failures, after: str | None, limit: int
) -> tuple[list[Run], int]:
    """The oldest of the failed requests that have no retry yet, and how many there are in all."""
    query = without_retry(tenant_id, wanted)
    if after:
        other = runs.alias()
        query = query.where(
            runs.c.ordinal > select(other.c.ordinal).filter_by(id=after, tenant_id=tenant_id).scalar_subquery()
        )
    rows = (await conn.execute(query.add_columns(func.count().over()).order_by(runs.c.ordinal).limit(limit))).all()
    return [load(Run, row) for row in rows], rows[0][-1] if rows else 0


def without_retry(tenant_id: str, wanted: Failures) -> AnySelect:
    other = runs.alias()
    retry = select(other.c.id).where(
        other.c.conversation_id == runs.c.conversation_id, other.c.idempotency_key == RETRY_KEY + runs.c.id
    )
    query = RUNS.filter_by(tenant_id=tenant_id, kind=RunKind.TURN, merged_into=None)
    return query.filter_by(**wanted.model_dump(exclude={"since", "until"}, exclude_none=True)).where(
        text("runs.status = 'cancelled'" if wanted.stop_reason is StopReason.CANCELLED else "runs.status = 'failed'"),
        *within(runs.c.completed_at, wanted.since, wanted.until),
        is_live(runs.c.agent_id),
        ~IS_PASS,
        runs.c.options["is_task"].as_boolean().is_not(True),
        ~retry.exists(),
    )


def _has_failed_call(tool: str) -> Condition:
    own = (
        select(steps.c.id).join_from(calls, steps).where(steps.c.run_id == runs.c.id, calls.c.outcome == Outcome.ERROR)
    )
    deferred = select(waits.c.id).where(
        waits.c.id == runs.c.options["verdict"]["approval_id"].as_string(),
        waits.c.payload["deferral"]["call"]["outcome"].as_string() == Outcome.ERROR,
    )
    if tool != ANY_TOOL:
        own, deferred = own.where(calls.c.tool == tool), deferred.where(waits.c.payload["tool"].as_string() == tool)
    return own.correlate(runs).exists() | deferred.correlate(runs).exists()


async def last_finished(conn: Connection, agent_ids: Sequence[str]) -> dict[str, Run]:
    finished = RUNS.where(runs.c.agent_id == agents.c.id, runs.c.kind == RunKind.TURN, runs.c.completed_at.is_not(None))
    last = finished.order_by(runs.c.ordinal.desc()).limit(1).lateral()
    query = select(last).select_from(agents.join(last, true())).where(agents.c.id.in_(agent_ids))
    return {row.agent_id: load(Run, row) for row in await conn.execute(query)}


async def overdue_conversations(conn: Connection, interval: timedelta) -> dict[ConversationRef, bool]:
    """Conversations whose next run is due a look, and whether a workflow has lately begun on it.

    The gaps double, up to twelve intervals, since a wake adds to a workflow's history.
    """
    gap = func.least(func.greatest(runs.c.woken_at - runs.c.created_at, interval), interval * 12)
    first = select(runs.c.id).where(UNFINISHED).distinct(runs.c.conversation_id)
    first = first.order_by(runs.c.conversation_id, runs.c.started_at, runs.c.ordinal)
    due = select(runs.c.id).where(
        runs.c.id.in_(first), runs.c.woken_at + gap < func.now(), ~is_parked(runs.c.conversation_id)
    )
    woken = update(runs).where(runs.c.id.in_(due.with_for_update(key_share=True, skip_locked=True)))
    # Not by status: a run that continues a pause is born running.
    has_step = select(steps).where(steps.c.run_id == runs.c.id).exists()
    is_fresh = has_step & (runs.c.started_at + interval * 12 > func.now())
    rows = await conn.execute(
        woken.values(woken_at=func.now()).returning(runs.c.agent_id, runs.c.conversation_id, is_fresh)
    )
    return {load(ConversationRef, row): row[-1] for row in rows}

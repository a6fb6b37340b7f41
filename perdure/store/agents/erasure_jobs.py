"""Erasures that take many batches. Each is a row, so any worker goes on with it, and its receipt can be read later."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Any

from pydantic import Field
from sqlalchemy import delete, func, select, update
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.base import Record, now
from perdure.domain.errors import NotFound
from perdure.domain.ids import new_id
from perdure.store.agents import erasure_log
from perdure.store.agents.erasure_log import Entry, Erasable
from perdure.store.db.database import Connection, columns, load
from perdure.store.db.schema import erasure_jobs, erasures
from perdure.store.runs import outbox

RECEIPT_LIFETIME = timedelta(days=90)
_ERASED_IDS_LIFETIME = timedelta(days=30)  # They only guard against a quote that was on its way to being stored.


class JobKind(StrEnum):
    """What a job erases."""

    BEFORE = "before"
    PURGE = "purge"
    RETENTION = "retention"  # It leaves no receipt.


class Receipt(Record):
    """What has gone so far, and what will not."""

    removed: dict[str, int] = Field(default_factory=dict)
    removed_ids: dict[str, list[str]] = Field(default_factory=dict)
    kept_ids: dict[str, list[str]] = Field(default_factory=dict)
    not_reached: list[str] = Field(default_factory=list)
    waits_for: str | None = None

    def plus(self, counts: dict[str, int]) -> "Receipt":
        return self.but(removed=self.removed | {name: self.removed.get(name, 0) + n for name, n in counts.items()})


class Job(Record):
    """One erasure, and how far it has got."""

    id: str = Field(default_factory=lambda: new_id("erasure"))
    tenant_id: str
    agent_id: str
    kind: JobKind
    before: datetime | None = None
    keep_learned: bool = False
    workflow_ids: list[str] = Field(default_factory=list)  # Of a purge: those that may still have a history.
    receipt: Receipt = Receipt()
    created_at: datetime = Field(default_factory=now)
    completed_at: datetime | None = None


_JOBS = select(*columns(erasure_jobs, Job))
_UNFINISHED = erasure_jobs.c.completed_at.is_(None)


async def add(conn: Connection, job: Job) -> None:
    """An agent has at most one job for its retention."""
    await conn.execute(insert(erasure_jobs).on_conflict_do_nothing(), dict(job))
    if job.kind is not JobKind.RETENTION:
        kind = Erasable.AGENT if job.kind is JobKind.PURGE else Erasable.PAST
        asked = job.model_dump(include={"id", "before", "keep_learned", "created_at"})
        await erasure_log.add(conn, Entry(kind=kind, item_id=job.agent_id, **asked))
        await outbox.start_forgetting(conn, job.tenant_id, job.id)


async def get(conn: Connection, tenant_id: str, job_id: str) -> Job:
    if row := (await conn.execute(_JOBS.filter_by(id=job_id, tenant_id=tenant_id))).first():
        return load(Job, row)
    raise NotFound(f"Erasure {job_id} was not found.")


async def alike(conn: Connection, tenant_id: str, **fields: Any) -> Job | None:
    """The latest job with those fields, for a request that is sent again."""
    query = _JOBS.filter_by(tenant_id=tenant_id, **fields).order_by(erasure_jobs.c.created_at.desc())
    row = (await conn.execute(query.limit(1))).first()
    return load(Job, row) if row else None


async def due_retentions(conn: Connection, limit: int, but: Sequence[str]) -> list[str]:
    table = erasure_jobs.c
    due = select(table.id).where(_UNFINISHED, table.due_at <= func.now(), table.kind == JobKind.RETENTION)
    return list(await conn.scalars(due.where(table.id.not_in(but)).order_by(table.due_at).limit(limit)))


async def asked_for(conn: Connection, limit: int) -> list[str]:
    """The unfinished ones that each have a workflow. Those that have stood still the longest come first."""
    table = erasure_jobs.c
    unfinished = select(table.id).where(_UNFINISHED, table.kind != JobKind.RETENTION)
    return list(await conn.scalars(unfinished.order_by(table.due_at).limit(limit)))


async def lock(conn: Connection, job_id: str, *, skip_locked: bool = False) -> Job | None:
    """Locks a job, unless it is complete."""
    job = _JOBS.filter_by(id=job_id).where(_UNFINISHED).with_for_update(skip_locked=skip_locked)
    row = (await conn.execute(job)).first()
    return load(Job, row) if row else None


async def save(conn: Connection, job: Job, pause_seconds: float = 0) -> None:
    changes = {name: getattr(job, name) for name in ("receipt", "workflow_ids", "completed_at")}
    due_at = func.now() + timedelta(seconds=pause_seconds)
    await conn.execute(update(erasure_jobs).filter_by(id=job.id).values(**changes, due_at=due_at))


async def complete(conn: Connection, job: Job) -> None:
    if job.kind is JobKind.RETENTION:
        await conn.execute(delete(erasure_jobs).filter_by(id=job.id))
    else:
        await save(conn, job.but(completed_at=now(), receipt=job.receipt.but(waits_for=None)))


async def forget_old(conn: Connection) -> None:
    await conn.execute(delete(erasure_jobs).where(erasure_jobs.c.completed_at < func.now() - RECEIPT_LIFETIME))
    await conn.execute(delete(erasures).where(erasures.c.created_at < func.now() - _ERASED_IDS_LIFETIME))

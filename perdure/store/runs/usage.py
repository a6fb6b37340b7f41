"""What each run has used and cost. These rows hold no text, and outlive their runs and agents."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from typing import Any, Literal

from sqlalchemy import ColumnElement, Date, Double, case, cast, func, null, select, text, update
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.sql.dml import UpdateBase

from perdure.domain.base import Record
from perdure.domain.rules.checks import Ruling
from perdure.domain.runs.runs import Run, RunKind, RunStatus
from perdure.domain.runs.steps import Usage
from perdure.store.db.database import Connection
from perdure.store.db.paging import within
from perdure.store.db.schema import agents, usage
from perdure.store.db.writes import Parameters, RowWrite
from perdure.store.runs import costs

Grouping = Literal["agent", "model", "day", "template_version"]

_MOST_TOKENS = 10**12  # A provider's count is not trusted to fit a column.
_TOKENS = ("prompt_tokens", "cached_tokens", "cache_write_tokens", "completion_tokens")


@dataclass
class Totals:
    """Sums over some runs. The cost is None if any part of it is unknown."""

    runs: int = 0
    failed_runs: int = 0
    steps: int = 0
    seconds: float = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    completion_tokens: int = 0
    checks_passed: int = 0
    checks_retried: int = 0
    checks_blocked: int = 0
    checks_failed: int = 0
    cost: float | None = 0

    @classmethod
    def of_call(cls, used: Usage, cost: float | None, *, is_reply: bool) -> "Totals":
        counts = {name: min(max(getattr(used, name), 0), _MOST_TOKENS) for name in _TOKENS}
        return cls(steps=int(is_reply), cost=cost if used.total_tokens else 0, **counts)

    @classmethod
    def of_verdict(cls, verdict: Ruling) -> "Totals":
        return cls(
            checks_passed=int(verdict is Ruling.PASS),
            checks_retried=int(verdict is Ruling.RETRY),
            checks_blocked=int(verdict is Ruling.BLOCK),
            checks_failed=int(verdict is Ruling.FAILED),
        )

    @classmethod
    def of_ending(cls, run: Run) -> "Totals":
        """A turn counts as a run, unless it was cancelled in the queue."""
        failed = run.status is RunStatus.FAILED
        if run.kind is not RunKind.TURN or not run.completed_at or not (run.started_at or failed):
            return cls()
        seconds = (run.completed_at - (run.started_at or run.completed_at)).total_seconds()
        return cls(runs=1, failed_runs=int(failed), seconds=seconds)

    def __add__(self, other: "Totals") -> "Totals":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Totals(*(None if None in pair else sum(pair) for pair in pairs))  # type: ignore[arg-type]


@dataclass
class Sums(Totals):
    """A group's totals, with as much of its cost as is known, and what has no price."""

    known_cost: float = 0
    unpriced_tokens: int = 0
    unpriced_models: list[str] = field(default_factory=list)

    def include(self, part: Totals, unpriced_model: str) -> None:
        for name in _SUMMED:
            if name != "cost":
                setattr(self, name, getattr(self, name) + getattr(part, name))
        if part.cost is None:
            self.unpriced_tokens += part.prompt_tokens + part.completion_tokens
            self.unpriced_models.append(unpriced_model)
        else:
            self.known_cost += part.cost
        self.cost = None if self.unpriced_models else self.known_cost


class UsageFilter(Record):
    """Which runs to sum. A run belongs to the moment at which it was accepted."""

    since: datetime | None = None
    until: datetime | None = None
    agent_id: str | None = None
    template: str | None = None
    tag: str | None = None


_SUMMED = [*vars(Totals())]
_GROUPS: dict[Grouping | None, Sequence[ColumnElement[Any]]] = {
    None: [],
    "agent": [usage.c.agent_id],
    "model": [usage.c.model],
    "day": [cast(usage.c.created_at, Date)],
    "template_version": [usage.c.template, usage.c.template_version],
}


def _added(values: Parameters) -> UpdateBase:
    tags = select(agents.c.tags).where(agents.c.id == values["agent_id"]).scalar_subquery()
    new = insert(usage).values(**values, tags=func.coalesce(tags, text("'{}'")))
    sums = {name: usage.c[name] + new.excluded[name] for name in _SUMMED}
    return new.on_conflict_do_update(index_elements=["run_id", "model"], set_=sums)


_ADD = RowWrite(usage, _added)


async def add(conn: Connection, run: Run, payer_id: str, model: str, totals: Totals) -> None:
    """Adds to a run's use of a model. The payer of a sleep-time agent's run is the agent that it serves."""
    if totals != Totals():
        about = {name: getattr(run, name) for name in ("tenant_id", "created_at", "template", "template_version")}
        await conn.write_later(
            _ADD, run_id=run.id, model=model, agent_id=payer_id, cause_id=run.options.cause_id, **about, **vars(totals)
        )
    if totals.cost:
        holder = run.options.allowance.holder if run.options.allowance else ""
        await costs.add_for_today(conn, run.tenant_id, payer_id, holder, totals.cost)


async def report(
    conn: Connection,
    tenant_id: str,
    wanted: UsageFilter,
    group_by: Grouping | None,
    price: Callable[[str, Usage], float | None],
) -> dict[tuple[str | int | date | None, ...], Sums]:
    """Sums by group. Tokens that had no price when they were used are priced by `price`."""
    keys = [*_GROUPS[group_by], case((usage.c.cost.is_(None), usage.c.model), else_=null())]
    # Postgres sums a bigint as a slow decimal. A double is exact up to 9 * 10**15.
    summed = [func.sum(cast(usage.c[name], Double) if name in _TOKENS else usage.c[name]) for name in _SUMMED]
    query = select(*keys, *summed).where(usage.c.tenant_id == tenant_id)
    query = query.where(*within(usage.c.created_at, wanted.since, wanted.until))
    if wanted.agent_id:
        query = query.where(usage.c.agent_id == wanted.agent_id)
    if wanted.template:
        query = query.where(usage.c.template == wanted.template)
    if wanted.tag:
        query = query.where(usage.c.tags.contains([wanted.tag]))
    # So that a large fleet's groups are summed in a hash table, and only they are sorted, not every run on disk.
    await conn.execute(select(func.set_config("work_mem", "64MB", True)))
    sums = query.group_by(*keys).cte().prefix_with("MATERIALIZED")
    rows = await conn.execute(select(sums).order_by(*sums.c.values()[: len(keys)]))
    return await asyncio.to_thread(_by_group, rows.all(), price)


def _by_group(
    rows: Iterable[Sequence[Any]], price: Callable[[str, Usage], float | None]
) -> dict[tuple[Any, ...], Sums]:
    found: dict[tuple[Any, ...], Sums] = {}
    for row in rows:
        *key, unpriced = row[: -len(_SUMMED)]
        group, part = tuple(key), Totals(*row[-len(_SUMMED) :])
        for name in _TOKENS:
            setattr(part, name, int(getattr(part, name)))
        if unpriced:
            part.cost = price(unpriced, Usage(**vars(part)))
        found.setdefault(group, Sums()).include(part, unpriced)
    return found


async def forget_tags(conn: Connection, tenant_id: str, agent_ids: Sequence[str]) -> None:
    """Takes from deleted agents' rows each tag that no other agent has, since it may name a customer."""
    theirs = (usage.c.tenant_id == tenant_id, usage.c.agent_id.in_(agent_ids))
    for tag in await conn.scalars(select(func.unnest(usage.c.tags)).where(*theirs).distinct()):
        if not await conn.scalar(
            select(agents.c.id).filter_by(tenant_id=tenant_id).where(agents.c.tags.contains([tag])).limit(1)
        ):
            await conn.execute(update(usage).where(*theirs).values(tags=func.array_remove(usage.c.tags, tag)))

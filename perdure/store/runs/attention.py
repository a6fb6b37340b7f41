"""What in a tenant's fleet may need a person."""

from datetime import datetime

from sqlalchemy import func, select

from perdure.domain.base import Record, now
from perdure.domain.runs.limits import Budget
from perdure.domain.runs.stop_reasons import StopReason
from perdure.domain.runs.waits import WaitKind
from perdure.store.db import schema
from perdure.store.db.database import AnyRow, Connection
from perdure.store.db.schema import agents, daily_costs
from perdure.store.runs import runs, waits

SHOWN = 20  # Of each kind.
NEAR_LIMIT = 0.8
_WAIT = schema.waits.c
# An outage's wait lasts while its provider is asked again.
_HOLDS_UP = waits.of_kind(WaitKind.PROVIDER) | (
    waits.PENDING & waits.of_kind(WaitKind.BUDGET, WaitKind.HOLD, WaitKind.CALLBACK, WaitKind.WORKFLOW, WaitKind.WORKER)
)


class FailureGroup(Record):
    """The failed runs with one cause that have not been retried."""

    stop_reason: StopReason
    runs: int
    agents: int
    templates: list[str]


class NearLimit(Record):
    """An agent that has spent most of its day's budget."""

    agent_id: str
    budget: Budget
    spent_today: float


async def oldest_waits(conn: Connection, tenant_id: str) -> list[AnyRow]:
    """Some of each kind. A row ends with how many its kind has."""
    place = func.row_number().over(partition_by=_WAIT.kind, order_by=_WAIT.ordinal).label("place")
    total = func.count().over(partition_by=_WAIT.kind).label("total")
    ranked = select(_WAIT.id, place, total).where(_WAIT.tenant_id == tenant_id, _HOLDS_UP).subquery()
    shown = waits.WAITS.add_columns(ranked.c.total).join(ranked, ranked.c.id == _WAIT.id).where(ranked.c.place <= SHOWN)
    return list(await conn.execute(shown.order_by(_WAIT.ordinal)))


async def waits_by_version(conn: Connection, tenant_id: str, template: str) -> dict[int, list[AnyRow]]:
    """For each version, a wait of each kind that holds its runs up. A row ends with how many runs that kind has."""
    run = schema.runs.c
    groups = (
        select(run.template_version, func.min(_WAIT.id).label("id"), func.count(run.id.distinct()).label("total"))
        .join_from(schema.waits, schema.runs)
        .where(_WAIT.tenant_id == tenant_id, _HOLDS_UP, run.template == template, run.completed_at.is_(None))
        .group_by(run.template_version, _WAIT.kind)
        .subquery()
    )
    found: dict[int, list[AnyRow]] = {}
    shown = waits.WAITS.add_columns(groups.c.template_version, groups.c.total).join(groups, groups.c.id == _WAIT.id)
    for row in await conn.execute(shown):
        found.setdefault(row.template_version, []).append(row)
    return found


async def failures(conn: Connection, tenant_id: str, since: datetime) -> list[FailureGroup]:
    run = schema.runs.c
    groups = runs.without_retry(tenant_id, runs.Failures(since=since)).with_only_columns(
        run.stop_reason,
        func.count().label("runs"),
        func.count(run.agent_id.distinct()).label("agents"),
        func.array_remove(func.array_agg(run.template.distinct()), None).label("templates"),
    )
    rows = await conn.execute(groups.group_by(run.stop_reason).order_by(func.max(run.ordinal).desc()))
    return [FailureGroup(**row._mapping) for row in rows]


async def near_limits(conn: Connection, tenant_id: str) -> list[NearLimit]:
    today = select(daily_costs.c.agent_id, func.sum(daily_costs.c.cost).label("spent_today"))
    spent = today.filter_by(tenant_id=tenant_id, day=now().date()).group_by(daily_costs.c.agent_id).subquery()
    share = spent.c.spent_today / func.nullif(agents.c.budget["per_day"].as_float(), 0)
    near = select(spent, agents.c.budget).join(agents, agents.c.id == spent.c.agent_id)
    near = near.where(agents.c.tenant_id == tenant_id, share >= NEAR_LIMIT)
    return [NearLimit(**row._mapping) for row in await conn.execute(near.order_by(share.desc()).limit(SHOWN))]


async def paused_agents(conn: Connection, tenant_id: str) -> tuple[list[str], int]:
    """Those that were paused by themselves, longest ago first, and how many there are."""
    paused = select(agents.c.id, func.count().over()).where(
        agents.c.tenant_id == tenant_id, agents.c.paused_at.is_not(None)
    )
    rows = (await conn.execute(paused.order_by(agents.c.paused_at).limit(SHOWN))).all()
    return [row.id for row in rows], rows[0][1] if rows else 0

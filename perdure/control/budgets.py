"""Budgets in dollars. They are checked before each paid call, so only the calls in flight can go past one."""

from collections.abc import Iterable
from datetime import UTC, datetime, time, timedelta
from typing import Literal, NamedTuple

from sqlalchemy import select, update

from perdure import metrics
from perdure.domain.base import now
from perdure.domain.errors import Invalid
from perdure.domain.ids import digest
from perdure.domain.runs.limits import Budget
from perdure.domain.runs.reports import Webhook
from perdure.domain.runs.runs import Run
from perdure.llm.prices import Prices
from perdure.store.agents import agents, keys, templates
from perdure.store.db import schema
from perdure.store.db.database import Connection
from perdure.store.runs import costs, holds, outbox, signal_receipts
from perdure.store.runs.outbox import Delivery
from perdure.store.runs.run_lifecycle import LockedRun

WARNING_SHARE = 0.8

Owner = Literal["agent", "tenant", "talk_key"]


class Limit(NamedTuple):
    """One amount of one budget."""

    owner: Owner
    period: Literal["per_run", "per_day"]
    dollars: float
    waits: bool
    spender: dict[str, str]  # Whose day it is, within the tenant.

    async def spent(self, conn: Connection, run: Run) -> float:
        return await (
            costs.of_turn(conn, run) if self.period == "per_run" else costs.today(conn, run.tenant_id, **self.spender)
        )

    @property
    def restarts_at(self) -> datetime | None:
        return datetime.combine(now().date() + timedelta(days=1), time(), UTC) if self.period == "per_day" else None

    def in_words(self) -> str:
        return f"the {self.owner.replace('_', ' ')}'s `{self.period}` budget of ${self.dollars:g}"


def limits_of(locked: LockedRun) -> list[Limit]:
    allowance = locked.run.options.allowance
    return _limits(locked, locked.agent_budget, locked.tenant_budget, allowance.budget if allowance else None)


def _limits(locked: LockedRun, of_agent: Budget | None, of_tenant: Budget | None, of_key: Budget | None) -> list[Limit]:
    allowance, found = locked.run.options.allowance, []
    owned: list[tuple[Owner, Budget | None, dict[str, str]]] = [
        ("agent", of_agent, {"agent_id": locked.agent.memory_id}),
        ("tenant", of_tenant, {}),
        ("talk_key", of_key, {"holder": allowance.holder if allowance else ""}),
    ]
    for owner, budget, spender in owned:
        waits = bool(budget and budget.on_limit == "wait")
        if budget and budget.per_run:  # A pass that waited for its cause's budget would hold up all later ones.
            found.append(Limit(owner, "per_run", budget.per_run, waits and not locked.run.options.reflection, spender))
        if budget and budget.per_day:
            found.append(Limit(owner, "per_day", budget.per_day, waits, spender))
    return found


async def reached(locked: LockedRun) -> Limit | None:
    """A limit that the run has reached. One that fails it comes before one that has it wait."""
    conn, run = locked.conn, locked.run
    if not await _first_reached(conn, run, limits_of(locked)):
        return None
    # Read afresh, since a template's or a key's may have been raised after the run took its copy.
    await holds.keep_out_releases(conn, run.tenant_id)
    payer = await templates.as_it_will_be(
        conn, await agents.get(conn, run.tenant_id, locked.agent.memory_id, metadata=False)
    )
    current = _limits(locked, payer.budget, await of_tenant(conn, run.tenant_id), await _of_key(conn, run))
    return await _first_reached(conn, run, current)


async def _of_key(conn: Connection, run: Run) -> Budget | None:
    """Nobody will raise the limit of a key that is revoked or gone, so a run does not wait for that."""
    if not (allowance := run.options.allowance):
        return None
    key = await keys.with_id(conn, allowance.key_id)
    if key and not key.revoked_at:
        return key.budget
    budget = (key or allowance).budget
    return budget.but(on_limit="fail") if budget else None


async def _first_reached(conn: Connection, run: Run, limits: list[Limit]) -> Limit | None:
    for limit in sorted(limits, key=lambda each: each.waits):
        if await limit.spent(conn, run) >= limit.dollars:
            return limit
    return None


async def warn(conn: Connection, run: Run, limits: Iterable[Limit], webhook_url: str | None) -> None:
    """Tells the operator of each limit that is nearly spent, once for each turn or day."""
    for limit in limits:
        if (spent := await limit.spent(conn, run)) < limit.dollars * WARNING_SHARE:
            continue
        counted = (
            (run.tenant_id, limit.spender, now().date()) if limit.period == "per_day" else await _turn_id(conn, run)
        )
        receipt = f"budget-{digest(limit.owner, limit.dollars, counted)}"
        if not await signal_receipts.take(conn, receipt):
            continue
        metrics.BUDGET_WARNINGS.labels(limit.owner, limit.period).inc()
        if webhook_url:
            about = {"tenant": run.tenant_id, "agent_id": run.agent_id, "run_id": run.id}
            figures = {"owner": limit.owner, "period": limit.period, "limit": limit.dollars, "spent": spent}
            body = {"type": "budget_warning", **about, **figures}
            hook = Delivery(
                tenant_id=run.tenant_id, agent_id=run.agent_id, lane=receipt, target=Webhook(url=webhook_url), body=body
            )
            await outbox.post(conn, [hook])


async def _turn_id(conn: Connection, run: Run) -> str:
    return await conn.scalar(select(schema.runs.c.turn_id).filter_by(id=run.options.cause_id)) or run.turn_id


def no_price(handle: str) -> str:
    example = f'{{"{handle}": {{"input": 3, "output": 15}}}}'
    how = f"Give one in PERDURE_PRICES, in dollars for a million tokens, as in {example}."
    return f"A `budget` needs a price for {handle}, and none is known. {how}"


def require_prices(prices: Prices, handles: Iterable[str | None]) -> None:
    for handle in filter(None, handles):
        if not prices.knows(handle):
            raise Invalid(no_price(handle))


async def of_tenant(conn: Connection, tenant_id: str) -> Budget | None:
    stored = await conn.scalar(select(schema.tenants.c.budget).filter_by(id=tenant_id))
    return Budget(**stored) if stored else None


async def set_for_tenant(conn: Connection, tenant_id: str, budget: Budget | None, prices: Prices) -> None:
    if budget:
        handles = select(schema.agents.c.model["handle"].as_string()).where(schema.agents.c.tenant_id == tenant_id)
        require_prices(prices, await conn.scalars(handles.distinct()))
    await conn.execute(update(schema.tenants).filter_by(id=tenant_id).values(budget=budget or None))
    await holds.release_budgets(conn, tenant_id)

"""Routes that report what agents have used and cost, and that set a tenant's budget."""

import asyncio
from operator import attrgetter
from typing import Annotated, Any

from fastapi import Query, Response
from pydantic import BaseModel, Field
from pydantic_core import to_json

from perdure.api import routing
from perdure.api.dependencies import Caller
from perdure.api.shapes import Name, Period
from perdure.control import budgets
from perdure.domain.runs.limits import Budget
from perdure.store.agents import agents
from perdure.store.runs import costs, usage
from perdure.store.runs.usage import Grouping, Sums, UsageFilter

routes = routing.router("usage")


class UsageQuery(Period):
    agent_id: Name | None = Field(None, description="It may have been deleted.")
    template: Name | None = None
    tag: Name | None = Field(None, description="One that the agent had at the time.")
    group_by: Grouping | None = None


class UsageRow(BaseModel):
    group: str | None = Field(description="An agent's id, a handle, a day in UTC, or `<template>@<version>`.")
    runs: int
    failed_runs: int
    checks_passed: int
    checks_retried: int
    checks_blocked: int
    checks_failed: int
    prompt_tokens: int
    cached_tokens: int = Field(description="Part of the prompt's.")
    completion_tokens: int
    cost: float | None = Field(description="US dollars. Null if a model that was used has no known price.")
    known_cost: float = Field(description="That of the tokens which have a price.")
    unpriced_tokens: int
    unpriced_models: list[str]


@routes.get("/usage", response_model=list[UsageRow])
@routes.get("/usage/", include_in_schema=False)
async def report_usage(caller: Caller, query: Annotated[UsageQuery, Query()]) -> Response:
    """An agent's figures include its summaries and its sleep-time agent's passes."""
    async with caller.database.large_transaction(caller.tenant_id) as conn:
        payer_id = query.agent_id and await agents.memory_id(conn, caller.tenant_id, query.agent_id)
        wanted = UsageFilter(**dict(query) | {"agent_id": payer_id})
        found = await usage.report(conn, caller.tenant_id, wanted, query.group_by, caller.prices.own_cost)
    return Response(await asyncio.to_thread(_as_json, found), media_type="application/json")


class TenantBudget(BaseModel):
    budget: Budget | None
    spent_today: float


@routes.get("/budget")
async def retrieve_budget(caller: Caller) -> TenantBudget:
    async with caller.database.connection() as conn:
        return TenantBudget(
            budget=await budgets.of_tenant(conn, caller.tenant_id),
            spent_today=await costs.today(conn, caller.tenant_id),
        )


@routes.put("/budget")
async def set_budget(caller: Caller, body: Budget) -> TenantBudget:
    """For each of the tenant's runs, and for all its agents together in a day. `{}`: none."""
    async with caller.database.transaction() as conn:
        await budgets.set_for_tenant(conn, caller.tenant_id, body, caller.prices)
    return await retrieve_budget(caller)


def _as_json(found: dict[tuple[Any, ...], Sums]) -> bytes:
    names = [*UsageRow.model_fields]
    figures = attrgetter(*names[1:])
    rows = [
        dict(zip(names, ("@".join(map(str, filter(None, group))) or None, *figures(sums)), strict=True))
        for group, sums in found.items()
    ]
    return to_json(rows)  # A model for each of a fleet's agents is slow.

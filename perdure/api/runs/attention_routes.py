"""The route that says what needs a person."""

from datetime import datetime, timedelta

from pydantic import BaseModel, Field

from perdure.api import routing
from perdure.api.dependencies import Caller
from perdure.api.runs.standing import shown_wait
from perdure.domain.base import now
from perdure.domain.runs.waits import WaitKind
from perdure.store.runs import attention
from perdure.store.runs.attention import FailureGroup, NearLimit

routes = routing.router("runs")
FAILURES_WITHIN = timedelta(days=7)


class WaitingRun(BaseModel):
    run_id: str
    agent_id: str
    conversation_id: str
    description: str
    since: datetime


class WaitGroup(BaseModel):
    kind: WaitKind
    count: int
    oldest: list[WaitingRun]


class Attention(BaseModel):
    waiting: list[WaitGroup]
    failed_since: datetime
    failures: list[FailureGroup]
    near_limits: list[NearLimit] = Field(description="Agents that have spent 80% of today's budget.")
    paused_agent_ids: list[str]
    paused_agents: int


@routes.get("/attention")
async def retrieve_attention(caller: Caller) -> Attention:
    """Runs that are held up, failures by cause, budgets near their limit and paused agents, with 20 of each at most."""
    since = now() - FAILURES_WITHIN
    async with caller.database.connection() as conn:
        held = await attention.oldest_waits(conn, caller.tenant_id)
        failures = await attention.failures(conn, caller.tenant_id, since)
        near_limits = await attention.near_limits(conn, caller.tenant_id)
        paused_ids, paused = await attention.paused_agents(conn, caller.tenant_id)
    groups: dict[str, WaitGroup] = {}
    for row in held:
        group = groups.setdefault(row.kind, WaitGroup(kind=row.kind, count=row.total, oldest=[]))
        group.oldest.append(WaitingRun.model_validate({**row._mapping, **dict(shown_wait(row))}))
    return Attention(
        waiting=[*groups.values()],
        failed_since=since,
        failures=failures,
        near_limits=near_limits,
        paused_agent_ids=paused_ids,
        paused_agents=paused,
    )

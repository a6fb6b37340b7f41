"""Pausing agents and templates, and letting go of the runs that a pause or a budget holds.

A pause is one write. Each run finds it when it next locks itself, and parks.
"""

from collections.abc import Sequence

from sqlalchemy import delete, func, select, update

from perdure.domain.agents import Agent
from perdure.domain.base import now
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.runs import Run
from perdure.domain.runs.waits import Hold, Question, WaitKind
from perdure.store.db import schema
from perdure.store.db.database import Connection, load
from perdure.store.db.paging import Condition
from perdure.store.db.schema import agents, templates
from perdure.store.runs import outbox, waits

IS_HOLD = waits.of_kind(WaitKind.HOLD, WaitKind.BUDGET)

_served = agents.alias("served")
_BY_SERVED = select(_served.c.id).where(_served.c.id == agents.c.serves_id, _served.c.paused_at.is_not(None))
_BY_TEMPLATE = select(templates.c.name).where(
    templates.c.tenant_id == agents.c.tenant_id,
    templates.c.name == agents.c.template,
    templates.c.paused_at.is_not(None),
)
IS_PAUSED = agents.c.paused_at.is_not(None) | _BY_SERVED.exists() | _BY_TEMPLATE.exists()


async def paused_ids(conn: Connection, agent_ids: Sequence[str]) -> set[str]:
    return set(await conn.scalars(select(agents.c.id).where(agents.c.id.in_(agent_ids), IS_PAUSED)))


async def pause_agent(conn: Connection, agent: Agent, *, paused: bool) -> None:
    """Pauses or resumes an agent, with its sleep-time agent. A pause of its template holds all the same."""
    since = func.coalesce(agents.c.paused_at, now()) if paused else None
    await conn.execute(update(agents).filter_by(id=agent.id).values(paused_at=since))
    if not paused:
        await release_agent(conn, agent)


async def pause_template(conn: Connection, tenant_id: str, name: str, *, paused: bool) -> None:
    since = func.coalesce(templates.c.paused_at, now()) if paused else None
    await conn.execute(update(templates).filter_by(tenant_id=tenant_id, name=name).values(paused_at=since))
    if not paused:
        await _release(conn, tenant_id, agents.c.template == name)


async def paused_templates(conn: Connection, tenant_id: str) -> set[str]:
    paused = select(templates.c.name).where(templates.c.tenant_id == tenant_id, templates.c.paused_at.is_not(None))
    return set(await conn.scalars(paused))


async def keep_out_releases(conn: Connection, tenant_id: str) -> None:
    """Comes before the last look at why a run is to be held, so that no release falls between that and the hold."""
    await conn.execute(select(func.pg_advisory_xact_lock_shared(func.hashtext(f"holds of {tenant_id}"))))


async def hold_if_paused(conn: Connection, run: Run) -> bool:
    await keep_out_releases(conn, run.tenant_id)
    if not await paused_ids(conn, [run.agent_id]):
        return False
    await waits.put(conn, Hold.of(run, WaitKind.HOLD, "its agent, which is paused"))
    return True


async def _release(conn: Connection, tenant_id: str, *whose: Condition) -> None:
    """Has the held runs of some agents look again. It must be the last that its transaction locks."""
    await conn.execute(select(func.pg_advisory_xact_lock(func.hashtext(f"holds of {tenant_id}"))))
    table = schema.waits.c
    held = delete(schema.waits).where(IS_HOLD, table.tenant_id == tenant_id, table.agent_id == agents.c.id, *whose)
    rows = await conn.execute(held.returning(table.agent_id, table.conversation_id))
    await outbox.wake(conn, tenant_id, [load(ConversationRef, row) for row in rows])


async def release_agent(conn: Connection, agent: Agent) -> None:
    await _release(conn, agent.tenant_id, agents.c.id.in_(agent.with_helper))


async def release_budgets(conn: Connection, tenant_id: str, template: str | None = None) -> None:
    of_template = [agents.c.template == template] if template else []
    await _release(conn, tenant_id, waits.of_kind(WaitKind.BUDGET), *of_template)


async def is_held(conn: Connection, conversation_id: str) -> bool:
    """Whether its run is held, or waits for a task that is."""
    if await waits.find(conn, Hold, IS_HOLD, conversation_id=conversation_id):
        return True
    for task in await waits.find(conn, Question, waits.PENDING, kind=WaitKind.TASK, conversation_id=conversation_id):
        if await is_held(conn, task.key):
            return True
    return False

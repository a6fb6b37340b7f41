"""A schedule is a row. Its conversation's workflow sleeps until it is due, and firing it is one transaction."""

from datetime import timedelta

from sqlalchemy import func, insert, select, update

from perdure.domain.agents import Agent
from perdure.domain.base import now
from perdure.domain.errors import Invalid, NotFound
from perdure.domain.ids import new_id
from perdure.domain.paging import Page
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.reports import Webhook
from perdure.domain.runs.runs import Run, RunStatus
from perdure.domain.runs.schedules import Schedule, next_match
from perdure.store.db.database import Connection, columns, load
from perdure.store.db.paging import delete_rows, fetch_page
from perdure.store.db.schema import agents, schedules
from perdure.store.runs import conversations, runs

MAX_SCHEDULES = 1_000
MAX_WAKEUPS = 20

_SCHEDULES = select(*columns(schedules, Schedule))


async def add(conn: Connection, schedule: Schedule) -> None:
    limit, kind = (MAX_WAKEUPS, "wake-ups") if schedule.by_agent else (MAX_SCHEDULES, "schedules")
    alike = (
        select(func.count()).select_from(schedules).filter_by(agent_id=schedule.agent_id, by_agent=schedule.by_agent)
    )
    if (await conn.execute(alike)).scalar_one() >= limit:
        raise Invalid(f"The agent already has {limit} {kind}, which is the limit.")
    await conn.execute(insert(schedules), dict(schedule))


async def get(conn: Connection, agent_id: str, schedule_id: str) -> Schedule:
    if row := (await conn.execute(_SCHEDULES.filter_by(id=schedule_id, agent_id=agent_id))).first():
        return load(Schedule, row)
    raise NotFound(f"Schedule {schedule_id} was not found. One that is not recurring is removed when it fires.")


async def page_of(conn: Connection, agent_id: str, page: Page) -> list[Schedule]:
    rows = await fetch_page(conn, _SCHEDULES.filter_by(agent_id=agent_id), schedules, page)
    return [load(Schedule, row) for row in rows]


async def remove(conn: Connection, schedule: Schedule) -> None:
    await delete_rows(conn, schedules, schedules.c.id == schedule.id)


async def follow_timezone(conn: Connection, agent: Agent) -> None:
    """Leaves alone those that are due already, so that they still fire."""
    recurring = select(schedules.c.id, schedules.c.cron).filter_by(agent_id=agent.id)
    for schedule_id, cron in await conn.execute(
        recurring.where(schedules.c.cron.is_not(None), schedules.c.due_at > now())
    ):
        due_at = next_match(cron, agent.timezone, now())
        await conn.execute(update(schedules).filter_by(id=schedule_id).values(due_at=due_at))


async def fire_due(conn: Connection, conversation_id: str) -> None:
    """Queues a run for each schedule that is due.

    However many times a schedule fell due since it last fired, it fires once.
    """
    await conversations.get(conn, conversation_id, lock=True)
    due = _SCHEDULES.add_columns(agents.c.timezone).join(agents).order_by(schedules.c.due_at, schedules.c.ordinal)
    due = due.where(schedules.c.conversation_id == conversation_id, schedules.c.due_at <= now())
    for row in await conn.execute(due.with_for_update(of=schedules)):
        schedule = load(Schedule, row)
        run_id = schedule.last_run_id
        # Firings must not pile up behind a pause or an outage.
        if not (run_id and (await runs.get(conn, schedule.tenant_id, run_id)).status is RunStatus.CREATED):
            run_id = (await _send(conn, schedule)).id
        if schedule.cron:
            due_at = next_match(schedule.cron, row.timezone, now())
            await conn.execute(update(schedules).filter_by(id=schedule.id).values(due_at=due_at, last_run_id=run_id))
        else:
            await remove(conn, schedule)


async def _send(conn: Connection, schedule: Schedule) -> Run:
    run = Run(
        **schedule.model_dump(include={"tenant_id", "agent_id", "conversation_id", "options"}),
        listeners=[Webhook(url=schedule.callback_url)] if schedule.callback_url else [],
    )
    return await runs.accept(conn, run, [m.but(id=new_id("message"), created_at=now()) for m in schedule.messages])


async def overdue_conversations(conn: Connection, by: timedelta) -> list[ConversationRef]:
    late = select(schedules.c.agent_id, schedules.c.conversation_id).where(schedules.c.due_at < now() - by)
    return [load(ConversationRef, row) for row in await conn.execute(late.distinct())]

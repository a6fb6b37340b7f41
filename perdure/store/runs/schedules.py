"""A schedule is a wait for a time, which blocks nothing. Firing it is one transaction."""

from sqlalchemy import func, select

from perdure.domain.agents import Agent
from perdure.domain.base import now
from perdure.domain.errors import Invalid, NotFound
from perdure.domain.ids import new_id
from perdure.domain.paging import Page
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.reports import Webhook
from perdure.domain.runs.runs import RunStatus
from perdure.domain.runs.schedules import Schedule, next_match
from perdure.domain.runs.submissions import Submission
from perdure.domain.runs.waits import Blocks, WaitKind
from perdure.store.db import schema
from perdure.store.db.database import Connection
from perdure.store.db.paging import delete_rows, fetch_page
from perdure.store.runs import inbox, waits

MAX_SCHEDULES = 1_000
MAX_WAKEUPS = 20

_ROW = schema.waits.c
_WAKE_UP, _CALLERS = "wake-up", "schedule"  # A wait's key says who set it.
IS_SCHEDULE = waits.of_kind(WaitKind.TIMER)
IS_WAKE_UP = IS_SCHEDULE & (_ROW.key == _WAKE_UP)


async def add(conn: Connection, schedule: Schedule) -> None:
    key, limit = (_WAKE_UP, MAX_WAKEUPS) if schedule.by_agent else (_CALLERS, MAX_SCHEDULES)
    alike = select(func.count()).where(IS_SCHEDULE, _ROW.agent_id == schedule.agent_id, _ROW.key == key)
    if (await conn.execute(alike)).scalar_one() >= limit:
        raise Invalid(f"The agent already has {limit} {key}s, which is the limit.")
    await waits.add(conn, [schedule], kind=WaitKind.TIMER, key=key, blocks=Blocks.NOTHING)


async def get(conn: Connection, agent_id: str, schedule_id: str) -> Schedule:
    for schedule in await waits.find(conn, Schedule, IS_SCHEDULE, id=schedule_id, agent_id=agent_id):
        return schedule
    raise NotFound(f"Schedule {schedule_id} was not found. One that is not recurring is removed when it fires.")


async def page_of(conn: Connection, agent_id: str, page: Page) -> list[Schedule]:
    rows = await fetch_page(conn, waits.WAITS.filter_by(agent_id=agent_id).where(IS_SCHEDULE), schema.waits, page)
    return [waits.load_wait(Schedule, row) for row in rows]


async def remove(conn: Connection, schedule: Schedule) -> None:
    await delete_rows(conn, schema.waits, _ROW.id == schedule.id)


async def follow_timezone(conn: Connection, agent: Agent) -> None:
    """Leaves alone those that are due already, so that they still fire."""
    for schedule in await waits.find(conn, Schedule, IS_SCHEDULE, _ROW.due_at > now(), agent_id=agent.id):
        if schedule.cron:
            await waits.save(conn, schedule.but(due_at=next_match(schedule.cron, agent.timezone, now())))


async def fire(conn: Connection, schedule: Schedule) -> None:
    """Queues a schedule's run, once, however many times it has fallen due since it last fired."""
    run_id = schedule.last_run_id
    last_status = await conn.scalar(select(schema.runs.c.status).filter_by(id=run_id))
    if last_status != RunStatus.CREATED:  # Firings must not pile up behind a pause or an outage.
        run_id = (await inbox.submit(conn, _submission(schedule), wake=False)).id
    if schedule.cron:
        zone = (await conn.execute(select(schema.agents.c.timezone).filter_by(id=schedule.agent_id))).scalar_one()
        await waits.save(conn, schedule.but(due_at=next_match(schedule.cron, zone, now()), last_run_id=run_id))
    else:
        await remove(conn, schedule)


def _submission(schedule: Schedule) -> Submission:
    return Submission(
        tenant_id=schedule.tenant_id,
        to=ConversationRef(agent_id=schedule.agent_id, conversation_id=schedule.conversation_id),
        said=[message.but(id=new_id("message"), created_at=now()) for message in schedule.messages],
        options=schedule.options,
        listeners=[Webhook(url=schedule.callback_url)] if schedule.callback_url else [],
    )

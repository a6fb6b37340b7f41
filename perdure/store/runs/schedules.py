"""A schedule is a wait for a time, which blocks nothing."""

from sqlalchemy import func, select

from perdure.domain.agents import Agent
from perdure.domain.base import now
from perdure.domain.errors import Invalid, NotFound
from perdure.domain.paging import Page
from perdure.domain.runs.schedules import Schedule, next_match
from perdure.domain.runs.waits import Blocks, WaitKind
from perdure.store.db import schema
from perdure.store.db.database import Connection
from perdure.store.db.paging import delete_rows, fetch_page
from perdure.store.runs import waits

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

"""A journal of what was refused where no caller was there to be told: signals, and agents' own writes."""

from datetime import datetime, timedelta

from pydantic import Field
from sqlalchemy import delete, func, insert, literal, select

from perdure.domain.base import Record, now
from perdure.domain.ids import new_id
from perdure.domain.paging import Page
from perdure.store.db.database import Connection, columns, load
from perdure.store.db.paging import fetch_page
from perdure.store.db.schema import agents, refusals

LIFETIME = timedelta(days=90)
QUOTED_CHARS = 10_000


class Refused(Record):
    """An entry in an agent's journal of what was not honoured."""

    id: str = Field(default_factory=lambda: new_id("refusal"))
    agent_id: str
    what: str  # Such as `signal message` or `tool memory_insert`.
    reason: str
    content: str = ""
    step_id: str | None = None
    created_at: datetime = Field(default_factory=now)


async def record(conn: Connection, refused: Refused) -> None:
    """Does nothing if the agent is gone."""
    values = dict(refused.but(reason=refused.reason[:QUOTED_CHARS], content=refused.content[:QUOTED_CHARS]))
    row = select(*(literal(value, refusals.c[name].type) for name, value in values.items()))
    of_live_agent = row.where(agents.c.id == refused.agent_id).with_for_update(read=True, key_share=True)
    await conn.execute(insert(refusals).from_select(list(values), of_live_agent))


async def page_of(conn: Connection, agent_id: str, page: Page) -> list[Refused]:
    query = select(*columns(refusals, Refused)).filter_by(agent_id=agent_id)
    return [load(Refused, row) for row in await fetch_page(conn, query, refusals, page)]


async def forget_old(conn: Connection) -> None:
    await conn.execute(delete(refusals).where(refusals.c.created_at < func.now() - LIFETIME))

"""How many tokens an agent has used today, in UTC. Counted only while it has a limit."""

from sqlalchemy import case, select
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.base import now
from perdure.store.database import Connection
from perdure.store.schema import spending


async def today(conn: Connection, agent_id: str) -> int:
    return await conn.scalar(select(spending.c.tokens).filter_by(agent_id=agent_id, day=now().date())) or 0


async def add(conn: Connection, agent_id: str, tokens: int) -> None:
    row = insert(spending).values(agent_id=agent_id, day=now().date(), tokens=tokens)
    so_far = case((spending.c.day == row.excluded.day, spending.c.tokens), else_=0)
    await conn.execute(
        row.on_conflict_do_update(
            index_elements=["agent_id"], set_={"day": row.excluded.day, "tokens": so_far + tokens}
        )
    )

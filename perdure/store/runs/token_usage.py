"""How many tokens an agent, or the holder of a talk key, has used today, in UTC. Counted only under a limit."""

from typing import NamedTuple

from sqlalchemy import Column, case, select
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.base import now
from perdure.domain.runs.requesters import Allowance
from perdure.store.db.database import Connection
from perdure.store.db.schema import spending, talk_spending


class DailyLimit(NamedTuple):
    """A limit, and the row that counts towards it."""

    spender: str  # As a refusal names them.
    column: Column[str]
    key: str
    tokens: int

    @classmethod
    def of_agent(cls, agent_id: str, tokens: int) -> "DailyLimit":
        return cls("The agent", spending.c.agent_id, agent_id, tokens)

    @classmethod
    def of_talk_key(cls, allowance: Allowance) -> "DailyLimit":
        return cls("The talk key's holder", talk_spending.c.holder, allowance.holder, allowance.tokens_per_day)


async def exhausted(conn: Connection, limit: DailyLimit) -> str | None:
    """Says so if the limit has been reached."""
    table = limit.column.table
    spent = await conn.scalar(select(table.c.tokens).where(limit.column == limit.key, table.c.day == now().date())) or 0
    if spent < limit.tokens:
        return None
    used = f"{limit.spender} has used {spent} tokens today, and its limit is {limit.tokens}."
    return f"{used} The count restarts at 00:00 UTC."


async def add(conn: Connection, limit: DailyLimit, tokens: int) -> None:
    table = limit.column.table
    row = insert(table).values({limit.column.name: limit.key, "day": now().date(), "tokens": tokens})
    so_far = case((table.c.day == row.excluded.day, table.c.tokens), else_=0)
    await conn.execute(
        row.on_conflict_do_update(
            index_elements=[limit.column], set_={"day": row.excluded.day, "tokens": so_far + tokens}
        )
    )

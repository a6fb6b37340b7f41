"""What blocks, skills and archives have in common: several agents can have one."""

from typing import ClassVar

from sqlalchemy import Column, Table, select

from perdure.domain.agents import Agent
from perdure.memory.owned.base import Owned, Purge
from perdure.store.agents import leftovers
from perdure.store.agents.leftovers import Leftover
from perdure.store.db.database import Connection
from perdure.store.db.paging import Condition, delete_rows


class Shared(Owned):
    """A delete takes those that were made for the agent. A purge also takes those that only it used."""

    table: ClassVar[Table]
    link: ClassVar[Column[str]]  # Of the table that attaches them to agents.
    leftover: ClassVar[Leftover]
    name: ClassVar[str]  # On a purge's receipt.

    async def remove(self, conn: Connection, *which: Condition) -> None:
        await delete_rows(conn, self.table, *which)

    def made_for(self, agent: Agent) -> Condition:
        return self.table.c.created_with == agent.id

    async def delete(self, conn: Connection, agent: Agent) -> None:
        table, user_id = self.table.c, self.link.table.c.agent_id
        used = select(self.link).where(user_id.in_(agent.with_helper))
        made = select(table.id).where(table.created_with.in_(agent.with_helper))
        await leftovers.note(conn, agent.tenant_id, agent.id, self.leftover, await conn.scalars(used.union(made)))
        by_others = select(self.link).where(self.link == table.id, user_id.not_in(agent.with_helper))
        await self.remove(conn, self.made_for(agent), ~by_others.exists())

    async def purge(self, conn: Connection, purge: Purge) -> None:
        table, ids = self.table.c, purge.left[self.leftover]
        is_used = select(self.link).where(self.link == table.id).exists()
        # Locked, so that nobody attaches one before it is deleted.
        await conn.execute(select(table.id).where(table.id.in_(ids), ~is_used).with_for_update())
        kept = set(await conn.scalars(select(table.id).where(table.id.in_(ids), is_used)))
        kept |= ids & purge.named_by_templates
        await self.remove(conn, table.id.in_(ids - kept), table.tenant_id == purge.tenant_id)
        purge.removed_ids[self.name] = sorted(ids - kept)
        purge.kept_ids[f"shared_{self.name}"] = sorted(kept)

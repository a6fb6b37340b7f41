"""What an agent waits for."""

from collections.abc import Iterator
from types import MappingProxyType

from sqlalchemy import select

from perdure.domain.agents import Agent
from perdure.domain.base import Json
from perdure.domain.memory.bundles import AgentCopy, Bundle
from perdure.domain.paging import EVERYTHING
from perdure.domain.runs.schedules import Schedule
from perdure.memory.erasure.batch import Batch, Counts, Cutoffs
from perdure.memory.owned.base import Moment, Owned, each_agent
from perdure.memory.owned.ids import NewIds
from perdure.store.db import schema
from perdure.store.db.database import Connection
from perdure.store.db.paging import delete_rows
from perdure.store.runs import schedules
from perdure.store.runs.schedules import IS_SCHEDULE, IS_WAKE_UP

_WAITS = schema.waits.c


async def _erase_wake_ups(batch: Batch) -> Counts | None:
    """The notes that the agent has left for itself."""
    if not batch.cutoffs.learned:
        return None
    old = (_WAITS.agent_id == batch.agent.id, _WAITS.created_at < batch.cutoffs.learned)
    count = await delete_rows(batch.conn, schema.waits, IS_WAKE_UP, *old)
    return {"wake_ups": count} if count else None


class Waits(Owned):
    """Only schedules are copied, and not to a fork. The other waits are their runs', and go with those."""

    tables = (schema.waits,)
    erasers = MappingProxyType({"wake_ups": _erase_wake_ups})

    async def pack(self, conn: Connection, agent: Agent) -> Json:
        found = await schedules.page_of(conn, agent.id, EVERYTHING)
        # Who asked is a key or a person of this server, and means nothing on another.
        return {"schedules": [each.but(options=each.options.but(askers=[])) for each in found]}

    async def unpack(self, conn: Connection, agent: Agent, copy: AgentCopy) -> None:
        for schedule in copy.schedules:
            await schedules.add(conn, schedule.but(tenant_id=agent.tenant_id, agent_id=agent.id, last_run_id=None))

    def ids(self, bundle: Bundle) -> Iterator[tuple[str, str]]:
        return (("schedule", schedule.id) for copy in bundle.agents for schedule in copy.schedules)

    def renumbered(self, bundle: Bundle, new: NewIds) -> Bundle:
        def renumber(schedule: Schedule) -> Schedule:
            return schedule.but(id=new(schedule.id, "schedule"), conversation_id=new(schedule.conversation_id, "conv"))

        return each_agent(bundle, lambda copy: {"schedules": [*map(renumber, copy.schedules)]})

    async def at_step(self, conn: Connection, fork: Bundle, moment: Moment) -> Bundle:
        return each_agent(fork, lambda _: {"schedules": []})

    async def kept(self, conn: Connection, agent: Agent, cutoffs: Cutoffs) -> dict[str, list[str]]:
        """The agent's own wake-up notes count as learned."""
        old = select(_WAITS.id).where(IS_SCHEDULE, _WAITS.agent_id == agent.id, _WAITS.created_at < cutoffs.messages)
        return {"schedules": list(await conn.scalars(old.where(~IS_WAKE_UP) if cutoffs.learned else old))}

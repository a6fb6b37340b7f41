"""Every kind of thing that an agent owns. A test fails if a table with an `agent_id` belongs to none."""

from sqlalchemy import func, update

from perdure.domain.base import now
from perdure.memory.owned.archives import Archives
from perdure.memory.owned.base import Owned, Purge
from perdure.memory.owned.blocks import Blocks
from perdure.memory.owned.conversations import Conversations
from perdure.memory.owned.facts import Facts
from perdure.memory.owned.runs import Runs
from perdure.memory.owned.skills import Skills
from perdure.memory.owned.tools import Tools
from perdure.memory.owned.waits import Waits
from perdure.store.db import schema
from perdure.store.db.database import Connection


class Records(Owned):
    """Its keys, and the records of its erasure."""

    outliving_tables = (schema.api_keys, schema.erasure_jobs, schema.leftovers)

    async def purge(self, conn: Connection, purge: Purge) -> None:
        keys = schema.api_keys.c
        theirs = update(schema.api_keys).where(keys.agent_id.in_(purge.agent_ids))
        await conn.execute(theirs.values(revoked_at=func.coalesce(keys.revoked_at, now()), name=None, requester=None))


# Conversations are stored first and deleted last, since others refer to them. The summaries of runs are erased after
# all that can taint one, so that each is written again only once.
OWNED: tuple[Owned, ...] = (
    Conversations(),
    Archives(),
    Facts(),
    Runs(),
    Blocks(),
    Tools(),
    Skills(),
    Waits(),
    Records(),
)

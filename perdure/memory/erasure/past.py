"""Erases what an agent has from before a time, in batches: for its retention, or on request."""

from datetime import datetime

from sqlalchemy import select

from perdure.domain.agents import Agent
from perdure.memory.erasure import late_turns
from perdure.memory.erasure.batch import Batch, Counts, Cutoffs
from perdure.memory.erasure.cascade import Erasure
from perdure.memory.erasure.old_messages import old_messages
from perdure.memory.owned.blocks import old_revisions
from perdure.memory.owned.registry import OWNED
from perdure.store.db import schema
from perdure.store.db.database import Connection
from perdure.store.db.paging import Condition
from perdure.store.db.schema import UNFINISHED, block_revisions, runs
from perdure.store.runs import forks, waits

ERASERS = {name: eraser for owned in OWNED for name, eraser in owned.erasers.items()}
_MESSAGES, _WAITS = schema.messages.c, schema.waits.c


async def has_any(conn: Connection, agent: Agent, cutoffs: Cutoffs) -> bool:
    """Whether a retention has anything to erase. It takes no lock."""
    ids = agent.with_helper
    found: list[Condition] = []
    if cutoffs.messages:
        found.append(select(_MESSAGES.id).where(*old_messages(ids, cutoffs.messages)).exists())
    if cutoffs.block_revisions:
        found.append(select(block_revisions.c.version).where(*old_revisions(ids, cutoffs)).exists())
    if cutoffs.runs:
        # Each agent's first, which an index gives without reading the rest.
        first = select(runs.c.created_at).order_by(runs.c.ordinal).limit(1)
        found += [first.filter_by(agent_id=each).scalar_subquery() < cutoffs.runs for each in ids]
    return any((await conn.execute(select(*found))).one())


async def held_conversations(conn: Connection, agent: Agent, before: datetime) -> set[str]:
    """Those with a turn from before that time which has not ended: it runs, is queued, or waits for an approval."""
    own = select(schema.conversations.c.id).where(schema.conversations.c.agent_id.in_(agent.with_helper))
    unfinished = select(runs.c.turn_id).where(runs.c.conversation_id.in_(own), UNFINISHED)
    asking = select(_WAITS.run_id).where(_WAITS.conversation_id.in_(own), waits.IS_APPROVAL, waits.PENDING)
    open_turns = unfinished.union(select(runs.c.turn_id).where(runs.c.id.in_(asking)))
    old = select(runs.c.conversation_id).where(runs.c.created_at < before).distinct()
    return set(await conn.scalars(old.where(runs.c.id.in_(open_turns))))


async def erase_batch(conn: Connection, agent: Agent, cutoffs: Cutoffs, *, is_first: bool) -> Counts | None:
    """Erases a little, and says how much. None if all that can go has gone."""
    erasure = await Erasure.begin(conn, [agent.id])
    latest = max(filter(None, [cutoffs.messages, cutoffs.runs]), default=None)
    held = await held_conversations(conn, agent, latest) if latest else set()
    if latest and not cutoffs.is_retention:
        if held:
            return {}
        if is_first:
            await late_turns.date_back(erasure, agent, latest, with_learned=cutoffs.learned is not None)
    batch = Batch(conn, agent, cutoffs, erasure, [each for each in erasure.locked if each not in held])
    for eraser in ERASERS.values():
        if (counts := await eraser(batch)) is not None:
            return counts
    return None


async def kept_ids(conn: Connection, agent: Agent, cutoffs: Cutoffs) -> dict[str, list[str]]:
    """What may still hold some of the past once it is erased."""
    kept: dict[str, list[str]] = {}
    for owned in OWNED:
        kept |= await owned.kept(conn, agent, cutoffs)
    return kept | {"forks": await forks.descendants(conn, agent)}

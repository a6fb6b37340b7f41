"""An agent's blocks, with their revisions."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from types import MappingProxyType

from sqlalchemy import delete, insert, select, tuple_

from perdure.domain.agents import Agent
from perdure.domain.base import Json
from perdure.domain.errors import NotFound
from perdure.domain.memory.blocks import Revision
from perdure.domain.memory.bundles import AgentCopy, BlockCopy, Bundle
from perdure.domain.models.prompts import Snapshot
from perdure.domain.runs.steps import Step
from perdure.memory import blocks
from perdure.memory.context import memory_versions
from perdure.memory.erasure.batch import BATCH, Batch, Counts, Cutoffs
from perdure.memory.owned.base import Moment, each_agent, owner_of
from perdure.memory.owned.ids import NewIds
from perdure.memory.owned.shared import Shared
from perdure.memory.owned.spool import Spool, batches
from perdure.store.agents.leftovers import Leftover
from perdure.store.db import schema
from perdure.store.db.database import Connection, columns
from perdure.store.db.paging import Condition
from perdure.store.db.schema import block_revisions


def old_revisions(agent_ids: list[str], cutoffs: Cutoffs) -> list[Condition]:
    """Never a block's latest. A retention counts from when each was replaced, so that an edit can still be undone."""
    later = block_revisions.alias()
    replaced = select(later).where(
        later.c.block_id == block_revisions.c.block_id, later.c.version == block_revisions.c.version + 1
    )
    if cutoffs.is_retention:
        replaced = replaced.where(later.c.created_at < cutoffs.block_revisions)
    own = block_revisions.c.block_id.in_(blocks.unshared_ids(agent_ids))
    return [own, block_revisions.c.created_at < cutoffs.block_revisions, replaced.exists()]


async def _erase_revisions(batch: Batch) -> Counts | None:
    if not batch.cutoffs.block_revisions:
        return None
    key = (block_revisions.c.block_id, block_revisions.c.version)
    old = select(*key).where(*old_revisions(batch.agent.with_helper, batch.cutoffs)).order_by(*key).limit(BATCH)
    if not (found := [(block_id, version) for block_id, version in await batch.conn.execute(old)]):
        return None
    await batch.conn.execute(delete(block_revisions).where(tuple_(*key).in_(found)))
    if not batch.cutoffs.is_retention:  # There, the prompts that show them have days of their own.
        await batch.erasure.scrub_blocks(dict(found))
        await batch.spread([])
    return {"block_revisions": len(found)}


class Blocks(Shared):
    """An import shares one whose id the tenant already has."""

    tables = (schema.agent_blocks, schema.kept_restrictions)
    table, link = schema.blocks, schema.agent_blocks.c.block_id
    leftover, name = Leftover.BLOCK, "blocks"
    erasers = MappingProxyType({"block_revisions": _erase_revisions})

    async def pack(self, conn: Connection, agent: Agent) -> Json:
        stamps = await memory_versions.of_agent(conn, agent)
        return {"blocks": {stamp.id: stamp.restricted for stamp in stamps if stamp.id.startswith("block-")}}

    async def pack_shared(self, conn: Connection, copies: list[AgentCopy], *, with_files: bool) -> Json:
        held = []
        for block_id in dict.fromkeys(each for copy in copies for each in copy.blocks):
            block = await blocks.get(conn, copies[0].agent.tenant_id, block_id)
            held.append(BlockCopy(block=block, revisions=await _revisions(conn, block_id)))
        return {"blocks": held}

    async def unpack_shared(self, conn: Connection, tenant_id: str, bundle: Bundle, notes: list[str]) -> None:
        for copy in bundle.blocks:
            await _unpack(conn, tenant_id, copy, owner_of(bundle, copy.block.id))

    async def unpack(self, conn: Connection, agent: Agent, copy: AgentCopy) -> None:
        for block_id, restricted in copy.blocks.items():
            await blocks.attach(conn, agent.id, await blocks.get(conn, agent.tenant_id, block_id), restricted)

    def ids(self, bundle: Bundle) -> Iterator[tuple[str, str]]:
        return (("block", each.block.id) for each in bundle.blocks)

    def renumbered(self, bundle: Bundle, new: NewIds) -> Bundle:
        copies = [each.but(block=each.block.but(id=new(each.block.id, "block"))) for each in bundle.blocks]
        linked = each_agent(bundle, lambda copy: {"blocks": {new(b, "block"): lock for b, lock in copy.blocks.items()}})
        return linked.but(blocks=copies)

    async def at_step(self, conn: Connection, fork: Bundle, moment: Moment) -> Bundle:
        then = await _blocks_at(conn, moment.step, moment.snapshot)
        attached = {each.block.id: fork.agents[0].blocks.get(each.block.id, False) for each in then}
        return each_agent(fork, lambda _: {"blocks": attached}).but(blocks=then)

    async def kept(self, conn: Connection, agent: Agent, cutoffs: Cutoffs) -> dict[str, list[str]]:
        return {
            "blocks": [block.id for block in await blocks.of_agent(conn, agent.id)],
            "shared_blocks_with_their_revisions": await blocks.shared_ids(conn, agent.id),
        }

    def made_for(self, agent: Agent) -> Condition:
        """One that was detached stays, since it may have been put by for another agent."""
        return super().made_for(agent) & self.table.c.id.in_(select(self.link).filter_by(agent_id=agent.id))


async def _revisions(conn: Connection, block_id: str, until: datetime | None = None) -> Spool[Revision]:
    table = schema.block_revisions
    query = select(*columns(table, Revision)).filter_by(block_id=block_id).order_by(table.c.version)
    return await Spool.of_rows(conn, Revision, query.where(table.c.created_at <= until) if until else query)


async def _unpack(conn: Connection, tenant_id: str, copy: BlockCopy, owner: str | None) -> None:
    with suppress(NotFound):
        await blocks.get(conn, tenant_id, copy.block.id)
        return
    is_current = bool(copy.revisions) and copy.revisions[-1].value == copy.block.value
    version = len(copy.revisions) + (not is_current)
    await blocks.create(conn, tenant_id, copy.block.but(version=version), owner)
    if is_current:  # With its own author and time.
        await conn.execute(delete(schema.block_revisions).filter_by(block_id=copy.block.id))
    numbered = (r.but(block_id=copy.block.id, version=n, step_id=None) for n, r in enumerate(copy.revisions, 1))
    for batch in batches(numbered):
        await conn.execute(insert(schema.block_revisions), [*map(dict, batch)])


async def _blocks_at(conn: Connection, step: Step, snapshot: Snapshot) -> list[BlockCopy]:
    """Less any that has since been deleted."""
    found = []
    for block_id in snapshot.block_versions:
        if history := await _revisions(conn, block_id, step.created_at):
            fields = history[-1].model_dump(include={"label", "value", "description", "limit", "read_only"})
            found.append(
                BlockCopy(block=(await blocks.get(conn, step.tenant_id, block_id)).but(**fields), revisions=history)
            )
    return found

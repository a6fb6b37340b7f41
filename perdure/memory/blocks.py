"""Core memory: labelled blocks, each change a revision."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Select, delete, exc, func, select, update
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.errors import Conflict, Invalid, NotFound
from perdure.domain.memory.blocks import Author, Block, Revision
from perdure.domain.memory.diffs import hunks
from perdure.domain.paging import Page
from perdure.store.db.database import Connection, columns, load, violated_constraint
from perdure.store.db.paging import delete_rows, fetch_page, tagged
from perdure.store.db.schema import agent_blocks, agents, block_revisions, blocks, kept_restrictions

_BLOCKS = select(*columns(blocks, Block))
_READ_ONLY = (blocks.c.read_only | agent_blocks.c.read_only).label("read_only")
_ATTACHED = select(*(_READ_ONLY if c.name == "read_only" else c for c in columns(blocks, Block))).select_from(
    blocks.join(agent_blocks, agent_blocks.c.block_id == blocks.c.id)
)


@dataclass(frozen=True)
class BlockFilter:
    """Which blocks to list."""

    label: str | None = None
    containing: dict[str, str] = field(default_factory=dict)  # Column to substring.
    tags: list[str] = field(default_factory=list)
    match_all_tags: bool = False
    agents_above: int | None = None
    agents_below: int | None = None
    agents_among: list[int] = field(default_factory=list)


async def create(
    conn: Connection, tenant_id: str, block: Block, created_with: str | None = None, author: Author | None = None
) -> None:
    check_limit(block, size_before=0)
    await conn.execute(insert(blocks), {**dict(block), "tenant_id": tenant_id, "created_with": created_with})
    await _record(conn, block, author or Author())


async def get(conn: Connection, tenant_id: str, block_id: str, *, lock: bool = False) -> Block:
    query = _BLOCKS.where(blocks.c.id == block_id, blocks.c.tenant_id == tenant_id)
    row = (await conn.execute(query.with_for_update(key_share=True) if lock else query)).first()
    if row is None:
        raise NotFound(f"Block {block_id} was not found.")
    return load(Block, row)


async def labelled(conn: Connection, agent_id: str, label: str, *, lock: bool = False) -> Block:
    query = _ATTACHED.where(agent_blocks.c.agent_id == agent_id, agent_blocks.c.label == label)
    row = (await conn.execute(query.with_for_update(of=blocks, key_share=True) if lock else query)).first()
    if row is None:
        labels = ", ".join(block.label for block in await of_agent(conn, agent_id)) or "none"
        raise NotFound(f"No block is labelled {label!r}. The agent's labels are: {labels}. Use one of those.")
    return load(Block, row)


async def revise(conn: Connection, block: Block, author: Author, **changes: Any) -> Block:
    """The one way to change a block. The caller has read it with a lock."""
    changes = {name: value for name, value in changes.items() if value != getattr(block, name)}
    if not changes:
        return block
    revised = block.but(**changes, version=block.version + 1)
    check_limit(revised, size_before=len(block.value))
    try:
        written = update(blocks).where(blocks.c.id == block.id).values(**changes, version=revised.version)
        stored = load(Block, (await conn.execute(written.returning(*columns(blocks, Block)))).one())
    except exc.IntegrityError as error:
        if violated_constraint(error) != "one_block_for_each_label":
            raise
        raise Conflict(f"An agent that uses this block already has one labelled {revised.label!r}.") from None
    await _record(conn, stored, author)
    return revised


def check_limit(block: Block, size_before: int) -> None:
    if len(block.value) > block.limit:
        raise Invalid(
            f"Block {block.label!r} would hold {len(block.value)} characters, over its limit of {block.limit}. "
            f"It holds {size_before} now, which leaves room for {max(block.limit - size_before, 0)} more."
        )


async def _record(conn: Connection, block: Block, author: Author) -> None:
    revision = Revision(**dict(block), block_id=block.id, author=author.name, step_id=author.step_id)
    await conn.execute(insert(block_revisions), dict(revision))


async def revisions(conn: Connection, block_id: str, limit: int | None, before: int | None = None) -> list[Revision]:
    """A block's revisions, newest first."""
    query = select(*columns(block_revisions, Revision)).where(block_revisions.c.block_id == block_id)
    if before is not None:
        query = query.where(block_revisions.c.version < before)
    return [
        load(Revision, row) for row in await conn.execute(query.order_by(block_revisions.c.version.desc()).limit(limit))
    ]


async def revision(conn: Connection, block_id: str, version: int) -> Revision:
    for found in await revisions(conn, block_id, 1, before=version + 1):
        if found.version == version:
            return found
    raise NotFound(f"Block {block_id} has no version {version}.")


async def revisions_in(conn: Connection, step_ids: Sequence[str]) -> list[Revision]:
    query = select(*columns(block_revisions, Revision)).where(block_revisions.c.step_id.in_(step_ids))
    return [load(Revision, row) for row in await conn.execute(query.order_by(block_revisions.c.created_at))]


async def diff(conn: Connection, new: Revision, since: int | None = None) -> str:
    """What a revision changed, from the version `since` or else from the one before."""
    if since is None:  # Earlier revisions may have been erased.
        since = next((each.version for each in await revisions(conn, new.block_id, 1, before=new.version)), 0)
    old = (await revision(conn, new.block_id, since)).value if since else ""
    lines = await asyncio.to_thread(lambda: [*hunks(old.splitlines(), new.value.splitlines(), 3)])
    return "\n".join([f"--- version {since}", f"+++ version {new.version}", *lines]) if lines else ""


def check_version(block: Block, expected: int | None) -> None:
    if expected not in (None, block.version):
        raise Conflict(f"Block {block.label!r} is at version {block.version}, not {expected}. Read it again.")


async def remove(conn: Connection, block: Block) -> None:
    await delete_rows(conn, blocks, blocks.c.id == block.id)


async def _with_helper(conn: Connection, agent_id: str) -> list[str]:
    """An agent and its sleep-time agent have the same blocks, whichever of them gets or loses one."""
    pair = select(agents.c.id, agents.c.serves_id).where((agents.c.id == agent_id) | (agents.c.serves_id == agent_id))
    return sorted({agent_id, *(each for row in await conn.execute(pair) for each in row if each)})


async def attach(conn: Connection, agent_id: str, block: Block, read_only: bool | None = None) -> None:
    """Gives an agent a block. Attaching again is harmless, and changes the restriction only if one is given.

    That holds too for a block that has been detached in between.
    """
    pair = await _with_helper(conn, agent_id)
    kept = delete(kept_restrictions).filter_by(block_id=block.id).where(kept_restrictions.c.agent_id.in_(pair))
    if (await conn.execute(kept)).rowcount and read_only is None:
        read_only = True
    fields = {"block_id": block.id, "label": block.label, "read_only": bool(read_only)}
    row = insert(agent_blocks).values([{"agent_id": each, **fields} for each in pair])
    restriction = agent_blocks.c.read_only if read_only is None else read_only
    try:
        await conn.execute(
            row.on_conflict_do_update(index_elements=["agent_id", "block_id"], set_={"read_only": restriction})
        )
    except exc.IntegrityError as error:
        if violated_constraint(error) != "one_block_for_each_label":
            raise NotFound(f"Block {block.id} or agent {agent_id} was deleted meanwhile.") from None
        raise Conflict(f"The agent already has a block labelled {block.label!r}.") from None


async def detach(conn: Connection, agent_id: str, block_id: str) -> None:
    links = (agent_blocks.c.agent_id.in_(await _with_helper(conn, agent_id)), agent_blocks.c.block_id == block_id)
    restricted = select(agent_blocks.c.agent_id, agent_blocks.c.block_id).where(*links, agent_blocks.c.read_only)
    kept = insert(kept_restrictions).from_select(["agent_id", "block_id"], restricted)
    await conn.execute(kept.on_conflict_do_nothing())
    await conn.execute(delete(agent_blocks).where(*links))


async def was_locked_with(conn: Connection, block_id: str, value: str) -> bool:
    found = select(block_revisions).filter_by(block_id=block_id, read_only=True, value=value)
    return bool(await conn.scalar(select(found.exists())))


async def restrict(conn: Connection, agent_id: str, block: Block, read_only: bool) -> None:
    """Makes a locked block read-only or writable for one agent, and leaves it as it was for the others."""
    others = (agent_blocks.c.block_id == block.id, agent_blocks.c.agent_id.not_in(await _with_helper(conn, agent_id)))
    shared = bool(await conn.scalar(select(func.count()).where(*others)))
    if shared and block.read_only and not read_only:
        raise Conflict(
            f"Block {block.id} is read-only for all who share it. Unlock the block itself, and restrict the others."
        )
    if not (shared and read_only):
        await revise(conn, block, Author(), read_only=read_only)
    await attach(conn, agent_id, block, read_only=shared and read_only)


def unshared_ids(agent_ids: Sequence[str]) -> Select[str]:
    """The blocks that these agents have, or that were made for them, and that no other agent has."""
    theirs = select(agent_blocks.c.block_id).where(agent_blocks.c.agent_id.in_(agent_ids)).correlate(None)
    made = select(blocks.c.id).where(blocks.c.created_with.in_(agent_ids)).correlate(None)
    others = select(agent_blocks).where(
        agent_blocks.c.block_id == blocks.c.id, agent_blocks.c.agent_id.not_in(agent_ids)
    )
    return (
        select(blocks.c.id)
        .where(blocks.c.id.in_(theirs.union_all(made)), ~others.correlate(blocks).exists())
        .correlate(None)
    )


async def shared_ids(conn: Connection, agent_id: str) -> list[str]:
    """Those of an agent's blocks that another agent has too, besides its sleep-time agent."""
    attached = _ATTACHED.with_only_columns(blocks.c.id).where(agent_blocks.c.agent_id == agent_id)
    return list(
        await conn.scalars(attached.where(blocks.c.id.not_in(unshared_ids(await _with_helper(conn, agent_id)))))
    )


async def own_read_only(conn: Connection, agent_id: str) -> list[Block]:
    """Locks the blocks that were made for an agent, that it cannot write, and that it shares with nobody."""
    own = _ATTACHED.where(agent_blocks.c.agent_id == agent_id, blocks.c.created_with == agent_id, blocks.c.read_only)
    own = own.where(blocks.c.id.in_(unshared_ids(await _with_helper(conn, agent_id))))
    rows = await conn.execute(own.with_for_update(of=blocks, key_share=True))
    return [load(Block, row) for row in rows]


async def of_agent(conn: Connection, agent_id: str) -> list[Block]:
    return (await of_agents(conn, [agent_id]))[agent_id]


async def of_agents(conn: Connection, agent_ids: Sequence[str]) -> dict[str, list[Block]]:
    query = _ATTACHED.add_columns(agent_blocks.c.agent_id).where(agent_blocks.c.agent_id.in_(agent_ids))
    attached: dict[str, list[Block]] = {agent_id: [] for agent_id in agent_ids}
    for row in await conn.execute(query.order_by(agent_blocks.c.ordinal)):
        attached[row.agent_id].append(load(Block, row))
    return attached


async def page_of_agent(conn: Connection, agent_id: str, page: Page) -> list[Block]:
    return [
        load(Block, row)
        for row in await fetch_page(conn, _ATTACHED.where(agent_blocks.c.agent_id == agent_id), blocks, page)
    ]


async def search(conn: Connection, tenant_id: str, wanted: BlockFilter, page: Page) -> list[Block]:
    query = _BLOCKS.where(blocks.c.tenant_id == tenant_id)
    users = select(func.count()).where(agent_blocks.c.block_id == blocks.c.id).scalar_subquery()
    if wanted.label is not None:
        query = query.where(blocks.c.label == wanted.label)
    for name, text in wanted.containing.items():
        query = query.where(blocks.c[name].icontains(text, autoescape=True))
    if wanted.tags:
        query = query.where(tagged(blocks.c.tags, wanted.tags, wanted.match_all_tags))
    if wanted.agents_above is not None:
        query = query.where(users > wanted.agents_above)
    if wanted.agents_below is not None:
        query = query.where(users < wanted.agents_below)
    if wanted.agents_among:
        query = query.where(users.in_(wanted.agents_among))
    return [load(Block, row) for row in await fetch_page(conn, query, blocks, page)]

"""Reads and writes agents."""

from dataclasses import dataclass, field
from typing import Literal

from sqlalchemy import ColumnElement, bindparam, func, insert, null, or_, select, update

from perdure.domain.agents import Agent
from perdure.domain.errors import NotFound
from perdure.domain.ids import DELETED_TENANT, KEY_PREFIX
from perdure.domain.paging import Page
from perdure.domain.runs.runs import RunKind
from perdure.domain.text import clean_text
from perdure.store.db.database import Connection, columns, load
from perdure.store.db.paging import fetch_page, tagged
from perdure.store.db.schema import agent_archives, agent_blocks, agents, blocks, runs, tenants

AgentOrder = Literal["created_at", "updated_at", "last_run_completion"]

_AGENTS = select(*columns(agents, Agent))
_WANTED = (agents.c.id == bindparam("id"), agents.c.tenant_id == bindparam("tenant"))
_GET = _AGENTS.where(*_WANTED)
_ID_OF_KEY = select(agents.c.id).filter_by(tenant_id=bindparam("tenant"), key=bindparam("key"))
# A turn has no use for metadata, which can be large. An agent that is read this way must not be saved.
WITHOUT_METADATA = [null() if column is agents.c.metadata else column for column in columns(agents, Agent)]
_GET_WITHOUT_METADATA = select(*WITHOUT_METADATA).where(*_WANTED)


@dataclass(frozen=True)
class AgentFilter:
    """Which agents to list."""

    name: str | None = None
    name_contains: str | None = None
    tags: list[str] = field(default_factory=list)
    match_all_tags: bool = False
    block_id: str | None = None
    last_stop_reason: str | None = None
    key: str | None = None
    archive_id: str | None = None
    template: str | None = None


async def tenant_ids(conn: Connection) -> list[str]:
    return list(await conn.scalars(select(tenants.c.id).where(tenants.c.id != DELETED_TENANT)))


async def ids_of_tenant(conn: Connection, tenant_id: str) -> list[str]:
    return list(await conn.scalars(select(agents.c.id).filter_by(tenant_id=tenant_id)))


async def ids_after(conn: Connection, after: str, limit: int) -> list[str]:
    later = select(agents.c.id).where(agents.c.id > after, agents.c.tenant_id != DELETED_TENANT)
    return list(await conn.scalars(later.order_by(agents.c.id).limit(limit)))


async def that_may_have_retention(conn: Connection, after: str, limit: int) -> list[Agent]:
    """Those with one of their own or a template, in the order of their ids. Without metadata."""
    may = or_(agents.c.retention.is_not(None), agents.c.template.is_not(None))
    query = select(*WITHOUT_METADATA).where(agents.c.id > after, agents.c.serves_id.is_(None), may)
    return [load(Agent, row) for row in await conn.execute(query.order_by(agents.c.id).limit(limit))]


async def create(conn: Connection, agent: Agent) -> None:
    await conn.execute(insert(agents), dict(agent))


async def get(conn: Connection, tenant_id: str, agent_id: str, *, lock: bool = False, metadata: bool = True) -> Agent:
    query = _GET.with_for_update(key_share=True) if lock else _GET if metadata else _GET_WITHOUT_METADATA
    row = (await conn.execute(query, {"id": agent_id, "tenant": tenant_id})).first()
    if row is None:
        raise NotFound(f"Agent {agent_id} was not found.")
    return load(Agent, row)


async def id_of(conn: Connection, tenant_id: str, id_or_key: str) -> str:
    """Turns `key:<key>` into that agent's id, and leaves anything else as it is."""
    if (key := id_or_key.removeprefix(KEY_PREFIX)) == id_or_key:
        return id_or_key
    agent_id: str | None = await conn.scalar(_ID_OF_KEY, {"tenant": tenant_id, "key": clean_text(key)})
    if agent_id is None:
        raise no_such_key(id_or_key)
    return agent_id


async def memory_id(conn: Connection, tenant_id: str, agent_id: str) -> str:
    """The agent that a sleep-time agent serves. Any other id stays as it is."""
    return await conn.scalar(select(agents.c.serves_id).filter_by(id=agent_id, tenant_id=tenant_id)) or agent_id


def no_such_key(named: str) -> NotFound:
    return NotFound(f"No agent has the key {named.removeprefix(KEY_PREFIX)[:256]!r}.")


async def with_key(conn: Connection, tenant_id: str, key: str) -> Agent | None:
    """Finds the agent that has a key.

    Until the transaction ends, nobody else can take a key that this has found free.
    """
    await conn.execute(select(func.pg_advisory_xact_lock(func.hashtext(f"agent key {key} of {tenant_id}"))))
    row = (await conn.execute(_AGENTS.filter_by(tenant_id=tenant_id, key=key))).first()
    return load(Agent, row) if row else None


async def save(conn: Connection, agent: Agent) -> None:
    await conn.execute(update(agents).where(agents.c.id == agent.id).values(dict(agent)))


async def search(
    conn: Connection, tenant_id: str, wanted: AgentFilter, page: Page, order_by: AgentOrder = "created_at"
) -> list[Agent]:
    query = _AGENTS.where(agents.c.tenant_id == tenant_id)
    if wanted.name is not None:
        query = query.where(agents.c.name == wanted.name)
    if wanted.key is not None:
        query = query.where(agents.c.key == wanted.key)
    if wanted.template:
        query = query.where(agents.c.template == wanted.template, agents.c.serves_id.is_(None))
    if wanted.name_contains:
        query = query.where(agents.c.name.icontains(wanted.name_contains, autoescape=True))
    if wanted.tags:
        query = query.where(tagged(agents.c.tags, wanted.tags, wanted.match_all_tags))
    if wanted.block_id:
        users = select(agent_blocks.c.agent_id).where(agent_blocks.c.block_id == wanted.block_id)
        query = query.where(agents.c.id.in_(users))
    if wanted.archive_id:
        query = query.where(agents.c.id.in_(select(agent_archives.c.agent_id).filter_by(archive_id=wanted.archive_id)))
    if wanted.last_stop_reason:
        query = query.where(_of_last_run("stop_reason") == wanted.last_stop_reason)
    sort_key = {
        "created_at": None,
        "updated_at": agents.c.updated_at,
        "last_run_completion": func.coalesce(_of_last_run("completed_at"), func.to_timestamp(0)),
    }[order_by]
    return [load(Agent, row) for row in await fetch_page(conn, query, agents, page, sort_key)]


def _of_last_run(column: str) -> ColumnElement[object]:
    finished = select(runs.c[column]).where(
        runs.c.agent_id == agents.c.id, runs.c.kind == RunKind.TURN, runs.c.completed_at.is_not(None)
    )
    return finished.order_by(runs.c.ordinal.desc()).limit(1).correlate(agents).scalar_subquery()


async def tags(conn: Connection, tenant_id: str, containing: str | None, page: Page) -> list[str]:
    """The tags on agents and blocks, by name. A tag is its own paging cursor."""
    each = [select(func.unnest(t.c.tags).label("tag")).where(t.c.tenant_id == tenant_id) for t in (agents, blocks)]
    tag = each[0].union(each[1]).subquery().c.tag
    query = select(tag).where(tag.icontains(containing or "", autoescape=True))
    if page.after:
        query = query.where(tag > page.after if page.ascending else tag < page.after)
    if page.before:
        query = query.where(tag < page.before if page.ascending else tag > page.before)
    backwards = bool(page.before)
    found = list(
        await conn.scalars(query.order_by(tag if page.ascending != backwards else tag.desc()).limit(page.limit))
    )
    return found[::-1] if backwards else found

from collections.abc import Sequence
from dataclasses import dataclass, field

from sqlalchemy import bindparam, delete, or_, select
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.errors import NotFound
from perdure.domain.paging import Page
from perdure.domain.tools import PinnedTool, Tool, ToolKind
from perdure.store.database import Connection, columns, load
from perdure.store.paging import fetch_page
from perdure.store.schema import agent_tools, tools

_TOOLS = select(*columns(tools, Tool))
_PINS = (
    select(*columns(tools, PinnedTool))
    .join(agent_tools)
    .where(agent_tools.c.agent_id == bindparam("agent"))
    .order_by(tools.c.name)
)


@dataclass(frozen=True)
class ToolFilter:
    agent_id: str | None = None
    names: list[str] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)
    kinds: list[ToolKind] | None = None
    containing: str | None = None


async def upsert(conn: Connection, tenant_id: str, new: Sequence[Tool]) -> None:
    statement = insert(tools).values([{**dict(tool), "tenant_id": tenant_id} for tool in new])
    changes = {name: statement.excluded[name] for name in Tool.model_fields if name != "id"}
    await conn.execute(statement.on_conflict_do_update(constraint="one_tool_for_each_name", set_=changes))


async def resolve(conn: Connection, tenant_id: str, wanted: Sequence[str]) -> list[Tool]:
    """Tools by name or id. All must exist."""
    query = _TOOLS.where(tools.c.tenant_id == tenant_id, or_(tools.c.id.in_(wanted), tools.c.name.in_(wanted)))
    found = [load(Tool, row) for row in await conn.execute(query.order_by(tools.c.name))]
    if missing := set(wanted) - {key for tool in found for key in (tool.id, tool.name)}:
        raise NotFound(f"There is no tool {', '.join(sorted(missing))}.")
    return found


async def by_id(conn: Connection, ids: Sequence[str]) -> list[Tool]:
    return [load(Tool, row) for row in await conn.execute(_TOOLS.where(tools.c.id.in_(ids)).order_by(tools.c.name))]


async def pins(conn: Connection, agent_id: str) -> list[PinnedTool]:
    return [load(PinnedTool, row) for row in await conn.execute(_PINS, {"agent": agent_id})]


async def of_agents(conn: Connection, agent_ids: Sequence[str]) -> dict[str, list[Tool]]:
    query = _TOOLS.add_columns(agent_tools.c.agent_id).join(agent_tools).where(agent_tools.c.agent_id.in_(agent_ids))
    attached: dict[str, list[Tool]] = {agent_id: [] for agent_id in agent_ids}
    for row in await conn.execute(query.order_by(tools.c.name)):
        attached[row.agent_id].append(load(Tool, row))
    return attached


async def search(conn: Connection, tenant_id: str, wanted: ToolFilter, page: Page) -> list[Tool]:
    query = _TOOLS.where(tools.c.tenant_id == tenant_id)
    if wanted.agent_id:
        query = query.join(agent_tools).where(agent_tools.c.agent_id == wanted.agent_id)
    if wanted.names:
        query = query.where(tools.c.name.in_(wanted.names))
    if wanted.ids:
        query = query.where(tools.c.id.in_(wanted.ids))
    if wanted.kinds is not None:
        query = query.where(tools.c.kind.in_(wanted.kinds))
    if wanted.containing:
        query = query.where(tools.c.name.icontains(wanted.containing, autoescape=True))
    return [load(Tool, row) for row in await fetch_page(conn, query, tools, page)]


async def attach(conn: Connection, agent_id: str, new: Sequence[Tool]) -> None:
    if new:
        rows = [{"agent_id": agent_id, "tool_id": tool.id} for tool in new]
        await conn.execute(insert(agent_tools).values(rows).on_conflict_do_nothing())


async def detach(conn: Connection, agent_id: str, tool_id: str | None = None) -> None:
    """Detaches one tool, or all of them."""
    attached = delete(agent_tools).where(agent_tools.c.agent_id == agent_id)
    await conn.execute(attached.where(agent_tools.c.tool_id == tool_id) if tool_id else attached)

"""Reads and writes tools, their revisions, and which agents have them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import ColumnElement, ScalarSelect, any_, bindparam, delete, exc, func, literal, or_, select, update
from sqlalchemy.dialects.postgresql import aggregate_order_by, insert

from perdure.domain.errors import Conflict, Invalid, NotFound
from perdure.domain.ids import DEFAULT_TENANT
from perdure.domain.paging import Page
from perdure.domain.tools.tools import PinnedTool, Tool, ToolKind
from perdure.store.db.database import Connection, load
from perdure.store.db.paging import delete_rows, fetch_page
from perdure.store.db.schema import agent_tools, agents, kept_gates, tool_revisions, tools

YIELDING_NAMES = ("run_code", "web_search", "delegate", "skill_open", "skill_write", "wait", "run_script")
_TOOLS = select(tool_revisions.c.content).select_from(
    tools.join(tool_revisions, tool_revisions.c.id == tools.c.revision)
)
_REVISIONS = select(tool_revisions.c.content).where(tool_revisions.c.id == any_(bindparam("ids")))
_GATED = func.coalesce(agent_tools.c.requires_approval, tools.c.requires_approval)
_PINS = (
    select(tools.c.name, tools.c.kind, tools.c.revision, _GATED, tools.c.parallel, tools.c.background)
    .join(agent_tools)
    .where(agent_tools.c.agent_id == bindparam("agent"))
    .order_by(tools.c.name)
)


@dataclass(frozen=True)
class ToolFilter:
    """Which tools to list."""

    agent_id: str | None = None
    mcp_server_id: str | None = None
    names: list[str] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)
    kinds: list[ToolKind] | None = None
    containing: str | None = None


def queue_owner(task_queue: str) -> str:
    """Tenants share a namespace, and one must not call the tools in another's worker."""
    return task_queue.partition(":")[0] if ":" in task_queue else DEFAULT_TENANT


async def save(conn: Connection, tenant_id: str, tool: Tool) -> None:
    """Creates or updates a tool. Earlier revisions stay, for the runs that have pinned them."""
    if tool.task_queue and (owner := queue_owner(tool.task_queue)) != tenant_id:
        wanted = "have no colon" if tenant_id == DEFAULT_TENANT else f"start with `{tenant_id}:`"
        raise Invalid(f"The task queue {tool.task_queue} is the tenant {owner}'s. The name of yours must {wanted}.")
    if not tool.kind.built_in:
        await make_way(conn, tenant_id, tool.name)
    values = {
        **tool.model_dump(include={"name", "kind", "requires_approval", "mcp_server_id"}),
        "revision": tool.revision,
        "parallel": tool.runs_beside_others,
        "background": tool.background,
    }
    await _rename_kept_gates(conn, tenant_id, tool)
    row = insert(tools).values(id=tool.id, tenant_id=tenant_id, **values)
    try:
        await conn.execute(row.on_conflict_do_update(index_elements=["id"], set_=values))
    except exc.IntegrityError:
        raise Conflict(f"Another tool is already named {tool.name}.") from None
    revision = insert(tool_revisions).values(id=tool.revision, tool_id=tool.id, content=tool)
    await conn.execute(revision.on_conflict_do_nothing())


async def _rename_kept_gates(conn: Connection, tenant_id: str, tool: Tool) -> None:
    old_name = await conn.scalar(select(tools.c.name).filter_by(id=tool.id))
    if old_name not in (None, tool.name):
        kept = select(kept_gates.c.agent_id, literal(tool.name)).join(agents)
        kept = kept.where(agents.c.tenant_id == tenant_id, kept_gates.c.tool_name == old_name)
        await conn.execute(insert(kept_gates).from_select(["agent_id", "tool_name"], kept).on_conflict_do_nothing())


async def lock_names(conn: Connection, tenant_id: str) -> None:
    """Locks a tenant's tool names, so that one found free stays free until the transaction ends."""
    await conn.execute(select(func.pg_advisory_xact_lock(func.hashtext(f"tool names of {tenant_id}"))))


async def names(conn: Connection, tenant_id: str) -> set[str]:
    return set(await conn.scalars(select(tools.c.name).filter_by(tenant_id=tenant_id)))


async def make_way(conn: Connection, tenant_id: str, name: str) -> None:
    """Frees a name that users' tools could have before a built-in one took it, unless an agent has that one."""
    if name in YIELDING_NAMES:
        await lock_names(conn, tenant_id)
        for tool in await existing(conn, tenant_id, [name]):
            if tool.kind.built_in and not await is_in_use(conn, tool):
                await conn.execute(delete(tools).filter_by(id=tool.id))


async def remove(conn: Connection, ids: Sequence[str]) -> None:
    await _keep_gates_of(conn, tools.c.id.in_(ids), _GATED)
    await delete_rows(conn, tools, tools.c.id.in_(ids))


async def resolve(conn: Connection, tenant_id: str, wanted: Sequence[str]) -> list[Tool]:
    """Tools by name or id. All must exist."""
    found = await existing(conn, tenant_id, wanted)
    if missing := set(wanted) - {key for tool in found for key in (tool.id, tool.name)}:
        raise NotFound(f"There is no tool {', '.join(sorted(missing))}.")
    return found


async def existing(conn: Connection, tenant_id: str, wanted: Sequence[str]) -> list[Tool]:
    query = _TOOLS.where(tools.c.tenant_id == tenant_id, or_(tools.c.id.in_(wanted), tools.c.name.in_(wanted)))
    return [Tool.model_validate(content) for content in await conn.scalars(query.order_by(tools.c.name))]


async def pinned(conn: Connection, pins: Sequence[PinnedTool]) -> list[Tool]:
    """Reads tools as they were when they were pinned, less those that have been deleted."""
    contents = await conn.scalars(_REVISIONS, {"ids": [pin.revision for pin in pins]})
    return sorted(map(Tool.model_validate, contents), key=lambda tool: tool.name)


def pins_of(agent_id: ColumnElement[str]) -> ScalarSelect[Any]:
    """The rows that `pins` reads, as a JSON array, for use within another statement."""
    pin = func.json_build_array(*_PINS.selected_columns)
    every = select(func.json_agg(aggregate_order_by(pin, tools.c.name))).join_from(tools, agent_tools)
    return every.where(agent_tools.c.agent_id == agent_id).scalar_subquery()


async def pins(conn: Connection, agent_id: str) -> list[PinnedTool]:
    return [load(PinnedTool, row) for row in await conn.execute(_PINS, {"agent": agent_id})]


async def of_agents(conn: Connection, agent_ids: Sequence[str]) -> dict[str, list[tuple[Tool, bool]]]:
    """Each tool, and whether it needs approval for that agent."""
    query = _TOOLS.add_columns(_GATED, agent_tools.c.agent_id).join(agent_tools, agent_tools.c.tool_id == tools.c.id)
    attached: dict[str, list[tuple[Tool, bool]]] = {agent_id: [] for agent_id in agent_ids}
    rows = await conn.execute(query.where(agent_tools.c.agent_id.in_(agent_ids)).order_by(tools.c.name))
    for content, gated, agent_id in rows:
        attached[agent_id].append((Tool.model_validate(content), gated))
    return attached


async def search(conn: Connection, tenant_id: str, wanted: ToolFilter, page: Page) -> list[Tool]:
    query = _TOOLS.where(tools.c.tenant_id == tenant_id)
    if wanted.agent_id:
        query = query.where(tools.c.id.in_(select(agent_tools.c.tool_id).filter_by(agent_id=wanted.agent_id)))
    if wanted.mcp_server_id:
        query = query.where(tools.c.mcp_server_id == wanted.mcp_server_id)
    if wanted.names:
        query = query.where(tools.c.name.in_(wanted.names))
    if wanted.ids:
        query = query.where(tools.c.id.in_(wanted.ids))
    if wanted.kinds is not None:
        query = query.where(tools.c.kind.in_(wanted.kinds))
    if wanted.containing:
        query = query.where(tools.c.name.icontains(wanted.containing, autoescape=True))
    return [Tool.model_validate(row.content) for row in await fetch_page(conn, query, tools, page)]


async def attach(conn: Connection, agent_id: str, new: Sequence[Tool]) -> None:
    """A tool that needed approval when the agent lost it needs approval again."""
    if not new:
        return
    returning = delete(kept_gates).filter_by(agent_id=agent_id).where(kept_gates.c.tool_name.in_([t.name for t in new]))
    gated = set(await conn.scalars(returning.returning(kept_gates.c.tool_name)))
    rows = [
        {"agent_id": agent_id, "tool_id": tool.id, "requires_approval": True if tool.name in gated else None}
        for tool in new
    ]
    await conn.execute(insert(agent_tools).values(rows).on_conflict_do_nothing())


async def detach(conn: Connection, agent_id: str, tool: Tool) -> None:
    await _detach(conn, agent_id, agent_tools.c.tool_id == tool.id)


async def attach_only(conn: Connection, agent_id: str, wanted: Sequence[Tool]) -> None:
    await _detach(conn, agent_id, agent_tools.c.tool_id.not_in([tool.id for tool in wanted]))
    await attach(conn, agent_id, wanted)


async def _detach(conn: Connection, agent_id: str, which: ColumnElement[bool]) -> None:
    await _keep_gates_of(conn, agent_tools.c.agent_id == agent_id, which, agent_tools.c.requires_approval)
    await conn.execute(delete(agent_tools).where(agent_tools.c.agent_id == agent_id, which))


async def _keep_gates_of(conn: Connection, *attachments: ColumnElement[bool]) -> None:
    gated = select(agent_tools.c.agent_id, tools.c.name).join(tools).where(*attachments)
    await conn.execute(insert(kept_gates).from_select(["agent_id", "tool_name"], gated).on_conflict_do_nothing())


async def keep_gates(conn: Connection, agent_id: str, names: Sequence[str]) -> None:
    """Has tools of those names need approval when the agent gets them."""
    if names:
        rows = [{"agent_id": agent_id, "tool_name": name} for name in names]
        await conn.execute(insert(kept_gates).on_conflict_do_nothing(), rows)


async def gates_kept(conn: Connection, agent_id: str) -> list[str]:
    name = kept_gates.c.tool_name
    return list(await conn.scalars(select(name).filter_by(agent_id=agent_id).order_by(name)))


async def of_agent(conn: Connection, agent_id: str) -> list[Tool]:
    return [tool for tool, _ in (await of_agents(conn, [agent_id]))[agent_id]]


async def is_in_use(conn: Connection, tool: Tool) -> bool:
    return bool(await conn.scalar(select(select(agent_tools).filter_by(tool_id=tool.id).exists())))


async def attached(conn: Connection, agent_id: str, name: str) -> Tool:
    for tool, _ in (await of_agents(conn, [agent_id]))[agent_id]:
        if tool.name == name:
            return tool
    raise NotFound(f"The agent has no tool named {name}.")


async def own_gates(conn: Connection, agent_id: str) -> dict[str, bool]:
    """By name, whether each tool needs approval, where the agent overrides the tool's default."""
    own = select(tools.c.name, agent_tools.c.requires_approval).join(agent_tools).filter_by(agent_id=agent_id)
    return {name: gated for name, gated in await conn.execute(own) if gated is not None}


async def gate(conn: Connection, agent_id: str, tool: Tool, requires_approval: bool) -> None:
    """Overrides the tool's own default, for one agent."""
    await conn.execute(
        update(agent_tools).filter_by(agent_id=agent_id, tool_id=tool.id).values(requires_approval=requires_approval)
    )

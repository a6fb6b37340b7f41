"""Reads and writes templates and their versions."""

from collections.abc import Sequence

from sqlalchemy import bindparam, delete, func, select, update
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.agents import Agent
from perdure.domain.errors import Conflict, NotFound
from perdure.domain.templates import Definition, Template, Version
from perdure.store.agents import agents as stored_agents
from perdure.store.db.database import Connection, columns, load
from perdure.store.db.schema import agents, archives, blocks, skills, template_versions, templates

_TEMPLATES = select(*columns(templates, Template))
_FIND = _TEMPLATES.filter_by(tenant_id=bindparam("tenant"), name=bindparam("name"))
_VERSIONS = select(*columns(template_versions, Version))


async def find(conn: Connection, tenant_id: str, name: str) -> Template | None:
    row = (await conn.execute(_FIND, {"tenant": tenant_id, "name": name})).first()
    return load(Template, row) if row else None


async def get(conn: Connection, tenant_id: str, name: str) -> Template:
    """Reads a template. In a transaction, it cannot be deleted before the end."""
    held = _FIND.with_for_update(read=True, key_share=True)
    if row := (await conn.execute(held, {"tenant": tenant_id, "name": name})).first():
        return load(Template, row)
    raise NotFound(f"There is no template named {name}.")


async def lock_name(conn: Connection, tenant_id: str, name: str) -> None:
    """Makes those who change a template, or create it, take turns."""
    await conn.execute(select(func.pg_advisory_xact_lock(func.hashtext(f"template {name} of {tenant_id}"))))


async def save(conn: Connection, template: Template) -> None:
    dealing = template.model_dump(exclude={"tenant_id", "name"})
    row = insert(templates).values(dict(template))
    await conn.execute(row.on_conflict_do_update(index_elements=["tenant_id", "name"], set_=dealing))


async def remove(conn: Connection, tenant_id: str, name: str) -> None:
    gone = delete(templates).filter_by(tenant_id=tenant_id, name=name).returning(templates.c.name)
    if not await conn.scalar(gone):
        raise NotFound(f"There is no template named {name}.")
    # Counted only now, since the delete has waited for whoever was joining.
    if count := (await agent_counts(conn, tenant_id, [name])).get(name):
        raise Conflict(f"{count} agents are on the template {name}. Delete them, or have them leave it, first.")


async def of_tenant(conn: Connection, tenant_id: str) -> list[Template]:
    rows = await conn.execute(_TEMPLATES.filter_by(tenant_id=tenant_id).order_by(templates.c.name))
    return [load(Template, row) for row in rows]


async def agent_counts(conn: Connection, tenant_id: str, names: Sequence[str]) -> dict[str, int]:
    on_them = select(agents.c.template, func.count()).filter_by(tenant_id=tenant_id, serves_id=None)
    rows = await conn.execute(on_them.where(agents.c.template.in_(names)).group_by(agents.c.template))
    return {name: count for name, count in rows}  # noqa: C416


async def add_version(conn: Connection, template: Template, version: Version) -> None:
    await _take_over(conn, version.definition)
    await conn.execute(
        insert(template_versions), {"tenant_id": template.tenant_id, "name": template.name, **dict(version)}
    )


async def _take_over(conn: Connection, definition: Definition) -> None:
    """What a template shares must not go with the agent that it was first made for."""
    for table, ids in (
        (blocks, definition.block_ids),
        (archives, definition.folder_ids),
        (skills, definition.skill_ids),
    ):
        if ids:
            await conn.execute(update(table).where(table.c.id.in_(ids)).values(created_with=None))


async def version(conn: Connection, tenant_id: str, name: str, number: int) -> Version:
    if row := (await conn.execute(_VERSIONS.filter_by(tenant_id=tenant_id, name=name, number=number))).first():
        return load(Version, row)
    raise NotFound(f"The template {name} has no version {number}.")


async def versions(conn: Connection, template: Template, limit: int, before: int | None) -> list[Version]:
    """Newest first."""
    table = template_versions.c
    query = _VERSIONS.filter_by(tenant_id=template.tenant_id, name=template.name)
    query = query.where(table.number < before) if before else query
    return [load(Version, row) for row in await conn.execute(query.order_by(table.number.desc()).limit(limit))]


async def named_ids(conn: Connection, tenant_id: str) -> set[str]:
    """The blocks, folders and skills that any version of a tenant's templates names. A rollback may need each."""
    lists = [template_versions.c.definition[name] for name in ("block_ids", "folder_ids", "skill_ids")]
    rows = await conn.execute(select(*lists).where(template_versions.c.tenant_id == tenant_id))
    return {each for row in rows for ids in row for each in ids or ()}


async def version_due(conn: Connection, agent: Agent) -> int | None:
    """The version that an agent should be on, if it is on another."""
    template = await find(conn, agent.tenant_id, agent.template) if agent.template else None
    number = template.version_for(agent.memory_id) if template else None
    return None if number == agent.template_version else number


async def applied(conn: Connection, agent: Agent, to: Version) -> Agent:
    """An agent with the fields that it has under a version. Nothing is written."""
    if agent.serves_id:
        served = await stored_agents.get(conn, agent.tenant_id, agent.serves_id, metadata=False)
        return to.definition.applied_to_helper(agent, served).but(template_version=to.number)
    return to.definition.applied_to(agent).but(template_version=to.number)


async def versions_due(conn: Connection, some: Sequence[Agent]) -> dict[str, Version]:
    """For each of the agents that is behind its template, the version that its next run will have."""
    known: dict[tuple[str, str], Template | None] = {}
    read: dict[tuple[str, str, int], Version] = {}
    due = {}
    for agent in some:
        if not agent.template:
            continue
        if (key := (agent.tenant_id, agent.template)) not in known:
            known[key] = await find(conn, *key)
        if (template := known[key]) and (number := template.version_for(agent.memory_id)) != agent.template_version:
            if (*key, number) not in read:
                read[*key, number] = await version(conn, *key, number)
            due[agent.id] = read[*key, number]
    return due


async def as_it_will_be(conn: Connection, agent: Agent) -> Agent:
    """An agent with the fields that its next run will find. Nothing is written."""
    due = await versions_due(conn, [agent])
    return await applied(conn, agent, due[agent.id]) if due else agent

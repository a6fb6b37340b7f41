"""Reads and writes skills, their revisions, and which agents have them."""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import Select, delete, exc, func, select, update
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.agents import Agent
from perdure.domain.errors import Conflict, Invalid, NotFound
from perdure.domain.memory.blocks import Author
from perdure.domain.memory.skills import MAX_SKILLS, SKILL_OPEN, Skill, SkillFiles, SkillRevision
from perdure.domain.paging import Page
from perdure.store.agents import tools
from perdure.store.db.database import Connection, columns, load
from perdure.store.db.paging import delete_rows, fetch_page
from perdure.store.db.schema import agent_skills, skill_revisions, skills

_SKILLS = select(*columns(skills, Skill))
_ATTACHED = _SKILLS.join(agent_skills).order_by(skills.c.name)


async def create(conn: Connection, tenant_id: str, skill: Skill, content: SkillFiles, author: Author) -> None:
    await conn.execute(insert(skills), {**dict(skill), "tenant_id": tenant_id})
    await _record(conn, skill, content, author)


async def revise(conn: Connection, skill: Skill, description: str, content: SkillFiles, author: Author) -> Skill:
    """The one way to change a skill. The caller has read it with a lock. The same content makes no version."""
    if content == await files_of(conn, skill):
        return skill
    skill = skill.but(description=description, version=skill.version + 1)
    await conn.execute(update(skills).filter_by(id=skill.id).values(description=description, version=skill.version))
    await _record(conn, skill, content, author)
    return skill


async def _record(conn: Connection, skill: Skill, content: SkillFiles, author: Author) -> None:
    revision = SkillRevision(version=skill.version, author=author.name, step_id=author.step_id)
    await conn.execute(insert(skill_revisions), {**dict(revision), "skill_id": skill.id, "content": content})


async def get(conn: Connection, tenant_id: str, skill_id: str, *, lock: bool = False) -> Skill:
    query = _SKILLS.filter_by(id=skill_id, tenant_id=tenant_id)
    if row := (await conn.execute(query.with_for_update(key_share=True) if lock else query)).first():
        return load(Skill, row)
    raise NotFound(f"Skill {skill_id} was not found.")


async def named(conn: Connection, agent: Agent, name: str, *, lock: bool = False) -> Skill | None:
    """With `lock`, a name that is found free stays free until the transaction ends."""
    query = _ATTACHED.where(agent_skills.c.agent_id == agent.memory_id, agent_skills.c.name == name)
    if lock:
        await conn.execute(select(func.pg_advisory_xact_lock(func.hashtext(f"skills of {agent.memory_id}"))))
    row = (await conn.execute(query.with_for_update(of=skills, key_share=True) if lock else query)).first()
    return load(Skill, row) if row else None


async def of_agent(conn: Connection, agent: Agent) -> list[Skill]:
    """By name. A sleep-time agent has those of the agent that it serves."""
    return [load(Skill, row) for row in await conn.execute(_ATTACHED.where(agent_skills.c.agent_id == agent.memory_id))]


async def page_of(conn: Connection, tenant_id: str, page: Page) -> list[Skill]:
    return [load(Skill, row) for row in await fetch_page(conn, _SKILLS.filter_by(tenant_id=tenant_id), skills, page)]


async def files_of(conn: Connection, skill: Skill, version: int | None = None) -> SkillFiles:
    wanted = select(skill_revisions.c.content).filter_by(skill_id=skill.id, version=version or skill.version)
    if content := await conn.scalar(wanted):
        return SkillFiles.model_validate(content)
    raise NotFound(f"The skill {skill.name} has no version {version or skill.version}.")


async def files_at(conn: Connection, agent: Agent, moment: datetime) -> list[SkillFiles]:
    """Those of the agent's skills that existed at a time, as they were then."""
    by_then = select(skill_revisions.c.content).where(skill_revisions.c.created_at <= moment)
    latest = by_then.order_by(skill_revisions.c.version.desc()).limit(1)
    found = [await conn.scalar(latest.filter_by(skill_id=skill.id)) for skill in await of_agent(conn, agent)]
    return [SkillFiles.model_validate(content) for content in found if content]


async def revisions(conn: Connection, skill: Skill, limit: int) -> list[SkillRevision]:
    """Newest first."""
    query = select(*columns(skill_revisions, SkillRevision)).filter_by(skill_id=skill.id)
    return [
        load(SkillRevision, row)
        for row in await conn.execute(query.order_by(skill_revisions.c.version.desc()).limit(limit))
    ]


async def attach(conn: Connection, agent: Agent, skill: Skill) -> None:
    """An agent's first skill brings the tool that opens them."""
    held = (await conn.execute(select(func.count()).where(agent_skills.c.agent_id == agent.memory_id))).scalar_one()
    if held >= MAX_SKILLS:
        raise Invalid(f"An agent can have {MAX_SKILLS} skills.")
    row = insert(agent_skills).values(agent_id=agent.memory_id, skill_id=skill.id, name=skill.name)
    try:
        await conn.execute(row.on_conflict_do_nothing(index_elements=["agent_id", "skill_id"]))
    except exc.IntegrityError:
        raise Conflict(f"The agent already has another skill named {skill.name}.") from None
    if not held:
        await tools.attach(conn, agent.memory_id, await tools.resolve(conn, agent.tenant_id, [SKILL_OPEN]))


async def detach(conn: Connection, agent: Agent, skill_id: str, *, keep: bool = False) -> None:
    """Unless told to `keep` it, deletes the skill too if it was made for this agent and no other has it."""
    mine = agent_skills.c.agent_id == agent.memory_id
    if not keep:
        await delete_rows(conn, skills, skills.c.id == skill_id, skills.c.id.in_(own_ids([agent.memory_id])))
    await conn.execute(delete(agent_skills).where(mine, agent_skills.c.skill_id == skill_id))
    if not await conn.scalar(select(agent_skills.c.name).where(mine).limit(1)):
        for tool in await tools.existing(conn, agent.tenant_id, [SKILL_OPEN]):
            await tools.detach(conn, agent.memory_id, tool)


async def remove(conn: Connection, skill: Skill) -> None:
    await delete_rows(conn, skills, skills.c.id == skill.id)


async def is_own(conn: Connection, agent: Agent, skill: Skill) -> bool:
    return bool(await conn.scalar(own_ids([agent.memory_id]).where(skills.c.id == skill.id)))


def own_ids(agent_ids: Sequence[str]) -> Select[str]:
    """The skills that were made for these agents, and that no other has."""
    others = select(agent_skills).where(
        agent_skills.c.skill_id == skills.c.id, agent_skills.c.agent_id.not_in(agent_ids)
    )
    return (
        select(skills.c.id)
        .where(skills.c.created_with.in_(agent_ids), ~others.correlate(skills).exists())
        .correlate(None)
    )

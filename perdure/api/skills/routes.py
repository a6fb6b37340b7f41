"""Routes for skills, their history, and which agents have them."""

import asyncio
from typing import Annotated

from fastapi import Path, Query, UploadFile
from pydantic import Field

from perdure.api import routing
from perdure.api.blocks.shapes import RestoreRequest, Version
from perdure.api.dependencies import Caller, Scope
from perdure.api.shapes import AgentId, Input, LongPageQuery
from perdure.domain.agents import Agent
from perdure.domain.errors import Conflict, NotFound
from perdure.domain.ids import id_pattern
from perdure.domain.memory.blocks import Author
from perdure.domain.memory.skills import Skill, SkillFiles, SkillRevision
from perdure.memory.skills import checks
from perdure.memory.skills import store as skills
from perdure.store.db.database import Connection

routes = routing.router("skills")
SkillId = Annotated[str, Path(pattern=id_pattern("skill"))]
SkillName = Annotated[str, Path(max_length=64)]
_OF_AGENT, _ONE = "/agents/{agent_id}/skills", "/skills/{skill_id}"


class SkillInput(Input):
    files: dict[str, str] = Field(description="Text, by path. One is SKILL.md.")
    binary_files: dict[str, str] = Field({}, description="Base64, by path.")
    if_version: Version | None = Field(None, description="The change is refused unless the skill is at this one.")

    def content(self) -> SkillFiles:
        return SkillFiles(files=self.files, binary_files=self.binary_files)


class WholeSkill(SkillFiles, Skill):
    pass


@routes.put(_OF_AGENT + "/{name}")
async def put_agent_skill(caller: Caller, agent_id: AgentId, name: SkillName, body: SkillInput) -> Skill:
    """Gives an agent a new skill, or replaces the files of its skill of that name, for all who share it."""
    return await _put(caller, await caller.agent(agent_id), body.content(), name, body.if_version)


@routes.post(_OF_AGENT + "/upload")
async def upload_agent_skill(caller: Caller, agent_id: AgentId, file: UploadFile) -> Skill:
    """The same, from a zip of a skill's folder, or from a SKILL.md alone."""
    read = checks.from_markdown if (file.filename or "").lower().endswith(".md") else checks.from_zip
    return await _put(caller, await caller.agent(agent_id), await asyncio.to_thread(read, file.file))


async def _put(
    scope: Scope, agent: Agent, content: SkillFiles, wanted_name: str | None = None, if_version: int | None = None
) -> Skill:
    name, description = await asyncio.to_thread(checks.described, content, wanted_name)
    async with scope.database.transaction() as conn:
        await scope.locked_agent(conn, agent.memory_id)
        _check_version(old := await skills.named(conn, agent, name, lock=True), if_version)
        if old:
            return await skills.revise(conn, old, description, content, Author())
        skill = Skill(name=name, description=description, created_with=agent.memory_id)
        await skills.create(conn, scope.tenant_id, skill, content, Author())
        await skills.attach(conn, agent, skill)
    return skill


def _check_version(skill: Skill | None, expected: int | None) -> None:
    if expected not in (None, skill and skill.version):
        raise Conflict(f"The skill is not at version {expected}. Read it again.")


@routes.get(_OF_AGENT)
async def list_agent_skills(caller: Caller, agent_id: AgentId) -> list[Skill]:
    """All of them, by name."""
    agent = await caller.agent(agent_id)
    async with caller.database.connection() as conn:
        return await skills.of_agent(conn, agent)


@routes.get(_OF_AGENT + "/{name}")
async def retrieve_agent_skill(caller: Caller, agent_id: AgentId, name: SkillName) -> WholeSkill:
    agent = await caller.agent(agent_id)
    async with caller.database.connection() as conn:
        return await _whole(conn, await _named(conn, agent, name))


@routes.delete(_OF_AGENT + "/{name}")
async def remove_agent_skill(caller: Caller, agent_id: AgentId, name: SkillName) -> dict[str, str]:
    """Also deletes it, if it was made for this agent and no other has it."""
    agent = await caller.agent(agent_id)
    async with caller.database.transaction() as conn:
        await skills.detach(conn, agent, (await _named(conn, agent, name)).id)
    return {"message": f"The agent no longer has the skill {name}."}


async def _named(conn: Connection, agent: Agent, name: str) -> Skill:
    if skill := await skills.named(conn, agent, name):
        return skill
    raise NotFound(f"The agent has no skill named {name}.")


async def _whole(conn: Connection, skill: Skill, version: int | None = None) -> WholeSkill:
    content = await skills.files_of(conn, skill, version)
    return WholeSkill(**dict(skill.but(version=version or skill.version)), **dict(content))


@routes.patch(_OF_AGENT + "/attach/{skill_id}")
async def attach_skill(caller: Caller, agent_id: AgentId, skill_id: SkillId) -> Skill:
    """Shares a skill. No agent can write one that is shared."""
    agent = await caller.agent(agent_id)
    async with caller.database.transaction() as conn:
        await caller.locked_agent(conn, agent.memory_id)
        await skills.attach(conn, agent, skill := await skills.get(conn, caller.tenant_id, skill_id, lock=True))
    return skill


@routes.post("/skills/")
async def create_skill(caller: Caller, body: SkillInput) -> Skill:
    """One that belongs to no agent, to attach or to name in a template's `skill_ids`."""
    _check_version(None, body.if_version)
    name, description = await asyncio.to_thread(checks.described, body.content())
    async with caller.database.transaction() as conn:
        await skills.create(
            conn, caller.tenant_id, skill := Skill(name=name, description=description), body.content(), Author()
        )
    return skill


@routes.get("/skills/")
async def list_skills(caller: Caller, query: Annotated[LongPageQuery, Query()]) -> list[Skill]:
    async with caller.database.connection() as conn:
        return await skills.page_of(conn, caller.tenant_id, query.page(caller.tenant_id, "desc"))


@routes.get(_ONE)
async def retrieve_skill(
    caller: Caller, skill_id: SkillId, version: Annotated[Version | None, Query()] = None
) -> WholeSkill:
    async with caller.database.connection() as conn:
        return await _whole(conn, await skills.get(conn, caller.tenant_id, skill_id), version)


@routes.put(_ONE)
async def update_skill(caller: Caller, skill_id: SkillId, body: SkillInput) -> Skill:
    """Its agents see the change in their next run."""
    return await _revised(caller, skill_id, body.content(), body.if_version)


@routes.get(_ONE + "/revisions")
async def list_skill_revisions(
    caller: Caller, skill_id: SkillId, limit: Annotated[int, Query(ge=1, le=1000)] = 100
) -> list[SkillRevision]:
    """Newest first."""
    async with caller.database.connection() as conn:
        return await skills.revisions(conn, await skills.get(conn, caller.tenant_id, skill_id), limit)


@routes.post(_ONE + "/restore")
async def restore_skill(caller: Caller, skill_id: SkillId, body: RestoreRequest) -> Skill:
    """Makes a new version with an earlier one's files."""
    async with caller.database.connection() as conn:
        content = await skills.files_of(conn, await skills.get(conn, caller.tenant_id, skill_id), body.version)
    return await _revised(caller, skill_id, content, body.if_version)


async def _revised(scope: Scope, skill_id: str, content: SkillFiles, if_version: int | None) -> Skill:
    async with scope.database.connection() as conn:
        name = (await skills.get(conn, scope.tenant_id, skill_id)).name
    _, description = await asyncio.to_thread(checks.described, content, name)
    async with scope.database.transaction() as conn:
        _check_version(skill := await skills.get(conn, scope.tenant_id, skill_id, lock=True), if_version)
        return await skills.revise(conn, skill, description, content, Author())


@routes.delete(_ONE)
async def delete_skill(caller: Caller, skill_id: SkillId) -> dict[str, str]:
    """With its history, from every agent that has it."""
    async with caller.database.transaction() as conn:
        await skills.remove(conn, await skills.get(conn, caller.tenant_id, skill_id))
    return {"message": f"Skill {skill_id} was deleted."}

"""Enough about an agent's blocks, facts, folders and skills to tell, in one query, whether any has changed."""

from typing import NamedTuple

from sqlalchemy import Text, bindparam, cast, false, func, literal, select, union_all

from perdure.domain.agents import Agent
from perdure.domain.memory.passages import ArchiveKind
from perdure.memory import facts
from perdure.store.db.database import Connection
from perdure.store.db.schema import agent_archives, agent_blocks, agent_skills, archives, blocks, fact_ledgers, skills

SKILLS = "skills"
_FACTS_VERSION = select(fact_ledgers.c.version).filter_by(agent_id=bindparam("owner")).scalar_subquery()
_STAMPS = union_all(
    select(blocks.c.id, blocks.c.version, agent_blocks.c.read_only, agent_blocks.c.ordinal)
    .join(agent_blocks, agent_blocks.c.block_id == blocks.c.id)
    .where(agent_blocks.c.agent_id == bindparam("agent")),
    select(literal(facts.STAMP), func.coalesce(_FACTS_VERSION, 0), false(), literal(0)),
    select(archives.c.id, archives.c.version + agent_archives.c.version, false(), agent_archives.c.ordinal)
    .join(agent_archives)
    .where(agent_archives.c.agent_id == bindparam("agent"), archives.c.kind == ArchiveKind.FOLDER),
    # One for all its skills, and none if it has none.
    select(literal(SKILLS), func.sum(func.hashtext(skills.c.id + cast(skills.c.version, Text))), false(), literal(0))
    .join_from(agent_skills, skills)
    .where(agent_skills.c.agent_id == bindparam("owner"))
    .having(func.count() > 0),
).order_by("ordinal", "id")


class MemoryVersion(NamedTuple):
    """The version of one block, folder or set of facts that a prompt shows."""

    id: str
    version: int
    restricted: bool


async def of_agent(conn: Connection, agent: Agent) -> list[MemoryVersion]:
    return [
        MemoryVersion(*row[:3]) for row in await conn.read_ahead(_STAMPS, {"agent": agent.id, "owner": agent.memory_id})
    ]

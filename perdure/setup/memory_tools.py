"""The tools that an agent loses only when they are named."""

from perdure.domain.agents import Agent
from perdure.domain.memory.passages import ArchiveKind
from perdure.domain.memory.skills import SKILL_OPEN
from perdure.domain.tools.tools import Tool
from perdure.memory import archives
from perdure.memory.context.instructions import is_for_memory
from perdure.memory.skills import store as skills
from perdure.store.agents import tools
from perdure.store.db.database import Connection
from perdure.tools.builtin.files import FILE_TOOLS
from perdure.tools.builtin.registry import default_tools


async def memory_tools(conn: Connection, agent: Agent) -> list[Tool]:
    """Those of its tools that keep its memory, that read its files and skills, or that its type cannot do without."""
    needed = set(default_tools(agent.type))
    if await archives.ids_of_agent(conn, agent, ArchiveKind.FOLDER):
        needed.update(FILE_TOOLS)
    if await skills.of_agent(conn, agent):
        needed.add(SKILL_OPEN)
    return [tool for tool in await tools.of_agent(conn, agent.id) if is_for_memory(tool) or tool.name in needed]

"""The file tools come with an agent's first folder, and go with its last."""

from collections.abc import Sequence

from perdure.domain.agents import Agent
from perdure.domain.errors import Invalid
from perdure.domain.memory.passages import ArchiveKind
from perdure.memory import archives
from perdure.store.agents import tools
from perdure.store.db.database import Connection
from perdure.tools.builtin.files import FILE_TOOLS


async def set_folders(conn: Connection, agent: Agent, folder_ids: Sequence[str]) -> None:
    if agent.serves_id and folder_ids:
        raise Invalid("A sleep-time agent reads no files. Attach the folder to the agent that it serves.")
    before = await archives.of_agent(conn, agent, ArchiveKind.FOLDER) if not agent.serves_id else []
    for folder in (folder for folder in before if folder.id not in folder_ids):
        await archives.detach(conn, agent, folder)
    for folder_id in folder_ids:
        await archives.attach(conn, agent, await archives.get(conn, agent.tenant_id, ArchiveKind.FOLDER, folder_id))
    if folder_ids and not before:
        await tools.attach(conn, agent.id, await tools.resolve(conn, agent.tenant_id, FILE_TOOLS))
    elif before and not folder_ids:
        for tool in await tools.resolve(conn, agent.tenant_id, FILE_TOOLS):
            await tools.detach(conn, agent.id, tool)


async def other_folders(conn: Connection, agent: Agent, folder_id: str) -> list[str]:
    return [each for each in await archives.ids_of_agent(conn, agent, ArchiveKind.FOLDER) if each != folder_id]

"""The built-in tools, and which of them a new agent gets."""

from perdure.domain.agents import AgentType
from perdure.domain.base import Json
from perdure.domain.tools import FINISH_EDITS, SEND_MESSAGE, Tool
from perdure.store import agents, tools
from perdure.store.database import Connection
from perdure.tools.builtin.base import Builtin, Edit, EditScope
from perdure.tools.builtin.core_memory import (
    CoreMemoryAppend,
    CoreMemoryReplace,
    MemoryInsert,
    MemoryReplace,
    MemoryRethink,
)
from perdure.tools.builtin.core_memory_as_files import Memory, MemoryApplyPatch
from perdure.tools.builtin.external_memory import ArchivalMemoryInsert, ArchivalMemorySearch, ConversationSearch
from perdure.tools.builtin.facts import FactAssert, FactRetract, FactSearch
from perdure.tools.builtin.files import GrepFiles, OpenFiles, SemanticSearchFiles
from perdure.tools.builtin.mail import AskAgent, AskTaggedAgents, ScheduleWakeup, SendToAgent
from perdure.tools.builtin.web import FetchWebpage
from perdure.tools.results import Result, as_result


class SendMessage(Edit):
    """Say something to the user. This ends your turn."""

    name = SEND_MESSAGE

    message: str

    async def apply(self, scope: EditScope) -> str:
        return "Sent."


class FinishEdits(Edit):
    """Say that the memory is up to date. This ends your pass."""

    name = FINISH_EDITS

    async def apply(self, scope: EditScope) -> str:
        return "Finished."


_ALL: tuple[type[Builtin], ...] = (
    SendMessage,
    ConversationSearch,
    MemoryInsert,
    MemoryReplace,
    MemoryRethink,
    CoreMemoryAppend,
    CoreMemoryReplace,
    ArchivalMemoryInsert,
    ArchivalMemorySearch,
    Memory,
    MemoryApplyPatch,
    FetchWebpage,
    SendToAgent,
    AskAgent,
    AskTaggedAgents,
    ScheduleWakeup,
    FactAssert,
    FactRetract,
    FactSearch,
    OpenFiles,
    GrepFiles,
    SemanticSearchFiles,
    FinishEdits,
)
BUILTINS = {builtin.name: builtin for builtin in _ALL}

BASE_TOOLS = {
    AgentType.LETTA_V1: [ConversationSearch.name, MemoryInsert.name, MemoryReplace.name],
    AgentType.MEMGPT_V2: [SEND_MESSAGE, ConversationSearch.name, MemoryInsert.name, MemoryReplace.name],
    AgentType.MEMGPT: [SEND_MESSAGE, ConversationSearch.name, CoreMemoryAppend.name, CoreMemoryReplace.name],
    AgentType.SLEEPTIME: [
        *(MemoryInsert.name, MemoryReplace.name, MemoryRethink.name, FINISH_EDITS),
        *(ConversationSearch.name, ArchivalMemoryInsert.name, FactAssert.name, FactRetract.name, FactSearch.name),
    ],
}


async def install(conn: Connection) -> None:
    """Gives every tenant this release's built-in tools, as rows that list and attach like any others."""
    for tenant_id in await agents.tenant_ids(conn):
        await install_for(conn, tenant_id)


async def install_for(conn: Connection, tenant_id: str) -> None:
    await tools.lock_names(conn, tenant_id)
    stored = {tool.name: tool for tool in await tools.existing(conn, tenant_id, [*BUILTINS])}
    for builtin in _ALL:
        new, old = builtin.as_tool(tenant_id), stored.get(builtin.name)
        # A user's tool keeps its name, if a later release brings a built-in one with the same.
        if old is None or (old.kind.built_in and old.revision != new.revision):
            await tools.save(conn, tenant_id, new)


async def edit(tool: Tool, arguments: Json, scope: EditScope) -> Result:
    parsed = BUILTINS[tool.name].parse(arguments)
    assert isinstance(parsed, Edit)
    return as_result(await parsed.apply(scope))

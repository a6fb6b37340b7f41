"""The list of built-in tools, and their rows in Postgres."""

from collections.abc import Sequence
from dataclasses import replace

from perdure.domain.agents import AgentType
from perdure.domain.base import Json
from perdure.domain.runs.waits import Question
from perdure.domain.tools.tools import Tool, Trait
from perdure.store.agents import agents, tools
from perdure.store.db.database import Connection
from perdure.tools.builtin.base import Ask, Builtin, Edit, EditScope
from perdure.tools.builtin.code import RunCode
from perdure.tools.builtin.core_memory import (
    CoreMemoryAppend,
    CoreMemoryReplace,
    MemoryInsert,
    MemoryReplace,
    MemoryRethink,
)
from perdure.tools.builtin.core_memory_as_files import Memory, MemoryApplyPatch
from perdure.tools.builtin.delegate import Delegate
from perdure.tools.builtin.external_memory import ArchivalMemoryInsert, ArchivalMemorySearch, ConversationSearch
from perdure.tools.builtin.facts import FactAssert, FactRetract, FactSearch
from perdure.tools.builtin.files import GrepFiles, OpenFiles, SemanticSearchFiles
from perdure.tools.builtin.mail import AskAgent, AskTaggedAgents, ScheduleWakeup, SendToAgent, TellCustomer
from perdure.tools.builtin.script import RunScript
from perdure.tools.builtin.skills import SkillOpen, SkillWrite
from perdure.tools.builtin.turn_ends import FinishEdits, SendMessage
from perdure.tools.builtin.wait import Wait
from perdure.tools.builtin.web import FetchWebpage
from perdure.tools.builtin.web_search import WebSearch
from perdure.tools.results import Result, as_result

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
    SkillOpen,
    SkillWrite,
    RunCode,
    WebSearch,
    Delegate,
    TellCustomer,
    Wait,
    RunScript,
)
BUILTINS = {builtin.name: builtin for builtin in _ALL}


def default_tools(agent_type: AgentType, *, with_sleeptime: bool = False) -> list[str]:
    """The tools that a new agent gets. With a sleep-time agent, it leaves its blocks to that."""
    own = [tool for tool in _ALL if agent_type in tool.default_for]
    if with_sleeptime:
        own = [tool for tool in own if Trait.EDITS_BLOCKS not in tool.traits]
        own += [tool for tool in _ALL if tool.default_with_sleeptime]
    return [tool.name for tool in own]


def has_trait(name: str, trait: Trait) -> bool:
    return name in BUILTINS and trait in BUILTINS[name].traits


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


async def answer_to(conn: Connection, name: str, asked: Sequence[Question]) -> Result:
    """The result of a call to other agents, once its questions are resolved. Each reply in it is clipped already."""
    tool = BUILTINS[name]
    assert issubclass(tool, Ask)
    return replace(tool.result(asked), files=await tool.files(conn, asked))

"""Runs a tool for an API caller, outside any run. Rules and approvals bind models, not callers."""

from perdure.api.dependencies import Scope
from perdure.domain.agents import Agent
from perdure.domain.base import Json
from perdure.domain.errors import Conflict, Invalid, Refusal
from perdure.domain.ids import new_id
from perdure.domain.memory.blocks import Author
from perdure.domain.runs.runs import RunOptions
from perdure.domain.tools.tools import Tool, ToolKind
from perdure.memory.context import snapshots
from perdure.store.agents import audit, tools
from perdure.store.db.database import Connection
from perdure.store.runs import conversations
from perdure.tools.builtin.base import EditScope
from perdure.tools.builtin.core_memory import apply_changes
from perdure.tools.builtin.registry import edit
from perdure.tools.results import Result, failure, from_worker
from perdure.tools.toolbox import Invocation


def refuse_second_try(scope: Scope, tool: Tool) -> None:
    if scope.is_resent and (tool.kind is ToolKind.EDIT or not tool.idempotent):
        raise Conflict(
            f"The client has sent this request again, and the first may have run {tool.name}. It was not run twice."
        )


async def run_directly(scope: Scope, agent: Agent, tool: Tool, arguments: Json) -> Result:
    refuse_second_try(scope, tool)
    if tool.kind in (ToolKind.ASK, ToolKind.WORKFLOW, ToolKind.SCRIPT):
        raise Invalid(f"Only a run can wait, so {tool.name} cannot be run directly.")
    # Run by another tool, it spends from the mail budget of that one's run.
    call = Invocation(tool, arguments, agent, new_id("call"), scope.tool.run_id if scope.tool else None)
    runtime = scope.services.runtime
    await audit.store_now(scope.database)
    try:
        if tool.kind is ToolKind.WORKER:
            return from_worker(
                await runtime.workflows.call_worker_tool(await runtime.toolbox.dispatch(call)), tool.task_queue
            )
        if tool.kind is ToolKind.EDIT:
            async with scope.database.transaction() as conn:
                return await edit(tool, arguments, await _edit_scope(conn, scope, agent))
        async with runtime.toolbox.prepared(call, scope.services.call_api) as run:
            result = await run()
    except Refusal as refusal:
        return failure(str(refusal))
    if not result.block_changes:
        return result
    async with scope.database.transaction() as conn:
        return await apply_changes(await _edit_scope(conn, scope, agent), result)


async def _edit_scope(conn: Connection, scope: Scope, agent: Agent) -> EditScope:
    setup = snapshots.Setup.of(agent, await tools.pins(conn, agent.id), RunOptions(), scope.models.providers)
    snapshot = await snapshots.build(conn, setup, await conversations.get(conn, agent.id), basis="")
    return EditScope(conn, agent, None, snapshot, Author(), None, scope.services.runtime.settings)

"""What differs for a talk key: what it is shown, which tools it runs, and which runs it can stop."""

from perdure.api.dependencies import Scope
from perdure.api.messages.shapes import CustomersView, View
from perdure.domain.agents import Agent
from perdure.domain.json_schema import object_schema
from perdure.domain.tools.tools import ToolSchema
from perdure.store.db.database import Connection
from perdure.store.runs import approvals, runs, turns


async def view_for(scope: Scope, asked: View) -> View:
    return CustomersView.of(await _agent_of(scope)) if scope.talk_key else asked


async def _agent_of(scope: Scope) -> Agent:
    assert scope.talk_key
    return await scope.agent(scope.talk_key.agent_id or "", metadata=False)


def browser_tools(agent: Agent) -> list[ToolSchema]:
    """The agent declares them, since a tool's description is an instruction, and a customer may give none."""
    return [
        ToolSchema(name=tool.name, description=tool.description, parameters=object_schema(tool.parameters, tool.name))
        for tool in agent.chat.client_tools
    ]


async def own_work(conn: Connection, scope: Scope, conversation_id: str) -> list[str]:
    """The unfinished or paused runs that a talk key may cancel: its own, where nobody else shares their turn."""
    found = await runs.unfinished(conn, conversation_id)
    if paused_id := await approvals.paused_run_id(conn, conversation_id):
        found.append(await runs.get(conn, scope.tenant_id, paused_id))
    own = [run for run in found if scope.owns(run) and not run.options.verdict]
    shared = {run.turn_id for run in await turns.runs_of(conn, [run.id for run in own]) if not scope.owns(run)}
    return [run.id for run in own if run.turn_id not in shared]

"""Routes for sleep-time agents and their passes."""

from datetime import datetime
from typing import Annotated, Literal

from fastapi import Path, Query
from pydantic import BaseModel, Field

from perdure.api import routing
from perdure.api.dependencies import Caller
from perdure.api.wire.agents import Frequency, Group
from perdure.api.wire.common import AgentId, Input, PageQuery
from perdure.domain.agents import Agent, Sleeptime
from perdure.domain.errors import NotFound
from perdure.domain.ids import id_pattern
from perdure.domain.messages import ToolResult
from perdure.domain.runs import Run, RunStatus
from perdure.domain.tools import Trait
from perdure.memory import blocks
from perdure.setup import sleeptime as sleeptime_setup
from perdure.store import messages, runs
from perdure.store.database import Connection
from perdure.store.runs import RunFilter
from perdure.tools.builtin.registry import has_trait

routes = routing.router("sleep-time")
GroupId = Annotated[str, Path(pattern=id_pattern("group"))]


class ManagerConfig(Input):
    without_effect = ("manager_agent_id",)  # A group's id says whose it is.

    manager_type: Literal["sleeptime"] = "sleeptime"
    sleeptime_agent_frequency: Frequency


class GroupUpdate(Input):
    manager_config: ManagerConfig


class BlockChange(BaseModel):
    block_id: str
    label: str
    version: int
    diff: str


class Write(BaseModel):
    tool: str
    arguments: str
    ok: bool
    result: str


class Pass(BaseModel):
    id: str = Field(description="That of its run.")
    status: RunStatus
    error: str | None
    conversation_id: str
    message_ids: list[str] = Field(description="What it read.")
    blocks: list[BlockChange]
    writes: list[Write] = Field(description="To blocks, facts and archival memory, the refused ones too.")
    created_at: datetime


def _settings(agent: Agent) -> Sleeptime:
    if not agent.sleeptime:
        raise NotFound(f"Agent {agent.id} has no sleep-time agent.")
    return agent.sleeptime


@routes.get("/groups/{group_id}")
async def retrieve_group(caller: Caller, group_id: GroupId) -> Group:
    agent = await caller.agent(group_id.replace("group", "agent"))
    return Group.of(agent, _settings(agent))


@routes.patch("/groups/{group_id}")
async def update_group(caller: Caller, group_id: GroupId, body: GroupUpdate) -> Group:
    async with caller.database.transaction() as conn:
        _settings(agent := await caller.locked_agent(conn, group_id.replace("group", "agent")))
        pace = {"frequency": body.manager_config.sleeptime_agent_frequency}
        agent = await sleeptime_setup.configure(conn, agent.revised().overriding(["sleeptime"]), pace, None)
    return Group.of(agent, _settings(agent))


@routes.get("/agents/{agent_id}/passes")
async def list_passes(caller: Caller, agent_id: AgentId, query: Annotated[PageQuery, Query()]) -> list[Pass]:
    """What the agent's sleep-time agent read and changed, newest first."""
    of_helper = RunFilter([_settings(await caller.agent(agent_id)).helper_id], passes=True)
    async with caller.database.connection() as conn:
        return [
            await _shown(conn, run)
            for run in await runs.search(conn, caller.tenant_id, of_helper, query.page(caller.tenant_id, "desc"))
        ]


async def _shown(conn: Connection, run: Run) -> Pass:
    assert run.options.reflection
    written = await messages.of_run(conn, run.id)
    arguments = {call.id: call.arguments for message in written for call in message.calls}
    results = [part for message in written for part in message.parts if isinstance(part, ToolResult)]
    revisions = await blocks.revisions_in(conn, [message.step_id for message in written if message.step_id])
    return Pass(
        **run.model_dump(include={"id", "status"}),
        error=run.failure.message if run.failure else None,
        conversation_id=run.options.reflection.conversation_id,
        message_ids=written[0].cites if written else [],
        blocks=[BlockChange(**dict(each), diff=await blocks.diff(conn, each)) for each in revisions],
        writes=[
            Write(tool=r.tool, arguments=arguments.get(r.call_id, "{}"), ok=r.ok, result=r.text)
            for r in results
            if has_trait(r.tool, Trait.WRITES_MEMORY) or not r.ok
        ],
        created_at=run.created_at,
    )

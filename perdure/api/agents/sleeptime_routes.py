"""Routes for sleep-time agents and their passes."""

from typing import Annotated, Literal

from fastapi import Path, Query

from perdure.api import routing
from perdure.api.agents.passes import Pass, shown_pass
from perdure.api.agents.shapes import Frequency, Group
from perdure.api.dependencies import Caller
from perdure.api.shapes import AgentId, Input, PageQuery
from perdure.domain.agents import Agent, Sleeptime
from perdure.domain.errors import NotFound
from perdure.domain.ids import id_pattern
from perdure.setup import sleeptime as sleeptime_setup
from perdure.store.runs import runs
from perdure.store.runs.runs import RunFilter

routes = routing.router("sleep-time")
GroupId = Annotated[str, Path(pattern=id_pattern("group"))]


class ManagerConfig(Input):
    without_effect = ("manager_agent_id",)  # A group's id says whose it is.

    manager_type: Literal["sleeptime"] = "sleeptime"
    sleeptime_agent_frequency: Frequency


class GroupUpdate(Input):
    manager_config: ManagerConfig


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
    """What the agent's sleep-time agent read and changed, and what was learned from `remember`. Newest first."""
    agent, page = await caller.agent(agent_id), query.page(caller.tenant_id, "desc")
    async with caller.database.connection() as conn:
        found = await runs.search(conn, caller.tenant_id, RunFilter(agent.with_helper, passes=True), page)
        if not (found or query.after or query.before):
            _settings(agent)
        return [await shown_pass(conn, run) for run in found]

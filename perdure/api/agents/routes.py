"""Routes that create, read, update and delete agents."""

from typing import Annotated

from fastapi import Query, Response

from perdure.api import routing
from perdure.api.agents import agent_creation, agent_updates
from perdure.api.agents.agent_states import state_of, states_of
from perdure.api.agents.shapes import AgentCreate, AgentQuery, AgentState, AgentUpdate, IncludeQuery
from perdure.api.dependencies import Caller, Scope
from perdure.api.erasures import forgetting
from perdure.api.erasures.shapes import ErasureResponse
from perdure.api.runs.shapes import RunResponse
from perdure.api.shapes import AgentId, Input, PageQuery, order_from
from perdure.memory.owned import deleting
from perdure.setup import sleeptime as sleeptime_setup
from perdure.store.agents import agents
from perdure.store.runs import backlog, holds, refusals
from perdure.store.runs.refusals import Refused

routes = routing.router("agents")


@routes.post("/agents/")
async def create_agent(caller: Caller, body: AgentCreate) -> AgentState:
    return await state_of(caller, await agent_creation.create_agent(caller, body))


@routes.get("/agents/")
async def list_agents(caller: Caller, query: Annotated[AgentQuery, Query()]) -> list[AgentState]:
    page = query.page(caller.tenant_id, order_from(query.ascending))
    async with caller.database.connection() as conn:
        found = await agents.search(conn, caller.tenant_id, query.filter(), page, query.sort_by or query.order_by)
        return await states_of(conn, found)


@routes.get("/agents/{agent_id}")
async def retrieve_agent(caller: Caller, agent_id: AgentId, _: Annotated[IncludeQuery, Query()]) -> AgentState:
    return await state_of(caller, await caller.agent(agent_id))


@routes.patch("/agents/{agent_id}")
async def update_agent(caller: Caller, agent_id: AgentId, body: AgentUpdate) -> AgentState:
    return await state_of(caller, await agent_updates.update_agent(caller, agent_id, body))


@routes.delete("/agents/{agent_id}")
async def delete_agent(
    caller: Caller, agent_id: AgentId, response: Response, purge: bool = False
) -> dict[str, str] | ErasureResponse:
    """Also deletes its conversations, schedules and archive, and the blocks made with it that no other agent uses.

    `purge` adds its forks, all that only it used, and its workflows' histories, and answers with a receipt.
    It also works on an agent that has been deleted already.
    """
    if purge:
        return await forgetting.receipt(caller, (await forgetting.purge_agent(caller, agent_id)).id, response)
    async with caller.database.transaction() as conn:
        if serves_id := (await agents.get(conn, caller.tenant_id, agent_id)).serves_id:
            served = await caller.locked_agent(conn, serves_id)
            await sleeptime_setup.turn_off(conn, served.revised().overriding(["sleeptime"]))
        else:
            await deleting.remove_agent(conn, await caller.locked_agent(conn, agent_id))
    return {"message": f"Agent {agent_id} was deleted."}


@routes.post("/agents/{agent_id}/pause")
async def pause_agent(caller: Caller, agent_id: AgentId, _: Input | None = None) -> AgentState:
    """Its turns stop before their next model call or outside effect, and its messages queue."""
    return await _set_paused(caller, agent_id, paused=True)


@routes.post("/agents/{agent_id}/resume")
async def resume_agent(caller: Caller, agent_id: AgentId, _: Input | None = None) -> AgentState:
    """Its turns go on from where they stopped. While its template is paused, it stays `paused`."""
    return await _set_paused(caller, agent_id, paused=False)


async def _set_paused(scope: Scope, agent_id: str, *, paused: bool) -> AgentState:
    agent = await scope.agent(agent_id)
    async with scope.database.transaction() as conn:
        await holds.pause_agent(conn, agent, paused=paused)
    return await state_of(scope, agent)


@routes.get("/agents/{agent_id}/refusals")
async def list_refusals(caller: Caller, agent_id: AgentId, query: Annotated[PageQuery, Query()]) -> list[Refused]:
    """Signals and writes that were refused, and deliveries that were given up, newest first."""
    agent = await caller.agent(agent_id)
    async with caller.database.connection() as conn:
        return await refusals.page_of(conn, agent.id, query.page(caller.tenant_id, "desc"))


@routes.get("/agents/{agent_id}/inbox")
async def list_unfinished_runs(caller: Caller, agent_id: AgentId) -> list[RunResponse]:
    """The first 100 of its unfinished runs, with why each waits. Unlike `/runs/`, it has compactions and resets."""
    agent = await caller.agent(agent_id, metadata=False)
    async with caller.database.connection() as conn:
        return [RunResponse.of(run) for run in await backlog.of_agent(conn, agent.id, 100)]

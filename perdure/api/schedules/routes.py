"""Routes for messages that are sent at a set time."""

from typing import Annotated

from fastapi import Path, Query

from perdure.api import routing
from perdure.api.dependencies import Caller
from perdure.api.messages.messaging import checked_webhook
from perdure.api.schedules.shapes import ScheduleCreate, ScheduleCreated, SchedulePage, ScheduleResponse
from perdure.api.shapes import MAX_PAGE, AgentId
from perdure.domain.base import now
from perdure.domain.ids import id_pattern
from perdure.domain.paging import Page
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.runs import RunOptions
from perdure.domain.runs.schedules import Schedule, next_match
from perdure.store.runs import schedules

routes = routing.router("schedules")
_SCHEDULES = "/agents/{agent_id}/schedule"
ScheduleId = Annotated[str, Path(pattern=id_pattern("schedule"))]


@routes.post(_SCHEDULES)
async def create_schedule(caller: Caller, agent_id: AgentId, body: ScheduleCreate) -> ScheduleCreated:
    await checked_webhook(caller, body.callback_url)
    cron, said = body.schedule.cron_expression, [message.message() for message in body.messages]
    async with caller.database.transaction() as conn:
        agent = await caller.locked_agent(conn, agent_id)
        schedule = Schedule(
            tenant_id=agent.tenant_id,
            agent_id=agent.id,
            conversation_id=agent.id,
            messages=said,
            options=RunOptions(
                **body.given("max_steps", "if_busy", "merge_seconds", "respond"),
                audience=body.audience,
                askers=[caller.actor.id],
                background=True,
                view=body.given("include_return_message_types"),
            ),
            callback_url=body.callback_url or None,
            cron=cron,
            due_at=body.schedule.moment() if cron is None else next_match(cron, agent.timezone, now()),
        )
        await schedules.add(conn, schedule)
    caller.services.waker.wake(ConversationRef.main(agent.id))  # To set its timer.
    return ScheduleCreated(id=schedule.id, next_scheduled_at=schedule.due_at.isoformat())


@routes.get(_SCHEDULES)
async def list_schedules(
    caller: Caller, agent_id: AgentId, after: str | None = None, limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 100
) -> SchedulePage:
    """Those that have yet to fire, the agent's own wake-ups included."""
    agent = await caller.agent(agent_id)
    async with caller.database.connection() as conn:
        found = await schedules.page_of(
            conn, agent.id, Page(limit + 1, ascending=True, after=after, tenant_id=caller.tenant_id)
        )
    return SchedulePage(scheduled_messages=[*map(ScheduleResponse.of, found[:limit])], has_next_page=len(found) > limit)


@routes.get(_SCHEDULES + "/{schedule_id}")
async def retrieve_schedule(caller: Caller, agent_id: AgentId, schedule_id: ScheduleId) -> ScheduleResponse:
    agent = await caller.agent(agent_id)
    async with caller.database.connection() as conn:
        return ScheduleResponse.of(await schedules.get(conn, agent.id, schedule_id))


@routes.delete(_SCHEDULES + "/{schedule_id}")
async def delete_schedule(caller: Caller, agent_id: AgentId, schedule_id: ScheduleId) -> dict[str, bool]:
    agent = await caller.agent(agent_id)
    async with caller.database.connection() as conn:
        await schedules.remove(conn, await schedules.get(conn, agent.id, schedule_id))
    return {"success": True}

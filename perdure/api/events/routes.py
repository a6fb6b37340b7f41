"""Routes that follow an agent, or all of a tenant's."""

from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from fastapi import Query
from fastapi.responses import StreamingResponse
from pydantic import Field
from sqlalchemy.exc import SQLAlchemyError

from perdure.api import routing
from perdure.api.dependencies import Caller, Scope
from perdure.api.messages import streaming
from perdure.api.shapes import MAX_PAGE, AgentId, Input
from perdure.domain.base import Json, given
from perdure.domain.errors import Invalid
from perdure.domain.runs.events import Event
from perdure.store.db.database import is_transient
from perdure.store.runs import events

routes = routing.router("events")
_MAX_SEQ = 2**63 - 1
_LIST_OR_STREAM: dict[int | str, dict[str, Any]] = {200: {"model": list[Event], "content": {"text/event-stream": {}}}}


class FeedQuery(Input):
    after: Annotated[int, Field(ge=0, le=_MAX_SEQ)] | Literal["latest"] = Field(0, description="An event's `seq`.")
    limit: int = Field(MAX_PAGE, ge=1, le=MAX_PAGE, description="Of a list.")
    stream: bool = Field(False, description="Server-sent events, for ever. So does `Accept: text/event-stream`.")
    conversation_id: str | None = None
    run_id: str | None = None


@routes.get("/agents/{agent_id}/events", response_model=None, responses=_LIST_OR_STREAM)
async def list_agent_events(
    caller: Caller, agent_id: AgentId, query: Annotated[FeedQuery, Query()]
) -> list[Event] | StreamingResponse:
    """Runs, steps, calls, waits, memory edits and tools' progress, in order. A talk key sees only its runs."""
    return await _answer(caller, (await caller.agent(agent_id, metadata=False)).id, query)


@routes.get("/events", response_model=None, responses=_LIST_OR_STREAM)
async def list_events(caller: Caller, query: Annotated[FeedQuery, Query()]) -> list[Event] | StreamingResponse:
    """Those of all agents."""
    return await _answer(caller, None, query)


async def _answer(scope: Scope, agent_id: str | None, query: FeedQuery) -> list[Event] | StreamingResponse:
    whose = {"tenant_id": scope.tenant_id, **given(agent_id=agent_id), **query.given("conversation_id", "run_id")}
    whose["customer"] = scope.customer
    await events.number(scope.database, scope.tenant_id)
    async with scope.database.connection() as conn:
        latest = await events.latest(conn, scope.tenant_id)
        after = latest if query.after == "latest" else query.after
        if not (query.stream or "text/event-stream" in scope.request.headers.get("accept", "")):
            return await events.after(conn, after, query.limit, **whose)
    resumed = scope.request.headers.get("last-event-id", "")  # A browser's EventSource sends it when it reconnects.
    if resumed and not (resumed.isdecimal() and len(resumed) < len(str(_MAX_SEQ))):
        raise Invalid("The header Last-Event-ID must be an event's `seq`.")
    return streaming.response(_frames(scope, agent_id, whose, int(resumed or after), latest))


async def _frames(scope: Scope, agent_id: str | None, whose: Json, after: int, latest: int) -> AsyncIterator[str]:
    """It ends when the server stops, or when the caller's key no longer holds."""
    runtime, is_behind = scope.services.runtime, True
    with runtime.feeds.subscribe(scope.tenant_id, agent_id, latest) as subscription:
        yield f"id: {after}\n\n"
        while scope.services.accepting:
            try:
                if not await scope.is_still_admitted():
                    return
                while is_behind:
                    async with scope.database.connection() as conn:
                        found = await events.after(conn, after, MAX_PAGE, **whose)
                    for event in found:
                        yield f"id: {event.seq}\ndata: {event.model_dump_json()}\n\n"
                        after = event.seq
                    is_behind = len(found) == MAX_PAGE
            except SQLAlchemyError as error:
                if not is_transient(error):
                    raise
            await subscription.any(1 if is_behind else runtime.settings.ping_seconds)
            if not (is_behind := subscription.take_news() or is_behind):
                yield streaming.KEEP_ALIVE

"""Routes that read a run, wait for it and stream it."""

from typing import Annotated
from urllib.parse import quote

from fastapi import Query, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from perdure.api import routing
from perdure.api.conversations.shapes import ResumeRequest
from perdure.api.dependencies import Caller
from perdure.api.messages import customers, streaming
from perdure.api.messages.history import page_of_messages, queued_input
from perdure.api.messages.shapes import LettaMessage, View
from perdure.api.runs import standing, turns
from perdure.api.runs.shapes import RunQuery, RunResponse, total_usage
from perdure.api.shapes import EVENT_STREAM, LongPageQuery, RunId, order_from
from perdure.api.steps.shapes import StepResponse
from perdure.domain.errors import Invalid
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.reports import Report
from perdure.domain.runs.runs import RunStatus
from perdure.store.runs import costs, runs, steps, verdicts
from perdure.store.runs.steps import StepFilter

routes = routing.router("runs")


class Standing(BaseModel):
    waits_for: str | None
    workflow_id: str
    workflow_url: str | None


class RunUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]
    completion_tokens_details: dict[str, int]


@routes.get("/runs/")
async def list_runs(caller: Caller, query: Annotated[RunQuery, Query()]) -> list[RunResponse]:
    page = query.page(caller.tenant_id, order_from(query.ascending))
    async with caller.database.connection() as conn:
        found = [*map(RunResponse.of, await runs.search(conn, caller.tenant_id, query.filter(), page))]
        spent = await costs.of_runs(conn, [run.id for run in found])
    return [run.model_copy(update={"cost": spent[run.id]}) for run in found]


@routes.get("/runs/{run_id}")
async def retrieve_run(caller: Caller, run_id: RunId) -> RunResponse:
    run = await caller.run(run_id)
    shown = turns.shown_run(caller, run)
    if not caller.talk_key:
        async with caller.database.connection() as conn:
            shown.waits = await standing.waits_of(conn, run)
            shown.verdicts = await verdicts.latest(conn, run.id, 100)
            shown.cost = (await costs.of_runs(conn, [run.id]))[run.id]
    return shown


@routes.get("/runs/{run_id}/messages")
async def list_run_messages(
    caller: Caller, run_id: RunId, query: Annotated[LongPageQuery, Query()]
) -> list[LettaMessage]:
    """Its input and its output. One that is still queued has its input, on one page."""
    run = await caller.run(run_id)
    view = await customers.view_for(caller, View(**run.options.view))
    async with caller.database.connection() as conn:
        queued = await queued_input(conn, run, view) if caller.owns(run) else []
        cursor = query.after or query.before
        if any(item.id == cursor for item in queued):
            return []
        if queued and run.status is RunStatus.CREATED and not cursor:
            return queued
        return await page_of_messages(
            conn, query.page(caller.tenant_id, "asc"), view, audience=caller.audience, run_id=run.served_by
        )


@routes.post("/runs/{run_id}/stream", response_class=StreamingResponse, responses=EVENT_STREAM)
async def resume_run_stream(caller: Caller, run_id: RunId, body: ResumeRequest | None = None) -> Response:
    """Streams any run, finished or not, from after a `seq_id`."""
    body = body or ResumeRequest()
    run = await caller.run(run_id)
    other_key = body.otid and caller.message_key([body.otid]) != run.idempotency_key
    if other_key or body.run_id not in (None, run.id) or body.agent_id not in (None, run.agent_id):
        raise Invalid("`run_id`, `agent_id` or `otid` names another run than the path does.")
    return streaming.resumable(caller, run, after=body.starting_after, pings=body.include_pings)


@routes.get("/runs/{run_id}/outcome")
async def retrieve_run_outcome(
    caller: Caller,
    run_id: RunId,
    wait_seconds: Annotated[float, Query(ge=0, le=60)] = 0,
    through_approvals: bool = False,
    through_late_results: bool = False,
) -> Report:
    """What the agent said, or why it did not. It follows the run across its pauses, and can wait for it."""
    return await turns.outcome(caller, await caller.run(run_id), wait_seconds, through_approvals, through_late_results)


@routes.get("/runs/{run_id}/standing")
async def retrieve_run_standing(caller: Caller, run_id: RunId) -> Standing:
    """Why a run has not ended, and where to find its workflow."""
    settings = caller.services.runtime.settings
    async with caller.database.snapshot() as conn:
        run = await runs.get(conn, caller.tenant_id, run_id)
        reason = standing.in_words(await standing.waits_of(conn, run))
    workflow_id = ConversationRef(agent_id=run.agent_id, conversation_id=run.conversation_id).workflow_id
    path = f"/namespaces/{quote(settings.temporal_namespace, safe='')}/workflows/{quote(workflow_id, safe='')}"
    return Standing(
        waits_for=reason,
        workflow_id=workflow_id,
        workflow_url=settings.temporal_ui_url and settings.temporal_ui_url + path,
    )


@routes.get("/runs/{run_id}/steps")
async def list_run_steps(caller: Caller, run_id: RunId, query: Annotated[LongPageQuery, Query()]) -> list[StepResponse]:
    async with caller.database.connection() as conn:
        of_run = StepFilter(run_id=(await runs.get(conn, caller.tenant_id, run_id)).id)
        found = await steps.search(conn, caller.tenant_id, of_run, query.page(caller.tenant_id, "desc"))
    return [StepResponse.of(step, caller.prices) for step in found]


@routes.get("/runs/{run_id}/usage")
async def retrieve_run_usage(caller: Caller, run_id: RunId) -> RunUsage:
    async with caller.database.connection() as conn:
        usage = total_usage(await steps.of_run(conn, (await runs.get(conn, caller.tenant_id, run_id)).id))
    cached = {"cached_tokens": usage.cached_tokens, "cache_read_tokens": usage.cached_tokens}
    return RunUsage(
        **dict(usage),
        total_tokens=usage.total_tokens,
        prompt_tokens_details={**cached, "cache_creation_tokens": usage.cache_write_tokens},
        completion_tokens_details={"reasoning_tokens": usage.reasoning_tokens},
    )

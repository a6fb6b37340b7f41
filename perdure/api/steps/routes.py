"""Routes that list steps and show their prompts again."""

from contextlib import suppress
from datetime import datetime
from typing import Annotated

from fastapi import Query
from pydantic import BaseModel, Field

from perdure.api import routing
from perdure.api.dependencies import Caller, Scope
from perdure.api.messages.history import page_of_messages
from perdure.api.messages.shapes import LettaMessage, View
from perdure.api.runs.shapes import nanoseconds
from perdure.api.shapes import Input, LongPageQuery, StepId, Tags
from perdure.api.steps.shapes import CallResponse, Feedback, StepQuery, StepResponse, StepWithCalls
from perdure.domain.base import Json
from perdure.domain.errors import NotFound
from perdure.domain.runs.messages import Role
from perdure.domain.runs.steps import Step, StepKind
from perdure.memory import blocks
from perdure.memory.context.requests import past_request
from perdure.store.runs import inner_calls, messages, runs, steps, verdicts

routes = routing.router("steps")


class FeedbackRequest(Input):
    feedback: Feedback | None = None
    tags: Tags | None = None


class Rating(BaseModel):
    """What a talk key is told of a step that it has rated."""

    id: str
    feedback: Feedback | None


class StepMetrics(BaseModel):
    id: str
    agent_id: str
    run_id: str
    step_start_ns: int
    step_ns: int | None
    llm_request_ns: int | None = Field(description="Includes any waiting between attempts.")
    tool_execution_ns: int | None


class BlockEdit(BaseModel):
    block_id: str
    label: str
    version: int
    diff: str


class StepTrace(BaseModel):
    step_id: str
    run_id: str
    agent_id: str
    created_at: datetime
    request_json: Json = Field(description="The request to the provider, rendered again from the step's records.")
    exact: bool = Field(description="Whether it has the hash of the request that was sent.")
    response_json: Json = Field(description="The reply as it was stored, not as the provider spelled it.")


@routes.get("/steps/")
async def list_steps(caller: Caller, query: Annotated[StepQuery, Query()]) -> list[StepResponse]:
    async with caller.database.connection() as conn:
        found = await steps.search(conn, caller.tenant_id, query.filter(), query.page(caller.tenant_id, "desc"))
    return [StepResponse.of(step, caller.prices) for step in found]


@routes.get("/steps/{step_id}")
async def retrieve_step(caller: Caller, step_id: StepId) -> StepWithCalls:
    async with caller.database.connection() as conn:
        step = await steps.get(conn, caller.tenant_id, step_id)
        calls, inner = (await steps.reply(conn, step)).calls, await inner_calls.of_step(conn, step.id)
        judged = await verdicts.find(conn, run_id=step.run_id, step_id=step.id)
        if (step.kind, step.number) == (StepKind.REPLY, 0):
            judged[:0] = await verdicts.find(conn, run_id=step.run_id, step_id=None)
    shown = [CallResponse.of(step, index, call, inner) for index, call in enumerate(calls)]
    return StepWithCalls(**dict(StepResponse.of(step, caller.prices)), calls=shown, verdicts=judged)


@routes.get("/steps/{step_id}/messages")
async def list_step_messages(
    caller: Caller, step_id: StepId, query: Annotated[LongPageQuery, Query()]
) -> list[LettaMessage]:
    async with caller.database.connection() as conn:
        step = await steps.get(conn, caller.tenant_id, step_id)
        return await page_of_messages(
            conn, query.page(caller.tenant_id, "asc"), View(), errors=True, run_id=step.run_id, step_id=step.id
        )


@routes.get("/steps/{step_id}/edits")
async def list_step_edits(caller: Caller, step_id: StepId) -> list[BlockEdit]:
    """What its calls have really done to blocks, from the stored versions."""
    async with caller.database.connection() as conn:
        step = await steps.get(conn, caller.tenant_id, step_id)
        return [
            BlockEdit(**dict(revision), diff=await blocks.diff(conn, revision, None))
            for revision in await blocks.revisions_in(conn, [step.id])
        ]


@routes.get("/steps/{step_id}/metrics")
async def retrieve_step_metrics(caller: Caller, step_id: StepId) -> StepMetrics:
    async with caller.database.connection() as conn:
        step = await steps.get(conn, caller.tenant_id, step_id)
        results = [m.created_at for m in await messages.of_step(conn, step.run_id, step.id) if m.role is Role.TOOL]
    last_result = max(results, default=None)
    return StepMetrics(
        **dict(step),
        step_start_ns=int(step.created_at.timestamp() * 1e9),
        step_ns=nanoseconds(step.created_at, last_result or step.completed_at),
        llm_request_ns=nanoseconds(step.created_at, step.completed_at),
        tool_execution_ns=nanoseconds(step.completed_at, last_result),
    )


@routes.get("/steps/{step_id}/trace")
async def retrieve_step_trace(caller: Caller, step_id: StepId) -> StepTrace:
    async with caller.database.connection() as conn:
        step = await steps.get(conn, caller.tenant_id, step_id)
        run = await runs.get(conn, caller.tenant_id, step.run_id)
        request, exact = await past_request(conn, step, run.conversation_id)
        replies = [m for m in await messages.of_step(conn, run.id, step.id) if m.role is not Role.TOOL]
    response = {"parts": [part for reply in replies for part in reply.parts], "usage": step.usage, "error": step.error}
    return StepTrace(**dict(step), step_id=step.id, request_json=request, exact=exact, response_json=response)


@routes.patch("/steps/{step_id}/feedback")
async def set_step_feedback(caller: Caller, step_id: StepId, body: FeedbackRequest) -> StepResponse | Rating:
    """Without `feedback`, takes back the one that was given."""
    changes = {"feedback": body.feedback, **body.given("tags")}
    async with caller.database.connection() as conn:
        step = await steps.get(conn, caller.tenant_id, step_id)
    if caller.talk_key and not await _is_in_view(caller, step):
        raise NotFound(f"Step {step_id} was not found.")
    async with caller.database.connection() as conn:
        await steps.change(conn, step.id, **changes)
    return (
        Rating(id=step.id, feedback=body.feedback)
        if caller.talk_key
        else StepResponse.of(step.but(**changes), caller.prices)
    )


async def _is_in_view(scope: Scope, step: Step) -> bool:
    with suppress(NotFound):
        return bool(await scope.run(step.run_id))
    return False

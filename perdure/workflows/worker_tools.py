"""Calls to tools that run as activities in users' own workers."""

from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, TimeoutError, TimeoutType

with workflow.unsafe.imports_passed_through():
    from perdure.domain.backoff import backoff
    from perdure.domain.runs.protocol import TOOL_WORKFLOW, Dispatch, Returned
    from perdure.domain.tools.tools import HANDED_BACK, worker_activity

_ONCE = RetryPolicy(maximum_attempts=1)
_A_FEW_TIMES = RetryPolicy(maximum_attempts=5)  # A tool that kills its worker must not do so for ever.
_AS_LONG_AS_IT_NEEDS = timedelta(days=3650)

WaitFor = Callable[[workflow.ActivityHandle[Any]], Awaitable[None]]


async def call_worker_tool(dispatch: Dispatch, wait_for: WaitFor | None = None) -> Returned:
    """Offers the call again whenever a worker hands it back, so that a deploy uses up no attempt."""
    handed_back = 0
    while True:
        activity = _start(dispatch)
        if wait_for:
            await wait_for(activity)
        if returned := await _outcome_of(activity):
            return returned
        handed_back += 1
        # A pause, since the worker that is stopping may take it again.
        await workflow.sleep(backoff(handed_back, first=0.1, longest=5))


def _start(dispatch: Dispatch) -> workflow.ActivityHandle[Any]:
    return workflow.start_activity(
        worker_activity(dispatch.tool),
        dispatch.input,
        task_queue=dispatch.task_queue,
        schedule_to_start_timeout=timedelta(seconds=dispatch.queue_seconds),
        start_to_close_timeout=_AS_LONG_AS_IT_NEEDS,
        heartbeat_timeout=timedelta(seconds=dispatch.heartbeat_seconds),
        retry_policy=_A_FEW_TIMES if dispatch.idempotent else _ONCE,
        summary=f"The tool {dispatch.tool}, for {dispatch.input.agent_id}",
    )


async def _outcome_of(activity: workflow.ActivityHandle[Any]) -> Returned | None:
    """None if it was handed back."""
    try:
        return Returned.model_validate(await activity)
    except ValueError:
        return Returned(failure="lost")
    except ActivityError as error:
        cause = error.cause
        if isinstance(cause, ApplicationError) and cause.type == HANDED_BACK:
            return None
        unclaimed = isinstance(cause, TimeoutError) and cause.type is TimeoutType.SCHEDULE_TO_START
        unknown_to_worker = isinstance(cause, ApplicationError) and cause.type == "NotFoundError"
        return Returned(failure="no_worker" if unclaimed or unknown_to_worker else "lost")


@workflow.defn(name=TOOL_WORKFLOW)
class ToolWorkflow:
    """One call outside any run, for `agents.tools.run`."""

    @workflow.run
    async def run(self, dispatch: Dispatch) -> Returned:
        return await call_worker_tool(dispatch)

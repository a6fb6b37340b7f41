"""A workflow for a call that may outlast its agent's execution: a user's workflow, a background tool or an MCP task."""

from contextlib import suppress

from temporalio import workflow
from temporalio.common import RawValue, WorkflowIDReusePolicy
from temporalio.exceptions import (
    CancelledError,
    ChildWorkflowError,
    FailureError,
    TerminatedError,
    WorkflowAlreadyStartedError,
)

from perdure.workflows.activity_calls import locally, start_slow
from perdure.workflows.worker_tools import call_worker_tool

with workflow.unsafe.imports_passed_through():
    from perdure.domain.runs import activities
    from perdure.domain.runs.protocol import FOLLOW_WORKFLOW, Dispatch, Following, Reported, Returned
    from perdure.domain.text import clean_text, parse_json

_POLLS = 100  # In one execution.
_IN_MEMO = {"agent_id", "agent_key", "conversation_id", "run_id", "idempotency_key", "sender", "context", "traceparent"}


@workflow.defn(name=FOLLOW_WORKFLOW)
class FollowWorkflow:
    """Stores the call's result as anyone else would deliver one. Cancelling it cancels what it has started."""

    @workflow.run
    async def run(self, following: Following) -> None:
        if not (dispatch := following.dispatch):
            await _poll(following)
            return
        returned = await (_run_workflow(dispatch) if dispatch.workflow_type else call_worker_tool(dispatch))
        await locally(activities.REPORT_RESULT, Reported(call_key=following.call_key, returned=returned))


async def _poll(following: Following) -> None:
    for _ in range(_POLLS):
        left = await start_slow(activities.POLL_TASK, following.call_key, following.heartbeat_seconds)
        if left.is_done:
            return
        await workflow.sleep(left.pause_seconds)
    workflow.continue_as_new(following)


async def _run_workflow(dispatch: Dispatch) -> Returned:
    try:
        result = await workflow.execute_child_workflow(
            dispatch.workflow_type or "",
            args=dispatch.workflow_arguments,
            id=dispatch.input.idempotency_key,
            task_queue=dispatch.task_queue,
            result_type=RawValue,  # A result that cannot be decoded would otherwise fail this workflow's task for ever.
            id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
            parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
            memo={"perdure": dispatch.input.model_dump(include=_IN_MEMO)},
        )
    except WorkflowAlreadyStartedError:
        return Returned(failure="lost")
    except ChildWorkflowError as error:
        return Returned(ok=False, value=clean_text(_why(error)))
    return _decoded(result)


def _decoded(result: RawValue | None) -> Returned:
    if result is None or not result.payload.data:
        return Returned(value="The workflow has ended, with no result.")
    with suppress(ValueError, RecursionError):
        return Returned(value=parse_json(result.payload.data))
    return Returned(value="The workflow has ended, but its result is not JSON.")


def _why(error: ChildWorkflowError) -> str:
    if isinstance(error.cause, CancelledError):
        return "The workflow was cancelled."
    if isinstance(error.cause, TerminatedError):
        return "The workflow was terminated."
    causes, cause = [], error.cause
    while isinstance(cause, FailureError):
        causes.append(cause.message)
        cause = cause.cause
    return f"The workflow failed: {': '.join(causes)}"

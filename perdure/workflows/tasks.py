"""Starts the tasks that a reply delegates, each as a child workflow, so that they run side by side."""

from contextlib import suppress

from temporalio import workflow
from temporalio.exceptions import WorkflowAlreadyStartedError

from perdure.workflows.activity_calls import locally

with workflow.unsafe.imports_passed_through():
    from perdure.domain.runs import activities
    from perdure.domain.runs.calls import Call, Consent
    from perdure.domain.runs.protocol import AGENT_WORKFLOW, CallRequest, ClaimedRun
    from perdure.domain.tools.tools import DELEGATE, ToolKind


def gives_a_task(run: ClaimedRun, call: Call) -> bool:
    is_open = not call.outcome and call.consent is not Consent.RETURNED
    return call.tool == DELEGATE and run.tools[DELEGATE] is ToolKind.ASK and is_open


async def start_task(request: CallRequest) -> None:
    if task := (await locally(activities.ASK_AGENTS, request.but(only_start=True))).task:
        # Abandoned, since continuing as new closes this execution. A cancel reaches it through Postgres.
        with suppress(WorkflowAlreadyStartedError):
            await workflow.start_child_workflow(
                AGENT_WORKFLOW,
                task,
                id=task.workflow_id,
                task_timeout=workflow.info().task_timeout,
                parent_close_policy=workflow.ParentClosePolicy.ABANDON,
            )

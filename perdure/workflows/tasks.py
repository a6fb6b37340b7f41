"""Starts the tasks that a reply delegates, each as a child workflow, so that they run side by side."""

from contextlib import suppress

from temporalio import workflow
from temporalio.exceptions import WorkflowAlreadyStartedError

from perdure.workflows.activity_calls import locally

with workflow.unsafe.imports_passed_through():
    from perdure.domain.rules.rule_machine import RuleMachine
    from perdure.domain.runs import activities
    from perdure.domain.runs.calls import Call, Consent, Outcome, Reply
    from perdure.domain.runs.protocol import AGENT_WORKFLOW, CallRequest, ClaimedRun
    from perdure.domain.tools.tools import DELEGATE, ToolKind


def gives_a_task(run: ClaimedRun, call: Call) -> bool:
    is_open = not call.outcome and call.consent is not Consent.RETURNED
    return call.tool == DELEGATE and run.tools[DELEGATE] is ToolKind.ASK and is_open


async def start_tasks(run: ClaimedRun, machine: RuleMachine, reply: Reply, step: int, first: int) -> int:
    """Starts the task of one call, and of those right after it that the rules allow whatever comes of it.

    Returns the index of the first call that it has not looked at.
    """
    for index, call in enumerate(reply.calls[first:], first):
        request = CallRequest.judged_by(machine, call, run.id, step, index)
        if not gives_a_task(run, call) or request.objection:
            return index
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
        if machine.outcome_matters(DELEGATE):
            return index + 1
        machine = machine.after_call(call.but(outcome=Outcome.SUCCESS))
    return len(reply.calls)

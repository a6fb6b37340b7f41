"""Makes the calls of a reply, each in the way of its tool."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

from temporalio import workflow

from perdure.workflows.activity_calls import locally
from perdure.workflows.execution import Execution
from perdure.workflows.tasks import gives_a_task, start_tasks
from perdure.workflows.worker_tools import call_worker_tool

with workflow.unsafe.imports_passed_through():
    from perdure.domain.rules.rule_machine import RuleMachine
    from perdure.domain.runs import activities
    from perdure.domain.runs.calls import Call, Consent, Reply
    from perdure.domain.runs.protocol import CallRequest, ClaimedRun
    from perdure.domain.tools.tools import ToolKind

GRACE_SECONDS = 1  # For a call to end, before a steer has it set aside.


class Calls:
    """A slow call is a task of its own, so that the turn can go on without it."""

    def __init__(self, execution: Execution) -> None:
        self._execution = execution

    async def make_all(self, run: ClaimedRun, step: int, reply: Reply, machine: RuleMachine) -> RuleMachine:
        started_until = 0
        for index, call in enumerate(reply.calls):
            if index >= started_until and gives_a_task(run, call):
                started_until = await start_tasks(run, machine, reply, step, index)
            request = CallRequest.judged_by(machine, call, run.id, step, index)
            machine = machine.after_call(await self.make(run, request, call))
        return machine

    async def make(self, run: ClaimedRun, request: CallRequest, call: Call) -> Call:
        if call.outcome:
            return call
        if request.objection or call.consent is Consent.RETURNED:
            return await locally(activities.SETTLE_CALL, request)
        assert call.tool, "the machine objects to a tool that the agent lacks"
        match kind := run.tools[call.tool]:
            case ToolKind.EDIT | ToolKind.CLIENT:
                return await locally(activities.SETTLE_CALL, request)
            case ToolKind.ASK:
                return (await locally(activities.ASK_AGENTS, request)).call
            case _ if run.steerable and request.may_set_aside:
                return await self._unless_steered(request, call, self.hold(request, kind))
            case _:
                return await self._run_slow(request, kind)

    def hold(self, request: CallRequest, kind: ToolKind) -> asyncio.Task[Call]:
        """Starts a slow call, which the execution then stays for."""
        task = asyncio.create_task(self._run_slow(request, kind))
        self._execution.held_calls.append(task)
        task.add_done_callback(self._let_go)
        return task

    def _let_go(self, task: asyncio.Task[Call]) -> None:
        self._execution.held_calls.remove(task)
        if not task.cancelled():
            task.exception()  # If nobody waits, its run was cancelled, or the next execution takes it up.

    async def _unless_steered(self, request: CallRequest, call: Call, task: asyncio.Task[Call]) -> Call:
        # An approved call is begun even if a steer waits already, so it looks for one unalerted.
        seen = -1 if call.consent is Consent.APPROVED else self._execution.alerts

        def has_news() -> bool:
            return task.done() or self._execution.alerts > seen

        while True:
            await workflow.wait_condition(has_news)
            if not task.done():
                with suppress(TimeoutError):
                    await workflow.wait_condition(task.done, timeout=GRACE_SECONDS)
            if task.done():
                return task.result()
            seen = self._execution.alerts
            if (call := await locally(activities.SET_ASIDE, request)).outcome:
                return call

    async def _run_slow(self, request: CallRequest, kind: ToolKind) -> Call:
        if kind is not ToolKind.WORKER:
            return await self._execution.run_activity(activities.RUN_TOOL, request)
        alerts = self._execution.alerts  # Before the fence, so that a cancel just after it is seen.
        # This execution schedules the activity once however often its fence runs. Another must not.
        fenced = await locally(activities.FENCE_CALL, request.but(owner=workflow.info().run_id))
        if fenced.dispatch is None:
            return fenced.call
        returned = await call_worker_tool(fenced.dispatch, partial(self._wait_unless_cancelled, request.run_id, alerts))
        return await locally(activities.SETTLE_CALL, request.but(returned=returned))

    async def _wait_unless_cancelled(self, run_id: str, seen: int, activity: workflow.ActivityHandle[Any]) -> None:
        """A user's worker cannot see that the run has ended, so an alert has us ask Postgres."""
        while not activity.done():
            if self._execution.alerts > seen:
                seen = self._execution.alerts
                if not await locally(activities.IS_LIVE, run_id):
                    activity.cancel()
                    return
            else:
                await self._execution.until_done_or_woken(activity)

"""Makes the calls of a reply, each in the way of its tool."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from temporalio import workflow

from perdure.workflows.activity_calls import locally
from perdure.workflows.execution import Execution
from perdure.workflows.tasks import gives_a_task, start_task
from perdure.workflows.worker_tools import call_worker_tool

with workflow.unsafe.imports_passed_through():
    from perdure.domain.rules.rule_machine import RuleMachine
    from perdure.domain.runs import activities
    from perdure.domain.runs.calls import Call, Consent, Outcome, Reply
    from perdure.domain.runs.protocol import CallRequest, ClaimedRun
    from perdure.domain.tools.tools import ToolKind

GRACE_SECONDS = 1  # For a call to end, before a steer has it set aside.
MOST_AT_ONCE = 32


class _Held(NamedTuple):
    task: asyncio.Task[Call]
    alerts: int  # As they stood when it began.


class Calls:
    """A slow call is a task of its own, so that others can run beside it, and the turn can go on without it."""

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._held: dict[object, _Held] = {}  # By their places. They run on while their run is parked.

    async def make_all(self, run: ClaimedRun, step: int, reply: Reply, machine: RuleMachine) -> RuleMachine:
        started_until, ahead = 0, set[int]()
        for index, call in enumerate(reply.calls):
            if index >= started_until:
                started_until = await self._start_together(run, machine, reply, step, index, ahead)
            request = CallRequest.judged_by(machine, call, run.id, step, index)
            if index in ahead:
                call = await self._collect(run, request, is_patient=not machine.has_set_aside())
            machine = machine.after_call(await self.make(run, request, call, machine))
        return machine

    async def _start_together(
        self, run: ClaimedRun, machine: RuleMachine, reply: Reply, step: int, first: int, ahead: set[int]
    ) -> int:
        """Starts the calls, from `first` on, that may run side by side and that the rules allow in any case.

        It adds those whose results will wait to `ahead`, and returns the index of the first that it has left.
        """
        for index, call in enumerate(reply.calls[first : first + MOST_AT_ONCE], first):
            request = CallRequest.judged_by(machine, call, run.id, step, index).but(only_start=True)
            if request.objection:
                return index
            if gives_a_task(run, call):
                await start_task(request)
            elif not run.is_parallel(call) or machine.outcome_matters(call.tool):
                return index
            elif index > first:  # The first is made in its turn, which is now.
                self.hold(request, run.tools[call.tool or ""])
                ahead.add(index)
            if machine.outcome_matters(call.tool):
                return index + 1
            machine = machine.after_call(call.but(outcome=Outcome.SUCCESS))
        return min(len(reply.calls), first + MOST_AT_ONCE)

    async def _collect(self, run: ClaimedRun, request: CallRequest, *, is_patient: bool) -> Call:
        """A call that was started ahead, with its result unless it did not begin."""
        held = self._held.get(request.place)
        if held and (call := await self._wait(run, request, held, is_patient=is_patient)).outcome:
            return call
        return await locally(activities.COLLECT_CALL, request)

    async def make(
        self, run: ClaimedRun, request: CallRequest, call: Call, machine: RuleMachine, *, was_alerted: bool = False
    ) -> Call:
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
            case ToolKind.SCRIPT:
                return await self._run_script(run, request, call, machine)
            case _ if not run.steerable and request.place not in self._held:
                return await self._run_slow(request, kind)
            case _ if call.tool in run.background_tools and request.may_set_aside and not request.part:
                return await self._start_in_background(request, kind)
            case _:
                held = self.hold(request, kind)
                # Such a call begins even if a steer waits, so it looks for one with no new alert.
                if was_alerted or call.consent is Consent.APPROVED:
                    held = held._replace(alerts=-1)
                made = await self._wait(run, request, held, is_patient=True)
                # It was started ahead, before the run was last parked.
                return made if made.outcome else await self.make(run, request, call, machine)

    async def _run_script(self, run: ClaimedRun, request: CallRequest, call: Call, machine: RuleMachine) -> Call:
        """The activity judges each inner call, since a script is taken up again from Postgres at any point."""
        request = request.but(script_start=None if call.script else machine.in_script(call).progress())
        while True:
            alerts = self._execution.alerts
            step = await self._execution.run_activity(activities.RUN_SCRIPT, request)
            if not step.request:
                return step.call
            if gives_a_task(run, step.call) and not step.request.objection:
                await start_task(step.request)
            await self.make(run, step.request, step.call, machine, was_alerted=self._execution.alerts > alerts)
            await self._execution.continue_as_new_if_long()
            request = request.but(script_start=None)

    async def _start_in_background(self, request: CallRequest, kind: ToolKind) -> Call:
        call = await locally(activities.SET_ASIDE, request.but(in_background=True))
        if call.outcome is Outcome.SET_ASIDE:
            self.hold(request, kind)
        return call

    def hold(self, request: CallRequest, kind: ToolKind) -> _Held:
        """Starts a slow call, which the execution then stays for, unless it is under way."""
        held = self._held.get(request.place)
        if held is None or held.task.done():
            task = asyncio.create_task(self._run_slow(request, kind))
            held = self._held[request.place] = _Held(task, self._execution.alerts)
            self._execution.held_calls.append(task)
            task.add_done_callback(partial(self._let_go, request.place))
        return held

    def _let_go(self, place: object, task: asyncio.Task[Call]) -> None:
        self._execution.held_calls.remove(task)
        if place in self._held and self._held[place].task is task:
            del self._held[place]
        if not task.cancelled():
            task.exception()  # If nobody waits, its run was cancelled, or the next execution takes it up.

    async def _wait(self, run: ClaimedRun, request: CallRequest, held: _Held, *, is_patient: bool) -> Call:
        """Waits for a call, unless a steer has it set aside."""
        task, seen = held
        if not (run.steerable and request.may_set_aside):
            return await task

        def has_news() -> bool:
            return task.done() or self._execution.alerts > seen

        while True:
            await workflow.wait_condition(has_news)
            if is_patient and not task.done():
                with suppress(TimeoutError):
                    await workflow.wait_condition(task.done, timeout=GRACE_SECONDS)
            if task.done():
                return task.result()
            seen = self._execution.alerts
            if (call := await locally(activities.SET_ASIDE, request)).outcome:
                return call

    async def _run_slow(self, request: CallRequest, kind: ToolKind) -> Call:
        if kind not in (ToolKind.WORKER, ToolKind.WORKFLOW):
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

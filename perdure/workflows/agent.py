"""The agent: one workflow that serves one conversation's inbox for as long as the agent lives."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ActivityError, ApplicationError

from perdure.workflows.activity_calls import HISTORY_CEILING, is_parked, locally, start_slow
from perdure.workflows.alarm import Alarm
from perdure.workflows.released_loop import ReleasedLoop
from perdure.workflows.signal_buffer import Signals
from perdure.workflows.tasks import gives_a_task, start_tasks
from perdure.workflows.worker_tools import call_worker_tool

with workflow.unsafe.imports_passed_through():
    from perdure.domain.rules.rule_machine import RuleMachine
    from perdure.domain.runs import activities
    from perdure.domain.runs.activities import A, Activity, R
    from perdure.domain.runs.calls import Call, Consent, Reply
    from perdure.domain.runs.protocol import (
        AGENT_WORKFLOW,
        WAKE_SIGNAL,
        CallRequest,
        Claim,
        ClaimedRun,
        CompactRequest,
        ConversationRef,
        Ending,
        StepRequest,
        StepResult,
        WorkflowSettings,
    )
    from perdure.domain.runs.runs import RunKind
    from perdure.domain.runs.stop_reasons import StopReason
    from perdure.domain.tools.tools import ToolKind


@workflow.defn(name=AGENT_WORKFLOW)
class AgentWorkflow:
    """Claims runs one at a time, and drives each through its steps until it ends or is parked."""

    @workflow.init
    def __init__(self, ref: ConversationRef) -> None:
        self._ref = ref
        # Counters, so that a wake is lost to no waiter: each compares them with what it last saw.
        self._wakes = 0
        self._wakes_for_input = 0
        self._alarm = Alarm()
        self._signals = Signals(ref)
        self._released_loop = ReleasedLoop(ref, self._signals)
        self._pace: WorkflowSettings

    @workflow.signal(name=WAKE_SIGNAL)
    def wake(self, only_input: bool = False) -> None:
        """Says only "look in Postgres", so wakes may be repeated, merged or lost."""
        self._wakes += 1
        if only_input:
            self._wakes_for_input += 1
        self._released_loop.wake(only_input)

    @workflow.signal(dynamic=True)
    def receive(self, name: str, arguments: Sequence[RawValue]) -> None:
        """Takes any name and any payload, since Temporal would drop a signal that did not fit its handler."""
        self._signals.receive(name, arguments)

    @workflow.run
    async def run(self, ref: ConversationRef) -> None:
        self._storing = asyncio.create_task(self._signals.keep_storing(lambda: self.wake(only_input=True)))
        if not workflow.patched("one-way-to-wait"):
            return await self._released_loop.run()
        has_worked = expects_a_run = False
        while True:
            wakes, wakes_for_input = self._wakes, self._wakes_for_input
            claim = await self._claim(expects_a_run)
            self._pace = claim.pace
            if claim.agent_deleted:
                return await self._signals.all_stored()
            if claim.run:
                has_worked = True
                await self._serve(claim.run)
                await self._continue_as_new_if_long()
            if claim.leaves_nothing:
                await self._rest(wakes, claim.alarm_seconds, has_worked)
                await self._continue_as_new_if_long()
            expects_a_run = claim.has_more or self._wakes_for_input > wakes_for_input

    async def _claim(self, expects_a_run: bool) -> Claim:
        if expects_a_run:
            with suppress(ActivityError):  # The run has ended or is parked, and the plain claim finds that.
                return await self._run_activity(activities.CLAIM_AND_STEP, self._ref)
        return await locally(activities.CLAIM, self._ref)

    async def _serve(self, run: ClaimedRun) -> None:
        if run.first_step and run.first_step.run_ended:
            return
        ending: Ending | None = Ending(run_id=run.id, reason=StopReason.END_TURN)
        try:
            match run.kind:
                case RunKind.TURN | RunKind.SAVE:
                    ending = await self._drive(run)
                case RunKind.COMPACT:
                    await self._run_activity(activities.COMPACT, CompactRequest(run_id=run.id))
                case RunKind.RESET:
                    await locally(activities.RESET, run.id)
        except (ActivityError, ApplicationError) as error:
            if is_parked(error):
                return
            # Usually the run is over already, with its cause in Postgres, and this changes nothing.
            ending = Ending(run_id=run.id, reason=StopReason.ERROR)
        if ending:
            await locally(activities.FINISH, ending)

    async def _drive(self, run: ClaimedRun) -> Ending | None:
        """Returns why the run is to end, or None if its last reply has ended it."""
        machine = run.machine()
        if call := run.verdict:
            request = CallRequest(run_id=run.id, step=0, index=0, of_verdict=True, allowed=machine.allowed())
            request = request.but(objection=machine.objection_to_verdict(call))
            machine = machine.after_verdict(await self._call(run, request, call))
        reply = run.replies[0] if run.replies else None
        for step in range(machine.replies, run.max_steps):
            is_new = reply is None
            if reply is None:
                if machine.is_stuck():
                    return Ending(run_id=run.id, reason=StopReason.TOOL_RULE, stuck=True)
                if (reply := await self._call_model(run, step, machine)) is None:
                    return None
            if reply.must_wait:
                return Ending(run_id=run.id, reason=StopReason.REQUIRES_APPROVAL)
            machine = await self._make_calls(run, step, reply, machine.after_reply(reply))
            if stop := machine.stop_reason():
                return Ending(run_id=run.id, reason=stop)
            if is_new:
                await self._continue_as_new_if_long()
            reply = None
        return Ending(run_id=run.id, reason=StopReason.MAX_STEPS)

    async def _call_model(self, run: ClaimedRun, step: int, machine: RuleMachine) -> Reply | None:
        """Returns None if the reply has ended the run."""
        request = StepRequest.asked_by(machine, run.id, step)
        result: StepResult | None = run.first_step if step == 0 else None
        while True:  # The activity fails the run once compacting has stopped helping.
            result = result or await self._run_activity(activities.CALL_MODEL, request)
            if result.reply:
                return None if result.run_ended else result.reply
            await self._run_activity(activities.COMPACT, CompactRequest(run_id=run.id, target=result.compact_to))
            request, result = request.but(compactions=request.compactions + 1), None

    async def _make_calls(self, run: ClaimedRun, step: int, reply: Reply, machine: RuleMachine) -> RuleMachine:
        started_until = 0
        for index, call in enumerate(reply.calls):
            if index >= started_until and gives_a_task(run, call):
                started_until = await start_tasks(run, machine, reply, step, index)
            request = CallRequest.judged_by(machine, call, run.id, step, index)
            machine = machine.after_call(await self._call(run, request, call))
        return machine

    async def _call(self, run: ClaimedRun, request: CallRequest, call: Call) -> Call:
        if call.outcome:
            return call
        if request.objection or call.consent is Consent.RETURNED:
            return await locally(activities.SETTLE_CALL, request)
        assert call.tool, "the machine objects to a tool that the agent lacks"
        match run.tools[call.tool]:
            case ToolKind.EDIT | ToolKind.CLIENT:
                return await locally(activities.SETTLE_CALL, request)
            case ToolKind.WORKER:
                return await self._call_worker(request)
            case ToolKind.ASK:
                return (await locally(activities.ASK_AGENTS, request)).call
            case _:
                return await self._run_activity(activities.RUN_TOOL, request)

    async def _call_worker(self, request: CallRequest) -> Call:
        wakes = self._wakes - self._wakes_for_input  # Before the fence, so that a cancel just after it is seen.
        # This execution schedules the activity once however often its fence runs. Another must not.
        fenced = await locally(activities.FENCE_CALL, request.but(owner=workflow.info().run_id))
        if fenced.dispatch is None:
            return fenced.call
        returned = await call_worker_tool(fenced.dispatch, partial(self._wait_unless_cancelled, request.run_id, wakes))
        return await locally(activities.SETTLE_CALL, request.but(returned=returned))

    async def _wait_unless_cancelled(self, run_id: str, seen: int, activity: workflow.ActivityHandle[Any]) -> None:
        """A user's worker cannot see that the run has ended, so a wake that is not for input has us ask Postgres."""
        while not activity.done():
            if (wakes := self._wakes - self._wakes_for_input) > seen:
                seen = wakes
                if not await locally(activities.IS_LIVE, run_id):
                    activity.cancel()
                    return
            else:
                await self._until_done_or_woken(activity)

    async def _run_activity(self, signature: Activity[A, R], argument: A) -> R:
        """Waits for slow work of our own, which stops by itself if its run is cancelled."""
        activity = start_slow(signature, argument, self._pace.heartbeat_seconds)
        while not activity.done():
            await self._until_done_or_woken(activity)
        return await activity

    async def _until_done_or_woken(self, activity: workflow.ActivityHandle[Any]) -> None:
        wakes = self._wakes
        await workflow.wait_condition(lambda: activity.done() or self._wakes > wakes)
        if not activity.done() and workflow.info().get_current_history_length() > HISTORY_CEILING:
            await self._continue_as_new()

    async def _rest(self, wakes: int, alarm_seconds: float | None, has_worked: bool) -> None:
        """Returns once there are more than `wakes`, or the next wait is due."""
        idles_first = has_worked and (alarm_seconds is None or alarm_seconds > self._pace.idle_seconds)
        await self._alarm.sleep(self._pace.idle_seconds if idles_first else alarm_seconds, lambda: self._wakes > wakes)
        if idles_first and self._wakes == wakes:
            await self._continue_as_new()  # A dormant agent then has next to nothing to replay.

    async def _continue_as_new_if_long(self) -> None:
        info = workflow.info()
        if info.is_continue_as_new_suggested() or info.get_current_history_length() > self._pace.history_events:
            await self._continue_as_new()

    async def _continue_as_new(self) -> None:
        # Nothing is carried over: the next execution starts with a claim, which finds the run where it stood.
        await self._signals.all_stored()
        workflow.continue_as_new(self._ref)

"""The agent's loop as formats 1 and 2 had it, so that their histories replay. Never change the commands that it issues.

An execution leaves it by continuing as new: at its next claim, or when its run is parked.
"""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError

from perdure.workflows.activity_calls import HISTORY_CEILING, is_parked, locally, start_slow
from perdure.workflows.signal_buffer import Signals
from perdure.workflows.tasks import gives_a_task, start_task
from perdure.workflows.worker_tools import call_worker_tool

with workflow.unsafe.imports_passed_through():
    from perdure.domain.rules.rule_machine import RuleMachine
    from perdure.domain.runs import activities
    from perdure.domain.runs.activities import A, Activity, R
    from perdure.domain.runs.calls import Call, Consent, Outcome, Reply
    from perdure.domain.runs.protocol import (
        CallRequest,
        ClaimedRun,
        CompactRequest,
        ConversationRef,
        Ending,
        StepRequest,
        WorkflowSettings,
    )
    from perdure.domain.runs.runs import RunKind
    from perdure.domain.runs.stop_reasons import StopReason
    from perdure.domain.tools.tools import ToolKind


class ReleasedLoop:
    """Claims runs one at a time, and drives each through its steps."""

    def __init__(self, ref: ConversationRef, signals: Signals) -> None:
        self._ref = ref
        self._woken = False
        self._may_be_cancelled = False
        self._inbox_in_doubt = False  # Whether work may have been stored since the last claim.
        self._idle_timer: asyncio.Task[None] | None = None
        self._signals = signals
        self._pace: WorkflowSettings
        self._ended_run: str | None = None

    def wake(self, only_input: bool = False) -> None:
        """Says only "look in Postgres", so wakes may be repeated, merged or lost."""
        self._woken = self._inbox_in_doubt = True
        self._may_be_cancelled |= not only_input

    async def run(self) -> None:
        has_worked = False
        while True:
            self._woken = self._may_be_cancelled = self._inbox_in_doubt = False
            claim = await locally(activities.RELEASED_CLAIM, self._ref)
            self._pace = claim.pace
            if claim.agent_deleted:
                return await self._signals.all_stored()
            if claim.run:
                await self._serve(claim.run)
                has_worked = True
                if claim.is_last and not self._inbox_in_doubt:  # Another claim would find nothing.
                    await self._continue_as_new_if_long()
                    await self._rest(has_worked, None)
            else:
                await self._rest(has_worked, claim.alarm_seconds)
            await self._continue_as_new_if_long()

    async def _serve(self, run: ClaimedRun) -> None:
        ending = Ending(run_id=run.id, reason=StopReason.END_TURN)
        try:
            match run.kind:
                case RunKind.TURN | RunKind.SAVE:
                    ending = await self._drive(run)
                case RunKind.COMPACT:
                    await self._run_activity(run, activities.COMPACT, CompactRequest(run_id=run.id))
                case RunKind.RESET:
                    await locally(activities.RESET, run.id)
        except (ActivityError, ApplicationError) as error:
            if is_parked(error):
                await self._continue_as_new()
            # Usually the run is over already, with its cause in Postgres, and this changes nothing.
            ending = Ending(run_id=run.id, reason=StopReason.ERROR)
        if self._ended_run != run.id:
            self._inbox_in_doubt = True
            await locally(activities.FINISH, ending)

    async def _drive(self, run: ClaimedRun) -> Ending:
        machine = run.machine()
        if call := run.verdict:
            request = CallRequest(run_id=run.id, step=0, index=0, of_verdict=True, allowed=machine.allowed())
            request = request.but(objection=machine.objection_to_verdict(call))
            machine = machine.after_verdict(call if call.outcome else await self._call(run, request, call))
        for step in range(run.max_steps):
            taken = step < len(run.replies)
            if not taken and machine.is_stuck():
                return Ending(run_id=run.id, reason=StopReason.TOOL_RULE, stuck=True)
            reply = run.replies[step] if taken else await self._call_model(run, step, machine)
            if reply.must_wait:
                return Ending(run_id=run.id, reason=StopReason.REQUIRES_APPROVAL)
            machine, started_until = machine.after_reply(reply), 0
            for index, call in enumerate(reply.calls):
                if index >= started_until and gives_a_task(run, call):
                    started_until = await _start_tasks(run, machine, reply, step, index)
                request = CallRequest.judged_by(machine, call, run.id, step, index)
                machine = machine.after_call(call if call.outcome else await self._call(run, request, call))
            # An earlier reply did not end the turn then, though this request may choose tools otherwise.
            if step >= len(run.replies) - 1 and (stop := machine.stop_reason()):
                return Ending(run_id=run.id, reason=stop)
            if not taken:
                await self._continue_as_new_if_long()
        return Ending(run_id=run.id, reason=StopReason.MAX_STEPS)

    async def _call_model(self, run: ClaimedRun, step: int, machine: RuleMachine) -> Reply:
        request = StepRequest.asked_by(machine, run.id, step)
        while True:  # The activity fails the run once compacting has stopped helping.
            result = await self._run_activity(run, activities.CALL_MODEL, request)
            if result.reply:
                self._ended_run = run.id if result.run_ended else None
                return result.reply
            await self._run_activity(run, activities.COMPACT, CompactRequest(run_id=run.id, target=result.compact_to))
            request = request.but(compactions=request.compactions + 1)

    async def _call(self, run: ClaimedRun, request: CallRequest, call: Call) -> Call:
        self._inbox_in_doubt = True  # A tool can schedule a message for its own agent.
        if request.objection or call.consent is Consent.RETURNED:
            return await locally(activities.SETTLE_CALL, request)
        assert call.tool, "the machine objects to a tool that the agent lacks"
        match run.tools[call.tool]:
            case ToolKind.EDIT | ToolKind.CLIENT:
                return await locally(activities.SETTLE_CALL, request)
            case ToolKind.WORKER:
                return await self._call_worker(run, request)
            case ToolKind.ASK:
                return await self._ask_agents(request)
            case _:
                return await self._run_activity(run, activities.RUN_TOOL, request)

    async def _call_worker(self, run: ClaimedRun, request: CallRequest) -> Call:
        # This execution schedules the activity once however often its fence runs. Another must not.
        fenced = await locally(activities.FENCE_CALL, request.but(owner=workflow.info().run_id))
        if fenced.dispatch is None:
            return fenced.call
        returned = await call_worker_tool(fenced.dispatch, partial(self._wait_unless_cancelled, run))
        return await locally(activities.SETTLE_CALL, request.but(returned=returned))

    async def _ask_agents(self, request: CallRequest) -> Call:
        while True:  # Each reply wakes us. So does a cancel, after which the activity fails.
            self._woken = self._may_be_cancelled = False
            asked = await locally(activities.ASK_AGENTS, request)
            if asked.call.outcome:
                return asked.call
            await self._sleep(asked.seconds_left)
            await self._continue_as_new_if_long()

    async def _run_activity(self, run: ClaimedRun, signature: Activity[A, R], argument: A) -> R:
        activity = start_slow(signature, argument, self._pace.heartbeat_seconds)
        await self._wait_unless_cancelled(run, activity)
        return await activity

    async def _wait_unless_cancelled(self, run: ClaimedRun, activity: workflow.ActivityHandle[Any]) -> None:
        """Waits for slow work. A wake meanwhile may mean that the run was cancelled, which Postgres knows."""
        while True:
            await workflow.wait_condition(lambda: activity.done() or self._woken)
            if activity.done():
                return
            in_doubt, self._woken, self._may_be_cancelled = self._may_be_cancelled, False, False
            if in_doubt and not await locally(activities.IS_LIVE, run.id):
                activity.cancel()
                return
            if workflow.info().get_current_history_length() > HISTORY_CEILING:
                await self._continue_as_new()

    async def _rest(self, has_worked: bool, alarm_seconds: float | None) -> None:
        idles_first = has_worked and (alarm_seconds is None or alarm_seconds > self._pace.idle_seconds)
        if idles_first and workflow.patched("one-idle-timer"):
            await self._idle()
        else:
            await self._sleep(self._pace.idle_seconds if idles_first else alarm_seconds)
        if idles_first and not self._woken:
            await self._continue_as_new()  # A dormant agent then has next to nothing to replay.

    async def _idle(self) -> None:
        """Waits for a wake, or for the idle time. A wake leaves the timer running, since each timer is billed."""
        until = workflow.time() + self._pace.idle_seconds
        while not self._woken and (seconds_left := until - workflow.time()) > 0:
            if not self._is_idle_timer_set:
                self._idle_timer = asyncio.create_task(workflow.sleep(seconds_left))
            await workflow.wait_condition(lambda: self._woken or not self._is_idle_timer_set)

    @property
    def _is_idle_timer_set(self) -> bool:
        return self._idle_timer is not None and not self._idle_timer.done()

    async def _sleep(self, seconds: float | None) -> None:
        with suppress(TimeoutError):
            await workflow.wait_condition(lambda: self._woken, timeout=seconds)

    async def _continue_as_new_if_long(self) -> None:
        info = workflow.info()
        if info.is_continue_as_new_suggested() or info.get_current_history_length() > self._pace.history_events:
            await self._continue_as_new()

    async def _continue_as_new(self) -> None:
        # Nothing is carried over: the next execution starts with a claim, which finds the run where it stood.
        await self._signals.all_stored()
        workflow.continue_as_new(self._ref)


async def _start_tasks(run: ClaimedRun, machine: RuleMachine, reply: Reply, step: int, first: int) -> int:
    """Starts the tasks of one call and of those right after it. Returns the index of the first that it has left."""
    for index, call in enumerate(reply.calls[first:], first):
        request = CallRequest.judged_by(machine, call, run.id, step, index)
        if not gives_a_task(run, call) or request.objection:
            return index
        await start_task(request)
        if machine.outcome_matters(call.tool):
            return index + 1
        machine = machine.after_call(call.but(outcome=Outcome.SUCCESS))
    return len(reply.calls)

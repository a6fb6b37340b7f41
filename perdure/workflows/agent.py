"""The agent: one workflow that serves one conversation's inbox for as long as the agent lives."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ActivityError, ApplicationError

from perdure.workflows.activity_calls import is_parked, locally
from perdure.workflows.alarm import Alarm
from perdure.workflows.calls import Calls
from perdure.workflows.execution import Execution
from perdure.workflows.released_loop import ReleasedLoop

with workflow.unsafe.imports_passed_through():
    from perdure.domain.rules.rule_machine import RuleMachine
    from perdure.domain.runs import activities
    from perdure.domain.runs.calls import Reply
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
    )
    from perdure.domain.runs.runs import RunKind
    from perdure.domain.runs.stop_reasons import StopReason


@workflow.defn(name=AGENT_WORKFLOW)
class AgentWorkflow:
    """Claims runs one at a time, and drives each through its steps until it ends or is parked."""

    @workflow.init
    def __init__(self, ref: ConversationRef) -> None:
        self._ref = ref
        self._execution = Execution(ref)
        self._calls = Calls(self._execution)
        self._alarm = Alarm()
        self._released_loop = ReleasedLoop(ref, self._execution.signals)

    @workflow.signal(name=WAKE_SIGNAL)
    def wake(self, only_input: bool = False) -> None:
        """Says only "look in Postgres", so wakes may be repeated, merged or lost."""
        self._execution.wakes += 1
        if only_input:
            self._execution.wakes_for_input += 1
        self._released_loop.wake(only_input)

    @workflow.signal(dynamic=True)
    def receive(self, name: str, arguments: Sequence[RawValue]) -> None:
        """Takes any name and any payload, since Temporal would drop a signal that did not fit its handler."""
        self._execution.signals.receive(name, arguments)

    @workflow.run
    async def run(self, ref: ConversationRef) -> None:
        self._storing = asyncio.create_task(self._execution.signals.keep_storing(lambda: self.wake(only_input=True)))
        if not workflow.patched("one-way-to-wait"):
            return await self._released_loop.run()
        has_worked = expects_a_run = False
        is_first_claim = True
        while True:
            wakes, wakes_for_input = self._execution.wakes, self._execution.wakes_for_input
            claim = await self._claim(expects_a_run)
            self._execution.pace = claim.pace
            if claim.agent_deleted:
                return await self._execution.signals.all_stored()
            if is_first_claim:  # The execution that held these has gone.
                is_first_claim = False
                for late in claim.late_calls:
                    self._calls.hold(late.request, late.kind)
            if claim.run:
                has_worked = True
                await self._serve(claim.run)
                await self._execution.continue_as_new_if_long()
            if claim.leaves_nothing:
                await self._rest(wakes, claim.alarm_seconds, has_worked)
                await self._execution.continue_as_new_if_long()
            expects_a_run = claim.has_more or self._execution.wakes_for_input > wakes_for_input

    async def _claim(self, expects_a_run: bool) -> Claim:
        if expects_a_run:
            with suppress(ActivityError):  # The run has ended or is parked, and the plain claim finds that.
                return await self._execution.run_activity(activities.CLAIM_AND_STEP, self._ref)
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
                    await self._execution.run_activity(activities.COMPACT, CompactRequest(run_id=run.id))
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
            machine = machine.after_verdict(await self._calls.make(run, request, call, machine))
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
            machine = await self._calls.make_all(run, step, reply, machine.after_reply(reply))
            if stop := machine.stop_reason():
                can_go_on = stop is StopReason.END_TURN and not machine.is_ruled_over() and step + 1 < run.max_steps
                return Ending(run_id=run.id, reason=stop, next_step=step + 1 if can_go_on else None)
            if is_new:
                await self._execution.continue_as_new_if_long()
            reply = None
        return Ending(run_id=run.id, reason=StopReason.MAX_STEPS)

    async def _call_model(self, run: ClaimedRun, step: int, machine: RuleMachine) -> Reply | None:
        """Returns None if the reply has ended the run."""
        request = StepRequest.asked_by(machine, run.id, step)
        result: StepResult | None = run.first_step if step == 0 else None
        while True:  # The activity fails the run once compacting has stopped helping.
            result = result or await self._execution.run_activity(activities.CALL_MODEL, request)
            if result.reply:
                return None if result.run_ended else result.reply
            await self._execution.run_activity(
                activities.COMPACT, CompactRequest(run_id=run.id, target=result.compact_to)
            )
            request, result = request.but(compactions=request.compactions + 1), None

    async def _rest(self, wakes: int, alarm_seconds: float | None, has_worked: bool) -> None:
        """Returns once there are more than `wakes`, or the next wait is due."""
        idles_first = has_worked and (alarm_seconds is None or alarm_seconds > self._execution.pace.idle_seconds)
        await self._alarm.sleep(
            self._execution.pace.idle_seconds if idles_first else alarm_seconds, lambda: self._execution.wakes > wakes
        )
        if idles_first and self._execution.wakes == wakes:
            await self._execution.continue_as_new_if_free()  # A dormant agent then has next to nothing to replay.

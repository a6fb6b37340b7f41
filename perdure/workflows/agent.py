"""The agent: one workflow that serves one conversation's inbox for as long as the agent lives."""

from datetime import timedelta
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

with workflow.unsafe.imports_passed_through():
    from perdure.domain.protocol import (
        AGENT_WORKFLOW,
        WAKE_SIGNAL,
        Activity,
        CallRequest,
        Claim,
        ClaimedRun,
        CompactRequest,
        Ending,
        Pace,
        StepRequest,
        StepResult,
        Thread,
    )
    from perdure.domain.rules import Call, Reply, RuleMachine
    from perdure.domain.runs import RunKind
    from perdure.domain.stops import StopReason
    from perdure.domain.tools import ToolKind

T = TypeVar("T")

# Quick, because these cover lost workers and connections. A provider's fault brings its own delay.
RETRY = RetryPolicy(initial_interval=timedelta(milliseconds=100), maximum_interval=timedelta(seconds=2))
LOCAL_TIMEOUT = timedelta(seconds=60)
ACTIVITY_TIMEOUT = timedelta(days=7)  # Heartbeats, not this, tell a slow activity from a lost one.
# Far below Temporal's limit of 51,200 events. Past this, starting afresh is worth a repeated model call.
HISTORY_CEILING = 10_000


@workflow.defn(name=AGENT_WORKFLOW)
class AgentWorkflow:
    @workflow.init
    def __init__(self, thread: Thread) -> None:
        self._thread = thread
        self._woken = False
        self._pace: Pace
        self._ended_run: str | None = None

    @workflow.signal(name=WAKE_SIGNAL)
    def wake(self) -> None:
        """Says only "look in Postgres", so wakes may be repeated, merged or lost."""
        self._woken = True

    @workflow.run
    async def run(self, thread: Thread) -> None:
        has_worked = False
        while True:
            self._woken = False
            claim = await _locally(Activity.CLAIM, thread, Claim)
            self._pace = claim.pace
            if claim.agent_deleted:
                return
            if claim.run:
                await self._serve(claim.run)
                has_worked = True
            else:
                await self._rest(has_worked)
            self._renew_if_long()

    async def _serve(self, run: ClaimedRun) -> None:
        reason = StopReason.END_TURN
        try:
            match run.kind:
                case RunKind.TURN:
                    reason = await self._drive(run)
                case RunKind.COMPACT:
                    await self._attend(run, Activity.COMPACT, CompactRequest(run_id=run.id), bool)
                case RunKind.RESET:
                    await _locally(Activity.RESET, run.id, bool)
        except (ActivityError, ApplicationError):
            # Usually the run is over already, with its cause in Postgres, and this changes nothing.
            reason = StopReason.ERROR
        if self._ended_run != run.id:
            await _locally(Activity.FINISH, Ending(run_id=run.id, reason=reason), bool)

    async def _drive(self, run: ClaimedRun) -> StopReason:
        machine = RuleMachine(tuple(run.rules), frozenset(run.tools), run.heartbeats, run.parallel_calls)
        for step in range(run.max_steps):
            taken = step < len(run.replies)
            reply = run.replies[step] if taken else await self._call_model(run, step, machine)
            machine = machine.after_reply(reply)
            for index, call in enumerate(reply.calls):
                settled = call if call.outcome else await self._run_if_allowed(run, step, index, call, machine)
                machine = machine.after_call(settled)
            if stop := machine.stop_reason():
                return stop
            if not taken:
                self._renew_if_long()
        return StopReason.MAX_STEPS

    async def _call_model(self, run: ClaimedRun, step: int, machine: RuleMachine) -> Reply:
        request = StepRequest(
            run_id=run.id,
            step=step,
            allowed=machine.allowed(),
            must_call=machine.must_call(),
            remind_to_call=machine.ignored_must_call(),
            plain_reply_ends=machine.after_reply(Reply()).stop_reason(),
        )
        while True:  # The activity fails the run once compacting has stopped helping.
            result = await self._attend(run, Activity.CALL_MODEL, request, StepResult)
            if result.reply:
                self._ended_run = run.id if result.run_ended else None
                return result.reply
            await self._attend(run, Activity.COMPACT, CompactRequest(run_id=run.id, target=result.compact_to), bool)
            request = request.but(compactions=request.compactions + 1)

    async def _run_if_allowed(self, run: ClaimedRun, step: int, index: int, call: Call, machine: RuleMachine) -> Call:
        request = CallRequest(run_id=run.id, step=step, index=index)
        if objection := machine.objection(call):
            request = request.but(objection=objection, allowed=machine.allowed())
        elif call.tool and run.tools[call.tool] is not ToolKind.EDIT:
            return await self._attend(run, Activity.RUN_TOOL, request, Call)
        return await _locally(Activity.SETTLE_CALL, request, Call)

    async def _attend(self, run: ClaimedRun, name: Activity, argument: Any, result_type: type[T]) -> T:
        """Awaits slow work. A wake meanwhile may mean that the run was cancelled, so each one is checked."""
        activity: workflow.ActivityHandle[T] = workflow.start_activity(
            name.value,
            argument,
            result_type=result_type,
            start_to_close_timeout=ACTIVITY_TIMEOUT,
            heartbeat_timeout=timedelta(seconds=self._pace.heartbeat_seconds),
            retry_policy=RETRY,
        )
        while True:
            await workflow.wait_condition(lambda: activity.done() or self._woken)
            if activity.done():
                return await activity
            self._woken = False
            if not await _locally(Activity.IS_LIVE, run.id, bool):
                activity.cancel()
                return await activity
            if workflow.info().get_current_history_length() > HISTORY_CEILING:
                workflow.continue_as_new(self._thread)

    async def _rest(self, has_worked: bool) -> None:
        try:
            await workflow.wait_condition(lambda: self._woken, timeout=self._pace.idle_seconds if has_worked else None)
        except TimeoutError:
            workflow.continue_as_new(self._thread)  # A dormant agent then has next to nothing to replay.

    def _renew_if_long(self) -> None:
        # Nothing is carried over: the next execution starts with a claim, which finds the run where it stood.
        info = workflow.info()
        if info.is_continue_as_new_suggested() or info.get_current_history_length() > self._pace.history_events:
            workflow.continue_as_new(self._thread)


async def _locally(name: Activity, argument: Any, result_type: type[T]) -> T:
    result: T = await workflow.execute_local_activity(
        name.value, argument, result_type=result_type, start_to_close_timeout=LOCAL_TIMEOUT, retry_policy=RETRY
    )
    return result

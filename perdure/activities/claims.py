"""Gives a workflow its next run, or says how long to sleep."""

from contextlib import ExitStack, suppress
from datetime import datetime, timedelta

from perdure.activities.checks import inputs
from perdure.activities.checks.checker import Checker
from perdure.activities.definition import implements
from perdure.activities.model.call import ModelActivities
from perdure.activities.shares import StartTimes
from perdure.activities.watch import RunWatch
from perdure.control import alarms, joining, late_results, progress, regeneration, retries
from perdure.domain.agents import AgentType
from perdure.domain.base import now
from perdure.domain.errors import NotFound, RunOver
from perdure.domain.runs import activities
from perdure.domain.runs.busy import IfBusy
from perdure.domain.runs.messages import Message
from perdure.domain.runs.protocol import (
    CallRequest,
    Claim,
    ClaimedRun,
    ConversationRef,
    HeldCall,
    StepRequest,
    WorkflowSettings,
)
from perdure.domain.runs.runs import Failure, RunKind, RunPlan, RunStatus, Waiting
from perdure.domain.runs.stop_reasons import StopReason
from perdure.domain.runs.waits import WaitKind
from perdure.domain.tools.tools import PinnedTool
from perdure.logs import log_defect
from perdure.runtime import Runtime
from perdure.setup.templates import catch_up
from perdure.store.agents import templates, tools
from perdure.store.db.database import is_transient
from perdure.store.runs import deferred_calls, run_lifecycle
from perdure.store.runs.run_lifecycle import LockedRun, Upcoming, lock_run
from perdure.tools.builtin.registry import default_tools

_LONGEST_SLEEP_SECONDS = 365 * 24 * 3600  # A schedule can be further off than a timer can.
_AFTER_A_DEFECT = timedelta(minutes=5)
_MERGING = "It waits for more messages to share its turn, and starts at `retry_at`."
_OVER_SHARE = "Its tenant has more queued runs than its share of the worker, so it starts at `retry_at`."


class ClaimActivities:
    """The activities that claim a run. Neither removes anything from the inbox, so a repeat is safe."""

    def __init__(self, runtime: Runtime, model: ModelActivities, checker: Checker, watch: RunWatch) -> None:
        settings = runtime.settings
        self._database = runtime.database
        self._checker = checker
        self._model = model
        self._watch = watch
        self._start_times = StartTimes(settings.tenant_runs_per_second)
        self._pace = WorkflowSettings(
            heartbeat_seconds=settings.heartbeat_seconds,
            idle_seconds=settings.idle_seconds,
            history_events=settings.history_events,
        )

    @implements(activities.CLAIM)
    async def claim(self, ref: ConversationRef) -> Claim:
        while True:
            try:
                upcoming = await self._upcoming(ref)
            except NotFound:
                return Claim(pace=self._pace, agent_deleted=True)
            late_calls = await self._held_calls(ref) if upcoming.has_late_calls else []
            if upcoming.run_id is None and upcoming.is_task:
                return Claim(pace=self._pace, agent_deleted=True)
            if upcoming.run_id is None or upcoming.is_parked:
                return Claim(pace=self._pace, alarm_seconds=_seconds_until(upcoming.alarm), late_calls=late_calls)
            try:
                async with lock_run(self._database, upcoming.run_id) as locked:
                    if not locked.run.merged_into and not await self._put_off(locked):
                        pins = await _on_its_version(locked, await tools.pins(locked.conn, ref.agent_id))
                        if inputs.is_unchecked(locked):  # That is too slow for this activity, so it asks for the other.
                            return Claim(pace=self._pace, has_more=True, late_calls=late_calls)
                        if run := await _start_or_resume(locked, pins):
                            return self._claim_of(run, upcoming).but(late_calls=late_calls)
            except RunOver:
                continue
            except Exception as error:
                if is_transient(error):
                    raise
                # A run that cannot start must not block the ones behind it.
                log_defect("a run could not start", error, run=upcoming.run_id)
                with suppress(RunOver):
                    async with lock_run(self._database, upcoming.run_id) as locked:
                        await locked.finish(StopReason.ERROR, Failure.behind(StopReason.ERROR))

    @implements(activities.CLAIM_AND_STEP)
    async def claim_and_step(self, ref: ConversationRef) -> Claim:
        """Also takes a turn's first step, which follows from its plan alone. So a plain turn is one activity."""
        while isinstance(claimed := await self._claim_with_first_step(ref), list):
            async with self._watch.while_live(claimed[0]):
                await inputs.check_all(self._checker, claimed)
        return claimed or await self.claim(ref)

    async def _claim_with_first_step(self, ref: ConversationRef) -> Claim | list[str] | None:
        """Or else the runs whose input is to be checked first."""
        with ExitStack() as slot:
            async with self._database.transaction() as conn:
                if not (found := await run_lifecycle.lock_next(conn, ref.conversation_id)):
                    return None
                locked, pins, upcoming = found
                if locked.run.merged_into or await self._put_off(locked):
                    return None
                pins = await _on_its_version(locked, pins)
                if inputs.is_unchecked(locked):
                    return [locked.run.id, *(run.id for run in await joining.mergers(locked))]
                is_new = locked.run.status is RunStatus.CREATED
                if not (run := await _start_or_resume(locked, pins)):
                    return None
                if not _is_before_first_step(run):
                    return self._claim_of(run, upcoming)
                request = StepRequest.asked_by(run.machine(), run.id, step=0)
                prepared = await self._model.prepare(locked, request, slot, is_first_attempt=is_new)
            async with self._watch.while_live(run.id):
                first_step = await self._model.complete(request, prepared)
        return self._claim_of(run.but(first_step=first_step), upcoming)

    @implements(activities.RELEASED_CLAIM)
    async def released_claim(self, _: ConversationRef) -> Claim:
        """Has an execution that runs the released loop continue as new, as it does when its history is too long."""
        return Claim(pace=self._pace.but(history_events=0), alarm_seconds=0.01)

    def _claim_of(self, run: ClaimedRun, upcoming: Upcoming) -> Claim:
        alarm_seconds = _seconds_until(upcoming.alarm)
        return Claim(pace=self._pace, run=run, has_more=upcoming.has_more, alarm_seconds=alarm_seconds)

    async def _upcoming(self, ref: ConversationRef) -> Upcoming:
        async with self._database.connection() as conn:
            upcoming = await run_lifecycle.upcoming(conn, ref.conversation_id)
        if upcoming.alarm is None or upcoming.alarm > now():
            return upcoming
        try:
            async with self._database.transaction() as conn:
                await alarms.resolve_due(conn, ref.conversation_id)
                return await run_lifecycle.upcoming(conn, ref.conversation_id)
        except Exception as error:
            if is_transient(error):
                raise
            async with self._database.connection() as conn:  # Which raises NotFound, if a delete was the cause.
                upcoming = await run_lifecycle.upcoming(conn, ref.conversation_id)
            # A wait that cannot be resolved must not block the inbox.
            log_defect("a wait could not be resolved", error, conversation=ref.conversation_id)
            return upcoming._replace(alarm=now() + _AFTER_A_DEFECT)

    async def _held_calls(self, ref: ConversationRef) -> list[HeldCall]:
        async with self._database.connection() as conn:
            found = await late_results.held(conn, ref.conversation_id)
        return [
            HeldCall(
                request=CallRequest(**each.model_dump(include={"run_id", "step", "index", "part", "prefills"})),
                kind=each.tool_kind,
            )
            for each in found
        ]

    async def _put_off(self, locked: LockedRun) -> bool:
        """Parks a run if its agent is paused. Parks a queued one, once, for more to merge or for its tenant's share."""
        run = locked.run
        if run.options.respond and await locked.hold_if_paused():
            return True
        merging_until = run.created_at + timedelta(seconds=run.options.merge_seconds or 0)
        if (run.status, run.if_busy) == (RunStatus.CREATED, IfBusy.MERGE) and merging_until > now():
            await locked.delay(WaitKind.MERGE, Waiting(faults=0, since=now(), retry_at=merging_until, message=_MERGING))
            return True
        if run.status is not RunStatus.CREATED or run.waiting or not (seconds := self._start_times.book(run)):
            return False
        start = now() + timedelta(seconds=seconds)
        await locked.delay(WaitKind.SHARE, Waiting(faults=0, since=now(), retry_at=start, message=_OVER_SHARE))
        return True


def _seconds_until(alarm: datetime | None) -> float | None:
    if alarm is None:
        return None
    return min(max((alarm - now()).total_seconds(), 0.01), _LONGEST_SLEEP_SECONDS)


def _is_before_first_step(run: ClaimedRun) -> bool:
    has_steps = run.kind in (RunKind.TURN, RunKind.SAVE)
    return has_steps and not (run.progress or run.replies or run.verdict or run.machine().is_stuck())


async def _start_or_resume(locked: LockedRun, pins: list[PinnedTool]) -> ClaimedRun | None:
    """None for a run that wants no response, which is over once its input is in."""
    is_new = locked.run.status is RunStatus.CREATED
    if is_new:
        await _start(locked, pins)
    if not locked.run.options.respond:
        await locked.finish(StopReason.END_TURN)
        return None
    run, plan, machine = locked.run, locked.plan, progress.machine_of(locked)
    deferred = await deferred_calls.of_verdict(locked.conn, run)
    verdict = deferred.call if deferred else None
    replies = [] if is_new else await progress.fold(locked, but_last=1)
    return ClaimedRun(
        id=run.id,
        kind=run.kind,
        max_steps=run.steps_allowed,
        heartbeats=machine.heartbeats,
        parallel_calls=machine.parallel_calls,
        rules=list(machine.rules),
        tools={tool.name: tool.kind for tool in plan.tools},
        progress=locked.plan.progress,
        replies=replies,
        flow=machine.flow,
        start_state=machine.state_name,
        verdict=None if locked.plan.progress else verdict,
        choice=run.options.tool_choice,
        steerable=run.kind is RunKind.TURN and not locked.conversation.side,
        parallel_tools=[tool.name for tool in plan.tools if tool.parallel],
        background_tools=[tool.name for tool in plan.tools if tool.background],
    )


async def _on_its_version(locked: LockedRun, pins: list[PinnedTool]) -> list[PinnedTool]:
    """Brings a queued run's agent up to its template. Returns its tools, as they then are."""
    conn, run = locked.conn, locked.run
    if (
        run.status is not RunStatus.CREATED
        or run.options.is_task
        or not await templates.version_due(conn, locked.agent)
    ):
        return pins
    await catch_up(conn, locked.agent)
    caught_up = await run_lifecycle.lock(conn, run.id)
    locked.agent, locked.conversation = caught_up.agent, caught_up.conversation
    locked.agent_budget = caught_up.agent_budget
    return await tools.pins(conn, run.agent_id)


async def _start(locked: LockedRun, pins: list[PinnedTool]) -> None:
    """Pins a queued run's plan, and moves its input into the conversation."""
    told = await regeneration.begin(locked)
    conn, run = locked.conn, locked.run
    if locked.conversation.side and not run.plan:
        pins = await _tools_for_learning(locked)
    plan = run.plan or RunPlan.of(locked.agent, pins, run.options, locked.conversation.state)
    if run.options.retry_of:  # As the agent is now, since what it was may be why it failed.
        plan = RunPlan.of(locked.agent, pins, run.options, None).going_on_from(plan)
    state = plan.start_state if run.kind is RunKind.TURN else locked.conversation.state
    if run.kind is RunKind.SAVE:
        plan = plan.for_saving(await tools.pinned(conn, plan.tools))
    if locked.queued_input:
        await locked.append(
            await joining.as_input(locked, [*map(Message.model_validate, locked.queued_input)]), state=state
        )
    if told:
        await locked.append(told, state=state)
    await locked.start(plan)
    await (retries.begin(locked) if run.options.retry_of else joining.merge(locked))


async def _tools_for_learning(locked: LockedRun) -> list[PinnedTool]:
    """An agent that learns by itself has a sleep-time agent's tools for that, and none of its own."""
    found = await tools.existing(locked.conn, locked.agent.tenant_id, default_tools(AgentType.SLEEPTIME))
    return [PinnedTool(name=tool.name, kind=tool.kind, revision=tool.revision) for tool in found]

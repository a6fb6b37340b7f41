"""The short database work that starts and ends a run."""

from contextlib import suppress
from datetime import timedelta

from perdure.activities.definition import implements
from perdure.activities.shares import StartTimes
from perdure.domain.agents import AgentType
from perdure.domain.base import now
from perdure.domain.errors import NotFound, RunOver
from perdure.domain.runs import activities
from perdure.domain.runs.messages import OUTCOME_NOTICE, Message
from perdure.domain.runs.protocol import Claim, ClaimedRun, ConversationRef, Ending, WorkflowSettings
from perdure.domain.runs.runs import Failure, RunKind, RunPlan, RunStatus, Waiting
from perdure.domain.runs.stop_reasons import StopReason
from perdure.domain.tools.tools import PinnedTool
from perdure.logs import log_defect
from perdure.memory.context import prompt_texts
from perdure.memory.context.rendering import measured, notice
from perdure.memory.erasure import erase
from perdure.settings import Settings
from perdure.setup.templates import catch_up
from perdure.store.agents import templates, tools
from perdure.store.db.database import Database, is_transient
from perdure.store.runs import (
    approvals,
    conversations,
    deferred_calls,
    run_lifecycle,
    schedules,
    sleeptime_cursors,
    steps,
)
from perdure.store.runs.run_lifecycle import LockedRun, Upcoming, lock_run
from perdure.tools.builtin.registry import default_tools

_LONGEST_SLEEP_SECONDS = 365 * 24 * 3600  # A schedule can be further off than a timer can.
_OVER_SHARE = "Its tenant has more queued runs than its share of the worker, so it starts at `retry_at`."


class RunActivities:
    """The activities that claim, check, reset and finish a run."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self._approval_policy = approvals.Policy.of(settings)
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
                run_id, alarm, has_more, is_task = await self._upcoming(ref)
            except NotFound:
                return Claim(pace=self._pace, agent_deleted=True)
            if run_id is None and is_task:
                return Claim(pace=self._pace, agent_deleted=True)
            if run_id is None:
                seconds = min(max((alarm - now()).total_seconds(), 0.01), _LONGEST_SLEEP_SECONDS) if alarm else None
                return Claim(pace=self._pace, alarm_seconds=seconds)
            try:
                async with lock_run(self._database, run_id) as locked:
                    if seconds := await self._seconds_to_wait(locked):
                        return Claim(pace=self._pace, alarm_seconds=seconds)
                    return Claim(
                        pace=self._pace, run=await _start_or_resume(locked), is_last=not (has_more or alarm or is_task)
                    )
            except RunOver:
                continue
            except Exception as error:
                if is_transient(error):
                    raise
                # A run that cannot start must not block the ones behind it.
                log_defect("a run could not start", error, run=run_id)
                await self.finish(Ending(run_id=run_id, reason=StopReason.ERROR))

    async def _seconds_to_wait(self, locked: LockedRun) -> float:
        """Puts a run off if its tenant is over its share. The time is stored, so it is put off only once."""
        if (run := locked.run).status is not RunStatus.CREATED:
            return 0
        if run.waiting:
            return max((run.waiting.retry_at - now()).total_seconds(), 0)
        if seconds := self._start_times.book(run):
            start = now() + timedelta(seconds=seconds)
            waiting = Waiting(faults=0, since=now(), retry_at=start, message=_OVER_SHARE)
            await locked.change_run(waiting=waiting, woken_at=start)  # So that no sweep wakes it before.
        return seconds

    async def _upcoming(self, ref: ConversationRef) -> Upcoming:
        async with self._database.connection() as conn:
            upcoming = await run_lifecycle.upcoming(conn, ref.conversation_id)
        if upcoming.alarm is None or upcoming.alarm > now():
            return upcoming
        async with self._database.transaction() as conn:
            await schedules.fire_due(conn, ref.conversation_id)
            return await run_lifecycle.upcoming(conn, ref.conversation_id)

    @implements(activities.IS_LIVE)
    async def is_live(self, run_id: str) -> bool:
        async with self._database.connection() as conn:
            return await run_lifecycle.is_unfinished(conn, run_id)

    async def fail(self, run_id: str, cause: str) -> None:
        async with lock_run(self._database, run_id) as locked:
            await locked.finish(StopReason.ERROR, Failure(type="internal_error", message=cause))

    @implements(activities.RESET)
    async def reset(self, run_id: str) -> bool:
        async with lock_run(self._database, run_id) as locked:
            await sleeptime_cursors.note_eviction(locked.conn, locked.agent, locked.conversation)
            await conversations.clear_window(locked.conn, locked.conversation)
            await conversations.change(locked.conn, locked.conversation, state=None)
        return True

    @implements(activities.FINISH)
    async def finish(self, ending: Ending) -> bool:
        """Returns whether this ending is the one that counts."""
        with suppress(RunOver):
            async with lock_run(self._database, ending.run_id) as locked:
                if ending.stuck:
                    cause = prompt_texts.stuck(locked.plan)
                    await locked.append([notice(cause).but(name=OUTCOME_NOTICE)])
                    await locked.finish(ending.reason, Failure(type="rules_stuck", message=cause))
                elif ending.reason is StopReason.REQUIRES_APPROVAL:
                    await approvals.pause(locked, self._approval_policy)
                else:
                    await locked.finish(ending.reason, Failure.behind(ending.reason))
            return True
        return False


async def _tools_of(locked: LockedRun) -> list[PinnedTool]:
    """An agent that learns by itself has a sleep-time agent's tools for that, and none of its own."""
    if not locked.conversation.side:
        return await tools.pins(locked.conn, locked.agent.id)
    found = await tools.existing(locked.conn, locked.agent.tenant_id, default_tools(AgentType.SLEEPTIME))
    return [PinnedTool(name=tool.name, kind=tool.kind, revision=tool.revision) for tool in found]


async def _start_or_resume(locked: LockedRun) -> ClaimedRun:
    is_new = locked.run.status is RunStatus.CREATED and not locked.run.options.is_task
    if is_new and await templates.version_due(locked.conn, locked.agent):
        await catch_up(locked.conn, locked.agent)
        locked = await run_lifecycle.lock(locked.conn, locked.run.id)
    run, agent = locked.run, locked.agent
    if run.status is RunStatus.CREATED:
        plan = run.plan or RunPlan.of(agent, await _tools_of(locked), run.options, locked.conversation.state)
        state = plan.start_state if run.kind is RunKind.TURN else locked.conversation.state
        if run.kind is RunKind.SAVE:
            plan = plan.for_saving(await tools.pinned(locked.conn, plan.tools))
        if locked.queued_input:
            said = [
                await erase.without_erased(locked.conn, Message.model_validate(item)) for item in locked.queued_input
            ]
            await locked.append([m if m.tokens and not m.cites else measured(m) for m in said], state=state)
        await locked.start(plan)
    machine = locked.plan.machine(agent.type.heartbeats and run.kind is not RunKind.SAVE)
    deferred = await deferred_calls.of_verdict(locked.conn, run)
    return ClaimedRun(
        id=run.id,
        kind=run.kind,
        max_steps=locked.plan.earlier_steps + run.options.max_steps,
        heartbeats=machine.heartbeats,
        parallel_calls=machine.parallel_calls,
        rules=list(machine.rules),
        tools={tool.name: tool.kind for tool in locked.plan.tools},
        replies=await steps.replies(locked.conn, locked.run_ids) if run.status is RunStatus.RUNNING else [],
        flow=machine.flow,
        start_state=machine.state_name,
        verdict=deferred.call if deferred else None,
        choice=run.options.tool_choice,
    )

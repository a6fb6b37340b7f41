"""A run's life: claim, locked writes, and its one ending.

Every writer locks the conversation, then the run, then any block.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from sqlalchemy import any_, bindparam, func, select, update
from structlog.contextvars import bind_contextvars

from perdure import metrics, tracing
from perdure.domain.agents import Agent
from perdure.domain.base import Json, now
from perdure.domain.errors import NotFound, Parked, RunOver
from perdure.domain.ids import DELETED_TENANT, derived_id
from perdure.domain.models.models import ResponseFormat
from perdure.domain.rules.checks import Check, CheckVerdict, Stage
from perdure.domain.runs.calls import Outcome
from perdure.domain.runs.conversations import Conversation
from perdure.domain.runs.limits import Budget
from perdure.domain.runs.messages import Message, Role, Text, ToolResult
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.runs import OUT_OF_STEPS, Failure, Run, RunKind, RunPlan, RunStatus, SleepTimePass, Waiting
from perdure.domain.runs.steps import StepStatus
from perdure.domain.runs.stop_reasons import StopReason
from perdure.domain.runs.waits import Blocks, Delay, Question, WaitKind, wait_id
from perdure.domain.tools.tools import PinnedTool
from perdure.logs import log
from perdure.store.agents import templates, tools
from perdure.store.agents.agents import WITHOUT_METADATA
from perdure.store.db import notifications, schema
from perdure.store.db.database import AnyRow, Connection, Database, columns, load
from perdure.store.db.paging import Condition
from perdure.store.db.schema import UNFINISHED, runs
from perdure.store.db.writes import RowWrite
from perdure.store.runs import (
    closing,
    conversations,
    deferred_calls,
    holds,
    inner_calls,
    messages,
    outbox,
    run_listeners,
    scratch,
    sleeptime_cursors,
    started_calls,
    steps,
    usage,
    verdicts,
    waits,
)
from perdure.store.runs.runs import IS_PASS, IS_STEER, RUN_COLUMNS
from perdure.store.runs.usage import Totals

_NOT_RUN = "The run ended before this call was made."
_INTERRUPTED = "The run ended while this tool was running. Its outcome is unknown."
_NOTHING_SAVED = Failure(
    type="edits_failed", message="Every edit of this pass was refused. Its messages will be offered again."
)
_FIXED_TEXT_TOKENS = 50

_CONVERSATION = columns(schema.conversations, Conversation)
_HERE = schema.conversations.c
_HAS_STEERS = (
    select(runs.c.id).where(runs.c.conversation_id == _HERE.id, IS_STEER).correlate(schema.conversations).exists()
)
_payer = schema.agents.alias("payer")
_BUDGET = select(_payer.c.budget).where(_payer.c.id == func.coalesce(schema.agents.c.serves_id, schema.agents.c.id))
_TENANT_BUDGET = select(schema.tenants.c.budget).where(schema.tenants.c.id == runs.c.tenant_id)
_WORK = (
    select(*RUN_COLUMNS, *_CONVERSATION, *WITHOUT_METADATA, runs.c.input)
    .add_columns(holds.IS_PAUSED.label("is_paused"), (_HAS_STEERS | waits.has_late_news(_HERE.id)).label("has_steers"))
    .add_columns(_BUDGET.label("agent_budget"), _TENANT_BUDGET.label("tenant_budget"))
    .select_from(schema.conversations.join(runs).join(schema.agents, schema.agents.c.id == runs.c.agent_id))
    .with_for_update(of=[schema.conversations, runs], key_share=True)
)
_LOCK = _WORK.where(runs.c.id == bindparam("run"))
_NEXT = (
    select(runs.c.id)
    .where(runs.c.conversation_id == bindparam("conversation"), UNFINISHED, runs.c.merged_into.is_(None))
    .order_by((runs.c.status == "running").desc(), (runs.c.if_busy == "interrupt").desc(), runs.c.ordinal)
    .limit(1)
    .correlate(None)
)
_UPCOMING = (
    _NEXT.scalar_subquery(),
    _NEXT.offset(1).exists(),
    waits.is_parked(_HERE.id),
    waits.alarm(_HERE.id),
    _HERE.side["parent_id"].as_string().is_not(None),
    waits.has_late_calls(_HERE.id),
)
_PEEK = select(*_UPCOMING).where(_HERE.id == bindparam("conversation"), _HERE.tenant_id != DELETED_TENANT)
_LOCK_NEXT = _WORK.add_columns(tools.pins_of(runs.c.agent_id), *_UPCOMING).where(
    runs.c.id == _NEXT.scalar_subquery(), ~waits.is_parked(_HERE.id)
)
_UPDATE = RowWrite.update(runs, "id")
_IS_VERDICT = runs.c.options["verdict"].as_string().is_not(None)
# A long inbox must not keep its conversation locked. These runs have nobody to tell, and nothing to put right.
_FEW_RUNS = 20
_CANCEL_PLAIN = (
    update(runs)
    .where(runs.c.id == any_(bindparam("ids")), runs.c.status == RunStatus.CREATED)
    .where(func.json_array_length(runs.c.listeners) == 0, ~IS_PASS, ~_IS_VERDICT, runs.c.plan.is_(None))
    .where(~select(schema.steps.c.id).where(schema.steps.c.run_id == runs.c.id).exists())
    .values(status=RunStatus.CANCELLED, stop_reason=StopReason.CANCELLED, input=None, requester=None)
    .values(completed_at=func.now())
    .returning(runs.c.id)
)


@dataclass
class LockedRun:
    """An open transaction that holds the locks on an unfinished run and its conversation."""

    conn: Connection
    run: Run
    conversation: Conversation
    agent: Agent
    queued_input: list[Json] | None
    is_agent_paused: bool
    may_have_steers: bool
    agent_budget: Budget | None  # Its own or that of the agent it serves, whatever version the run has pinned.
    tenant_budget: Budget | None
    appended: list[Message] = field(default_factory=list)  # In this transaction, which may yet roll back.

    @property
    def plan(self) -> RunPlan:
        assert self.run.plan, "a run is pinned when it is claimed"
        return self.run.plan

    @property
    def run_ids(self) -> list[str]:
        """This run, and the paused ones that it continues."""
        return self.run.chain

    @property
    def response_format(self) -> ResponseFormat | None:
        return own.wanted if (own := self.run.options.format) else self.agent.response_format

    @property
    def checks(self) -> list[Check]:
        return self.run.checks_among(self.agent.checks)

    def checks_on(self, stage: Stage) -> list[Check]:
        return [check for check in self.checks if check.on is stage]

    async def change_run(self, **changes: Any) -> None:
        await self.conn.write_later(_UPDATE, id=self.run.id, **changes)
        self.run = self.run.but(**{name: value for name, value in changes.items() if name in Run.model_fields})

    async def start(self, plan: RunPlan) -> None:
        pins = {"plan": plan, "template": self.agent.template, "template_version": self.agent.template_version}
        options = self.run.options.but(max_steps=self.run.options.max_steps or self.agent.max_steps)
        await self.change_run(status=RunStatus.RUNNING, **pins, options=options, started_at=now(), input=None)
        await self.end_delay()
        metrics.QUEUED.observe((now() - self.run.created_at).total_seconds())

    async def delay(self, kind: WaitKind, waiting: Waiting, blocks: Blocks = Blocks.RUN) -> None:
        """Parks the run until `waiting.retry_at`. If it blocks nothing, it only says why the run is slow."""
        await waits.put(self.conn, Delay.of(self.run, kind, waiting, blocks))
        self.run = self.run.but(waiting=waiting)

    async def hold_if_paused(self) -> bool:
        """Parks the run if its agent is paused."""
        return self.is_agent_paused and await holds.hold_if_paused(self.conn, self.run)

    async def end_delay(self) -> None:
        # Whether or not it seems to have one: a frozen attempt may have added it while we waited for the lock.
        await waits.drop(self.conn, wait_id(self.run.id))
        self.run = self.run.but(waiting=None)

    async def append(self, new: Sequence[Message], **changes: Any) -> list[Message]:
        audience = self.run.shown_to
        run_id = self.run.turn_id if self.run.kind is RunKind.NOTE else self.run.id
        mine = [message.but(run_id=run_id, audience=message.audience or audience) for message in new]
        placed = await conversations.append(self.conn, self.conversation, mine, **changes)
        self.appended += placed
        if self.run.options.stream_steps:
            notifications.announce(self.conn, self.run.id)
        return placed

    async def finish(
        self, reason: StopReason, failure: Failure | None = None, last_call: tuple[str, Totals] | None = None
    ) -> None:
        """Ends the run. `last_call` is a model and what it has just used, which is then counted in the same write."""
        if self.run.options.reflection and reason is not StopReason.REQUIRES_APPROVAL:
            reason, failure = await self._end_pass(self.run.options.reflection, reason, failure)
        is_request = self.run.kind is RunKind.TURN and not self.run.options.reflection
        if is_request and reason is StopReason.MAX_STEPS:
            failure = OUT_OF_STEPS
        status = RunStatus.FAILED if failure else RunStatus.after(reason)
        started = self.run.status is RunStatus.RUNNING
        closed = None
        if is_request and started and status is not RunStatus.COMPLETED:
            # First, since giving its open calls their results loses which of them had begun.
            closed = await closing.notice(self.conn, self.run, self.conversation, reason)
        deferred = await deferred_calls.of_verdict(self.conn, self.run)
        if deferred and not deferred.call.outcome and reason is not StopReason.REQUIRES_APPROVAL:
            await deferred_calls.change(self.conn, self.run, outcome=Outcome.REFUSED)
            await inner_calls.close(self.conn, deferred)
            if started:
                how = _INTERRUPTED if deferred.started_by else _NOT_RUN
                await self._note(f"About your call to {deferred.call.tool}, which was waiting for approval: {how}")
        if started and status is not RunStatus.COMPLETED:
            await self._close_open_calls()
            ending = StepStatus.CANCELLED if status is RunStatus.CANCELLED else StepStatus.FAILED
            await steps.end_pending(self.conn, self.run.id, ending, failure.message if failure else None)
        if not started and self.agent.checks:  # No erasure would find its message there.
            await verdicts.erase_prompts(self.conn, [self.run.id])
        if status is RunStatus.CANCELLED:
            await self.stop_waiting()
        elif status is RunStatus.FAILED:  # What it has set aside runs on, and a retry wants the result.
            await self.stop_waiting(~waits.IS_OF_LATE_CALL)
        await self.end_delay()
        if closed:
            await self.append([closed])
        has_had_its_turn = started and self.run.kind is RunKind.TURN and self.run.options.respond
        if has_had_its_turn and reason is not StopReason.REQUIRES_APPROVAL:
            await sleeptime_cursors.note_run(self.conn, self.agent, self.conversation)
            if self.agent.autoclear:
                await conversations.clear_window(self.conn, self.conversation)
        if status is not RunStatus.FAILED and reason is not StopReason.REQUIRES_APPROVAL:  # Or the turn may go on.
            await scratch.drop(self.conn, self.run)
        dropped: Json = {"input": None}
        may_be_retried = closed or (self.run.options.retry_of and not started)
        if may_be_retried and self.run.requester and not self.run.options.is_task:
            dropped["requester"] = self.run.requester.without_secrets()
        elif reason is not StopReason.REQUIRES_APPROVAL:
            dropped["requester"] = None
        await self.change_run(status=status, stop_reason=reason, failure=failure, completed_at=now(), **dropped)
        notifications.announce(self.conn, self.run.id)
        model, used = last_call or ((self.run.options.model or self.agent.model).handle, Totals())
        await usage.add(self.conn, self.run, self.agent.memory_id, model, used + Totals.of_ending(self.run))
        seconds = (now() - self.run.created_at).total_seconds()
        metrics.RUNS.labels(reason).observe(seconds)
        tracing.record_run(self.run)
        log.info(
            "a run ended", agent=self.agent.id, run=self.run.id, stop_reason=reason.value, seconds=round(seconds, 3)
        )
        if self.run.listeners:
            await run_listeners.tell(self.conn, self.run, self.run.listeners)
        if self.run.plan and self.run.plan.is_shared:
            await run_listeners.end_joined(self.conn, self.run)

    async def block(self, verdict: CheckVerdict) -> None:
        if not self.run.plan:  # So that its version is judged by it.
            await self.change_run(template=self.agent.template, template_version=self.agent.template_version)
        await self.finish(StopReason.ERROR, Failure.after_check(verdict))

    async def stop_waiting(self, *which: Condition, **of_call: str) -> None:
        """Drops the waits of one call, or all but approvals. What nobody waits for any longer is cancelled."""
        mine = {"run_id": self.run.id, **of_call}
        for question in await waits.find(self.conn, Question, *which, kind=WaitKind.TASK, **mine):
            if not question.result:
                with suppress(NotFound):
                    await cancel(self.conn, question.key, None)
                    task = ConversationRef(agent_id=question.agent_id, conversation_id=question.key)
                    await outbox.wake(self.conn, self.run.tenant_id, [task])
        await started_calls.close_all(self.conn, *which, **mine)
        await waits.remove(self.conn, ~waits.IS_APPROVAL, ~waits.IS_DELIVERED, *which, **mine)

    async def _note(self, text: str) -> None:
        await self.append([Message(role=Role.NOTICE, parts=[Text(text=text)], tokens=_FIXED_TEXT_TOKENS)])

    async def _end_pass(
        self, read: SleepTimePass, reason: StopReason, failure: Failure | None
    ) -> tuple[StopReason, Failure | None]:
        if RunStatus.after(reason) is RunStatus.COMPLETED and await sleeptime_cursors.all_edits_failed(
            self.conn, self.run
        ):
            reason, failure = StopReason.INVALID_TOOL_CALL, _NOTHING_SAVED
        if RunStatus.after(reason) is RunStatus.COMPLETED:
            await sleeptime_cursors.move_on(self.conn, read)
        else:
            await sleeptime_cursors.offer_again(self.conn, read)
        return reason, failure

    async def _close_open_calls(self) -> None:
        # Providers refuse a history in which a call has no result.
        for stored in await steps.open_calls(self.conn, self.run_ids):
            reply = await messages.reply_of(self.conn, stored.run_id, stored.step_id)
            result = result_message(reply, stored.index, text=_INTERRUPTED if stored.started_by else _NOT_RUN, ok=False)
            cites = await inner_calls.close(self.conn, stored)
            await self.append([result.but(tokens=_FIXED_TEXT_TOKENS, cites=cites)])
            await steps.change_call(self.conn, stored.step_id, stored.index, outcome=Outcome.REFUSED)


def result_message(reply: Message, index: int, **fields: Any) -> Message:
    call, step_id = reply.calls[index], reply.step_id or ""
    result = ToolResult(call_id=call.id, tool=call.name, is_last=index == len(reply.calls) - 1, **fields)
    return Message(
        id=derived_id("message", step_id, index), role=Role.TOOL, parts=[result], step_id=step_id, call_index=index
    )


async def lock(conn: Connection, run_id: str, *, even_if_over: bool = False) -> LockedRun:
    """`even_if_over` is for a call that was set aside, which may outlast its run."""
    row = (await conn.execute(_LOCK, {"run": run_id})).first()
    if row is None or (row.completed_at and not even_if_over):
        raise RunOver
    return await _load(conn, row)


@asynccontextmanager
async def lock_run(database: Database, run_id: str, *, even_if_over: bool = False) -> AsyncIterator[LockedRun]:
    """The only way to write for a run. Raises RunOver once it is finished, cancelled or deleted.

    `Parked` leaves it only after the commit, since the wait must be stored.
    """
    async with database.transaction() as conn:
        locked = await lock(conn, run_id, even_if_over=even_if_over)
        _work_for(locked.run)
        with suppress(Parked):
            yield locked
            return
    raise Parked


def _work_for(run: Run) -> None:
    bind_contextvars(agent=run.agent_id, run=run.id)
    tracing.follow_run(run)


async def _load(conn: Connection, row: AnyRow) -> LockedRun:
    run, conversation = load(Run, row), load(Conversation, row[len(RUN_COLUMNS) :])
    agent = conversation.applied_to(load(Agent, row[len(RUN_COLUMNS) + len(_CONVERSATION) :]))
    # Another conversation may have moved the agent on to a new version since this run pinned its own.
    if run.template and run.template == agent.template and run.template_version != agent.template_version:
        pinned = await templates.version(conn, run.tenant_id, run.template, run.template_version or 0)
        agent = conversation.applied_to(await templates.applied(conn, agent, pinned))
    of_agent, of_tenant = (Budget(**each) if each else None for each in (row.agent_budget, row.tenant_budget))
    return LockedRun(conn, run, conversation, agent, row.input, row.is_paused, row.has_steers, of_agent, of_tenant)


class Upcoming(NamedTuple):
    """What a conversation has to do next."""

    run_id: str | None  # The running run, or else the oldest queued one.
    has_more: bool  # Whether another run waits behind it.
    is_parked: bool  # Whether a wait must be resolved first.
    alarm: datetime | None  # When a wait is next due.
    is_task: bool  # Whether the conversation ends with its one run.
    has_late_calls: bool


async def upcoming(conn: Connection, conversation_id: str) -> Upcoming:
    """Finds a conversation's next run and alarm. Nothing is popped, so a repeat is safe."""
    row = (await conn.execute(_PEEK, {"conversation": conversation_id})).first()
    if row is None:
        raise conversations.not_found(conversation_id)
    return Upcoming(*row)


async def lock_next(conn: Connection, conversation_id: str) -> tuple[LockedRun, list[PinnedTool], Upcoming] | None:
    """Locks a conversation's next run, unless it must wait, and reads its agent's tools in the same statement."""
    row = (await conn.execute(_LOCK_NEXT, {"conversation": conversation_id})).first()
    if row is None:
        return None
    if row.completed_at:  # While this waited for the lock.
        return None
    locked = await _load(conn, row)
    _work_for(locked.run)
    pins, *rest = row[len(_WORK.selected_columns) :]
    return locked, [load(PinnedTool, pin) for pin in pins or ()], Upcoming(*rest)


async def is_unfinished(conn: Connection, run_id: str) -> bool:
    return await conn.scalar(select(runs.c.id).where(runs.c.id == run_id, UNFINISHED)) is not None


async def is_live(conn: Connection, run_id: str) -> bool:
    """Whether work for a run is still wanted: it is unfinished, or it has set calls aside."""
    unfinished = select(runs.c.id).where(runs.c.id == run_id, UNFINISHED).exists()
    late = select(schema.waits.c.id).where(schema.waits.c.run_id == run_id, waits.IS_LATE).exists()
    return bool(await conn.scalar(select(unfinished | late)))


async def cancel(
    conn: Connection, conversation_id: str, run_ids: Sequence[str] | None, *, spare_verdicts: bool = False
) -> list[str]:
    """Cancels the given runs of a conversation, or all of them. Returns those that were unfinished."""
    await conversations.get(conn, conversation_id, lock=True)
    query = select(runs.c.id, runs.c.merged_into).where(runs.c.conversation_id == conversation_id, UNFINISHED)
    if spare_verdicts:
        query = query.where(~(_IS_VERDICT & (runs.c.status == RunStatus.CREATED)), runs.c.kind != RunKind.NOTE)
    if run_ids:
        query = query.where(runs.c.id.in_(run_ids) | runs.c.merged_into.in_(run_ids))
    rows = (await conn.execute(query.order_by(runs.c.ordinal))).all()
    cancelled = [row.id for row in rows]
    one_by_one = [row.id for row in rows if not row.merged_into]  # The others end with the run that they joined.
    if len(cancelled) > _FEW_RUNS:
        ended = set(await conn.scalars(_CANCEL_PLAIN, {"ids": cancelled}))
        await waits.remove(conn, schema.waits.c.run_id.in_(ended))
        one_by_one = [run_id for run_id in one_by_one if run_id not in ended]
    for run_id in one_by_one:
        await (await lock(conn, run_id)).finish(StopReason.CANCELLED)
    return cancelled

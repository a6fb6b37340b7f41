"""Moves a conversation's window forward, folding what leaves it into the summary."""

from dataclasses import dataclass
from functools import partial

from perdure.activities.definition import implements
from perdure.activities.interceptor import TryAgain
from perdure.activities.model.paid import Bill, Payer
from perdure.activities.model.request import WASTED_REPLIES, Outgoing, record
from perdure.domain import activities
from perdure.domain.conversations import Window
from perdure.domain.ids import derived_id
from perdure.domain.messages import Message, Role, Span, Text, ToolCall
from perdure.domain.models import Compaction
from perdure.domain.prompts import Snapshot
from perdure.domain.protocol import CompactRequest
from perdure.domain.steps import Recipe, StepKind, StepStatus, Usage
from perdure.llm.draft import Draft
from perdure.llm.faults import FaultKind, ProviderFault
from perdure.llm.providers import Providers
from perdure.logs import log
from perdure.memory.context import assembly, rendering, snapshots, summaries
from perdure.memory.context.snapshots import Setup
from perdure.settings import Settings
from perdure.store import conversations, messages, sleeptime_cursors, steps
from perdure.store.database import Database
from perdure.store.run_lifecycle import LockedRun, lock_run


@dataclass(frozen=True)
class _Pass:
    """One model call's worth of a compaction. It counts only if the window is still `before`."""

    outgoing: Outgoing
    before: Window
    after: Window
    agent: Snapshot
    settings: Compaction


class CompactionActivities:
    """The `compact` activity."""

    def __init__(self, database: Database, providers: Providers, settings: Settings) -> None:
        self._database = database
        self._providers = providers
        self._settings = settings

    @implements(activities.COMPACT)
    async def compact(self, request: CompactRequest) -> bool:
        while True:
            async with lock_run(self._database, request.run_id) as locked:
                target = (
                    request.target or locked.run.options.compact_to or await _pinned_target(locked, self._providers)
                )
                next_pass = await _next_pass(locked, target, self._providers)
                payer = Payer.of(locked, self._settings, self._providers.prices)
            if next_pass is None:
                return True
            await self._summarize(next_pass, payer)

    async def _summarize(self, current: _Pass, payer: Payer) -> None:
        step, draft = current.outgoing.step, Draft()
        try:
            await current.outgoing.send(self._database, self._providers, draft)
            summary = _summary_in(draft, current.agent)
        except ProviderFault as fault:
            log.warning("a summarizer call failed", model=step.model, kind=fault.kind.name, status=fault.status)
            if current.outgoing.adapt_to(fault, self._providers):
                return
            worth_retrying = fault.kind in (FaultKind.PASSING, FaultKind.USELESS_REPLY)
            wasted = step.wasted_replies + 1 if worth_retrying else WASTED_REPLIES
            bill = Bill(payer, step, draft.usage)
            await bill.settle(self._database, partial(_note_fault, bill, wasted, str(fault)))
            if wasted < WASTED_REPLIES:
                seconds = max(self._settings.retry_first_seconds * wasted, fault.retry_after or 0)
                raise TryAgain(min(seconds, self._settings.retry_longest_seconds)) from None
            return
        estimate = Usage(prompt_tokens=step.context_window // 2)
        bill = Bill(payer, step, draft.usage, estimate, _summary_id(step.run_id, current.after))
        await bill.settle(self._database, partial(_store_summary, bill, current, summary))


async def _note_fault(bill: Bill, wasted: int, error: str, locked: LockedRun) -> None:
    await bill.count(locked.conn)
    await steps.change(locked.conn, bill.step.id, wasted_replies=wasted, error=error)


async def _store_summary(bill: Bill, current: _Pass, summary: str, locked: LockedRun) -> None:
    await bill.count(locked.conn)
    if locked.conversation.window == current.before:
        await _move(locked, current.after, _fitted(summary, current.agent, current.settings), bill.step.id)
        await steps.end(locked.conn, bill.step.id, StepStatus.SUCCESS, error=None)


def _settings_of(locked: LockedRun) -> Compaction:
    return locked.run.options.compaction or locked.agent.compaction


async def _pinned_target(locked: LockedRun, providers: Providers) -> Window:
    """A requested compaction evicts a share of the window, so a retry must not take the share again."""
    if locked.plan.compact_to is None:
        compiled = await assembly.assemble(
            locked.conn, Setup.of_run(locked, providers), locked.conversation, cache_lifetime=None, rebuild=True
        )
        await locked.change_run(plan=locked.plan.but(compact_to=compiled.compacted(_settings_of(locked), live_runs=())))
    assert locked.plan.compact_to
    return locked.plan.compact_to


async def _next_pass(locked: LockedRun, target: Window, providers: Providers) -> _Pass | None:
    """Prepares a call to the summarizer, or finishes the compaction if none is needed or none works."""
    conn, conversation, settings = locked.conn, locked.conversation, _settings_of(locked)
    before = conversation.window
    target = target.but(edition=before.edition, pinned=before.pinned)  # These may have changed since it was planned.
    if before == target or before.start > target.start:
        return None
    leaving = await messages.in_window(conn, conversation.id, Window(start=before.start), target.start - 1)
    if not settings.summarize or not leaving:
        await _move(locked, target, None)
        return None
    agent = await snapshots.build(conn, Setup.of_run(locked, providers), conversation, basis="")
    so_far = await messages.summary_of(conn, conversation)
    profile = providers.profile(locked.agent.id, settings.model or agent.model)
    summarizer = summaries.summarizer(agent, settings, profile, snapshots.fit_summary(so_far, agent), conversation.id)
    earlier = await steps.attempts(conn, locked.run.id, StepKind.SUMMARY, before.start)
    if summarizer is None or sum(step.wasted_replies for step in earlier) >= WASTED_REPLIES:
        for step in earlier:
            await steps.end(conn, step.id, StepStatus.FAILED)
        readable = [message for message in leaving if message.position not in before.withheld]
        summary = _fitted(summaries.without_a_model(so_far, readable), agent, settings)
        await _move(locked, target, summary if len(summary) > len(so_far) else None)
        return None
    batch = summaries.next_batch(summarizer, leaving)
    recipe = Recipe(
        renderer=rendering.RENDERER,
        first_position=before.start,
        last_position=batch[-1].position,
        max_output_tokens=summaries.output_tokens(summarizer),
    )
    await conversations.add_snapshot(conn, conversation, summarizer)
    outgoing = await record(locked, StepKind.SUMMARY, before.start, earlier, summarizer, batch, recipe, {})
    if len(batch) == len(leaving):
        return _Pass(outgoing, before, target, agent, settings)
    start = leaving[len(batch)].position
    return _Pass(
        outgoing, before, before.but(start=start, kept=tuple(p for p in target.kept if p < start)), agent, settings
    )


def _summary_in(draft: Draft, agent: Snapshot) -> str:
    parts = draft.parts()
    if any(isinstance(part, ToolCall) for part in parts):
        raise ProviderFault(FaultKind.USELESS_REPLY, "The summarizer answered with a tool call.")
    summary = "\n".join(part.text for part in parts if isinstance(part, Text)).strip()
    if draft.cut_off and snapshots.fit_summary(summary, agent) == summary:
        raise ProviderFault(FaultKind.USELESS_REPLY, "The summarizer ran out of output tokens.")
    return summary


def _fitted(summary: str, agent: Snapshot, settings: Compaction) -> str:
    return snapshots.fit_summary(summary[: settings.summary_chars], agent)


def _summary_id(run_id: str, window: Window) -> str:
    return derived_id("message", run_id, "summary", window.start, window.edition)


async def _move(locked: LockedRun, to: Window, summary: str | None, step_id: str | None = None) -> None:
    conversation = locked.conversation
    if to.start > conversation.window.start:
        await sleeptime_cursors.note_eviction(locked.conn, locked.agent, conversation)
    if not summary:
        await conversations.change(locked.conn, conversation, window=to)
        return
    earlier = (
        await messages.get(locked.conn, locked.agent.id, conversation.summary_id) if conversation.summary_id else None
    )
    span = Span(first=earlier.span.first if earlier else conversation.window.start, end=to.start)
    message_id = _summary_id(locked.run.id, to)
    message = Message(id=message_id, role=Role.SUMMARY, parts=[Text(text=summary), span], step_id=step_id)
    await locked.append([message], window=to, summary_id=message_id)

"""Moves a conversation's window forward, folding what leaves it into the summary."""

from dataclasses import dataclass
from functools import partial

from perdure.activities.definition import implements
from perdure.activities.interceptor import TryAgain
from perdure.activities.model import budget, outages
from perdure.activities.model.paid import Bill, Payer
from perdure.activities.model.request import WASTED_REPLIES, Outgoing, record
from perdure.domain.errors import Parked, RunOver
from perdure.domain.ids import derived_id
from perdure.domain.models.models import Compaction, Model
from perdure.domain.models.prompts import Snapshot
from perdure.domain.runs import activities
from perdure.domain.runs.conversations import Window
from perdure.domain.runs.messages import Message, Role, Span, Text, ToolCall
from perdure.domain.runs.protocol import CompactRequest
from perdure.domain.runs.runs import RunKind
from perdure.domain.runs.steps import Recipe, Step, StepKind, StepStatus, Usage
from perdure.domain.runs.stop_reasons import StopReason
from perdure.llm.draft import Draft
from perdure.llm.faults import FaultKind, ProviderFault
from perdure.llm.providers import Providers
from perdure.logs import log
from perdure.memory.context import assembly, closed_requests, rendering, snapshots, summaries
from perdure.memory.context.snapshots import Setup
from perdure.runtime import Runtime
from perdure.settings import Settings
from perdure.store.runs import conversations, messages, sleeptime_cursors, steps
from perdure.store.runs.run_lifecycle import LockedRun, lock_run


@dataclass(frozen=True)
class _Pass:
    """One model call's worth of a compaction. It counts only if the window is still `before`."""

    outgoing: Outgoing
    before: Window
    after: Window
    agent: Snapshot
    settings: Compaction
    fallback_model: str | None


class CompactionActivities:
    """The `compact` activity."""

    def __init__(self, runtime: Runtime) -> None:
        self._database = runtime.database
        self._models = runtime.models
        self._settings = runtime.settings

    @implements(activities.COMPACT)
    async def compact(self, request: CompactRequest) -> bool:
        while True:
            async with lock_run(self._database, request.run_id) as locked:
                if await locked.hold_if_paused():
                    raise Parked
                providers = self._models.of(locked.run.tenant_id).providers
                target = request.target or locked.run.options.compact_to or await _pinned_target(locked, providers)
                next_pass = await _next_pass(locked, target, providers, self._settings)
                payer = Payer.of(locked, self._settings, providers.prices)
            if isinstance(next_pass, Parked | RunOver):
                raise next_pass
            if next_pass is None:
                return True
            if isinstance(next_pass, _Pass):
                await self._summarize(next_pass, payer)

    async def _summarize(self, current: _Pass, payer: Payer) -> None:
        step, draft = current.outgoing.step, Draft()
        models = self._models.of(step.tenant_id)
        try:
            await current.outgoing.send(self._database, models.providers, draft)
            summary = _summary_in(draft, current.agent)
        except ProviderFault as fault:
            log.warning("a summarizer call failed", model=step.model, kind=fault.kind.name, status=fault.status)
            if current.outgoing.adapt_to(fault, models.providers):
                return
            model = current.outgoing.snapshot.model
            fallback = await outages.fallback_for(model, current.fallback_model, models.catalog, self._settings)
            bill = Bill(payer, step, draft.usage)
            store = partial(self._after_fault, bill, current, fault, fallback)
            raise await bill.settle(self._database, store) from None
        estimate = Usage(prompt_tokens=step.context_window // 2)
        bill = Bill(payer, step, draft.usage, estimate, _summary_id(step.run_id, current.after))
        await bill.settle(self._database, partial(_store_summary, bill, current, summary))

    async def _after_fault(
        self, bill: Bill, current: _Pass, fault: ProviderFault, fallback: Model | None, locked: LockedRun
    ) -> TryAgain | Parked | RunOver:
        """A step that fails uses up some of its model's attempts at this batch, or all if no other would help."""
        await bill.count(locked.conn)
        step, stand_in = bill.step, locked.plan.stand_in
        if fault.kind is FaultKind.PASSING or (stand_in and stand_in.handle == step.model):
            return await outages.wait_out(locked, fault, step, self._settings, fallback)
        if fault.kind in (FaultKind.QUOTA, FaultKind.MISCONFIGURED) and step.model == current.agent.model.handle:
            # The reply would fail in the same way, so evicting would gain nothing.
            return await outages.fail_for_the_operator(locked, fault)
        if fault.kind is FaultKind.USELESS_REPLY and step.wasted_replies + 1 < WASTED_REPLIES:
            await steps.change(locked.conn, step.id, wasted_replies=step.wasted_replies + 1, error=str(fault))
            return TryAgain(min(self._settings.retry_first_seconds, 1))
        wasted = 1 if fault.kind is FaultKind.OVERFLOW else WASTED_REPLIES
        await steps.end(locked.conn, step.id, StepStatus.FAILED, wasted_replies=wasted, error=str(fault))
        return TryAgain(0.01)


async def _store_summary(bill: Bill, current: _Pass, summary: str, locked: LockedRun) -> None:
    await bill.count(locked.conn)
    if locked.conversation.window == current.before:
        await _move(locked, current.after, _fitted(summary, current.agent, current.settings), bill.step.id)
        await steps.end(locked.conn, bill.step.id, StepStatus.SUCCESS, error=None)
    await locked.end_delay()
    stand_in = locked.plan.stand_in
    if current.settings.model and stand_in and stand_in.handle == bill.step.model:
        await locked.change_run(plan=locked.plan.but(stand_in=None))  # It stood in for the summarizer alone.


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


async def _next_pass(
    locked: LockedRun, target: Window, providers: Providers, server: Settings
) -> _Pass | Window | Parked | RunOver | None:
    """Prepares a call to a summarizer. Where none works, it moves the window and returns that. None: all is done."""
    conn, conversation, settings = locked.conn, locked.conversation, _settings_of(locked)
    before = conversation.window
    target = target.but(edition=before.edition, pinned=before.pinned)  # These may have changed since it was planned.
    if before == target or before.start > target.start:
        return None
    leaving = await messages.in_window(conn, conversation.id, Window(start=before.start), target.start - 1)
    left_out = closed_requests.of_others(leaving, locked.run.caller, locked.run_ids)
    leaving = closed_requests.without(leaving, left_out)
    if not settings.summarize or not leaving:
        await _move(locked, target, None)
        return None
    agent = await snapshots.build(conn, Setup.of_run(locked, providers), conversation, basis="")
    so_far = snapshots.fit_summary(await messages.summary_of(conn, conversation), agent)
    earlier = await steps.attempts(conn, locked.run.id, StepKind.SUMMARY, before.start)
    for model in _models_to_try(locked, agent.model, earlier):
        if (failures := _failures(earlier, model)) >= WASTED_REPLIES:
            continue
        profile = providers.profile(locked.agent.id, model)
        if summarizer := summaries.summarizer(
            agent.but(left_out=left_out), settings, model, profile, so_far, conversation.id
        ):
            summarizer = summaries.narrowed(summarizer, leaving, failures, conversation.id)
            break
    else:
        return await _without_a_model(locked, agent, so_far, leaving, target, earlier)
    if stop := await budget.stop_if_spent(locked, model.handle, providers.prices, server):
        return stop
    batch = summaries.next_batch(summarizer, leaving)
    recipe = Recipe(
        renderer=rendering.RENDERER,
        first_position=before.start,
        last_position=batch[-1].position,
        max_output_tokens=summaries.output_tokens(summarizer),
    )
    await conversations.add_snapshot(conn, conversation, summarizer)
    outgoing = await record(locked, StepKind.SUMMARY, before.start, earlier, summarizer, batch, recipe, {})
    after = _window_after(before, target, leaving[len(batch) :])
    return _Pass(outgoing, before, after, agent, settings, locked.agent.fallback_model)


def _models_to_try(locked: LockedRun, own: Model, earlier: list[Step]) -> list[Model]:
    """The agent's summarizer, and then the run's own model, which is the fallback while that stands in."""
    chosen = _settings_of(locked).model
    if chosen is None:
        return [own]
    is_down = locked.plan.stand_in and any(step.model == chosen.handle for step in earlier)
    return [own] if is_down else [chosen, own]


def _failures(earlier: list[Step], model: Model) -> int:
    return sum(
        step.wasted_replies for step in earlier if (step.model, step.status) == (model.handle, StepStatus.FAILED)
    )


def _window_after(before: Window, target: Window, still_to_leave: list[Message]) -> Window:
    if not still_to_leave:
        return target
    start = still_to_leave[0].position
    return before.but(start=start, kept=tuple(position for position in target.kept if position < start))


async def _without_a_model(
    locked: LockedRun, agent: Snapshot, so_far: str, leaving: list[Message], target: Window, earlier: list[Step]
) -> Window | RunOver:
    """Evicts the batch that no model will summarize, and says so in the summary, since a turn needs the room."""
    if locked.run.kind is RunKind.COMPACT and not locked.run.options.compact_to:
        cause = earlier[-1].error if earlier else "Its window has no room for a transcript."
        message = f"The messages stay in view, because the summarizer failed. {cause}"
        return await outages.fail(locked, StopReason.LLM_API_ERROR, "llm_error", message)
    log.warning("messages leave the window without a summary", conversation=locked.conversation.id)
    before, settings = locked.conversation.window, _settings_of(locked)
    last = earlier[-1].recipe.last_position if earlier else target.start
    batch = [message for message in leaving if message.position <= last]
    after = _window_after(before, target, leaving[len(batch) :])
    readable = [message for message in batch if message.position not in before.withheld]
    summary = summaries.without_a_model(so_far, readable, partial(_fitted, agent=agent, settings=settings))
    await _move(locked, after, summary)
    await locked.end_delay()
    return after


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

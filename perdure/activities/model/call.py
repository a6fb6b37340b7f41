"""One step's model call: compile the context, ask the provider, store the reply."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import takewhile

from perdure.activities.checks import inputs, subjects
from perdure.activities.checks.checker import Checker
from perdure.activities.definition import implements
from perdure.activities.interceptor import TryAgain
from perdure.activities.model import budget, consent, faults, holding, outages
from perdure.activities.model.paid import Bill, Payer
from perdure.activities.model.previews import previewing
from perdure.activities.model.reply import in_format, is_unfinished, store_refused, store_reply
from perdure.activities.model.request import Outgoing, record
from perdure.activities.shares import BackgroundSlots
from perdure.control import joining
from perdure.domain.errors import Parked, RunOver
from perdure.domain.ids import new_id
from perdure.domain.models.models import Model, ResponseFormat
from perdure.domain.rules.checks import Stage
from perdure.domain.runs import activities
from perdure.domain.runs.conversations import Window
from perdure.domain.runs.loops import Loop, failures_in, repeats_in, since_input
from perdure.domain.runs.messages import Message, Preview, Reasoning, Role, ToolResult
from perdure.domain.runs.protocol import StepRequest, StepResult
from perdure.domain.runs.runs import Failure, Run, RunKind, RunPlan
from perdure.domain.runs.steps import Recipe, Step, StepKind, StepStatus, Usage
from perdure.domain.runs.stop_reasons import StopReason
from perdure.domain.runs.waits import PaidReply
from perdure.domain.tools.tools import SEND_MESSAGE
from perdure.llm import tokens
from perdure.llm.draft import Draft
from perdure.llm.faults import ProviderFault
from perdure.llm.providers import Providers
from perdure.memory.context import assembly, pressure, prompt_texts, rendering
from perdure.memory.context.assembly import Context, TooLarge
from perdure.memory.context.notices import with_notices
from perdure.memory.context.snapshots import Setup
from perdure.memory.context.window_cache import RecentWindows
from perdure.runtime import Runtime
from perdure.store.runs import messages, run_lifecycle, steps, verdicts
from perdure.store.runs.run_lifecycle import LockedRun, lock_run

_RECENT_MESSAGES = 60  # Enough to hold a loop, and few enough that a step costs the same however long its turn is.
_MESSAGES_AFTER_A_FAILURE = 400


@dataclass(frozen=True)
class _Attempt:
    run: Run
    plan: RunPlan
    fallback_model: str | None
    response_format: ResponseFormat | None
    payer: Payer
    outgoing: Outgoing
    context: Context
    monologue: bool
    previewed: bool
    unpreviewed_tools: set[str]  # Their calls are shown as something other than what the model writes.


@dataclass(frozen=True)
class _UncheckedSteers:
    conversation_id: str
    run_ids: list[str]


Prepared = _Attempt | holding.Held | _UncheckedSteers | faults.Next


class ModelActivities:
    """The `call_model` activity."""

    def __init__(self, runtime: Runtime, checker: Checker) -> None:
        self._database = runtime.database
        self._models = runtime.models
        self._prices = runtime.prices
        self._settings = runtime.settings
        self._checker = checker
        self._windows = RecentWindows()
        self._slots = BackgroundSlots(runtime.settings)

    @implements(activities.CALL_MODEL)
    async def call_model(self, request: StepRequest) -> StepResult:
        with ExitStack() as slot:
            async with lock_run(self._database, request.run_id) as locked:
                prepared = await self.prepare(locked, request, slot)
            return await self.complete(request, prepared)

    async def prepare(
        self, locked: LockedRun, request: StepRequest, slot: ExitStack, *, is_first_attempt: bool = False
    ) -> Prepared:
        """The part of a step that comes before the provider's call, and commits first."""
        if not self._slots.has_room_for(locked.run):
            return await outages.wait_for_a_slot(locked, self._settings)
        slot.enter_context(self._slots.held_by(locked.run))
        earlier = []
        if not is_first_attempt:
            earlier = await steps.attempts(locked.conn, locked.run.id, StepKind.REPLY, request.step)
        if earlier and (answered := await _stored_reply(locked, earlier) or await holding.find(locked, request)):
            return answered
        return await _unchecked_steers(locked) or await self._compile(locked, request, earlier)

    async def complete(self, request: StepRequest, prepared: Prepared) -> StepResult:
        if isinstance(prepared, _UncheckedSteers):
            await inputs.check_all(self._checker, prepared.run_ids)
            async with self._database.connection() as conn:
                is_parked = (await run_lifecycle.upcoming(conn, prepared.conversation_id)).is_parked
            raise Parked if is_parked else TryAgain(0.01)
        if isinstance(prepared, _Attempt):
            prepared = await self._call(request, prepared)
        if isinstance(prepared, holding.Held):
            prepared = await self._release(request, prepared)
        return _returned(prepared)

    async def _release(self, request: StepRequest, held: holding.Held) -> faults.Next:
        objection = await self._checker.objection(held.case)
        async with lock_run(self._database, request.run_id) as locked:
            paid = await holding.take(locked, held)
            if (overtaken := await _overtaken(locked, held.step)) or not paid:
                if not isinstance(overtaken, StepResult):  # An erasure may have come while it was being judged.
                    await verdicts.erase(locked.conn, [locked.run.id])
                return overtaken or TryAgain(0.1)
            bill = Bill(Payer.of(locked, self._settings, self._prices), held.step, Usage())
            if objection:
                return await store_refused(locked, bill, paid, objection)
            return await store_reply(locked, request, bill, paid)

    async def _call(self, request: StepRequest, attempt: _Attempt) -> holding.Held | faults.Next:
        step, models = attempt.outgoing.step, self._models.of(attempt.run.tenant_id)
        store: Callable[[LockedRun], Awaitable[holding.Held | faults.Next]]
        draft = Draft({call.id for message in attempt.context.messages for call in message.calls})
        try:
            message = await self._ask(attempt, models.providers, draft)
        except ProviderFault as fault:
            if attempt.outgoing.adapt_to(fault, models.providers):
                raise TryAgain(0.01) from None
            bill = Bill(attempt.payer, step, draft.usage)
            model = attempt.context.snapshot.model
            fallback = await outages.fallback_for(model, attempt.fallback_model, models.catalog, self._settings)
            store = partial(self._after_fault, request, attempt, bill, fault, fallback)
        else:
            estimate = Usage(prompt_tokens=attempt.context.tokens, completion_tokens=message.tokens)
            bill = Bill(attempt.payer, step, draft.usage, estimate, message.id)
            wanted = None if is_unfinished(message, attempt.run, request.step) else attempt.response_format
            message, violation = await in_format(message, wanted)
            consents = await consent.needed_by(message, request, attempt.plan)
            # Never below 1: some servers leave cached or truncated tokens out of their count.
            ratio = max(draft.usage.prompt_tokens / attempt.context.tokens, 1.0)
            paid = PaidReply(
                message=message, is_cut_off=draft.cut_off, violation=violation, consents=consents, token_ratio=ratio
            )
            store = partial(self._after_reply, request, bill, paid)
        return await bill.settle(self._database, store)

    async def _after_fault(
        self,
        request: StepRequest,
        attempt: _Attempt,
        bill: Bill,
        fault: ProviderFault,
        fallback: Model | None,
        locked: LockedRun,
    ) -> faults.Next:
        await bill.count(locked.conn)
        return await _overtaken(locked, bill.step) or await faults.after_fault(
            locked, fault, bill.step, attempt.context, request, self._settings, fallback
        )

    async def _after_reply(
        self, request: StepRequest, bill: Bill, paid: PaidReply, locked: LockedRun
    ) -> holding.Held | faults.Next:
        if overtaken := await _overtaken(locked, bill.step):
            await bill.count(locked.conn)
            return overtaken
        paid = paid.but(message=subjects.without_remarks(paid.message, locked.plan, locked.checks))
        if holding.case_of(locked, request, paid):
            return await holding.hold(locked, request, bill, paid)
        return await store_reply(locked, request, bill, paid)

    async def _compile(self, locked: LockedRun, request: StepRequest, earlier: list[Step]) -> _Attempt | faults.Next:
        if await locked.hold_if_paused():
            return Parked()
        if failure := await budget.exhausted(locked, self._settings):
            await locked.finish(StopReason.INSUFFICIENT_CREDITS, failure)
            return RunOver()
        model = locked.plan.stand_in or locked.run.options.model or locked.agent.model
        if stop := await budget.stop_if_spent(locked, model.handle, self._prices, self._settings):
            return stop
        await joining.take_steers(locked)
        setup = Setup.of_run(locked, self._models.of(locked.run.tenant_id).providers)
        cache_lifetime = timedelta(seconds=self._settings.prompt_cache_seconds) if request.step == 0 else None
        stored = await self._windows.read(locked.conn, locked.conversation, locked.appended)
        compiled = await assembly.assemble(
            locked.conn, setup, locked.conversation, cache_lifetime=cache_lifetime, stored=stored
        )
        loop = await _loop(locked, compiled.messages) if request.step > 1 else None
        if loop and loop.steps_left <= 0:
            await locked.finish(
                StopReason.INVALID_TOOL_CALL, Failure(type="tool_loop", message=prompt_texts.gave_up(loop))
            )
            return RunOver()
        compiled = await with_notices(locked, setup, compiled, request, loop)
        try:
            compiled, target = await _with_room(locked, setup, compiled, request)
        except TooLarge as error:
            if locked.plan.stand_in:
                return await outages.leave_the_fallback(locked, error, self._settings)
            await locked.finish(
                StopReason.CONTEXT_OVERFLOW, Failure(type="context_window_exceeded", message=str(error))
            )
            return RunOver()
        if target:
            return StepResult(compact_to=target)
        return await self._attempt(locked, request, earlier, compiled)

    async def _attempt(
        self, locked: LockedRun, request: StepRequest, earlier: list[Step], compiled: Context
    ) -> _Attempt:
        """Records the prompt that is about to be sent."""
        compiled = await assembly.adopt(locked.conn, locked.conversation, compiled)
        recipe = Recipe(
            renderer=rendering.RENDERER,
            first_position=compiled.snapshot.window.start,
            last_position=locked.conversation.next_position - 1,
            allowed_tools=request.allowed,
            must_call=request.must_call,
            max_output_tokens=compiled.output_tokens,
            format=None if locked.agent.type.heartbeats else locked.run.options.format,
        )
        outgoing = await record(
            locked,
            StepKind.REPLY,
            request.step,
            earlier,
            compiled.snapshot,
            compiled.messages,
            recipe,
            compiled.rendered,
        )
        # A reply that may yet be refused, for its format or by a check, must not reach the caller early.
        may_be_refused = locked.response_format or locked.checks_on(Stage.OUTPUT) or locked.checks_on(Stage.TOOL)
        previewed = locked.run.options.stream_tokens and not may_be_refused
        speech_in_doubt = request.order_matters or SEND_MESSAGE not in request.allowed
        unpreviewed = {*request.gated, *request.prefills, *([SEND_MESSAGE] if speech_in_doubt else [])}
        return _Attempt(
            locked.run,
            locked.plan,
            locked.agent.fallback_model,
            locked.response_format,
            Payer.of(locked, self._settings, self._prices),
            outgoing,
            compiled,
            (locked.agent.type.heartbeats and request.must_call) or locked.run.kind is RunKind.SAVE,
            previewed,
            unpreviewed,
        )

    async def _ask(self, attempt: _Attempt, providers: Providers, draft: Draft) -> Message:
        step, message_id = attempt.outgoing.step, new_id("message")
        if attempt.previewed:
            preview = Preview(message_id=message_id, step_id=step.id, monologue=attempt.monologue, deltas=[])
            async with previewing(self._database, attempt.run, preview, attempt.unpreviewed_tools) as draft.on_delta:
                await attempt.outgoing.send(self._database, providers, draft)
        else:
            await attempt.outgoing.send(self._database, providers, draft)
        parts = draft.parts()
        replayed = [part for part in parts if isinstance(part, Reasoning) and part.opaque]
        reasoning = (
            max(draft.usage.reasoning_tokens, sum(tokens.count(part.text) for part in replayed)) if replayed else 0
        )
        message = Message(
            id=message_id,
            role=Role.ASSISTANT,
            parts=parts,
            step_id=step.id,
            monologue=attempt.monologue,
            reasoning_tokens=reasoning,
        )
        return rendering.measured(message)


async def _with_room(
    locked: LockedRun, setup: Setup, compiled: Context, request: StepRequest
) -> tuple[Context, Window | None]:
    """The context with any warning of pressure, and the window to compact to first if it is full. Raises TooLarge."""
    compiled.check_room()
    compiled = await pressure.with_warning(locked, compiled, request)
    if not compiled.is_full(just_compacted=request.compactions > 0) or pressure.may_delay_compaction(compiled, request):
        return compiled, None
    # Compaction ends in a rebuild, so it must plan with the blocks as they are now.
    compiled = await assembly.assemble(locked.conn, setup, locked.conversation, cache_lifetime=None, rebuild=True)
    compiled.check_room()
    target = compiled.relieved(locked.agent.compaction, locked.run_ids)
    return compiled, target if target != compiled.snapshot.window and request.compactions < faults.COMPACTIONS else None


async def _loop(locked: LockedRun, shown: list[Message]) -> Loop | None:
    """Reads further back only after a failure, since the turn's start may have left the window."""
    latest = takewhile(lambda message: message.role is Role.TOOL, reversed(shown))
    if all(part.ok for message in latest for part in message.parts if isinstance(part, ToolResult)):
        return repeats_in(since_input([m for m in shown[-_RECENT_MESSAGES:] if m.run_id in locked.run_ids]))
    recent = await messages.latest(locked.conn, locked.conversation, _MESSAGES_AFTER_A_FAILURE)
    return failures_in(since_input([message for message in recent if message.run_id in locked.run_ids]))


def _returned(result: faults.Next) -> StepResult:
    """Returns a result, or raises it if it is an error, now that the transaction that explains it has committed."""
    if isinstance(result, Exception):
        raise result
    return result


async def _unchecked_steers(locked: LockedRun) -> _UncheckedSteers | None:
    waiting = await joining.steers(locked) if locked.checks_on(Stage.INPUT) else []
    run_ids = [run.id for run in waiting if not run.options.is_checked]
    return _UncheckedSteers(locked.conversation.id, run_ids) if run_ids else None


async def _stored_reply(locked: LockedRun, attempts: list[Step]) -> StepResult | None:
    answered = next((step for step in attempts if step.status is StepStatus.SUCCESS), None)
    return StepResult(reply=await steps.reply(locked.conn, answered)) if answered else None


async def _overtaken(locked: LockedRun, step: Step) -> faults.Next | None:
    """Says what to do if another attempt has answered this step, or moved the conversation on, meanwhile."""
    conversation = locked.conversation
    if conversation.next_position == step.recipe.last_position + 1 and conversation.snapshot_id == step.snapshot_id:
        return None
    return await _stored_reply(
        locked, await steps.attempts(locked.conn, locked.run.id, step.kind, step.number)
    ) or TryAgain(0.1)

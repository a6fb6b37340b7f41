"""What a run does about each kind of provider fault.

A message is hidden from a model only on evidence: the provider blames its content, or accepts the prompt without it.
Most refusals that name no cause are about a setting.
"""

from collections.abc import Collection

from perdure.activities.interceptor import TryAgain
from perdure.activities.model.outages import fail, fail_for_the_operator, wait_out
from perdure.activities.model.request import WASTED_REPLIES
from perdure.domain.errors import Parked, RunOver
from perdure.domain.models.models import Model
from perdure.domain.runs.conversations import Window
from perdure.domain.runs.messages import Image, Message, Reasoning, ToolCall
from perdure.domain.runs.protocol import StepRequest, StepResult
from perdure.domain.runs.steps import Step, StepStatus
from perdure.domain.runs.stop_reasons import StopReason
from perdure.llm.faults import FaultKind, ProviderFault, StaleReasoning
from perdure.logs import log
from perdure.memory.context import rendering
from perdure.memory.context.assembly import Context
from perdure.settings import Settings
from perdure.store.runs import conversations, steps
from perdure.store.runs.run_lifecycle import LockedRun

COMPACTIONS = 5  # For one step.

# Exceptions are returned, not raised, because the transaction that explains them must commit.
Next = StepResult | TryAgain | Parked | RunOver


async def after_fault(
    locked: LockedRun,
    fault: ProviderFault,
    step: Step,
    context: Context,
    request: StepRequest,
    settings: Settings,
    fallback: Model | None,
) -> Next:
    log.warning("a model call failed", model=step.model, kind=fault.kind.name, status=fault.status)
    # Before anything is hidden: that drops the reasoning too, and the hidden message would get the blame.
    if (isinstance(fault, StaleReasoning) or fault.kind is FaultKind.UNCLEAR) and _sends_reasoning(context):
        await conversations.change(locked.conn, locked.conversation, snapshot_id=None)  # The next one leaves it out.
        await steps.end(locked.conn, step.id, StepStatus.FAILED, error=str(fault))
        return TryAgain(0.01)
    if locked.plan.stand_in or fault.kind is FaultKind.PASSING:
        return await wait_out(locked, fault, step, settings, fallback)
    match fault.kind:
        case FaultKind.OVERFLOW:
            return await _shrink(locked, fault, step, context, request)
        case FaultKind.USELESS_REPLY if step.wasted_replies + 1 < WASTED_REPLIES:
            await steps.change(locked.conn, step.id, wasted_replies=step.wasted_replies + 1, error=str(fault))
            return TryAgain(min(settings.retry_first_seconds, 1))
        case FaultKind.USELESS_REPLY:
            return await fail(
                locked, StopReason.INVALID_LLM_RESPONSE, "llm_error", f"{fault} ({WASTED_REPLIES} attempts)"
            )
        case FaultKind.OUT_OF_TOKENS:
            # One inflated usage report may be what left it so few, and only a reply would correct that.
            await conversations.change(locked.conn, locked.conversation, token_ratio=1.0)
            return await fail(locked, StopReason.MAX_TOKENS_EXCEEDED, "llm_error", str(fault))
        case FaultKind.REJECTED | FaultKind.UNCLEAR:
            return await _withhold(locked, fault, step, context)
        case FaultKind.QUOTA | FaultKind.MISCONFIGURED:
            await _put_back(locked, step)
            return await fail_for_the_operator(locked, fault)


def _sends_reasoning(context: Context) -> bool:
    """Whether the prompt gives a provider's own reasoning or signatures back to it."""
    recent = (message for message in context.messages if message.position >= context.snapshot.built_at)
    return any(isinstance(part, Reasoning | ToolCall) and part.opaque for message in recent for part in message.parts)


async def _shrink(locked: LockedRun, fault: ProviderFault, step: Step, context: Context, request: StepRequest) -> Next:
    target = context.compacted(locked.agent.compaction, locked.run_ids, halve=True)
    if target == context.snapshot.window or request.compactions >= COMPACTIONS:
        advice = "Evicting and clipping did not help. Set context_window_limit to the model's real window."
        return await fail(locked, StopReason.LLM_API_ERROR, "context_window_exceeded", f"{fault} {advice}")
    await steps.end(locked.conn, step.id, StepStatus.FAILED, error=str(fault))
    return StepResult(compact_to=target)


async def _withhold(locked: LockedRun, fault: ProviderFault, step: Step, context: Context) -> Next:
    """Keeps what a provider objects to out of later prompts, and nothing else.

    Earlier runs' messages stay out only if leaving them out gets the prompt accepted. This run's own are left out at
    once only if the provider has blamed what was said. Otherwise the next run finds out, by trying with and without.
    """
    window, shown = locked.conversation.window, context.messages
    if any(rendering.sends_pdfs(message, context.snapshot) for message in shown):  # Their text will do.
        await conversations.change(
            locked.conn, locked.conversation, window=window.but(pdfs_from=shown[-1].position + 1)
        )
        await steps.end(locked.conn, step.id, StepStatus.FAILED, error=str(fault))
        return TryAgain(0.01)
    last_reply = max((m.position for m in shown if m.step_id and m.call_index is None), default=0)
    unaccepted = {m.position for m in shown if m.run_id and m.position >= last_reply + (not m.calls)}
    if without := _without_the_past(window, [m for m in shown if m.run_id not in locked.run_ids], unaccepted):
        await conversations.change(locked.conn, locked.conversation, window=without)
        await steps.end(locked.conn, step.id, StepStatus.FAILED, error=str(fault))
        return TryAgain(0.01)
    await _put_back(locked, step, but_for=unaccepted if fault.kind is FaultKind.REJECTED else ())
    return await fail(locked, StopReason.LLM_API_ERROR, "llm_bad_request", str(fault))


def _without_the_past(window: Window, past: list[Message], unaccepted: set[int]) -> Window | None:
    """What to try leaving out next: earlier images, then the messages of earlier refused runs, then all the past."""
    visible = [message for message in past if message.position not in window.withheld]
    if any(isinstance(part, Image) for m in visible if m.position >= window.images_from for part in m.parts):
        return window.but(images_from=past[-1].position + 1)  # A link may have expired, or the model take no images.
    if not visible or unaccepted.isdisjoint(message.position for message in past):
        return None
    suspects = [message for message in visible if message.position in unaccepted] or visible
    return window.but(withheld=tuple(sorted({*window.withheld, *(message.position for message in suspects)})))


async def _put_back(locked: LockedRun, step: Step, but_for: Collection[int] = ()) -> None:
    """Restores what this step's attempts have left out, since that has not helped."""
    first, *_ = await steps.attempts(locked.conn, locked.run.id, step.kind, step.number)
    before, window = (
        (await conversations.get_snapshot(locked.conn, first.snapshot_id)).window,
        locked.conversation.window,
    )
    withheld = tuple(sorted(filter(window.holds, {*before.withheld, *but_for})))
    if (restored := window.but(images_from=before.images_from, withheld=withheld)) != window:
        await conversations.change(locked.conn, locked.conversation, window=restored)

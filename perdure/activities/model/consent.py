"""Works out which of a reply's calls need an approval, and of what kind."""

from perdure.domain.base import Json
from perdure.domain.runs.calls import Consent
from perdure.domain.runs.messages import Message, ToolCall
from perdure.domain.runs.protocol import StepRequest
from perdure.domain.runs.runs import RunPlan
from perdure.store.runs import approval_rules


async def needed_by(message: Message, request: StepRequest, plan: RunPlan) -> list[Consent | None]:
    """For each call: PENDING if it pauses the turn, DEFERRED, NOT_NEEDED, or None if no such rule is about it."""
    return [await _needed(call, index, request, plan) for index, call in enumerate(message.calls)]


async def _needed(call: ToolCall, index: int, request: StepRequest, plan: RunPlan) -> Consent | None:
    if call.name not in request.gated or call.unparsed is not None:
        return None
    # The rule machine refuses a later call that would be prefilled.
    arguments = call.parsed() | plan.prefilled(call.name, request.prefills.get(call.name, ()) if index == 0 else ())
    return await for_arguments(call.name, arguments, plan)


async def for_arguments(tool: str, arguments: Json, plan: RunPlan) -> Consent:
    """For a call of a tool that a rule of approval is about."""
    applying = [rule for rule in plan.approval_rules(tool) if await approval_rules.applies(rule, arguments)]
    if not applying:
        return Consent.NOT_NEEDED
    return Consent.DEFERRED if all(rule.deferred for rule in applying) else Consent.PENDING

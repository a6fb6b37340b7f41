"""Works out which of a reply's calls need an approval, and of what kind."""

from contextlib import suppress
from typing import Any

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from perdure import schema_checks
from perdure.domain.base import Json
from perdure.domain.rules.rules import Rule
from perdure.domain.runs.calls import Consent
from perdure.domain.runs.messages import Message, ToolCall
from perdure.domain.runs.protocol import StepRequest
from perdure.domain.runs.runs import RunPlan

_READERS: tuple[TypeAdapter[Any], ...] = (TypeAdapter(FiniteFloat), TypeAdapter(bool))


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
    applying = [rule for rule in plan.approval_rules(tool) if await _applies(rule, arguments)]
    if not applying:
        return Consent.NOT_NEEDED
    return Consent.DEFERRED if all(rule.deferred for rule in applying) else Consent.PENDING


async def _applies(rule: Rule, arguments: Json) -> bool:
    if rule.when is None:
        return True
    meant = {name: value for name, value in arguments.items() if value is not None}  # A tool may be given these.
    coerced = {name: _as_a_tool_may_read(value) for name, value in meant.items()}
    return await schema_checks.may_fit([arguments, meant, coerced], _whatever_the_types(rule.when))


def _as_a_tool_may_read(value: Any) -> Any:
    """The number or the boolean that a string spells, or else the value itself."""
    if isinstance(value, str):
        for reader in _READERS:
            with suppress(ValidationError):
                return reader.validate_python(value)
    return value


def _whatever_the_types(when: Json) -> Json:
    """Drops each `type` that stands beside a real condition, so that a value of another type does not slip past."""
    properties = {}
    for name, condition in when.get("properties", {}).items():
        if isinstance(condition, dict) and len(condition) > 1:
            properties[name] = {keyword: value for keyword, value in condition.items() if keyword != "type"}
        else:
            properties[name] = condition
    return when | {"properties": properties}

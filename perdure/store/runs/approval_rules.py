"""Which rules of approval a call falls under, and whom they let give its verdict."""

import json
from contextlib import suppress
from typing import Any

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from perdure import schema_checks
from perdure.domain.actors import Actor
from perdure.domain.base import Json
from perdure.domain.errors import Forbidden
from perdure.domain.rules.rules import Rule
from perdure.domain.runs.approvals import Approval
from perdure.domain.runs.calls import Consent
from perdure.domain.runs.messages import Decision
from perdure.domain.runs.runs import Run
from perdure.store.db.database import Connection
from perdure.store.runs import runs, turns

_READERS: tuple[TypeAdapter[Any], ...] = (TypeAdapter(FiniteFloat), TypeAdapter(bool))


async def require_approver(conn: Connection, approval: Approval, decision: Decision, actor: Actor) -> None:
    """Raises Forbidden. The rules are those that the run pinned, so changing the agent's now changes nothing."""
    if approval.for_client or decision.consent in (Consent.EXPIRED, Consent.CANCELLED):
        return
    if not actor.may_approve:
        raise Forbidden("A verdict needs a key or a token with the scope `approve`.")
    run = await runs.get(conn, approval.tenant_id, approval.run_id)
    rules = run.plan.approval_rules(approval.tool) if run.plan else []
    # An edit must not bring a call under a rule that its approver could not have passed.
    asked = json.loads(approval.arguments)
    versions = [asked] if decision.arguments is None else [asked, decision.arguments, asked | decision.arguments]
    for rule in rules:
        if rule.limits_approvers and any([await applies(rule, arguments) for arguments in versions]):
            await _require_fit(conn, rule, run, decision, actor)


async def _require_fit(conn: Connection, rule: Rule, run: Run, decision: Decision, actor: Actor) -> None:
    if rule.refuse_signals and actor.through_temporal:
        raise Forbidden(f"A verdict on {rule.tool_name} is not taken by signal or Nexus. Give it over REST.")
    if rule.group and rule.group not in actor.groups:
        raise Forbidden(f"A verdict on {rule.tool_name} needs a key or a person in the group {rule.group}.")
    if rule.other_than_asker and decision.consent is not Consent.DENIED:
        if not actor.is_proven:
            raise Forbidden(f"{rule.tool_name} needs an approver who shows a key or a token, and {actor.id} has none.")
        if any(actor.id in each.options.askers for each in await turns.runs_of(conn, [run.id])):
            raise Forbidden(f"{rule.tool_name} needs the approval of someone other than who asked.")


async def applies(rule: Rule, arguments: Json) -> bool:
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

"""Calls that wait for an answer, in a pause or deferred. The conversation's lock makes each one settle once."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import any_, bindparam, func, insert, select, text, update

from perdure.domain.base import now
from perdure.domain.errors import BadArguments, Conflict, Invalid, NotFound
from perdure.domain.ids import derived_id
from perdure.domain.paging import Page
from perdure.domain.runs.approvals import Approval, Decision, Deferral
from perdure.domain.runs.calls import Consent
from perdure.domain.runs.messages import Message, Role
from perdure.domain.runs.reports import Asker
from perdure.domain.runs.requesters import Requester
from perdure.domain.runs.runs import Run, RunOptions, RunStatus, Verdict
from perdure.domain.runs.stop_reasons import StopReason
from perdure.domain.tools.tools import ADDED_ARGUMENTS, ToolKind
from perdure.settings import Settings
from perdure.store.db import schema
from perdure.store.db.database import Connection, load
from perdure.store.db.paging import fetch_page
from perdure.store.db.schema import approvals
from perdure.store.runs import conversations, deferred_calls, messages, run_lifecycle, run_listeners, runs, steps
from perdure.store.runs.deferred_calls import APPROVALS, IS_DEFERRED
from perdure.store.runs.run_lifecycle import LockedRun
from perdure.store.runs.steps import StoredCall

MAX_DEFERRED = 100  # Waiting at once, in one conversation.
_PENDING = text("status = 'pending'")  # As a literal, so that a prepared statement can use the partial index.
_WAITING = APPROVALS.where(approvals.c.conversation_id == any_(bindparam("ids")), _PENDING).order_by(
    approvals.c.ordinal
)
_PAUSING = _WAITING.where(~IS_DEFERRED)


@dataclass(frozen=True)
class Policy:
    """How long a request for approval waits, and who hears of each new one."""

    lifetime: timedelta
    webhook_url: str | None

    @classmethod
    def of(cls, settings: Settings) -> "Policy":
        return cls(timedelta(seconds=settings.approval_seconds), settings.approval_webhook_url)


async def pause(locked: LockedRun, policy: Policy) -> None:
    """Ends the run with its calls open. The conversation takes nothing else until they are answered."""
    asked = [
        _request(locked, await messages.reply_of(locked.conn, each.run_id, each.step_id), each, policy)
        for each in await steps.open_calls(locked.conn, locked.run_ids)
        if each.call.consent is Consent.PENDING
    ]
    await _ask(locked, asked, policy)
    await conversations.change(locked.conn, locked.conversation, paused_run_id=locked.run.id)
    await locked.finish(StopReason.REQUIRES_APPROVAL)


async def defer(locked: LockedRun, reply: Message, stored: StoredCall, policy: Policy) -> None:
    """Asks about a call while the turn goes on. Raises BadArguments if the same call already waits, or too many do."""
    deferral = Deferral(call=stored.call, state=locked.conversation.state, requester=locked.run.requester)
    new = _request(locked, reply, stored, policy).but(deferral=deferral)
    waiting = await _all_waiting(locked.conn, locked.conversation.id)
    if any(_what_it_does(each) == _what_it_does(new) for each in waiting):
        raise BadArguments("This very call is already waiting for approval, so it was not asked for again.")
    if len(waiting) >= MAX_DEFERRED:
        raise BadArguments(f"This call was not made, because {MAX_DEFERRED} others are still waiting for approval.")
    await _ask(locked, [new], policy)


def _what_it_does(approval: Approval) -> tuple[object, ...]:
    arguments = {name: value for name, value in json.loads(approval.arguments).items() if name not in ADDED_ARGUMENTS}
    requester = approval.deferral and approval.deferral.requester
    return approval.tool, arguments, (requester or Requester()).but(sealed_secrets=None, secrets_digest=None)


def _request(locked: LockedRun, reply: Message, stored: StoredCall, policy: Policy) -> Approval:
    call = reply.calls[stored.index]
    return Approval(
        **locked.run.model_dump(include={"tenant_id", "agent_id", "conversation_id"}),
        id=derived_id("approval", stored.step_id, stored.index),
        run_id=locked.run.id,
        step_id=stored.step_id,
        call_index=stored.index,
        message_id=reply.id,
        call_id=call.id,
        tool=call.name,
        arguments=call.effective_arguments,
        for_client=any((tool.name, tool.kind) == (call.name, ToolKind.CLIENT) for tool in locked.plan.tools),
        expires_at=now() + policy.lifetime,
    )


async def _ask(locked: LockedRun, asked: Sequence[Approval], policy: Policy) -> None:
    await locked.conn.execute(insert(approvals), [*map(dict, asked)])
    if policy.webhook_url and (of_people := [each for each in asked if not each.for_client]):
        await run_listeners.tell_operator(locked.conn, policy.webhook_url, locked.run, locked.agent.key, of_people)


async def pending(conn: Connection, conversation_ids: Sequence[str]) -> list[Approval]:
    """Those that pause these conversations."""
    return [load(Approval, row) for row in await conn.execute(_PAUSING, {"ids": list(conversation_ids)})]


async def pending_from_before(conn: Connection, agent_ids: Sequence[str], before: datetime) -> str | None:
    """The id of one of these agents' that was asked for before a time, and still waits."""
    old = select(approvals.c.id).where(approvals.c.agent_id.in_(agent_ids), _PENDING, approvals.c.created_at < before)
    approval_id: str | None = await conn.scalar(old.limit(1))
    return approval_id


async def _all_waiting(conn: Connection, conversation_id: str) -> list[Approval]:
    return [load(Approval, row) for row in await conn.execute(_WAITING, {"ids": [conversation_id]})]


async def of_request(conn: Connection, conversation_id: str, request_id: str) -> list[Approval]:
    query = APPROVALS.filter_by(conversation_id=conversation_id, message_id=request_id)
    asked = [load(Approval, row) for row in await conn.execute(query.order_by(approvals.c.ordinal))]
    return [each for each in asked if not each.deferral] or asked  # The deferred ones were not in a pause's request.


async def conversation_of_call(conn: Connection, agent_id: str, call_id: str) -> str | None:
    """Where a call waits, or else where it last did. Models choose call ids, so two conversations may share one."""
    asked = select(approvals.c.conversation_id).filter_by(agent_id=agent_id, call_id=call_id)
    waiting: list[str] = list(await conn.scalars(asked.where(_PENDING)))
    if len(waiting) > 1:
        raise Invalid(f"Several conversations have a call {call_id} waiting. Add `conversation_id`.")
    return waiting[0] if waiting else await conn.scalar(asked.order_by(approvals.c.ordinal.desc()).limit(1))


async def decide(
    conn: Connection,
    conversation_id: str,
    decisions: Sequence[Decision],
    request_id: str | None = None,
    options: RunOptions | None = None,
    requester: Requester | None = None,
) -> Run | None:
    """Returns the run that goes on, once no call is left waiting. The same answer again returns the same run."""
    await conversations.get(conn, conversation_id, lock=True)
    answered = [await _decide(conn, conversation_id, decision, request_id) for decision in decisions]
    if len({(approval.run_id, approval.deferral is None) for approval in answered}) > 1:
        raise Invalid("These calls belong to different approval requests.")
    if (first := answered[0]).deferral:
        once_each = {approval.id: approval for approval in answered}.values()
        return [await _verdict_run(conn, approval, options, requester) for approval in once_each][-1]
    if first.next_run_id:
        return await runs.get(conn, first.tenant_id, first.next_run_id)
    return None if await pending(conn, [conversation_id]) else await _go_on(conn, first, options, requester)


async def about_call(conn: Connection, conversation_id: str, call_id: str, request_id: str | None) -> Approval:
    query = APPROVALS.filter_by(conversation_id=conversation_id, call_id=call_id)
    query = query.filter_by(message_id=request_id) if request_id else query
    query = query.order_by(approvals.c.decision.is_not(None), approvals.c.ordinal.desc())  # One that waits comes first.
    if not (row := (await conn.execute(query.limit(1))).first()):
        raise Invalid(f"No call with the id {call_id} is waiting for an answer.")
    return load(Approval, row)


async def _decide(conn: Connection, conversation_id: str, decision: Decision, request_id: str | None) -> Approval:
    approval = await about_call(conn, conversation_id, decision.call_id, request_id)
    if earlier := approval.decision:
        if any(getattr(earlier, name) != getattr(decision, name) for name in ("consent", "result", "arguments")):
            raise Conflict(f"The call {approval.call_id} is already settled: {earlier.consent} ({earlier.decided_by}).")
        return approval
    if decision.consent is Consent.APPROVED and approval.for_client:
        raise Invalid(f"The call {approval.call_id} to {approval.tool} needs the client's own result.")
    if decision.consent is Consent.RETURNED and approval.deferral:
        raise Invalid(
            f"The call {approval.call_id} to {approval.tool} is deferred, and needs an approval, not a result."
        )
    if approval.expires_at < now() and decision.consent not in (Consent.EXPIRED, Consent.CANCELLED):
        raise Conflict(f"The call {approval.call_id} is already settled: it expired.")
    settled = update(approvals).filter_by(id=approval.id)
    await conn.execute(settled.values(status=decision.consent, decision=decision, decided_at=now()))
    if not approval.deferral:
        await steps.change_call(conn, approval.step_id, approval.call_index, consent=decision.consent)
    return approval.but(decision=decision)


async def _verdict_run(
    conn: Connection, approval: Approval, options: RunOptions | None, requester: Requester | None
) -> Run:
    """Queues the run that carries out a verdict on a deferred call, and tells the model and the turn's listeners."""
    assert approval.deferral
    assert approval.decision
    if approval.next_run_id:
        return await runs.get(conn, approval.tenant_id, approval.next_run_id)
    asking = await run_listeners.latest(conn, await runs.get(conn, approval.tenant_id, approval.run_id))
    verdict = Verdict(approval_id=approval.id, first_run_id=asking.first_run_id, state=approval.deferral.state)
    # The client that offered tools has gone.
    own = {"verdict": verdict, "reflection": None, "client_tools": options.client_tools if options else []}
    run = Run(
        **asking.model_dump(include={"tenant_id", "agent_id", "conversation_id", "origin_id", "hops"}),
        listeners=[listener for listener in asking.listeners if not isinstance(listener, Asker)],
        options=asking.options.continued_by(options).but(**own),
        requester=(approval.deferral.requester or Requester()).renewed_by(requester),
    )
    await runs.accept(conn, run, [Message(role=Role.APPROVAL, parts=[approval.decision])])
    handed_on = {"next_run_id": run.id, "deferral": approval.deferral.but(requester=None)}
    await conn.execute(update(approvals).filter_by(id=approval.id).values(handed_on))
    return run


async def _go_on(conn: Connection, approval: Approval, options: RunOptions | None, requester: Requester | None) -> Run:
    """The new run is born running, with the paused run's rules, tools and steps, so claim takes it first."""
    paused = await runs.get(conn, approval.tenant_id, approval.run_id)
    assert paused.plan, "it ran, so it was pinned"
    plan = paused.plan.but(
        earlier_runs=paused.chain, earlier_steps=await steps.count_replies(conn, paused.chain), stand_in=None
    )
    run = Run(
        **paused.model_dump(include={"tenant_id", "agent_id", "conversation_id", "listeners", "origin_id", "hops"}),
        **paused.model_dump(include={"template", "template_version"}),
        status=RunStatus.RUNNING,
        started_at=now(),
        plan=plan,
        options=paused.options.continued_by(options),
        requester=paused.requester.renewed_by(requester) if paused.requester else requester,
    )
    await runs.change(conn, paused.id, requester=None)
    await runs.accept(conn, run, [])
    of_pause = update(approvals).filter_by(run_id=paused.id).where(~IS_DEFERRED).values(next_run_id=run.id)
    rows = sorted(
        await conn.execute(of_pause.returning(approvals.c.call_index, approvals.c.decision)), key=lambda row: row[0]
    )
    answer = Message(role=Role.APPROVAL, parts=[Decision.model_validate(decision) for _, decision in rows])
    await (await run_lifecycle.lock(conn, run.id)).append([answer], paused_run_id=None)
    return run


async def expire(conn: Connection, conversation_id: str) -> Run | None:
    """Settles the calls whose time has come. Returns a run that this has started, if any."""
    await conversations.get(conn, conversation_id, lock=True)
    due = [each for each in await _all_waiting(conn, conversation_id) if each.expires_at < now()]
    return next(filter(None, [await _settle(conn, [each], Consent.EXPIRED) for each in due]), None)


async def _settle(
    conn: Connection, asked: Sequence[Approval], consent: Consent, reason: str | None = None
) -> Run | None:
    decisions = [Decision(call_id=each.call_id, consent=consent, decided_by="perdure", reason=reason) for each in asked]
    return await decide(conn, asked[0].conversation_id, decisions, asked[0].message_id)


async def cancel_runs_and_pause(conn: Connection, conversation_id: str, run_ids: Sequence[str] | None) -> list[str]:
    """A pause is answered, and then the run that would go on is cancelled, which closes its open calls.

    A verdict that is still queued is cancelled only by its id: whoever stops a turn does not mean to undo an approval.
    """
    paused = (await conversations.get(conn, conversation_id, lock=True)).paused_run_id
    cancelled, run_ids = [], run_ids and [await run_listeners.latest_id(conn, run_id) for run_id in run_ids]
    if paused and (not run_ids or paused in run_ids):
        closer = await _settle(conn, await pending(conn, [conversation_id]), Consent.CANCELLED)
        assert closer, "a pause has a pending call"
        await run_lifecycle.cancel(conn, conversation_id, [closer.id])
        cancelled.append(paused)
    return cancelled + await run_lifecycle.cancel(conn, conversation_id, run_ids, spare_verdicts=not run_ids)


async def withdraw(conn: Connection, conversation_id: str, run_id: str) -> None:
    """Cancels a run and all that has come of it. The model is told of each deferred call that will now not be made."""
    await conversations.get(conn, conversation_id, lock=True)
    asked = await deferred_calls.following(conn, [run_id])
    await cancel_runs_and_pause(conn, conversation_id, [run_id, *filter(None, (each.next_run_id for each in asked))])
    for each in (each for each in asked if not each.decision):
        await _settle(conn, [each], Consent.CANCELLED, "Whoever asked has withdrawn the request.")


async def cancel_everything(conn: Connection, conversation_id: str) -> None:
    """Ends all of a locked conversation's work, so that whoever waits for a run or a verdict is told."""
    for each in await _all_waiting(conn, conversation_id):
        if each.deferral:
            await _settle(conn, [each], Consent.CANCELLED)
    await cancel_runs_and_pause(conn, conversation_id, None)
    await run_lifecycle.cancel(conn, conversation_id, None)


async def overdue_conversations(conn: Connection) -> list[str]:
    query = select(approvals.c.conversation_id).where(_PENDING, approvals.c.expires_at < func.now())
    return list(await conn.scalars(query.distinct()))


async def decision_on(conn: Connection, step_id: str, index: int) -> Decision | None:
    decision = await conn.scalar(select(approvals.c.decision).filter_by(id=derived_id("approval", step_id, index)))
    return Decision.model_validate(decision) if decision else None


async def get(conn: Connection, tenant_id: str, approval_id: str) -> Approval:
    if row := (await conn.execute(APPROVALS.filter_by(id=approval_id, tenant_id=tenant_id))).first():
        return load(Approval, row)
    raise NotFound(f"Approval {approval_id} was not found.")


async def requesters(conn: Connection, asked: Sequence[Approval]) -> list[Requester | None]:
    """Who each that still waits was asked for."""
    paused = select(schema.runs.c.id, schema.runs.c.requester).where(schema.runs.c.id.in_({a.run_id for a in asked}))
    of_run = {run_id: Requester.model_validate(held) for run_id, held in await conn.execute(paused) if held}
    return [None if a.decision else a.deferral.requester if a.deferral else of_run.get(a.run_id) for a in asked]


async def search(conn: Connection, tenant_id: str, page: Page, **wanted: str) -> list[Approval]:
    query = APPROVALS.filter_by(tenant_id=tenant_id, **wanted)
    return [load(Approval, row) for row in await fetch_page(conn, query, approvals, page)]

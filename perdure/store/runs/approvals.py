"""Calls that wait for an answer, in a pause or deferred. The conversation's lock makes each one settle once."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import select

from perdure.domain.actors import PERDURE, Actor
from perdure.domain.base import now
from perdure.domain.errors import BadArguments, Conflict, Invalid, NotFound
from perdure.domain.paging import Page
from perdure.domain.runs.approvals import Approval, Deferral
from perdure.domain.runs.calls import Call, Consent, call_id
from perdure.domain.runs.conversations import Conversation
from perdure.domain.runs.messages import Decision, Message, Role, Text, ToolCall
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.reports import Asker
from perdure.domain.runs.requesters import Requester
from perdure.domain.runs.runs import Run, RunKind, RunOptions, RunStatus, Verdict
from perdure.domain.runs.stop_reasons import StopReason
from perdure.domain.runs.submissions import OF_THE_TURN, Submission
from perdure.domain.runs.waits import Blocks, LateCall, WaitKind, place_of
from perdure.domain.tools.tools import ADDED_ARGUMENTS, ToolKind
from perdure.settings import Settings
from perdure.store.agents import audit
from perdure.store.db import notifications, schema
from perdure.store.db.database import Connection
from perdure.store.db.paging import fetch_page
from perdure.store.runs import (
    approval_rules,
    conversations,
    inbox,
    messages,
    run_lifecycle,
    run_listeners,
    runs,
    steps,
    turns,
    waits,
)
from perdure.store.runs.run_lifecycle import LockedRun
from perdure.store.runs.steps import StoredCall

MAX_DEFERRED = 100  # Waiting at once, in one conversation.
_ROW = schema.waits.c
_APPROVALS = waits.WAITS.where(waits.IS_APPROVAL)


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
    await locked.finish(StopReason.REQUIRES_APPROVAL)


async def pause_script(locked: LockedRun, call: ToolCall, stored: StoredCall, policy: Policy) -> None:
    """As `pause`, for a script's call. It is in no reply, so a message that the model is not shown asks for it."""
    request = Message(role=Role.APPROVAL, parts=[call.but(waits=True)], step_id=stored.step_id)
    await locked.append([request])
    await _ask(locked, [_request(locked, request, stored, policy)], policy)
    await locked.finish(StopReason.REQUIRES_APPROVAL)


async def defer(locked: LockedRun, reply: Message, stored: StoredCall, policy: Policy) -> None:
    """Asks about a call while the turn goes on. Raises BadArguments if the same call already waits, or too many do."""
    deferral = Deferral(call=stored.call, state=locked.conversation.state, requester=locked.run.requester)
    new = _request(locked, reply, stored, policy).but(deferral=deferral, blocks=Blocks.NOTHING)
    if await waits.find(locked.conn, Approval, id=new.id):  # A steer has turned its pause into this.
        return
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
    call = reply.call_at(stored.index)
    for_client = any((tool.name, tool.kind) == (call.name, ToolKind.CLIENT) for tool in locked.plan.tools)
    return Approval(
        id=call_id("approval", stored.step_id, stored.index, stored.part),
        **place_of(locked.run),
        call_key=stored.idempotency_key,
        kind=WaitKind.CLIENT if for_client else WaitKind.APPROVAL,
        key=call.id,
        blocks=Blocks.CONVERSATION,
        due_at=now() + policy.lifetime,
        step_id=stored.step_id,
        call_index=stored.index,
        part=stored.part,
        message_id=reply.id,
        tool=call.name,
        arguments=call.effective_arguments,
    )


async def _ask(locked: LockedRun, asked: Sequence[Approval], policy: Policy) -> None:
    await waits.add(locked.conn, asked)
    if policy.webhook_url and (of_people := [each for each in asked if not each.for_client]):
        await run_listeners.tell_operator(locked.conn, policy.webhook_url, locked.run, locked.agent.key, of_people)


async def pending(conn: Connection, conversation_ids: Sequence[str]) -> list[Approval]:
    """Those that pause these conversations."""
    return await waits.find(conn, Approval, waits.IS_APPROVAL, waits.PAUSES, _ROW.conversation_id.in_(conversation_ids))


async def paused_run_id(conn: Connection, conversation_id: str) -> str | None:
    asked = await pending(conn, [conversation_id])
    return asked[0].run_id if asked else None


async def pending_from_before(conn: Connection, agent_ids: Sequence[str], before: datetime) -> str | None:
    """The id of one of these agents' that was asked for before a time, and still waits."""
    old = _APPROVALS.where(_ROW.agent_id.in_(agent_ids), waits.PENDING, _ROW.created_at < before)
    approval_id: str | None = await conn.scalar(old.with_only_columns(_ROW.id).limit(1))
    return approval_id


async def _all_waiting(conn: Connection, conversation_id: str) -> list[Approval]:
    return await waits.find(conn, Approval, waits.IS_APPROVAL, waits.PENDING, conversation_id=conversation_id)


async def of_request(conn: Connection, conversation_id: str, request_id: str) -> list[Approval]:
    asked = await waits.find(conn, Approval, waits.in_messages([request_id]), conversation_id=conversation_id)
    return [each for each in asked if not each.deferral] or asked  # The deferred ones were not in a pause's request.


async def conversation_of_call(conn: Connection, agent_id: str, call_id: str) -> str | None:
    """Where a call waits, or else where it last did. Models choose call ids, so two conversations may share one."""
    asked = _APPROVALS.with_only_columns(_ROW.conversation_id).filter_by(agent_id=agent_id, key=call_id)
    waiting: list[str] = list(await conn.scalars(asked.where(waits.PENDING)))
    if len(waiting) > 1:
        raise Invalid(f"Several conversations have a call {call_id} waiting. Add `conversation_id`.")
    return waiting[0] if waiting else await conn.scalar(asked.order_by(_ROW.ordinal.desc()).limit(1))


async def decide(
    conn: Connection,
    actor: Actor,
    conversation_id: str,
    decisions: Sequence[Decision],
    request_id: str | None = None,
    options: RunOptions | None = None,
    requester: Requester | None = None,
) -> Run | None:
    """Returns the run that goes on, once no call is left waiting. The same answer again returns the same run."""
    await conversations.get(conn, conversation_id, lock=True)
    answered = [await _decide(conn, actor, conversation_id, decision, request_id) for decision in decisions]
    if len({(approval.run_id, approval.deferral is None) for approval in answered}) > 1:
        raise Invalid("These calls belong to different approval requests.")
    if (first := answered[0]).deferral:
        once_each = {approval.id: approval for approval in answered}.values()
        return [await _verdict_run(conn, approval, options, requester) for approval in once_each][-1]
    if first.next_run_id:
        return await runs.get(conn, first.tenant_id, first.next_run_id)
    return None if await pending(conn, [conversation_id]) else await _go_on(conn, first, options, requester)


async def about_call(conn: Connection, conversation_id: str, call_id: str, request_id: str | None) -> Approval:
    query = _APPROVALS.filter_by(conversation_id=conversation_id, key=call_id)
    if request_id:
        query = query.where(waits.in_messages([request_id]))
    if not (row := (await conn.execute(query.order_by(~waits.PENDING, _ROW.ordinal.desc()).limit(1))).first()):
        raise Invalid(f"No call with the id {call_id} is waiting for an answer.")
    return waits.load_wait(Approval, row)


async def _decide(
    conn: Connection, actor: Actor, conversation_id: str, decision: Decision, request_id: str | None
) -> Approval:
    approval = await about_call(conn, conversation_id, decision.call_id, request_id)
    await approval_rules.require_approver(conn, approval, decision, actor)
    if earlier := approval.result:
        if any(getattr(earlier, name) != getattr(decision, name) for name in ("consent", "result", "arguments")):
            raise Conflict(f"The call {approval.key} is already settled: {earlier.consent} ({earlier.decided_by}).")
        return approval
    if decision.consent is Consent.APPROVED and approval.for_client:
        raise Invalid(f"The call {approval.key} to {approval.tool} needs the client's own result.")
    if decision.consent is Consent.RETURNED and approval.deferral:
        raise Invalid(f"The call {approval.key} to {approval.tool} is deferred, and needs an approval, not a result.")
    if approval.due_at < now() and decision.consent not in (Consent.EXPIRED, Consent.CANCELLED):
        raise Conflict(f"The call {approval.key} is already settled: it expired.")
    await waits.save(conn, decided := approval.but(result=decision.but(actor=actor.id), resolved_at=now()))
    if not approval.for_client:
        await audit.add_verdict(conn, decided, actor)
    if not approval.deferral:
        await steps.change_call(conn, approval.step_id, approval.call_index, approval.part, consent=decision.consent)
    return decided


async def _verdict_run(
    conn: Connection, approval: Approval, options: RunOptions | None, requester: Requester | None
) -> Run:
    """Queues the run that carries out a verdict on a deferred call, and tells the model and the turn's listeners."""
    assert approval.deferral
    assert approval.result
    if approval.next_run_id:
        return await runs.get(conn, approval.tenant_id, approval.next_run_id)
    asking = (await turns.of_run(conn, approval.run_id)).latest(approval.run_id)
    verdict = Verdict(approval_id=approval.id, state=approval.deferral.state)
    # The client that offered tools has gone.
    own = {"verdict": verdict, "reflection": None, "client_tools": options.client_tools if options else []}
    submission = Submission(
        **asking.model_dump(include=OF_THE_TURN),
        to=ConversationRef(agent_id=asking.agent_id, conversation_id=asking.conversation_id),
        said=[Message(role=Role.APPROVAL, parts=[approval.result])],
        listeners=[listener for listener in asking.listeners if not isinstance(listener, Asker)],
        options=asking.options.continued_by(options).but(**own),
        requester=(approval.deferral.requester or Requester()).renewed_by(requester),
    )
    run = await inbox.submit(conn, submission, wake=False)
    await waits.save(conn, approval.but(next_run_id=run.id, deferral=approval.deferral.but(requester=None)))
    return run


async def _go_on(conn: Connection, approval: Approval, options: RunOptions | None, requester: Requester | None) -> Run:
    """The new run starts at once, with the paused run's rules, tools and steps, so a claim takes it first."""
    paused = await runs.get(conn, approval.tenant_id, approval.run_id)
    assert paused.plan, "it ran, so it was pinned"
    earlier_steps = await steps.count_replies(conn, paused.chain)
    submission = Submission(
        **paused.model_dump(include={*OF_THE_TURN, "listeners", "template", "template_version"}),
        to=ConversationRef(agent_id=paused.agent_id, conversation_id=paused.conversation_id),
        plan=paused.plan.but(earlier_runs=paused.chain, earlier_steps=earlier_steps, stand_in=None, is_shared=False),
        options=paused.options.continued_by(options),
        requester=paused.requester.renewed_by(requester) if paused.requester else requester,
    )
    await runs.change(conn, paused.id, requester=None)
    locked = await run_lifecycle.lock(conn, (await inbox.submit(conn, submission, wake=False)).id)
    await locked.change_run(status=RunStatus.RUNNING, started_at=now(), input=None)
    answered = await waits.find(conn, Approval, waits.IS_APPROVAL, run_id=paused.id, blocks=Blocks.CONVERSATION)
    for each in answered:
        await waits.save(conn, each.but(next_run_id=locked.run.id))
    if answered:
        await locked.append([Message(role=Role.APPROVAL, parts=[each.result for each in answered if each.result])])
    return locked.run


async def defer_pause(conn: Connection, conversation: Conversation, paused: Run) -> None:
    """Has a paused turn go on while its calls wait for their verdicts, unless a rule, client or script needs them."""
    asked = await pending(conn, [conversation.id])
    assert paused.plan, "it ran, so it was pinned"
    if any(each.for_client or each.part for each in asked) or paused.plan.machine(heartbeats=False).order_matters():
        return
    for each in asked:
        await steps.change_call(conn, each.step_id, each.call_index, consent=Consent.DEFERRED)
        deferral = Deferral(call=Call(tool=each.tool, consent=Consent.DEFERRED), requester=paused.requester)
        await waits.save(conn, each.but(deferral=deferral, blocks=Blocks.NOTHING))
    await _go_on(conn, asked[0], None, None)


async def expire(conn: Connection, approval: Approval) -> None:
    await _settle(conn, [approval], Consent.EXPIRED)


async def _settle(
    conn: Connection, asked: Sequence[Approval], consent: Consent, reason: str | None = None
) -> Run | None:
    decisions = [Decision(call_id=each.key, consent=consent, decided_by=PERDURE.id, reason=reason) for each in asked]
    return await decide(conn, PERDURE, asked[0].conversation_id, decisions, asked[0].message_id)


async def cancel_runs_and_pause(conn: Connection, conversation_id: str, run_ids: Sequence[str] | None) -> list[str]:
    """A pause is answered, and then the run that would go on is cancelled, which closes its open calls.

    A verdict that is still queued is cancelled only by its id: whoever stops a turn does not mean to undo an approval.
    """
    await conversations.get(conn, conversation_id, lock=True)
    earlier = []  # Before a pause. Their calls may run on.
    if named := set(run_ids or ()):
        in_their_turns = await turns.runs_of(conn, named)
        named |= {run.served_by for run in in_their_turns if run.id in named}  # The model has read it.
        continuing = [run.id for run in in_their_turns if named.intersection(run.chain)]
        run_ids = [*named, *continuing]
        earlier = [run_id for run in in_their_turns if run.id in named for run_id in run.chain]
    cancelled, asked = [], await pending(conn, [conversation_id])
    if asked and (not run_ids or asked[0].run_id in run_ids):
        closer = await _settle(conn, asked, Consent.CANCELLED)
        assert closer, "a pause has a pending call"
        await run_lifecycle.cancel(conn, conversation_id, [closer.id])
        cancelled.append(asked[0].run_id)
    cancelled += await run_lifecycle.cancel(conn, conversation_id, run_ids, spare_verdicts=not run_ids)
    return cancelled + await _cancel_late_calls(conn, conversation_id, [*earlier, *(run_ids or ())])


async def _cancel_late_calls(conn: Connection, conversation_id: str, run_ids: Sequence[str] | None) -> list[str]:
    """Those that have outlasted their runs. Returns their keys. The model is told, since it expects their results."""
    theirs = [_ROW.run_id.in_(run_ids)] if run_ids else []
    found = await waits.find(conn, LateCall, waits.IS_LATE, *theirs, conversation_id=conversation_id)
    for late in found:
        asking = await run_lifecycle.lock(conn, late.run_id, even_if_over=True)
        await asking.stop_waiting(call_key=late.call_key)
        notifications.announce(conn, late.run_id)
        told = Text(text=f"Your call to {late.key}, which was still running, was cancelled. No result will come.")
        note = Submission(
            tenant_id=late.tenant_id,
            to=ConversationRef.of(asking.conversation),
            said=[Message(role=Role.NOTICE, parts=[told])],
            kind=RunKind.NOTE,
            options=RunOptions(respond=False),
        )
        await inbox.submit(conn, note, wake=False)
    return [late.call_key for late in found]


async def withdraw(conn: Connection, conversation_id: str, run_id: str) -> None:
    """Cancels a run and all that has come of it. The model is told of each deferred call that will now not be made."""
    await conversations.get(conn, conversation_id, lock=True)
    turn = await turns.of_run(conn, run_id)
    if any(run.merged_into and not run.options.late_result_of for run in turn.runs):
        return  # Other callers share the turn, and still want its outcome.
    asked = turn.deferred([run_id])
    await cancel_runs_and_pause(conn, conversation_id, [run_id, *filter(None, (each.next_run_id for each in asked))])
    for each in (each for each in asked if not each.result):
        await _settle(conn, [each], Consent.CANCELLED, "Whoever asked has withdrawn the request.")


async def cancel_everything(conn: Connection, conversation_id: str) -> None:
    """Ends all of a locked conversation's work, so that whoever waits for a run or a verdict is told."""
    for each in await _all_waiting(conn, conversation_id):
        if each.deferral:
            await _settle(conn, [each], Consent.CANCELLED)
    await cancel_runs_and_pause(conn, conversation_id, None)
    await run_lifecycle.cancel(conn, conversation_id, None)


async def decision_on(conn: Connection, call: StoredCall) -> Decision | None:
    approval_id = call_id("approval", call.step_id, call.index, call.part)
    decision = await conn.scalar(select(_ROW.result).filter_by(id=approval_id))
    return Decision.model_validate(decision) if decision else None


async def get(conn: Connection, tenant_id: str, approval_id: str) -> Approval:
    for approval in await waits.find(conn, Approval, waits.IS_APPROVAL, id=approval_id, tenant_id=tenant_id):
        return approval
    raise NotFound(f"Approval {approval_id} was not found.")


async def requesters(conn: Connection, asked: Sequence[Approval]) -> list[Requester | None]:
    """Who each that still waits was asked for."""
    paused = select(schema.runs.c.id, schema.runs.c.requester).where(schema.runs.c.id.in_({a.run_id for a in asked}))
    of_run = {run_id: Requester.model_validate(held) for run_id, held in await conn.execute(paused) if held}
    return [None if a.result else a.deferral.requester if a.deferral else of_run.get(a.run_id) for a in asked]


async def search(conn: Connection, tenant_id: str, page: Page, status: Consent | None, **owners: str) -> list[Approval]:
    query = _APPROVALS.filter_by(tenant_id=tenant_id, **owners)
    if status is Consent.PENDING:
        query = query.where(waits.PENDING)
    elif status:
        query = query.where(_ROW.result["consent"].as_string() == status)
    return [waits.load_wait(Approval, row) for row in await fetch_page(conn, query, schema.waits, page)]

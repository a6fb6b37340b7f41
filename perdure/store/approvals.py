"""A pause: calls that wait for an answer. The conversation's lock makes each one settle once."""

from collections.abc import Sequence
from datetime import timedelta

from sqlalchemy import any_, bindparam, func, insert, select, text, update

from perdure.domain.approvals import Approval, Decision
from perdure.domain.base import now
from perdure.domain.calls import Consent
from perdure.domain.errors import Conflict, Invalid, NotFound
from perdure.domain.ids import derived_id
from perdure.domain.messages import Message, Role
from perdure.domain.paging import Page
from perdure.domain.requesters import Requester
from perdure.domain.runs import Run, RunOptions, RunStatus
from perdure.domain.stop_reasons import StopReason
from perdure.domain.tools import ToolKind
from perdure.store import conversations, messages, run_lifecycle, run_listeners, runs, steps
from perdure.store.database import Connection, columns, load
from perdure.store.paging import fetch_page
from perdure.store.run_lifecycle import LockedRun
from perdure.store.schema import approvals

_APPROVALS = select(*columns(approvals, Approval))
_PENDING = text("status = 'pending'")  # As a literal, so that a prepared statement can use the partial index.
_PENDING_IN = _APPROVALS.where(approvals.c.conversation_id == any_(bindparam("ids")), _PENDING).order_by(
    approvals.c.ordinal
)


async def pause(locked: LockedRun, lifetime: timedelta) -> None:
    """Ends the run with its calls open. The conversation takes nothing else until they are answered."""
    run, rows = locked.run, []
    clients = {tool.name for tool in locked.plan.tools if tool.kind is ToolKind.CLIENT}
    for open_call in await steps.open_calls(locked.conn, locked.run_ids):
        if open_call.call.consent is Consent.PENDING:
            reply = await messages.reply_of(locked.conn, open_call.run_id, open_call.step_id)
            call = reply.calls[open_call.index]
            approval = Approval(
                **run.model_dump(include={"tenant_id", "agent_id", "conversation_id"}),
                id=derived_id("approval", open_call.step_id, open_call.index),
                run_id=run.id,
                step_id=open_call.step_id,
                call_index=open_call.index,
                message_id=reply.id,
                call_id=call.id,
                tool=call.name,
                arguments=call.effective_arguments,
                for_client=call.name in clients,
                expires_at=now() + lifetime,
            )
            rows.append(dict(approval))
    await locked.conn.execute(insert(approvals), rows)
    await conversations.change(locked.conn, locked.conversation, paused_run_id=run.id)
    await locked.finish(StopReason.REQUIRES_APPROVAL)


async def pending(conn: Connection, conversation_ids: Sequence[str]) -> list[Approval]:
    return [load(Approval, row) for row in await conn.execute(_PENDING_IN, {"ids": list(conversation_ids)})]


async def of_request(conn: Connection, conversation_id: str, request_id: str) -> list[Approval]:
    query = _APPROVALS.filter_by(conversation_id=conversation_id, message_id=request_id)
    return [load(Approval, row) for row in await conn.execute(query.order_by(approvals.c.ordinal))]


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
    if len({approval.run_id for approval in answered}) > 1:
        raise Invalid("These calls belong to different approval requests.")
    first = answered[0]
    if first.next_run_id:
        return await runs.get(conn, first.tenant_id, first.next_run_id)
    return None if await pending(conn, [conversation_id]) else await _go_on(conn, first, options, requester)


async def _decide(conn: Connection, conversation_id: str, decision: Decision, request_id: str | None) -> Approval:
    query = _APPROVALS.filter_by(conversation_id=conversation_id, call_id=decision.call_id)
    query = query.filter_by(message_id=request_id) if request_id else query
    if not (row := (await conn.execute(query.order_by(approvals.c.ordinal.desc()).limit(1))).first()):
        raise Invalid(f"No call with the id {decision.call_id} is waiting for an answer.")
    approval = load(Approval, row)
    if earlier := approval.decision:
        if (earlier.consent, earlier.result) != (decision.consent, decision.result):
            raise Conflict(f"The call {approval.call_id} is already settled: {earlier.consent} ({earlier.decided_by}).")
        return approval
    if decision.consent is (Consent.APPROVED if approval.for_client else Consent.RETURNED):
        needs = "the client's own result" if approval.for_client else "an approval, not a result"
        raise Invalid(f"The call {approval.call_id} to {approval.tool} needs {needs}.")
    if approval.expires_at < now() and decision.consent not in (Consent.EXPIRED, Consent.CANCELLED):
        raise Conflict(f"The call {approval.call_id} is already settled: it expired.")
    settled = update(approvals).filter_by(id=approval.id)
    await conn.execute(settled.values(status=decision.consent, decision=decision, decided_at=now()))
    await steps.change_call(conn, approval.step_id, approval.call_index, consent=decision.consent)
    return approval


async def _go_on(conn: Connection, approval: Approval, options: RunOptions | None, requester: Requester | None) -> Run:
    """The new run is born running, with the paused run's rules, tools and steps, so claim takes it first."""
    paused = await runs.get(conn, approval.tenant_id, approval.run_id)
    assert paused.plan, "it ran, so it was pinned"
    plan = paused.plan.but(
        earlier_runs=paused.chain, earlier_steps=await steps.count_replies(conn, paused.chain), stand_in=None
    )
    run = Run(
        **paused.model_dump(include={"tenant_id", "agent_id", "conversation_id", "listeners", "origin_id", "hops"}),
        status=RunStatus.RUNNING,
        started_at=now(),
        plan=plan,
        options=paused.options.continued_by(options),
        requester=paused.requester.renewed_by(requester) if paused.requester else requester,
    )
    await runs.change(conn, paused.id, requester=None)
    await runs.accept(conn, run, [])
    of_pause = (
        update(approvals).filter_by(conversation_id=run.conversation_id, run_id=paused.id).values(next_run_id=run.id)
    )
    rows = sorted(
        await conn.execute(of_pause.returning(approvals.c.call_index, approvals.c.decision)), key=lambda row: row[0]
    )
    answer = Message(role=Role.APPROVAL, parts=[Decision.model_validate(decision) for _, decision in rows])
    await (await run_lifecycle.lock(conn, run.id)).append([answer], paused_run_id=None)
    return run


async def settle_all(conn: Connection, conversation_id: str, consent: Consent) -> Run | None:
    """Cancels what is pending, or expires it if its time has come."""
    await conversations.get(conn, conversation_id, lock=True)
    due = [a for a in await pending(conn, [conversation_id]) if consent is Consent.CANCELLED or a.expires_at < now()]
    decisions = [Decision(call_id=approval.call_id, consent=consent, decided_by="perdure") for approval in due]
    return await decide(conn, conversation_id, decisions) if decisions else None


async def cancel_runs_and_pause(conn: Connection, conversation_id: str, run_ids: Sequence[str] | None) -> list[str]:
    """A pause is answered, and then the run that would go on is cancelled, which closes its open calls."""
    paused = (await conversations.get(conn, conversation_id, lock=True)).paused_run_id
    cancelled, run_ids = [], run_ids and [await run_listeners.latest_id(conn, run_id) for run_id in run_ids]
    if paused and (not run_ids or paused in run_ids):
        closer = await settle_all(conn, conversation_id, Consent.CANCELLED)
        assert closer, "a pause has a pending call"
        await run_lifecycle.cancel(conn, conversation_id, [closer.id])
        cancelled.append(paused)
    return cancelled + await run_lifecycle.cancel(conn, conversation_id, run_ids)


async def overdue_conversations(conn: Connection) -> list[str]:
    query = select(approvals.c.conversation_id).where(_PENDING, approvals.c.expires_at < func.now())
    return list(await conn.scalars(query.distinct()))


async def decision_on(conn: Connection, step_id: str, index: int) -> Decision | None:
    decision = await conn.scalar(select(approvals.c.decision).filter_by(id=derived_id("approval", step_id, index)))
    return Decision.model_validate(decision) if decision else None


async def get(conn: Connection, tenant_id: str, approval_id: str) -> Approval:
    if row := (await conn.execute(_APPROVALS.filter_by(id=approval_id, tenant_id=tenant_id))).first():
        return load(Approval, row)
    raise NotFound(f"Approval {approval_id} was not found.")


async def search(conn: Connection, tenant_id: str, page: Page, **wanted: str) -> list[Approval]:
    query = _APPROVALS.filter_by(tenant_id=tenant_id, **wanted)
    return [load(Approval, row) for row in await fetch_page(conn, query, approvals, page)]

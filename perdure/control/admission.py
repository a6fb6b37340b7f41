"""Takes a message from outside into an inbox, as its `if_busy` or its agent's says."""

from contextlib import suppress

from perdure.domain.runs.busy import Busy, IfBusy
from perdure.domain.runs.runs import Run, RunKind
from perdure.domain.runs.submissions import Submission
from perdure.domain.runs.waits import WaitKind
from perdure.store.agents import agents, audit, templates
from perdure.store.db.database import Connection
from perdure.store.runs import approvals, conversations, holds, inbox, outbox, run_lifecycle, runs, waits


async def queue(
    conn: Connection,
    asked: Submission,
    *,
    limit: int | None,
    unless_paused: bool = False,
    wake: bool,
    recording: audit.Recording | None = None,
) -> Run | None:
    """Stores a message in one statement, if all that it can do is queue."""
    wanted = _wanted(asked)
    if wanted not in (None, IfBusy.QUEUE):
        return None
    with suppress(inbox.HasDefaults):
        return await inbox.submit(
            conn,
            asked,
            limit=limit,
            unless_paused=unless_paused,
            unless_defaults=not wanted,
            wake=wake,
            recording=recording,
        )
    return None


async def submit(
    conn: Connection, asked: Submission, *, limit: int | None, unless_paused: bool = False, wake: bool
) -> Run:
    """As `inbox.submit`, in a transaction. Raises Busy for a message that is not to wait."""
    if run := await queue(conn, asked, limit=limit, unless_paused=unless_paused, wake=wake):
        return run
    asked, here = await _with_defaults(conn, asked), asked.to.conversation_id
    conversation = await conversations.get(conn, here, lock=True)
    if asked.idempotency_key and (first := await inbox.with_key(conn, here, asked.idempotency_key)):
        return await inbox.join(conn, first, asked)
    paused_id = await approvals.paused_run_id(conn, here)
    turn = await (runs.get(conn, asked.tenant_id, paused_id) if paused_id else runs.at_work(conn, here))
    match asked.if_busy:
        case IfBusy.REJECT if turn or await _would_wait(conn, asked):
            raise Busy("The agent is busy or paused, and `if_busy` is reject, so the message was not stored.")
        case IfBusy.INTERRUPT if not _may_interrupt(asked, turn):
            asked = asked.but(if_busy=IfBusy.QUEUE)
        case IfBusy.INTERRUPT:
            if turn and turn.kind is RunKind.TURN:
                await approvals.cancel_runs_and_pause(conn, here, [turn.id])
            await waits.remove(conn, conversation_id=here, kind=WaitKind.MERGE)
            await outbox.wake(conn, asked.tenant_id, [asked.to])
        case IfBusy.STEER if turn and turn.can_be_joined_by(asked.as_run()):
            await (approvals.defer_pause(conn, conversation, turn) if paused_id else waits.unpark(conn, turn.id))
            await outbox.wake(conn, asked.tenant_id, [asked.to])
    return await inbox.submit(conn, asked, limit=limit, unless_paused=unless_paused, wake=wake)


def _wanted(asked: Submission) -> IfBusy | None:
    """None if it is left to the agent."""
    options = asked.options
    if options.if_busy:
        return options.if_busy
    if asked.kind is not RunKind.TURN or options.is_task or not options.respond:
        return IfBusy.QUEUE
    return IfBusy.MERGE if options.merge_seconds else None


async def _with_defaults(conn: Connection, asked: Submission) -> Submission:
    agent = await templates.as_it_will_be(
        conn, await agents.get(conn, asked.tenant_id, asked.to.agent_id, metadata=False)
    )
    options = asked.options
    if options.merge_seconds is None:
        options = options.but(merge_seconds=agent.merge_seconds)
    return asked.but(if_busy=_wanted(asked) or agent.if_busy, options=options)


async def _would_wait(conn: Connection, asked: Submission) -> bool:
    upcoming = await run_lifecycle.upcoming(conn, asked.to.conversation_id)
    return bool(upcoming.run_id or await holds.paused_ids(conn, [asked.to.agent_id]))


def _may_interrupt(asked: Submission, turn: Run | None) -> bool:
    """A talk key cancels only its own turn, and otherwise goes ahead of nobody."""
    if not (allowance := asked.options.allowance):
        return True
    return bool(turn and turn.options.allowance and turn.options.allowance.holder == allowance.holder)

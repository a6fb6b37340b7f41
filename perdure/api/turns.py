"""Accepting a run, and waiting for its end. The run goes on whether or not anyone waits."""

from collections.abc import Sequence
from contextlib import suppress

from fastapi import HTTPException
from sqlalchemy.exc import SQLAlchemyError

from perdure.api.errors import RunFailed
from perdure.api.services import Scope
from perdure.api.wire.approvals import AnswerInput
from perdure.domain.agents import Agent
from perdure.domain.approvals import ApprovalPending
from perdure.domain.errors import Conflict, Invalid, NotFound
from perdure.domain.ids import digest
from perdure.domain.messages import Message
from perdure.domain.protocol import Thread
from perdure.domain.runs import Run, RunKind, RunOptions, RunStatus
from perdure.store import approvals, runs
from perdure.store.database import is_passing

MAX_KEY_CHARS = 256


async def accept(
    scope: Scope, agent: Agent, kind: RunKind, options: RunOptions, messages: Sequence[Message] = ()
) -> Run:
    """Once this returns, the run will have an outcome."""
    headers = scope.request.headers
    if len(header_key := headers.get("idempotency-key", "")) > MAX_KEY_CHARS:
        raise Invalid(f"Idempotency-Key is longer than {MAX_KEY_CHARS} characters.")
    keys = [header_key] if header_key else [message.otid for message in messages if message.otid]
    said = [(message.role, message.parts, message.name, message.sender_id) for message in messages]
    run = Run(
        tenant_id=agent.tenant_id,
        agent_id=agent.id,
        conversation_id=agent.id,
        kind=kind,
        options=options,
        idempotency_key=digest(keys)[:32] if keys else None,
        request_hash=digest(kind, said, options.instructions, options.model and options.model.handle)[:32],
    )
    async with scope.database.connection() as conn:
        accepted = await runs.unanswered_twin(conn, run) if scope.is_resent and not keys else None
        # A caller who does not wait for the reply can wait for the approval too.
        if (
            not accepted
            and not options.background
            and (waiting := await approvals.pending(conn, [run.conversation_id]))
        ):
            accepted = await runs.with_same_key(conn, run) if keys else None
            if not accepted:
                raise ApprovalPending(waiting)
        accepted = accepted or await runs.accept(conn, run, messages)
    scope.services.waker.wake(Thread(agent_id=agent.id, conversation_id=run.conversation_id))
    return accepted


async def accept_answer(scope: Scope, agent: Agent, answer: AnswerInput, options: RunOptions) -> Run:
    """All the calls of a request are answered together, or none is."""
    decisions = [each.answer() for each in [*answer.approvals, *answer.tool_returns]]
    async with scope.database.transaction() as conn:
        if not decisions:
            requested = await approvals.of_request(conn, agent.id, answer.approval_request_id or "")
            if not (decisions := [answer.decision(approval.call_id) for approval in requested]):
                raise Invalid(f"{answer.approval_request_id} is not a request for approval.")
        if not (run := await approvals.decide(conn, agent.id, decisions, answer.approval_request_id, options)):
            missing = ", ".join(approval.call_id for approval in await approvals.pending(conn, [agent.id]))
            raise Invalid(f"Answer all of the request's calls at once. These are missing: {missing}.")
        if options.client_tools not in ([], run.options.client_tools):
            raise Invalid("`client_tools` cannot change in the middle of a turn. Send the same ones, or none.")
    scope.services.waker.wake(Thread.main(agent.id))
    return run


async def reread(scope: Scope, run: Run) -> Run:
    """The run as it is now or, while the database is away, as it was."""
    try:
        async with scope.database.connection() as conn:
            return await runs.get(conn, scope.tenant_id, run.id)
    except NotFound:
        raise NotFound(f"Agent {run.agent_id} was deleted before it answered.") from None
    except SQLAlchemyError as error:
        if not is_passing(error):
            raise
        return run


async def finished(scope: Scope, run: Run) -> Run:
    """Raises RunFailed for a run that ended with a cause to report."""
    with scope.services.events.subscribe(run.id) as subscription:
        while not run.status.finished:
            if scope.services.closing or await scope.request.is_disconnected():
                raise HTTPException(503, f"The server is stopping. {run.id} is stored, and will finish.")
            while await subscription.next():
                pass  # Someone else's previews.
            run = await reread(scope, run)
    if run.failure:
        await note_delivery(scope, run, await scope.request.is_disconnected())
        raise RunFailed(run.id, run.failure)
    return run


async def perform(scope: Scope, agent: Agent, kind: RunKind, options: RunOptions) -> None:
    """Sends a run with no input through the inbox, and waits for it."""
    run = await finished(scope, await accept(scope, agent, kind, options))
    await note_delivery(scope, run, await scope.request.is_disconnected())
    if run.status is RunStatus.CANCELLED:
        raise Conflict(f"The request to {kind} was cancelled.")


async def note_delivery(scope: Scope, run: Run, caller_left: bool = False) -> None:
    """After this, an identical request is a new message, not a client's second try."""
    if not caller_left and not run.idempotency_key:
        with suppress(SQLAlchemyError):
            async with scope.database.connection() as conn:
                await runs.mark_delivered(conn, run.id)

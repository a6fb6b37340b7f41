"""Accepting a run, and waiting for its end. The run goes on whether or not anyone waits."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from fastapi import HTTPException
from sqlalchemy.exc import SQLAlchemyError

from perdure.api.approvals.shapes import AnswerInput
from perdure.api.dependencies import Scope, Target
from perdure.api.errors import RunFailed
from perdure.api.messages.image_links import check_image_links
from perdure.api.runs import standing
from perdure.api.runs.shapes import RunResponse
from perdure.domain.base import Json
from perdure.domain.errors import Conflict, Invalid, NotFound, OverLimit
from perdure.domain.runs.approvals import ApprovalPending
from perdure.domain.runs.messages import Message, Role
from perdure.domain.runs.reports import Report, ReportStatus, Webhook
from perdure.domain.runs.requesters import Audience, Requester
from perdure.domain.runs.runs import Failure, Run, RunKind, RunOptions, RunPlan, RunStatus, request_hash
from perdure.domain.tools.tools import ToolCaller
from perdure.memory.context.rendering import all_measured
from perdure.setup import asides
from perdure.store.db.database import Connection, is_transient
from perdure.store.runs import approvals, conversations, mail, run_listeners, runs, token_usage
from perdure.store.runs.token_usage import DailyLimit
from perdure.tools import edited_arguments

MAX_KEY_CHARS = 256
TALK_INBOX = 20  # A browser must not queue thousands of paid turns.
_HANG_UP_SECONDS = 15  # How soon a caller who has left is noticed.


def requester_of(
    scope: Scope, said: Sequence[Message], context: Json | None, secrets: Mapping[str, str] | None
) -> Requester | None:
    if scope.talk_key:
        return scope.talk_key.requester
    sender = next((m.sender_id or m.name for m in reversed(said) if m.role is Role.USER), None)
    return scope.services.runtime.vault.requester(sender, context, secrets) if sender or context or secrets else None


async def accept(
    scope: Scope,
    target: Target,
    kind: RunKind,
    options: RunOptions,
    messages: Sequence[Message] = (),
    webhook: Webhook | None = None,
    *,
    preamble: Sequence[Message] = (),
    requester: Requester | None = None,
    plan: RunPlan | None = None,
) -> Run:
    """Stores a run and wakes its workflow.

    Once this returns, the run will have an outcome. A `preamble` goes first, and makes no request different.
    """
    if len(header_key := scope.request.headers.get("idempotency-key", "")) > MAX_KEY_CHARS:
        raise Invalid(f"Idempotency-Key is longer than {MAX_KEY_CHARS} characters.")
    keys = [header_key] if header_key else [message.otid for message in messages if message.otid]
    if scope.talk_key:
        options = options.but(audience=Audience.CUSTOMER, allowance=scope.talk_key.allowance)
    run = Run(
        tenant_id=scope.tenant_id,
        agent_id=target.agent.id,
        conversation_id=target.conversation_id,
        kind=kind,
        options=options,
        plan=plan,
        idempotency_key=scope.message_key(keys) if keys else None,
        request_hash=request_hash(kind, messages, options, requester),
        requester=requester,
        listeners=[webhook] if webhook else [],
    )
    check_image_links(scope, options.model or target.agent.model, messages)
    said = await all_measured([*preamble, *messages])
    async with scope.database.transaction() if scope.tool or options.aside_of else scope.database.connection() as conn:
        if scope.tool:
            run = await _as_mail(conn, scope, scope.tool, run)
        accepted = await runs.undelivered_duplicate(conn, run) if scope.is_resent and not keys else None
        accepted = accepted or await _store(conn, scope, run, said)
    if accepted.request_hash != run.request_hash:
        raise Conflict(f"This otid or Idempotency-Key was already used for a different message, in {accepted.id}.")
    if webhook and webhook not in accepted.listeners:
        async with scope.database.transaction() as conn:
            await run_listeners.listen(conn, accepted, webhook)
    scope.services.waker.wake(target.ref.but(conversation_id=accepted.conversation_id), only_input=True)
    return accepted


async def _store(conn: Connection, scope: Scope, run: Run, said: Sequence[Message]) -> Run:
    if run.options.aside_of:
        return await asides.accept(conn, run, said)
    if (allowance := run.options.allowance) and allowance.tokens_per_day:
        is_new = not (run.idempotency_key and await runs.with_key(conn, run.conversation_id, run.idempotency_key))
        if is_new and (cause := await token_usage.exhausted(conn, DailyLimit.of_talk_key(allowance))):
            raise OverLimit(cause)
    limit = TALK_INBOX if scope.talk_key else scope.services.runtime.settings.max_inbox
    # A caller who does not wait for the reply can wait for an approval too.
    caller_waits = run.options.stream_steps or not run.options.background
    with suppress(runs.Paused):
        return await runs.accept(conn, run, said, limit=limit, unless_paused=caller_waits)
    if waiting := await approvals.pending(conn, [run.conversation_id]):
        raise ApprovalPending(waiting, discreet=bool(scope.talk_key))
    return await runs.accept(conn, run, said, limit=limit)


async def _as_mail(conn: Connection, scope: Scope, tool: ToolCaller, run: Run) -> Run:
    """What a tool's `client` sends is part of its run's exchange, or two agents could message each other for ever."""
    await conversations.hold(conn, run.conversation_id)  # Before the mail's lock, as every sender takes them.
    cause = await runs.get(conn, tool.tenant_id, tool.run_id) if tool.run_id else None
    origin_id, hops = await mail.spend(conn, tool.tenant_id, cause, 1, mail.Budget.of(scope.services.runtime.settings))
    options = run.options.but(allowance=cause.options.allowance if cause else None)
    return run.but(origin_id=origin_id, hops=hops, options=options)


async def accept_answer(
    scope: Scope,
    target: Target,
    answer: AnswerInput,
    options: RunOptions,
    webhook: Webhook | None,
    requester: Requester | None,
) -> Run:
    """Stores the answers to a pause, and returns the run that goes on.

    All the calls of a request are answered together, or none is.
    """
    here, decisions = target.conversation_id, [each.answer() for each in [*answer.approvals, *answer.tool_returns]]
    if not decisions:
        async with scope.database.connection() as conn:
            requested = await approvals.of_request(conn, here, answer.approval_request_id or "")
        if not (decisions := [answer.decision(approval.call_id) for approval in requested]):
            raise Invalid(f"{answer.approval_request_id} is not a request for approval.")
        if len(decisions) > 1 and answer.arguments is not None:
            raise Invalid("That request has several calls, so give `arguments` for one of them, in `approvals`.")
    await edited_arguments.check(scope.database, here, decisions, answer.approval_request_id)
    async with scope.database.transaction() as conn:
        if not (run := await approvals.decide(conn, here, decisions, answer.approval_request_id, options, requester)):
            missing = ", ".join(approval.call_id for approval in await approvals.pending(conn, [here]))
            raise Invalid(f"Answer all of the request's calls at once. These are missing: {missing}.")
        if options.client_tools not in ([], run.options.client_tools):
            raise Invalid("`client_tools` cannot change in the middle of a turn. Send the same ones, or none.")
        if webhook and webhook not in run.listeners:
            await run_listeners.listen(conn, run, webhook)
    scope.services.waker.wake(target.ref)
    return run


async def reread(scope: Scope, run: Run) -> Run:
    """The run as it is now or, while the database is away, as it was."""
    try:
        async with scope.database.connection() as conn:
            return await runs.get(conn, scope.tenant_id, run.id)
    except NotFound:
        raise NotFound(f"{run.conversation_id} was deleted before it answered.") from None
    except SQLAlchemyError as error:
        if not is_transient(error):
            raise
        return run


async def finished(scope: Scope, run: Run) -> Run:
    """Waits for a run to end. Raises RunFailed for a run that ended with a cause to report."""
    with scope.services.runtime.events.subscribe(run.id) as subscription:
        while not run.status.finished:
            await subscription.any(_HANG_UP_SECONDS)
            if subscription.take_news():
                run = await reread(scope, run)
            if not run.status.finished and (scope.services.closing or await scope.request.is_disconnected()):
                raise HTTPException(503, f"The server is stopping. {run.id} is stored, and will finish.")
    if run.error:
        await note_delivery(scope, run, await scope.request.is_disconnected())
        raise RunFailed(run.id, shown_failure(scope, run.error))
    return run


def shown_run(scope: Scope, run: Run) -> RunResponse:
    if scope.talk_key:
        run = run.but(
            failure=run.failure and shown_failure(scope, run.failure), waiting=None, listeners=[], webhook_attempt=None
        )
    return RunResponse.of(run)


def shown_failure(scope: Scope, failure: Failure) -> Failure:
    """A customer is not shown the cause, which may quote a provider or name a setting."""
    return failure.but(message="The agent could not answer.") if scope.talk_key else failure


async def outcome(scope: Scope, run: Run, seconds: float, through_approvals: bool) -> Report:
    """How the run stands after at most `seconds`, following it across its pauses.

    Asked after its end, or `through_approvals`, this follows the verdicts on its deferred calls too.
    """
    deadline, first, follows_verdicts = time.monotonic() + seconds, run, through_approvals or run.status.finished
    unsettled = (ReportStatus.RUNNING, *([ReportStatus.AWAITING_APPROVAL] if through_approvals else []))
    while True:
        with scope.services.runtime.events.subscribe(watched := run.id) as subscription:
            async with scope.database.snapshot() as conn:
                run = await run_listeners.latest(conn, first)
                if follows_verdicts:
                    run = run_listeners.foremost([run, *await run_listeners.verdict_runs(conn, run)])
                report = await run_listeners.report_on(conn, run)
            if through_approvals and report.status is ReportStatus.COMPLETED and report.approvals:
                report = report.but(status=ReportStatus.AWAITING_APPROVAL)
            if report.status not in unsettled or time.monotonic() >= deadline or scope.services.closing:
                if scope.talk_key:
                    report = report.but(approvals=None)
                elif report.status in unsettled:
                    async with scope.database.snapshot() as conn:
                        report = report.but(waits_for=await standing.waits_for(conn, run))
                return report.but(error=shown_failure(scope, run.error).message) if run.error else report
            while run.id == watched and not (
                subscription.take_news() or time.monotonic() >= deadline or scope.services.closing
            ):
                await subscription.any(deadline - time.monotonic())


async def perform(scope: Scope, target: Target, kind: RunKind, options: RunOptions) -> None:
    """Sends a run with no input through the inbox, and waits for it."""
    run = await finished(scope, await accept(scope, target, kind, options))
    await note_delivery(scope, run, await scope.request.is_disconnected())
    if run.status is RunStatus.CANCELLED:
        raise Conflict(f"The request to {kind} was cancelled.")


async def note_delivery(scope: Scope, run: Run, caller_left: bool = False) -> None:
    """Records that the caller got the outcome.

    After this, an identical request is a new message, not a client's second try.
    """
    if not caller_left and not run.idempotency_key:
        with suppress(SQLAlchemyError):
            async with scope.database.connection() as conn:
                await runs.mark_delivered(conn, run.id)

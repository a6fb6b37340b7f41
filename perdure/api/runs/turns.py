"""Accepting a run, and waiting for its end. The run goes on whether or not anyone waits."""

import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from fastapi import HTTPException
from sqlalchemy.exc import SQLAlchemyError

from perdure.api.approvals.shapes import AnswerInput
from perdure.api.dependencies import Scope, Target
from perdure.api.errors import RunFailed
from perdure.api.runs import standing
from perdure.api.runs.shapes import RunResponse
from perdure.control import admission
from perdure.domain.base import Json
from perdure.domain.errors import Conflict, Forbidden, Invalid, NotFound, OverLimit
from perdure.domain.runs.approvals import ApprovalPending
from perdure.domain.runs.calls import Consent
from perdure.domain.runs.messages import Decision, Message, Role
from perdure.domain.runs.reports import Report, ReportStatus, Webhook
from perdure.domain.runs.requesters import Allowance, Audience, Requester
from perdure.domain.runs.runs import Failure, Run, RunKind, RunOptions, RunStatus
from perdure.domain.runs.submissions import Submission
from perdure.domain.tools.tools import ToolCaller
from perdure.setup import asides
from perdure.store.agents import audit
from perdure.store.db.database import Connection, is_transient
from perdure.store.runs import approvals, conversations, inbox, mail, outputs, run_listeners, runs, token_usage, turns
from perdure.store.runs.outputs import Output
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


async def submit(scope: Scope, asked: Submission, keys: Sequence[str] = ()) -> Run:
    """Stores a request's run and wakes its workflow. Once this returns, the run will have an outcome."""
    if len(header_key := scope.request.headers.get("idempotency-key", "")) > MAX_KEY_CHARS:
        raise Invalid(f"Idempotency-Key is longer than {MAX_KEY_CHARS} characters.")
    keys = [header_key] if header_key else keys or [message.otid for message in asked.said if message.otid]
    asked = asked.but(idempotency_key=scope.message_key(keys) if keys else None, may_be_resent=True)
    asked = asked.but(options=asked.options.asked_by(scope.actor.id))
    if scope.talk_key:
        asked = asked.but(options=asked.options.but(audience=Audience.CUSTOMER, allowance=scope.talk_key.allowance))
    run = None
    if not (scope.tool or asked.options.aside_of or asked.listeners):  # One statement may do.
        async with scope.database.unwitnessed_connection() as conn:
            run = await _store(conn, scope, asked, partial(admission.queue, recording=audit.waiting()))
    if run is None:
        async with scope.database.transaction() as conn:
            if scope.tool:
                asked = await _as_mail(conn, scope, scope.tool, asked)
            run = await _store(conn, scope, asked, admission.submit)
    assert run
    scope.services.waker.wake(asked.to.but(conversation_id=run.conversation_id), only_input=True)
    return run


async def _store(
    conn: Connection, scope: Scope, asked: Submission, admit: Callable[..., Awaitable[Run | None]]
) -> Run | None:
    options, key, here = asked.options, asked.idempotency_key, asked.to.conversation_id
    if scope.is_resent and not key and (first := await inbox.undelivered_duplicate(conn, asked)):
        return await inbox.join(conn, first, asked)
    if options.aside_of:
        return _if_the_same(await asides.submit(conn, asked, wake=False), asked)
    if options.allowance and not (key and await inbox.with_key(conn, here, key)):
        await require_tokens_left(conn, options.allowance)
    limit = TALK_INBOX if scope.talk_key else scope.services.runtime.settings.max_inbox
    # A caller who does not wait for the reply can wait for an approval too.
    caller_waits = options.stream_steps or not options.background
    try:
        run = await admit(conn, asked, limit=limit, unless_paused=caller_waits, wake=False)
    except inbox.Paused:
        if waiting := await approvals.pending(conn, [here]):
            raise ApprovalPending(waiting, discreet=bool(scope.talk_key)) from None
        run = await admit(conn, asked, limit=limit, wake=False)
    return run and _if_the_same(run, asked)


async def require_tokens_left(conn: Connection, allowance: Allowance | None) -> None:
    is_limited = allowance and allowance.tokens_per_day
    if allowance and is_limited and (cause := await token_usage.exhausted(conn, DailyLimit.of_talk_key(allowance))):
        raise OverLimit(cause)


def _if_the_same(run: Run, asked: Submission) -> Run:
    if asked.idempotency_key and run.request_hash != asked.request_hash:
        raise Conflict(f"This otid or Idempotency-Key was already used for a different message, in {run.id}.")
    return run


async def _as_mail(conn: Connection, scope: Scope, tool: ToolCaller, asked: Submission) -> Submission:
    """What a tool's `client` sends is part of its run's exchange, or two agents could message each other for ever."""
    await conversations.hold(conn, asked.to.conversation_id)  # Before the mail's lock, as every sender takes them.
    cause = await runs.get(conn, tool.tenant_id, tool.run_id) if tool.run_id else None
    origin_id, hops = await mail.spend(
        conn, tool.tenant_id, cause, 1, mail.ExchangeLimits.of(scope.services.runtime.settings)
    )
    options = asked.options.caused_by(cause.options) if cause else asked.options
    return asked.but(origin_id=origin_id, hops=hops, options=options)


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
        if not (decisions := [answer.decision(approval.key) for approval in requested]):
            raise Invalid(f"{answer.approval_request_id} is not a request for approval.")
        if len(decisions) > 1 and answer.arguments is not None:
            raise Invalid("That request has several calls, so give `arguments` for one of them, in `approvals`.")
    if (
        options.instructions
        or options.client_instructions
        or any(each.consent is Consent.RETURNED for each in decisions)
    ):
        options = options.asked_by(scope.actor.id)  # They give the model words of their own.
    await edited_arguments.check(scope.database, here, decisions, answer.approval_request_id)
    async with scope.database.transaction() as conn:
        paused = await _paused_for_its_tools(conn, scope, here, decisions) if scope.talk_key else None
        run = await approvals.decide(conn, scope.actor, here, decisions, answer.approval_request_id, options, requester)
        if not run:
            if paused and not any(each.for_client for each in await approvals.pending(conn, [here])):
                return paused  # The rest are for an approver.
            waiting = await approvals.pending(conn, [here])
            missing = ", ".join(approval.key for approval in waiting if approval.for_client or not paused)
            raise Invalid(f"Answer all of the request's calls at once. These are missing: {missing}.")
        if options.client_tools not in ([], run.options.client_tools):
            raise Invalid("`client_tools` cannot change in the middle of a turn. Send the same ones, or none.")
        if webhook and webhook not in run.listeners:
            await run_listeners.listen(conn, run, webhook)
    scope.services.waker.wake(target.ref)
    return run


async def _paused_for_its_tools(conn: Connection, scope: Scope, here: str, decisions: Sequence[Decision]) -> Run:
    """A talk key gives results only for the tools that its own page runs."""
    await conversations.get(conn, here, lock=True)
    for decision in decisions:
        asked = await approvals.about_call(conn, here, decision.call_id, None)
        run = await runs.get(conn, scope.tenant_id, asked.run_id)
        if not (asked.for_client and decision.consent is Consent.RETURNED and scope.owns(run)):
            raise Forbidden("This API key can answer only the client tools of its own turns.")
    return run


async def reread(scope: Scope, run: Run) -> Run:
    """The run as it is now or, while the database is away, as it was."""
    with _reading(run):
        async with scope.database.connection() as conn:
            return await runs.get(conn, scope.tenant_id, run.id)
    return run


async def finished(scope: Scope, run: Run) -> Output:
    """Waits for a run to end. Raises RunFailed for a run that ended with a cause to report."""
    with scope.services.runtime.events.subscribe(run.id) as subscription:
        output = await _output(scope, run) if run.status.finished else None
        while output is None:
            await subscription.any(_HANG_UP_SECONDS)
            if subscription.take_news():
                output = await _output(scope, run)
            if output is None and (scope.services.closing or await scope.request.is_disconnected()):
                raise HTTPException(503, f"The server is stopping. {run.id} is stored, and will finish.")
    if output.run.error:
        await note_delivery(scope, run, await scope.request.is_disconnected())
        raise RunFailed(run.id, shown_failure(scope, output.run.error))
    return output


async def _output(scope: Scope, run: Run) -> Output | None:
    """None until the run has ended, and while the database is away."""
    with _reading(run):
        async with scope.database.connection() as conn:
            return await outputs.if_finished(conn, scope.tenant_id, run.id)
    return None


@contextmanager
def _reading(run: Run) -> Iterator[None]:
    try:
        yield
    except NotFound:
        raise NotFound(f"{run.conversation_id} was deleted before it answered.") from None
    except SQLAlchemyError as error:
        if not is_transient(error):
            raise


def shown_run(scope: Scope, run: Run) -> RunResponse:
    if scope.talk_key:
        run = run.but(
            failure=run.failure and shown_failure(scope, run.failure), waiting=None, listeners=[], webhook_attempt=None
        )
    return RunResponse.of(run)


def shown_failure(scope: Scope, failure: Failure) -> Failure:
    """A customer is not shown the cause, which may quote a provider or name a setting."""
    return failure.but(message="The agent could not answer.") if scope.talk_key else failure


async def outcome(
    scope: Scope, run: Run, seconds: float, through_approvals: bool, through_late_results: bool
) -> Report:
    """How the run stands after at most `seconds`, following it across its pauses.

    Asked after its end, or `through_approvals`, this follows the verdicts on its deferred calls too.
    """
    deadline, first, follows_verdicts = time.monotonic() + seconds, run, through_approvals or run.status.finished
    unsettled = (ReportStatus.RUNNING, *([ReportStatus.AWAITING_APPROVAL] if through_approvals else []))
    while True:
        with scope.services.runtime.events.subscribe(watched := run.id) as subscription:
            async with scope.database.snapshot() as conn:
                turn = await turns.of_run(conn, first.id)
                run = turn.latest(first.id)
                if follows_verdicts:
                    run = run_listeners.foremost([run, *turn.verdict_runs(run)])
                unanswered = None
                if through_late_results and run.status is RunStatus.COMPLETED:
                    elsewhere = await turns.late_results_elsewhere(conn, turn)
                    run = run_listeners.foremost([run, *turn.late_result_runs(run, follows_verdicts, elsewhere)])
                    unanswered = await turns.with_late_call(conn, turn)
                report = await run_listeners.report_on(conn, run)
            if unanswered and report.status is ReportStatus.COMPLETED:
                run, report = unanswered, report.but(status=ReportStatus.RUNNING)
            if through_approvals and report.status is ReportStatus.COMPLETED and report.approvals:
                report = report.but(status=ReportStatus.AWAITING_APPROVAL)
            if report.status not in unsettled or time.monotonic() >= deadline or scope.services.closing:
                if scope.talk_key:
                    own = {tool.name for tool in run.options.client_tools} if scope.owns(run) else set()
                    report = report.but(approvals=[call for call in report.approvals or () if call.name in own] or None)
                elif report.status in unsettled:
                    async with scope.database.snapshot() as conn:
                        waits = await standing.waits_of(conn, run)
                    report = report.but(waits_for=standing.in_words(waits, with_deferred=run is unanswered))
                return report.but(error=shown_failure(scope, run.error).message) if run.error else report
            while run.id == watched and not (
                subscription.take_news() or time.monotonic() >= deadline or scope.services.closing
            ):
                await subscription.any(deadline - time.monotonic())


async def perform(scope: Scope, target: Target, kind: RunKind, options: RunOptions) -> None:
    """Sends a run with no input through the inbox, and waits for it."""
    asked = Submission(tenant_id=scope.tenant_id, to=target.ref, kind=kind, options=options)
    run = (await finished(scope, await submit(scope, asked))).run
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

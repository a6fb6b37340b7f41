"""Stores what other services signal. One that cannot be honoured goes in the journal, and harms nothing."""

from contextlib import suppress

from pydantic import ValidationError

from perdure import tracing
from perdure.activities import intake
from perdure.activities.definition import implements
from perdure.control import answers, deliveries, retries
from perdure.domain.actors import SIGNAL
from perdure.domain.errors import Invalid, NotFound
from perdure.domain.ids import DEFAULT_TENANT, derived_id
from perdure.domain.runs import activities
from perdure.domain.runs.protocol import ConversationRef, Returned, SignalBatch
from perdure.domain.runs.reports import ReplyTo, Report, ReportStatus
from perdure.domain.runs.runs import Run
from perdure.domain.runs.signals import (
    ANSWER_SIGNAL,
    APPROVAL_SIGNAL,
    MESSAGE_SIGNAL,
    PAUSE_SIGNAL,
    RESULT_SIGNAL,
    RESUME_SIGNAL,
    RETRY_SIGNAL,
    AnswerBody,
    ApprovalBody,
    Empty,
    Envelope,
    MessageSignal,
    ResultBody,
    RetryBody,
    Signal,
)
from perdure.logs import log
from perdure.runtime import Runtime
from perdure.store.agents import audit
from perdure.store.agents.audit import Entry
from perdure.store.db.database import Connection, is_transient
from perdure.store.runs import approvals, holds, outbox, refusals, run_listeners, runs, signal_receipts
from perdure.store.runs.refusals import Refused


class SignalActivities:
    """The `store_signals` activity."""

    def __init__(self, runtime: Runtime) -> None:
        self._max_inbox = runtime.settings.max_inbox
        self._database = runtime.database
        self._vault = runtime.vault

    @implements(activities.STORE_SIGNALS)
    async def store_signals(self, batch: SignalBatch) -> bool:
        for signal in batch.signals:
            try:
                await self._honour(batch.thread, signal)
            except Exception as error:
                if is_transient(error):
                    raise
                async with self._database.transaction() as conn:
                    if await signal_receipts.take(conn, signal.id):
                        await _refuse(conn, batch.thread, signal, intake.cause_of(error))
        return True

    @implements(activities.HAS_RECEIPT)
    async def has_receipt(self, receipt_id: str) -> bool:
        async with self._database.connection() as conn:
            return await signal_receipts.is_taken(conn, receipt_id)

    async def _honour(self, ref: ConversationRef, signal: Signal) -> None:
        takers = {
            MESSAGE_SIGNAL: self._take_message,
            APPROVAL_SIGNAL: self._take_approval,
            PAUSE_SIGNAL: self._pause_or_resume,
            RESUME_SIGNAL: self._pause_or_resume,
            ANSWER_SIGNAL: self._take_answer,
            RETRY_SIGNAL: self._retry,
            RESULT_SIGNAL: self._take_result,
        }
        if signal.name not in takers:
            raise Invalid(f"An agent takes the signals {', '.join(f'`{name}`' for name in takers)}.")
        tracing.follow(signal.traceparent)
        entry = Entry(
            id=derived_id("audit", signal.id), actor=SIGNAL.id, action=f"signal {signal.name}", ids=[ref.agent_id]
        )
        async with audit.recording(self._database, entry):
            await takers[signal.name](ref, signal)

    async def _take_approval(self, ref: ConversationRef, signal: Signal) -> None:
        body = ApprovalBody.model_validate(signal.checked())
        conversation, decision = await intake.decision_for(self._database, ref, body)
        async with self._database.transaction() as conn:
            if await signal_receipts.take(conn, signal.id):
                await approvals.decide(conn, SIGNAL, conversation.id, [decision])
                if conversation.id != ref.conversation_id:
                    await outbox.wake(conn, conversation.tenant_id, [ConversationRef.of(conversation)])

    async def _pause_or_resume(self, ref: ConversationRef, signal: Signal) -> None:
        Empty.model_validate(signal.checked())
        agent = await intake.agent_of(self._database, ref)
        async with self._database.transaction() as conn:
            if await signal_receipts.take(conn, signal.id):
                await holds.pause_agent(conn, agent, paused=signal.name == PAUSE_SIGNAL)

    async def _take_answer(self, ref: ConversationRef, signal: Signal) -> None:
        """This, a retry and a result need no receipt, since a repeat changes nothing."""
        body = AnswerBody.model_validate(signal.checked())
        await answers.answer(self._database, await self._own_run(ref, body.run_id), body.text, body.name)

    async def _retry(self, ref: ConversationRef, signal: Signal) -> None:
        body = RetryBody.model_validate(signal.checked())
        failed = await self._own_run(ref, body.run_id)
        async with self._database.transaction() as conn:
            await retries.retry(conn, failed, None, limit=self._max_inbox, max_steps=body.max_steps)

    async def _take_result(self, ref: ConversationRef, signal: Signal) -> None:
        body = ResultBody.model_validate(signal.checked())
        returned = Returned(ok=body.ok, value=body.value)
        async with self._database.transaction() as conn:
            await deliveries.deliver(conn, self._vault, body.idempotency_key, returned, agent_id=ref.agent_id)

    async def _own_run(self, ref: ConversationRef, run_id: str) -> Run:
        agent = await intake.agent_of(self._database, ref)
        async with self._database.connection() as conn:
            run = await runs.get(conn, agent.tenant_id, run_id)
        if run.agent_id != agent.id:
            raise NotFound(f"Run {run_id} was not found.")
        return run

    async def _take_message(self, ref: ConversationRef, signal: Signal) -> None:
        body = MessageSignal.model_validate(signal.checked())
        if body.files:  # Reading them again at each retry could keep a batch from ever ending.
            async with self._database.connection() as conn:
                if await signal_receipts.is_taken(conn, signal.id):
                    return
        key = body.key or signal.id
        listeners = [ReplyTo(**dict(body.reply_to), key=key)] if body.reply_to else []
        submission = await intake.submission_for(self._database, ref, body, key, listeners)
        async with self._database.transaction() as conn:
            if not await signal_receipts.take(conn, signal.id):
                return
            first = await intake.submit(conn, submission, self._max_inbox, wake=submission.to != ref)
            if first.request_hash != submission.request_hash:
                await _record(
                    conn, ref, signal, f"Its key was used for another message, and it was joined to {first.id}."
                )


async def _refuse(conn: Connection, ref: ConversationRef, signal: Signal, cause: str) -> None:
    await _record(conn, ref, signal, cause)
    with suppress(ValidationError, Invalid):
        envelope = Envelope.model_validate(signal.parsed())
        to = ReplyTo(**dict(envelope.reply_to), key=envelope.key or signal.id)
        report = Report(run_id=None, status=ReportStatus.FAILED, error=f"refused: {cause[: refusals.QUOTED_CHARS]}")
        await run_listeners.reply(conn, DEFAULT_TENANT, ref.agent_id, to, report)


async def _record(conn: Connection, ref: ConversationRef, signal: Signal, cause: str) -> None:
    log.warning("a signal was refused", agent=ref.agent_id, see=f"perdure agents refusals {ref.agent_id}")
    refused = Refused(agent_id=ref.agent_id, what=f"signal {signal.name}", reason=cause, content=signal.quotable())
    await refusals.record(conn, refused)

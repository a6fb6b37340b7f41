"""Stores what other services signal. One that cannot be honoured goes in the journal, and harms nothing."""

from contextlib import suppress
from functools import partial

from pydantic import ValidationError

from perdure.activities.definition import implements
from perdure.domain import activities
from perdure.domain.approvals import Decision
from perdure.domain.calls import Consent
from perdure.domain.conversations import Conversation
from perdure.domain.errors import Invalid, NotFound, Refusal, describe_violations
from perdure.domain.ids import DEFAULT_TENANT, DELETED_TENANT
from perdure.domain.messages import Message, Role, Text
from perdure.domain.protocol import ConversationRef, SignalBatch
from perdure.domain.reports import ReplyTo, Report, ReportStatus
from perdure.domain.requesters import Requester
from perdure.domain.runs import Run, RunKind, RunOptions, request_hash, stored_key
from perdure.domain.signals import APPROVAL_SIGNAL, MESSAGE_SIGNAL, ApprovalSignal, Envelope, MessageSignal, Signal
from perdure.logs import log, log_defect
from perdure.settings import Settings
from perdure.store import approvals, conversations, outbox, refusals, run_listeners, runs, signal_receipts
from perdure.store.database import Connection, Database, is_transient
from perdure.store.refusals import Refused


class SignalActivities:
    """The `store_signals` activity."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self._max_inbox = settings.max_inbox
        self._database = database

    @implements(activities.STORE_SIGNALS)
    async def store_signals(self, batch: SignalBatch) -> bool:
        for signal in batch.signals:
            try:
                async with self._database.transaction() as conn:
                    if await signal_receipts.take(conn, signal.id):
                        await _honour(conn, batch.thread, signal, self._max_inbox)
            except Exception as error:
                if is_transient(error):
                    raise
                async with self._database.transaction() as conn:
                    if await signal_receipts.take(conn, signal.id):
                        await _refuse(conn, batch.thread, signal, _cause(error))
        return True


async def _honour(conn: Connection, thread: ConversationRef, signal: Signal, max_inbox: int) -> None:
    if signal.name not in (MESSAGE_SIGNAL, APPROVAL_SIGNAL):
        raise Invalid(f"An agent takes the signals `{MESSAGE_SIGNAL}` and `{APPROVAL_SIGNAL}`.")
    if signal.flaw:
        raise Invalid(signal.flaw)
    take = partial(_take_message, max_inbox=max_inbox) if signal.name == MESSAGE_SIGNAL else _take_approval
    conversation = await take(conn, thread, signal)
    if conversation.id != thread.conversation_id:
        await outbox.wake(conn, conversation.tenant_id, [ConversationRef.of(conversation)])


async def _take_message(conn: Connection, thread: ConversationRef, signal: Signal, max_inbox: int) -> Conversation:
    body = MessageSignal.model_validate(signal.parsed())
    conversation = await _conversation(conn, thread, body.conversation_id)
    key = body.key or signal.id
    said = [Message(role=Role.USER, parts=[Text(text=body.text)], name=body.sender or None, otid=body.key or None)]
    options, requester = RunOptions(background=True), Requester(sender=body.sender or None, context=body.context)
    run = Run(
        tenant_id=conversation.tenant_id,
        agent_id=conversation.agent_id,
        conversation_id=conversation.id,
        options=options,
        idempotency_key=stored_key([key]),
        request_hash=request_hash(RunKind.TURN, said, options, requester),
        requester=requester,
        listeners=[ReplyTo(**dict(body.reply_to), key=key)] if body.reply_to else [],
    )
    first = await runs.accept(conn, run, said, limit=max_inbox)
    if first.id != run.id:
        for listener in run.listeners:
            await run_listeners.listen(conn, first, listener)
        if first.request_hash != run.request_hash:
            await _record(
                conn, thread, signal, f"Its key was used for another message, and it was joined to {first.id}."
            )
    return conversation


async def _take_approval(conn: Connection, thread: ConversationRef, signal: Signal) -> Conversation:
    body = ApprovalSignal.model_validate(signal.parsed())
    named = body.conversation_id or await approvals.conversation_of_call(conn, thread.agent_id, body.tool_call_id)
    conversation = await _conversation(conn, thread, named)
    decision = Decision(
        call_id=body.tool_call_id,
        consent=Consent.APPROVED if body.approve else Consent.DENIED,
        decided_by=body.approver or "signal",
        reason=body.reason or None,
    )
    await approvals.decide(conn, conversation.id, [decision])
    return conversation


async def _conversation(conn: Connection, thread: ConversationRef, named: str | None) -> Conversation:
    wanted = thread.agent_id if named == "default" else named or thread.conversation_id
    with suppress(NotFound):
        conversation = await conversations.get(conn, wanted)
        if conversation.agent_id == thread.agent_id and conversation.tenant_id != DELETED_TENANT:
            return conversation
    if wanted == thread.agent_id:
        raise NotFound(f"Agent {wanted} has been deleted.")
    raise NotFound(f"Agent {thread.agent_id} has no conversation {wanted[:256]}.")


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return describe_violations(error.errors())
    if isinstance(error, Refusal):
        return str(error)
    log_defect("a signal could not be stored", error)
    return "Perdure failed. The worker's log says where."


async def _refuse(conn: Connection, thread: ConversationRef, signal: Signal, cause: str) -> None:
    await _record(conn, thread, signal, cause)
    with suppress(ValidationError, Invalid):
        envelope = Envelope.model_validate(signal.parsed())
        to = ReplyTo(**dict(envelope.reply_to), key=envelope.key or signal.id)
        report = Report(run_id=None, status=ReportStatus.FAILED, error=f"refused: {cause[: refusals.QUOTED_CHARS]}")
        await run_listeners.reply(conn, DEFAULT_TENANT, thread.agent_id, to, report)


async def _record(conn: Connection, thread: ConversationRef, signal: Signal, cause: str) -> None:
    log.warning("a signal was refused", agent=thread.agent_id, see=f"perdure agents refusals {thread.agent_id}")
    refused = Refused(agent_id=thread.agent_id, what=f"signal {signal.name}", reason=cause, content=signal.quotable())
    await refusals.record(conn, refused)

"""Stores the messages and answers that come through Temporal, as signals or as Nexus operations."""

from collections.abc import Sequence
from contextlib import suppress

from pydantic import ValidationError

from perdure import schema_checks
from perdure.control import admission
from perdure.domain.agents import Agent
from perdure.domain.errors import NotFound, Refusal, describe_violations
from perdure.domain.ids import DELETED_TENANT
from perdure.domain.models.models import TurnFormat
from perdure.domain.runs.calls import Consent
from perdure.domain.runs.conversations import Conversation
from perdure.domain.runs.messages import Decision, Message, Role, Text
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.reports import Listener
from perdure.domain.runs.requesters import Audience, Requester
from perdure.domain.runs.runs import Run, RunOptions
from perdure.domain.runs.signals import ApprovalBody, MessageBody
from perdure.domain.runs.submissions import Submission, stored_key
from perdure.logs import log_defect
from perdure.memory.attachments import with_files
from perdure.setup import asides, first_contact
from perdure.store.agents import agents
from perdure.store.db.database import Connection, Database
from perdure.store.runs import approvals, conversations
from perdure.tools import edited_arguments


async def submission_for(
    database: Database, ref: ConversationRef, body: MessageBody, key: str, listeners: Sequence[Listener]
) -> Submission:
    """Reading a message's files and checking its schema hold no lock."""
    named = body.conversation_id
    if body.conversation_key:
        async with database.transaction() as conn:
            named = (await first_contact.conversation(conn, ref.agent_id, body.conversation_key)).id
    conversation = await _conversation(database, ref, named)
    message = Message(role=Role.USER, parts=[Text(text=body.text)], name=body.sender or None, otid=body.key or None)
    said = [await with_files(ref.agent_id, message, body.files or ())]
    own_format = body.response_format and TurnFormat(wanted=await schema_checks.checked_format(body.response_format))
    options = RunOptions(
        audience=body.audience or Audience.INTERNAL,
        aside_of=conversation.id if body.aside else None,
        background=True,
        format=own_format,
        max_steps=body.max_steps or None,
        if_busy=body.if_busy,
        merge_seconds=body.merge_seconds or None,
        respond=body.respond is not False,
    )
    return Submission(
        tenant_id=conversation.tenant_id,
        to=ConversationRef.of(conversation),
        said=said,
        options=options,
        requester=Requester(sender=body.sender or None, context=body.context),
        listeners=list(listeners),
        idempotency_key=stored_key([key]),
        may_be_resent=True,
    )


async def submit(conn: Connection, submission: Submission, limit: int, *, wake: bool) -> Run:
    if submission.options.aside_of:
        return await asides.submit(conn, submission, wake=True)
    return await admission.submit(conn, submission, limit=limit, wake=wake)


async def decision_for(database: Database, ref: ConversationRef, body: ApprovalBody) -> tuple[Conversation, Decision]:
    async with database.connection() as conn:
        named = body.conversation_id or await approvals.conversation_of_call(conn, ref.agent_id, body.tool_call_id)
    conversation = await _conversation(database, ref, named)
    decision = Decision(
        call_id=body.tool_call_id,
        consent=Consent.APPROVED if body.approve else Consent.DENIED,
        decided_by=body.approver or "signal",
        reason=body.reason or None,
        arguments=body.arguments,
    )
    await edited_arguments.check(database, conversation.id, [decision])
    return conversation, decision


async def agent_of(database: Database, ref: ConversationRef) -> Agent:
    conversation = await _conversation(database, ref, "default")
    async with database.connection() as conn:
        return await agents.get(conn, conversation.tenant_id, ref.agent_id, metadata=False)


async def _conversation(database: Database, ref: ConversationRef, named: str | None) -> Conversation:
    wanted = ref.agent_id if named == "default" else named or ref.conversation_id
    with suppress(NotFound):
        async with database.connection() as conn:
            conversation = await conversations.get(conn, wanted)
        if conversation.agent_id == ref.agent_id and conversation.tenant_id != DELETED_TENANT and not conversation.side:
            return conversation
    if wanted == ref.agent_id:
        raise NotFound(f"Agent {wanted} has been deleted.")
    raise NotFound(f"Agent {ref.agent_id} has no conversation {wanted[:256]}.")


def cause_of(error: Exception) -> str:
    """Why something was not stored, for its sender."""
    if isinstance(error, ValidationError):
        return describe_violations(error.errors())
    if isinstance(error, Refusal):
        return str(error)
    log_defect("a signal or Nexus operation could not be stored", error)
    return "Perdure failed. The worker's log says where."

"""Messages between agents. Each is a run in the receiver's inbox, stored in the sender's own transaction."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import func, select

from perdure.domain.agents import Agent
from perdure.domain.base import Record, now
from perdure.domain.errors import Invalid
from perdure.domain.ids import new_id
from perdure.domain.runs.messages import Message
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.reports import Asker, Report, ReportStatus
from perdure.domain.runs.requesters import Requester
from perdure.domain.runs.runs import Run, RunOptions
from perdure.domain.runs.submissions import Submission
from perdure.domain.runs.waits import Question, WaitKind, place_of
from perdure.settings import Settings
from perdure.store.db import schema
from perdure.store.db.database import Connection, load
from perdure.store.db.paging import Condition, tagged
from perdure.store.db.schema import agents, conversations
from perdure.store.runs import inbox, waits


class Recipient(Record):
    """An agent that a message can be sent to."""

    id: str
    name: str


@dataclass(frozen=True)
class ExchangeLimits:
    """What one message from outside may set off."""

    hops: int
    messages: int
    inbox: int

    @classmethod
    def of(cls, settings: Settings) -> "ExchangeLimits":
        return cls(settings.mail_hops, settings.mail_messages, settings.max_inbox)


async def with_id(conn: Connection, sender: Agent, agent_id: str) -> list[Recipient]:
    return await _recipients(conn, sender, [agents.c.id == agent_id], 1)


async def with_tags(
    conn: Connection, sender: Agent, match_all: list[str], match_some: list[str], limit: int
) -> list[Recipient]:
    wanted = [tagged(agents.c.tags, tags, every) for tags, every in ((match_all, True), (match_some, False)) if tags]
    return await _recipients(conn, sender, wanted, limit)


async def _recipients(conn: Connection, sender: Agent, wanted: Sequence[Condition], limit: int) -> list[Recipient]:
    """Finds the agents to send to. None of them can be deleted before the transaction ends."""
    query = select(agents.c.id, agents.c.name).join(conversations, conversations.c.id == agents.c.id)
    query = query.where(agents.c.tenant_id == sender.tenant_id, agents.c.id != sender.id, *wanted)
    locked = query.order_by(agents.c.ordinal).limit(limit).with_for_update(of=conversations, read=True, key_share=True)
    return [load(Recipient, row) for row in await conn.execute(locked)]


async def _take_turns(conn: Connection, tenant_id: str) -> None:
    """Locks a tenant's mail. Two agents that send at the same moment must see each other's waits and spending."""
    await conn.execute(select(func.pg_advisory_xact_lock(func.hashtext(f"mail of {tenant_id}"))))


async def spend(
    conn: Connection, tenant_id: str, cause: Run | None, messages: int, budget: ExchangeLimits
) -> tuple[str, int]:
    """Refuses messages that their exchange cannot afford. Returns the origin and the hops that their runs must have."""
    await _take_turns(conn, tenant_id)
    origin_id, hops = (cause.origin_id or cause.chain[0], cause.hops + 1) if cause else (new_id("call"), 1)
    if hops > budget.hops:
        raise Invalid(
            f"Not sent: this exchange has used its budget of {budget.hops} hops between agents. Do not try again."
        )
    spent = (await conn.execute(select(func.count()).where(schema.runs.c.origin_id == origin_id))).scalar_one()
    if spent + messages > budget.messages:
        raise Invalid(
            f"Not sent: this exchange has a budget of {budget.messages} messages between agents. "
            f"It has used {spent}, and this would add {messages}. Do not try again."
        )
    return origin_id, hops


async def send(
    conn: Connection,
    sender: Agent,
    cause: Run | None,
    message: Message,
    to: Sequence[tuple[Recipient, Question | None]],
    budget: ExchangeLimits,
) -> None:
    origin_id, hops = await spend(conn, sender.tenant_id, cause, len(to), budget)
    for recipient, question in to:
        letter = Submission(
            tenant_id=sender.tenant_id,
            to=ConversationRef.main(recipient.id),
            said=[message.but(id=new_id("message"), awaited=question is not None)],
            options=RunOptions(background=True).caused_by(cause.options if cause else RunOptions()),
            listeners=[Asker(question_id=question.id)] if question else [],
            origin_id=origin_id,
            hops=hops,
            requester=Requester(sender=sender.id),
        )
        await inbox.submit(conn, letter, limit=budget.inbox)


async def ask(
    conn: Connection,
    sender: Agent,
    run: Run,
    message: Message,
    to: Sequence[Recipient],
    budget: ExchangeLimits,
    deadline: datetime,
    call_key: str,
) -> None:
    """A question that would close a cycle of waits is not sent, and is stored with that as its answer."""
    await _take_turns(conn, sender.tenant_id)
    blocked = await _waiting_for(conn, run)
    cycle = "Not sent: that agent is waiting for you, so waiting for it would be a cycle. Answer with what you have."
    refusal = Report(run_id=None, status=ReportStatus.FAILED, error=cycle)
    asked, sendable = [], []
    for recipient in to:
        question = Question(
            id=new_id("question"),
            **place_of(run),
            call_key=call_key,
            kind=WaitKind.AGENT,
            key=recipient.id,
            recipient_name=recipient.name,
            due_at=deadline,
        )
        if recipient.id in blocked:
            asked.append(question.but(result=refusal, resolved_at=now()))
        else:
            asked.append(question)
            sendable.append((recipient, question))
    if not sendable:
        raise Invalid(cycle)
    await send(conn, sender, run, message, sendable, budget)
    await waits.add(conn, asked)


async def _waiting_for(conn: Connection, run: Run) -> set[str]:
    """The conversations that cannot go on before this one does."""
    askers = select(schema.waits.c.conversation_id).where(waits.IS_QUESTION, waits.PENDING)
    found, fresh = set[str](), {run.conversation_id}
    while fresh := set(await conn.scalars(askers.where(schema.waits.c.key.in_(fresh)))) - found:
        found |= fresh
    return found

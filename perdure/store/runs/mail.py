"""Messages between agents. Each is a run in the receiver's inbox, stored in the sender's own transaction."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from pydantic import Field
from sqlalchemy import delete, func, insert, select

from perdure.domain.agents import Agent
from perdure.domain.base import Record
from perdure.domain.errors import Invalid
from perdure.domain.ids import new_id
from perdure.domain.runs.messages import Message
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.reports import Asker, Report, ReportStatus
from perdure.domain.runs.requesters import Requester
from perdure.domain.runs.runs import Run, RunOptions
from perdure.settings import Settings
from perdure.store.db import schema
from perdure.store.db.database import Connection, columns, load
from perdure.store.db.paging import Condition, tagged
from perdure.store.db.schema import agents, conversations, questions
from perdure.store.runs import outbox, runs


class Recipient(Record):
    """An agent that a message can be sent to."""

    id: str
    name: str


class Question(Record):
    """One agent's wait for another. While it has no report, it is an edge in the graph of waits."""

    id: str = Field(default_factory=lambda: new_id("question"))
    tenant_id: str
    agent_id: str
    conversation_id: str
    run_id: str
    call_key: str
    recipient_id: str  # An agent, or a task's conversation.
    recipient_name: str
    deadline: datetime
    report: Report | None = None

    @property
    def task(self) -> ConversationRef | None:
        is_task = self.recipient_id.startswith("conv-")
        return ConversationRef(agent_id=self.agent_id, conversation_id=self.recipient_id) if is_task else None


@dataclass(frozen=True)
class Budget:
    """What one message from outside may set off."""

    hops: int
    messages: int
    inbox: int

    @classmethod
    def of(cls, settings: Settings) -> "Budget":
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


async def spend(conn: Connection, tenant_id: str, cause: Run | None, messages: int, budget: Budget) -> tuple[str, int]:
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
    budget: Budget,
) -> None:
    origin_id, hops = await spend(conn, sender.tenant_id, cause, len(to), budget)
    for recipient, question in to:
        run = Run(
            tenant_id=sender.tenant_id,
            agent_id=recipient.id,
            conversation_id=recipient.id,
            options=RunOptions(allowance=cause.options.allowance if cause else None, background=True),
            listeners=[Asker(question_id=question.id)] if question else [],
            origin_id=origin_id,
            hops=hops,
            requester=Requester(sender=sender.id),
        )
        letter = message.but(id=new_id("message"), awaited=question is not None)
        await runs.accept(conn, run, [letter], limit=budget.inbox)
    await outbox.wake(conn, sender.tenant_id, [ConversationRef.main(recipient.id) for recipient, _ in to])


async def ask(
    conn: Connection,
    sender: Agent,
    run: Run,
    message: Message,
    to: Sequence[Recipient],
    budget: Budget,
    deadline: datetime,
    call_key: str,
) -> None:
    """A question that would close a cycle of waits is not sent, and is stored with that as its answer."""
    await _take_turns(conn, sender.tenant_id)
    blocked = await _waiting_for(conn, run)
    cycle = "Not sent: that agent is waiting for you, so waiting for it would be a cycle. Answer with what you have."
    asked = [
        Question(
            **run.model_dump(include={"tenant_id", "agent_id", "conversation_id"}),
            run_id=run.id,
            call_key=call_key,
            recipient_id=recipient.id,
            recipient_name=recipient.name,
            deadline=deadline,
            report=Report(run_id=None, status=ReportStatus.FAILED, error=cycle) if recipient.id in blocked else None,
        )
        for recipient in to
    ]
    if not (sendable := [(recipient, each) for recipient, each in zip(to, asked, strict=True) if not each.report]):
        raise Invalid(cycle)
    await send(conn, sender, run, message, sendable, budget)
    await conn.execute(insert(questions), [dict(question) for question in asked])


async def _waiting_for(conn: Connection, run: Run) -> set[str]:
    """The conversations that cannot go on before this one does."""
    edges = select(questions.c.recipient_id, questions.c.conversation_id).filter_by(tenant_id=run.tenant_id)
    askers = defaultdict(list)
    for recipient_id, conversation_id in await conn.execute(edges.where(questions.c.report.is_(None))):
        askers[recipient_id].append(conversation_id)
    found, fresh = set[str](), {run.conversation_id}
    while fresh := {asker for each in fresh for asker in askers[each]} - found:
        found |= fresh
    return found


def _of_call(run_id: str, call_key: str | None) -> list[Condition]:
    conditions = [questions.c.run_id == run_id]
    if call_key:
        conditions.append(questions.c.call_key == call_key)
    return conditions


async def questions_of(conn: Connection, run_id: str, call_key: str | None = None) -> list[Question]:
    """Those of one call, or else all of the run's."""
    query = select(*columns(questions, Question)).where(*_of_call(run_id, call_key)).order_by(questions.c.ordinal)
    return [load(Question, row) for row in await conn.execute(query)]


async def remove_questions(conn: Connection, run_id: str, call_key: str | None) -> None:
    await conn.execute(delete(questions).where(*_of_call(run_id, call_key)))

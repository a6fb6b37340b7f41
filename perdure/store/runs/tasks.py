"""Delegated tasks. Each is a run in a side conversation of its own, for which the run that gave it waits."""

from datetime import timedelta

from sqlalchemy import func, select

from perdure.domain.agents import Agent
from perdure.domain.base import now
from perdure.domain.errors import Invalid
from perdure.domain.ids import derived_id, new_id
from perdure.domain.runs.conversations import Conversation, Side
from perdure.domain.runs.messages import Message
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.reports import Asker
from perdure.domain.runs.runs import Run, RunOptions, RunPlan
from perdure.domain.runs.submissions import Submission
from perdure.domain.runs.waits import Question, WaitKind, place_of
from perdure.settings import Settings
from perdure.store.db import schema
from perdure.store.db.database import Connection
from perdure.store.runs import conversations, inbox, mail, waits
from perdure.store.runs.mail import ExchangeLimits

MAX_STEPS = 30


def conversation_id(call_key: str) -> str:
    return derived_id("conv", call_key)


async def start(
    conn: Connection,
    agent: Agent,
    parent: Run,
    depth: int,
    call_key: str,
    plan: RunPlan,
    said: list[Message],
    settings: Settings,
) -> None:
    """Stores a task. The workflow of the run that gave it starts its own, or else a sweep does."""
    origin_id, hops = await mail.spend(conn, agent.tenant_id, parent, 1, ExchangeLimits.of(settings))
    of_turn = (schema.runs.c.origin_id == origin_id, schema.runs.c.options["is_task"].as_boolean())
    if (await conn.execute(select(func.count()).where(*of_turn))).scalar_one() >= settings.tasks_per_turn:
        raise Invalid(f"Not started: this turn has used its {settings.tasks_per_turn} tasks. Do the rest yourself.")
    own = Conversation(
        id=conversation_id(call_key),
        tenant_id=agent.tenant_id,
        agent_id=agent.id,
        title="Delegated task",
        hidden=True,
        model=parent.options.model or agent.model,
        context_window_limit=agent.context_window_limit,
        side=Side(parent_id=parent.conversation_id, depth=depth),
    )
    question = Question(
        id=new_id("question"),
        **place_of(parent),
        kind=WaitKind.TASK,
        call_key=call_key,
        key=own.id,
        recipient_name="a delegated task",
        due_at=now() + timedelta(seconds=settings.task_seconds),
    )
    task = Submission(
        **parent.model_dump(include={"tenant_id", "template", "template_version"}),
        to=ConversationRef.of(own),
        said=said,
        options=RunOptions(
            max_steps=min(MAX_STEPS, parent.steps_allowed),
            audience=parent.options.audience,
            instructions=parent.options.instructions,
            include_memory=parent.options.include_memory,
            background=True,
            is_task=True,
            cause_id=parent.options.cause_id or parent.id,
        ).caused_by(parent.options),
        plan=plan,
        listeners=[Asker(question_id=question.id)],
        origin_id=origin_id,
        hops=hops,
        requester=parent.requester,
    )
    await conversations.create(conn, own)
    await waits.add(conn, [question])
    await inbox.submit(conn, task, wake=False)

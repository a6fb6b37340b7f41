"""An agent's conversations, with their messages and its index of them."""

import asyncio
from collections.abc import Iterator, Sequence
from heapq import merge
from itertools import groupby, repeat
from operator import itemgetter
from types import MappingProxyType

from sqlalchemy import func, insert, select

from perdure.domain.agents import Agent
from perdure.domain.base import Json, now
from perdure.domain.errors import Invalid
from perdure.domain.ids import new_id
from perdure.domain.memory.bundles import AgentCopy, Bundle, ConversationCopy
from perdure.domain.models.prompts import Snapshot
from perdure.domain.runs.conversations import Conversation, Window
from perdure.domain.runs.messages import Message, Role
from perdure.domain.runs.runs import Run
from perdure.domain.runs.steps import Step
from perdure.memory import recall
from perdure.memory.context.rendering import all_measured
from perdure.memory.erasure.old_messages import erase_messages, erase_titles
from perdure.memory.owned.base import Moment, Owned, each_agent
from perdure.memory.owned.ids import NewIds
from perdure.memory.owned.spool import Spool, batches
from perdure.store.db import schema
from perdure.store.db.database import Connection, columns, load
from perdure.store.runs import closing, conversations
from perdure.store.runs.messages import WITH_FILES
from perdure.store.runs.run_lifecycle import result_message

_UNANSWERED = "This call had no result yet when the agent was copied."


class Conversations(Owned):
    """A copy leaves out those that the agent keeps for itself."""

    tables = (schema.reflections,)
    large_tables = (schema.messages, schema.conversations, schema.corpora)
    erasers = MappingProxyType({"messages": erase_messages, "titles": erase_titles})

    async def pack(self, conn: Connection, agent: Agent) -> Json:
        table = schema.conversations
        held = select(*columns(table, Conversation)).where(table.c.agent_id == agent.id, table.c.side.is_(None))
        rows = await conn.execute(held.order_by(table.c.ordinal))
        return {"conversations": [await _pack(conn, load(Conversation, row)) for row in rows]}

    async def unpack(self, conn: Connection, agent: Agent, copy: AgentCopy) -> None:
        await recall.create(conn, agent)
        for conversation in copy.conversations:
            await _unpack(conn, agent, conversation)
        await _unpack_messages(conn, agent, copy.conversations)

    def ids(self, bundle: Bundle) -> Iterator[tuple[str, str]]:
        for each in (each for copy in bundle.agents for each in copy.conversations):
            yield from (("message", message.id) for message in each.messages)

    def renumbered(self, bundle: Bundle, new: NewIds) -> Bundle:
        return each_agent(bundle, lambda copy: {"conversations": [_renumbered(c, new) for c in copy.conversations]})

    async def at_step(self, conn: Connection, fork: Bundle, moment: Moment) -> Bundle:
        """The step's conversation becomes the main one."""
        step, run, ends = moment.step, moment.run, await _ends(conn, moment.step, moment.run)
        then = await asyncio.to_thread(
            _conversations_at, fork.agents[0].conversations, step, run, moment.snapshot, ends
        )
        return each_agent(fork, lambda _: {"conversations": then})


async def _pack(conn: Connection, conversation: Conversation) -> ConversationCopy:
    every = WITH_FILES.where(
        schema.messages.c.conversation_id == conversation.id, schema.messages.c.role != Role.INSTRUCTIONS
    )
    stored = await Spool.of_rows(conn, Message, every.order_by(schema.messages.c.position))
    await asyncio.to_thread(_close_open_calls, stored)
    if stored and (notice := await closing.left_behind(conn, conversation.id, stored[-1].position)):
        stored.append(notice.but(position=max(stored[-1].position + 1, conversation.window.start)))
    read_until = await conn.scalar(select(schema.reflections.c.read_until).filter_by(conversation_id=conversation.id))
    return ConversationCopy(conversation=conversation, messages=stored, read_until=read_until)


def _close_open_calls(stored: Spool[Message]) -> None:
    """A run in progress stays behind, and providers refuse a call with no result."""
    answered = 0
    for message in reversed(stored):
        answered += message.role is Role.TOOL
        if message.calls:
            for index in range(answered, len(message.calls)):
                closing = result_message(message, index, text=_UNANSWERED, ok=False)
                stored.append(closing.but(position=stored[-1].position + 1))
            return


async def _unpack(conn: Connection, agent: Agent, copy: ConversationCopy) -> None:
    kept = copy.conversation.model_dump(
        include={
            "id",
            "title",
            "description",
            "hidden",
            "holder",
            "model",
            "context_window_limit",
            "window",
            "summary_id",
            "state",
            "archived_at",
            "created_at",
        }
    )
    conversation = Conversation(**kept, tenant_id=agent.tenant_id, agent_id=agent.id)
    await conversations.create(conn, conversation)
    last = copy.messages[-1].position if copy.messages else 0
    await conversations.change(conn, conversation, next_position=max(last + 1, conversation.window.start))
    if agent.sleeptime or copy.read_until:
        cursor: Json = {
            "conversation_id": conversation.id,
            "agent_id": agent.id,
            "read_until": copy.read_until or last + 1,
        }
        if conversation.id == recall.remembered_id(agent.id):
            cursor |= {"remembered": True, "due_at": now()}
        await conn.execute(insert(schema.reflections), cursor)


async def _unpack_messages(conn: Connection, agent: Agent, copies: Sequence[ConversationCopy]) -> None:
    """Stores an agent's messages.

    Interleaved by time, since the order of storing is the order in which all of an agent's are listed.
    """
    numbered = [zip(repeat(number), each.messages) for number, each in enumerate(copies)]
    stored = set[str]()
    for number, stretch in groupby(merge(*numbered, key=lambda each: each[1].created_at), key=itemgetter(0)):
        into = copies[number].conversation.model_copy(update={"agent_id": agent.id})
        for batch in batches(message for _, message in stretch):
            linked = []
            for message in batch:  # A retry's copy may follow its original in one batch.
                linked.append(message.but(run_id=None, copy_of=message.copy_of if message.copy_of in stored else None))
                stored.add(message.id)
            await conversations.put(conn, into, await all_measured(linked))


def _renumbered(copy: ConversationCopy, new: NewIds) -> ConversationCopy:
    old = copy.conversation
    messages = (
        m.but(
            id=new(m.id, "message"),
            step_id=new(m.step_id, "step"),
            copy_of=new(m.copy_of, "message"),
            cites=[*map(new, m.cites)],
        )
        for m in copy.messages
    )
    changes = {"id": new(old.id, "conv"), "summary_id": new(old.summary_id, "message")}
    return copy.but(conversation=old.model_copy(update=changes), messages=Spool(Message, messages))


async def _ends(conn: Connection, step: Step, run: Run) -> dict[str, int]:
    """Each conversation's last position at the time. By order of storing, since an import can date its messages."""
    table = schema.messages.c
    last = select(table.ordinal).filter_by(conversation_id=run.conversation_id, position=step.recipe.last_position)
    if not (ordinal := await conn.scalar(last)):
        raise Invalid("That step's messages have been erased, so there is nothing to fork.")
    earlier = select(table.conversation_id, func.max(table.position).label("end")).filter_by(agent_id=step.agent_id)
    rows = await conn.execute(earlier.where(table.ordinal <= ordinal).group_by(table.conversation_id))
    return {row.conversation_id: row.end for row in rows}


def _as_then(message: Message, step: Step) -> Message:
    return message.but(replaced_at=None) if message.replaced_at and message.replaced_at > step.created_at else message


def _conversations_at(
    copies: list[ConversationCopy], step: Step, run: Run, snapshot: Snapshot, ends: dict[str, int]
) -> list[ConversationCopy]:
    own = next(each for each in copies if each.conversation.id == run.conversation_id)
    state = run.plan.start_state if run.plan else None
    summary_id = (
        next((m.id for m in own.messages if m.id == snapshot.summary_id), None) if snapshot.summary_id else None
    )
    changes = {"id": step.agent_id, "window": snapshot.window, "summary_id": summary_id, "state": state}
    main = ConversationCopy(
        conversation=own.conversation.model_copy(update=changes | {"model": None, "context_window_limit": None}),
        messages=Spool(Message, (_as_then(m, step) for m in own.messages if m.position <= step.recipe.last_position)),
    )
    others = []
    for each in (each for each in copies if each is not own and each.conversation.id in ends):
        # Only for recall: they keep their messages, and nothing in view.
        said = Spool(
            Message,
            (m for m in each.messages if m.position <= ends[each.conversation.id] and m.role is not Role.SUMMARY),
        )
        shelf: dict[str, object] = {
            "window": Window(start=ends[each.conversation.id] + 1),
            "summary_id": None,
            "hidden": True,
        }
        shelf |= {"id": new_id("conv")} if each.conversation.id == step.agent_id else {}
        others.append(ConversationCopy(conversation=each.conversation.model_copy(update=shelf), messages=said))
    return [main, *others]

"""Pinned messages, which never leave their conversation's window."""

from sqlalchemy import select

from perdure.domain.agents import Agent
from perdure.domain.errors import Conflict, Invalid
from perdure.domain.runs.conversations import Conversation, Window
from perdure.domain.runs.messages import Message, Role
from perdure.store.db import schema
from perdure.store.db.database import Connection, load
from perdure.store.runs import conversations, messages

MAX_PINNED = 50
SHARE = 0.25  # Of the context window, for all of a conversation's together.
_NOT_SHOWN = (Role.INSTRUCTIONS, Role.SUMMARY, Role.APPROVAL, Role.NOTICE)


async def pin(conn: Connection, agent: Agent, message_id: str) -> None:
    """Pins a message, which brings it back if it has left. A call is pinned together with its results."""
    conversation, group = await _locked(conn, agent, message_id)
    if conversation.hidden and not conversation.last_reply_at:
        raise Invalid("That message is only in recall, in a conversation that has no turns.")
    if group[0].role in _NOT_SHOWN:
        raise Invalid("Only what a user, an application, an agent or a tool has said can be pinned.")
    if len(group) <= len(group[0].calls):
        raise Conflict("That message's calls have no results yet.")
    pinned = {message.position: message for message in (*await of_conversation(conn, conversation), *group)}
    size, limit = sum(m.tokens for m in pinned.values()), int(conversation.applied_to(agent).context_window * SHARE)
    if size > limit or len(pinned) > MAX_PINNED:
        raise Invalid(
            f"With this, {len(pinned)} messages of {size} tokens would be pinned. The limits are {MAX_PINNED}, "
            f"and {limit} tokens, a quarter of the window. Unpin another, or put it in a block."
        )
    await conversations.change(conn, conversation, window=conversation.window.but(pinned=tuple(sorted(pinned))))


async def unpin(conn: Connection, agent: Agent, message_id: str) -> None:
    conversation, group = await _locked(conn, agent, message_id)
    left = tuple(sorted(set(conversation.window.pinned) - {message.position for message in group}))
    await conversations.change(conn, conversation, window=conversation.window.but(pinned=left))


async def of_conversation(conn: Connection, conversation: Conversation) -> list[Message]:
    only_pins = Window(start=conversation.next_position, pinned=conversation.window.pinned)
    return await messages.in_window(conn, conversation.id, only_pins, 0)


async def _locked(conn: Connection, agent: Agent, message_id: str) -> tuple[Conversation, list[Message]]:
    """A message's conversation, and the message with the rest of its step if it is a call or a result."""
    table, message = schema.messages.c, await messages.get(conn, agent.id, message_id)
    conversation_id = (await conn.execute(select(table.conversation_id).filter_by(id=message.id))).scalar_one()
    conversation = await conversations.get(conn, conversation_id, lock=True)
    if not message.calls and message.role is not Role.TOOL:
        return conversation, [message]
    step = messages.MESSAGES.filter_by(conversation_id=conversation_id, step_id=message.step_id)
    rows = await conn.execute(step.where(table.role.in_([Role.ASSISTANT, Role.TOOL])).order_by(table.position))
    return conversation, [load(Message, row) for row in rows]

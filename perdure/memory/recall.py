"""Recall memory: every message, for ever."""

from collections.abc import Collection

from sqlalchemy import func, or_, select

from perdure.domain.messages import Message, Role
from perdure.memory.search import Query, rank
from perdure.store.database import Connection, load
from perdure.store.messages import MESSAGES
from perdure.store.schema import message_embeddings, messages

# Not tool results, unless asked for: a search would mostly find earlier searches.
CONVERSATION_ROLES = (Role.USER, Role.ASSISTANT, Role.SYSTEM, Role.AGENT)


async def search(
    conn: Connection, agent_id: str, query: Query, roles: Collection[Role], asking_run_id: str | None = None
) -> list[Message]:
    """Leaves out the asking run's own input, which would match best and tell the agent nothing."""
    scope = select(messages.c.id).select_from(messages.outerjoin(message_embeddings))
    scope = scope.where(messages.c.agent_id == agent_id, messages.c.role.in_(roles or CONVERSATION_ROLES))
    scope = scope.where(or_(func.length(messages.c.words) > 0, message_embeddings.c.message_id.is_not(None)))
    scope = scope.where(messages.c.copy_of.is_(None))
    if asking_run_id:
        scope = scope.where(or_(messages.c.run_id.is_distinct_from(asking_run_id), messages.c.role != Role.USER))
    ids = await rank(conn, scope, messages, message_embeddings.c.embedding, query)
    found = {row.id: load(Message, row) for row in await conn.execute(MESSAGES.where(messages.c.id.in_(ids)))}
    return [found[message_id] for message_id in ids if message_id in found]

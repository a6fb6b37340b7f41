from collections.abc import Sequence
from typing import Any

from sqlalchemy import Text, bindparam, func, literal_column, select, update
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.conversations import Conversation, Window
from perdure.domain.errors import NotFound
from perdure.domain.messages import Message
from perdure.domain.prompts import Snapshot
from perdure.domain.protocol import Thread
from perdure.store.database import Connection, columns, load
from perdure.store.schema import conversations, messages, snapshots

SEARCHED_CHARS = 100_000  # A tsvector holds at most 1 MB.

_GET = select(*columns(conversations, Conversation)).where(conversations.c.id == bindparam("id"))
_LOCK = _GET.with_for_update(key_share=True)
_UPDATE = update(conversations).where(conversations.c.id == bindparam("conversation"))
_STORED = (*Message.model_fields, "agent_id", "conversation_id")
_APPEND = insert(messages).values(words=func.to_tsvector(literal_column("'english'"), bindparam("said", type_=Text)))
# With the counter, so that the usual case of one message is one trip to the database.
_APPEND_LAST = _UPDATE.add_cte(
    _APPEND.values({name: bindparam(f"new_{name}", type_=messages.c[name].type) for name in _STORED}).cte()
)
_SNAPSHOT = select(snapshots.c.content).where(snapshots.c.id == bindparam("id"))


async def create(conn: Connection, conversation: Conversation) -> None:
    await conn.execute(insert(conversations), dict(conversation))


async def get(conn: Connection, conversation_id: str, *, lock: bool = False) -> Conversation:
    row = (await conn.execute(_LOCK if lock else _GET, {"id": conversation_id})).first()
    if row is None:
        raise NotFound(f"Conversation {conversation_id} was not found.")
    return load(Conversation, row)


async def change(conn: Connection, conversation: Conversation, **changes: Any) -> None:
    await conn.execute(_UPDATE, {"conversation": conversation.id, **changes})
    vars(conversation).update(changes)


async def append(conn: Connection, conversation: Conversation, new: Sequence[Message], **changes: Any) -> list[Message]:
    """Gives messages the next places in a locked conversation, and applies `changes` to it."""
    placed = [message.but(position=place) for place, message in enumerate(new, conversation.next_position)]
    owners = {"agent_id": conversation.agent_id, "conversation_id": conversation.id}
    *others, last = [{**vars(message), **owners, "said": _searchable(message)} for message in placed]
    if others:
        await conn.execute(_APPEND, others)
    changes["next_position"] = conversation.next_position + len(placed)
    renamed = {f"new_{name}": last[name] for name in _STORED}
    await conn.execute(_APPEND_LAST, {"conversation": conversation.id, "said": last["said"], **renamed, **changes})
    vars(conversation).update(changes)
    return placed


def _searchable(message: Message) -> str:
    return f"{message.name or ''} {message.spoken[:SEARCHED_CHARS]}" if message.spoken else ""


async def clear_window(conn: Connection, conversation: Conversation) -> None:
    """The messages stay in recall."""
    await change(conn, conversation, window=Window(start=conversation.next_position), summary_id=None, token_ratio=1.0)


async def threads(conn: Connection, after: str, limit: int) -> list[Thread]:
    query = select(conversations.c.agent_id, conversations.c.id).where(conversations.c.id > after)
    return [load(Thread, row) for row in await conn.execute(query.order_by(conversations.c.id).limit(limit))]


async def get_snapshot(conn: Connection, snapshot_id: str) -> Snapshot:
    return Snapshot.model_validate(await conn.scalar(_SNAPSHOT, {"id": snapshot_id}))


async def add_snapshot(conn: Connection, conversation: Conversation, snapshot: Snapshot) -> None:
    row = {"id": snapshot.id, "conversation_id": conversation.id, "content": snapshot}
    await conn.execute(insert(snapshots).on_conflict_do_nothing(), row)

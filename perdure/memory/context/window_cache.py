"""A worker's copy of the windows that it has lately read, so that a step reads only the messages that are new.

Stored messages and snapshots change only by an erasure or a regeneration, which change the conversation's window and
its snapshot's id.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from cachetools import TTLCache

from perdure.domain.models.prompts import Snapshot
from perdure.domain.runs.conversations import Conversation, Window
from perdure.domain.runs.messages import Image, Message, Role
from perdure.store.db.database import Connection
from perdure.store.runs import conversations, messages

BYTES = 48 * 2**20
SECONDS = 300
_MESSAGE_BYTES, _TOKEN_BYTES = 5_000, 12  # Rough, and on the high side.


@dataclass(frozen=True)
class Stored:
    """A conversation's snapshot and the messages in its window, as they were read."""

    window: Window
    end: int
    snapshot: Snapshot | None
    messages: list[Message]
    message_bytes: int
    rendered: dict[str, Message] = field(default_factory=dict)  # As that snapshot shows each, by id.

    @property
    def size(self) -> int:
        return self.message_bytes + _MESSAGE_BYTES + (self.snapshot.fixed_tokens * _TOKEN_BYTES if self.snapshot else 0)


async def read(conn: Connection, conversation: Conversation, known: Stored | None = None, but_last: int = 0) -> Stored:
    """Leaves out the last `but_last` messages."""
    window, end = conversation.window, conversation.next_position - but_last
    if not known or known.window != window or known.end > end:
        known, unread = Stored(window, 0, None, [], 0), window
    else:
        unread = Window(start=known.end)
    snapshot, rendered = known.snapshot, known.rendered
    if conversation.snapshot_id != (snapshot and snapshot.id):
        rendered = {}
        snapshot = (
            await conversations.get_snapshot(conn, conversation.snapshot_id) if conversation.snapshot_id else None
        )
    new = await messages.in_window(conn, conversation.id, unread, end - 1, ahead=but_last > 0)
    return Stored(window, end, snapshot, [*known.messages, *new], known.message_bytes + sum(map(_size, new)), rendered)


def _size(message: Message) -> int:
    images = sum(len(part.url) for part in message.parts if isinstance(part, Image))
    files = sum(map(len, message.file_data or ()))
    return _MESSAGE_BYTES + (message.tokens + message.reasoning_tokens) * _TOKEN_BYTES + images + files


class RecentWindows:
    """Keeps the windows that were lately read, so that a step reads only what is new."""

    def __init__(self) -> None:
        self._known: TTLCache[tuple[str, datetime], Stored] = TTLCache(BYTES, SECONDS, getsizeof=lambda each: each.size)

    async def read(self, conn: Connection, conversation: Conversation, appended: Sequence[Message]) -> Stored:
        """Reads a locked conversation's window. What this transaction has `appended` may roll back, and is not kept."""
        key = conversation.id, conversation.updated_at  # An id can come back, by a delete and an import.
        stored = await read(conn, conversation, self._known.pop(key, None), but_last=len(appended))
        if stored.size <= BYTES:
            self._known[key] = stored
        shown = [message for message in appended if message.role is not Role.APPROVAL]
        return replace(stored, messages=[*stored.messages, *shown])

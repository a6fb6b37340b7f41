"""Compiles an agent's context. Between rebuilds, each prompt extends the one before it."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property

from perdure.domain.base import now
from perdure.domain.errors import Invalid
from perdure.domain.models.models import Compaction, CompactionMode
from perdure.domain.models.prompts import Snapshot
from perdure.domain.runs.conversations import Conversation, Window
from perdure.domain.runs.messages import Message
from perdure.domain.tools.tools import CONVERSATION_SEARCH
from perdure.memory.context import closed_requests, eviction, memory_versions, rendering, snapshots, window_cache
from perdure.memory.context.snapshots import LEAST_ROOM, Setup
from perdure.memory.context.window_cache import Stored
from perdure.store.db.database import Connection
from perdure.store.runs import conversations

_LEAST_OUTPUT = 200
_SLACK_TOKENS = 16  # Counts in a snapshot gain digits when it is rebuilt.


class TooLarge(Invalid):
    """What cannot be evicted leaves no room for a conversation."""


@dataclass(frozen=True)
class Context:
    """What the model would be sent now: a snapshot, and the messages in view."""

    snapshot: Snapshot
    messages: list[Message]
    token_ratio: float
    stored: bool  # Whether the snapshot is the conversation's current one.
    changed_blocks: list[str]  # The stamps that others have changed since the model last saw them.
    rendered: dict[str, Message]  # Filled by rendering, and kept while the snapshot is.

    @cached_property
    def message_tokens(self) -> int:
        reasoning = sum(m.reasoning_tokens for m in self.messages if m.position >= self.snapshot.built_at)
        return rendering.shown_tokens(self.messages, self.snapshot.window, self.snapshot.clip_tokens) + reasoning

    @property
    def tokens(self) -> int:
        """The prompt's size by our own count."""
        return self.snapshot.fixed_tokens + self.snapshot.summary.tokens + self.message_tokens

    @property
    def output_tokens(self) -> int:
        room_left = self.snapshot.context_window - int(self.tokens * self.token_ratio)
        return min(snapshots.wanted_output(self.snapshot.model), max(room_left, _LEAST_OUTPUT))

    @property
    def _reported_room(self) -> int:
        """The snapshot's room, if the provider counts as it did last time."""
        fixed = self.snapshot.fixed_tokens
        return int((fixed + self.snapshot.room) / self.token_ratio) - fixed

    @property
    def _assured_room(self) -> int:
        # One odd usage report may cost past turns their place, but must not squeeze out the live one.
        return max(self._reported_room, self.snapshot.room // 2, min(self.snapshot.room, LEAST_ROOM))

    def fullness(self, settings: Compaction) -> float:
        """The share of the room that only an eviction could free."""
        snapshot, held = self.snapshot, self.message_tokens
        if self._shrinks(settings) and self.messages and held > self._reported_room // 2:
            least = snapshot.window.but(shrunk_through=self.messages[-1].position)
            held = rendering.shown_tokens(self.messages, least, snapshot.clip_tokens)
        return (snapshot.summary.tokens + held) / max(self._reported_room, 1)

    @property
    def can_overfill(self) -> bool:
        """Whether the prompt leaves at least half of the room that is kept for the reply."""
        snapshot = self.snapshot
        return self.tokens * self.token_ratio <= (snapshot.fixed_tokens + snapshot.room + snapshot.context_window) / 2

    def is_full(self, *, just_compacted: bool) -> bool:
        room = self._assured_room if just_compacted else self._reported_room
        return self.snapshot.summary.tokens + self.message_tokens > room

    def check_room(self) -> None:
        snapshot = self.snapshot
        if snapshot.room < LEAST_ROOM:
            raise TooLarge(
                f"The memory blocks ({snapshot.core_memory.tokens} tokens), instructions "
                f"({snapshot.instructions.tokens}) and tools ({snapshot.tool_tokens}) leave no room for a "
                f"conversation in a context window of {snapshot.context_window} tokens. "
                "Shorten or detach a block, or raise context_window_limit."
            )

    def relieved(self, settings: Compaction, live_runs: Collection[str]) -> Window:
        """The window to go down to when this one is full. What is cheapest to get back goes first."""
        snapshot = self.snapshot
        if not self._shrinks(settings):
            return self.compacted(settings, live_runs)
        room = self._reported_room - snapshot.summary.tokens - _SLACK_TOKENS
        window, is_enough = eviction.shrunk(self.messages, snapshot.window, snapshot.clip_tokens, room, live_runs)
        if is_enough and window != snapshot.window:
            return window
        return replace(self, snapshot=snapshot.but(window=window)).compacted(settings, live_runs)

    def _shrinks(self, settings: Compaction) -> bool:
        """A pointer is of no use without the tool that follows it."""
        return settings.shrink_results and any(tool.name == CONVERSATION_SEARCH for tool in self.snapshot.tools)

    def compacted(self, settings: Compaction, live_runs: Collection[str], *, halve: bool = False) -> Window:
        """The window to compact down to. `halve` is for when the provider has found the prompt too long."""
        snapshot = self.snapshot
        summary = snapshot.summary_room if settings.summarize else snapshot.summary.tokens
        held = rendering.shown_tokens(self.messages, snapshot.window, snapshot.clip_tokens)
        room = min(self._assured_room - summary - _SLACK_TOKENS, held // 2 if halve else held)
        share = 1 if settings.mode is CompactionMode.ALL else settings.share
        low_water = int(min(room, self._reported_room - summary) * (1 - share))
        return eviction.plan(self.messages, snapshot.window, snapshot.clip_tokens, room, low_water, live_runs)


async def assemble(
    conn: Connection,
    setup: Setup,
    conversation: Conversation,
    *,
    cache_lifetime: timedelta | None,
    rebuild: bool = False,
    stored: Stored | None = None,
) -> Context:
    """Compiles the context, and writes nothing.

    `cache_lifetime` is given at the start of a run, when rebuilding the snapshot costs the least.
    """
    stamped = await memory_versions.of_agent(conn, setup.agent)
    basis = setup.basis(conversation, stamped)
    changed = [stamp.id for stamp in stamped if conversation.seen_blocks.get(stamp.id) != stamp.version]
    stored = stored or await window_cache.read(conn, conversation)
    current = stored.snapshot
    stale = cache_lifetime is not None and (
        bool(changed)
        or conversation.outdated
        or _is_cold(conversation, cache_lifetime)
        or bool(current and current.expires_at and current.expires_at <= now())
    )
    snapshot = current
    left_out = closed_requests.of_others(stored.messages, setup.caller, setup.run_ids)
    if snapshot is None or snapshot.basis != basis or snapshot.left_out != left_out or stale or rebuild:
        snapshot, changed = (await snapshots.build(conn, setup, conversation, basis)).but(left_out=left_out), []
        if current and not rebuild and snapshot.but(id=current.id, built_at=current.built_at) == current:
            snapshot = current
    same_model = current is not None and current.model.handle == snapshot.model.handle
    ratio, rendered = conversation.token_ratio if same_model else 1.0, stored.rendered if snapshot is current else {}
    shown = closed_requests.without(stored.messages, left_out)
    return Context(snapshot, shown, ratio, snapshot is current, changed, rendered)


def _is_cold(conversation: Conversation, cache_lifetime: timedelta) -> bool:
    return conversation.last_reply_at is None or now() - conversation.last_reply_at > cache_lifetime


async def adopt(conn: Connection, conversation: Conversation, context: Context) -> Context:
    """Makes a newly built snapshot the locked conversation's current one."""
    if not context.stored:
        await conversations.add_snapshot(conn, conversation, context.snapshot)
        seen, ratio = context.snapshot.block_versions, context.token_ratio
        await conversations.change(
            conn, conversation, snapshot_id=context.snapshot.id, seen_blocks=seen, outdated=False, token_ratio=ratio
        )
    return replace(context, stored=True)

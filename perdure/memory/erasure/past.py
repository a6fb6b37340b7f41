"""Erases what an agent has from before a time, in batches: for its retention, or on request."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import delete, or_, select, tuple_, update

from perdure.domain.agents import Agent, Retention
from perdure.domain.base import now
from perdure.domain.memory.passages import ArchiveKind, Passage
from perdure.domain.runs.messages import Message, Role
from perdure.domain.runs.schedules import Schedule
from perdure.memory import archival, archives, blocks, facts
from perdure.memory.erasure import late_turns, redaction
from perdure.memory.erasure.cascade import IS_ERASED, Erasure
from perdure.memory.erasure.erase import remove_passages
from perdure.memory.index import corpora
from perdure.store.db import schema
from perdure.store.db.database import Connection, load
from perdure.store.db.paging import Condition, delete_rows
from perdure.store.db.schema import UNFINISHED, block_revisions, runs, snapshots
from perdure.store.runs import conversations, waits
from perdure.store.runs.messages import MESSAGES
from perdure.store.runs.schedules import IS_SCHEDULE, IS_WAKE_UP

BATCH = 200
_MESSAGES, _WAITS = schema.messages.c, schema.waits.c

Counts = dict[str, int]


@dataclass(frozen=True)
class Cutoffs:
    """The moment before which each kind of record goes. None: it stays."""

    messages: datetime | None
    block_revisions: datetime | None
    runs: datetime | None
    learned: datetime | None = None
    is_retention: bool = False

    @classmethod
    def of(cls, retention: Retention) -> "Cutoffs":
        moments = {name: days and now() - timedelta(days=days) for name, days in retention}
        return cls(**moments, is_retention=True)

    @classmethod
    def at(cls, cut: datetime, keep_learned: bool) -> "Cutoffs":
        return cls(cut, cut, cut, None if keep_learned else cut)

    @property
    def summary_from(self) -> datetime | None:
        """Under a retention, a new summary covers its younger half, or it would have to be written again every day."""
        return self.messages + (now() - self.messages) / 2 if self.is_retention and self.messages else None


async def has_any(conn: Connection, agent: Agent, cutoffs: Cutoffs) -> bool:
    """Whether a retention has anything to erase. It takes no lock."""
    ids = agent.with_helper
    found: list[Condition] = []
    if cutoffs.messages:
        found.append(select(_MESSAGES.id).where(*_old_messages(ids, cutoffs.messages)).exists())
    if cutoffs.block_revisions:
        found.append(select(block_revisions.c.version).where(*_old_revisions(ids, cutoffs)).exists())
    if cutoffs.runs:
        # Each agent's first, which an index gives without reading the rest.
        first = select(runs.c.created_at).order_by(runs.c.ordinal).limit(1)
        found += [first.filter_by(agent_id=each).scalar_subquery() < cutoffs.runs for each in ids]
    return any((await conn.execute(select(*found))).one())


async def held_conversations(conn: Connection, agent: Agent, before: datetime) -> set[str]:
    """Those with a turn from before that time which has not ended: it runs, is queued, or waits for an approval."""
    own = select(schema.conversations.c.id).where(schema.conversations.c.agent_id.in_(agent.with_helper))
    unfinished = select(runs.c.turn_id).where(runs.c.conversation_id.in_(own), UNFINISHED)
    asking = select(_WAITS.run_id).where(_WAITS.conversation_id.in_(own), waits.IS_APPROVAL, waits.PENDING)
    open_turns = unfinished.union(select(runs.c.turn_id).where(runs.c.id.in_(asking)))
    old = select(runs.c.conversation_id).where(runs.c.created_at < before).distinct()
    return set(await conn.scalars(old.where(runs.c.id.in_(open_turns))))


async def schedules_kept(conn: Connection, agent: Agent, before: datetime, keep_learned: bool) -> list[str]:
    """The schedules from before a time that erasing leaves. The agent's own wake-up notes count as learned."""
    old = select(_WAITS.id).where(IS_SCHEDULE, _WAITS.agent_id == agent.id, _WAITS.created_at < before)
    return list(await conn.scalars(old if keep_learned else old.where(~IS_WAKE_UP)))


async def erase_batch(conn: Connection, agent: Agent, cutoffs: Cutoffs, *, is_first: bool) -> Counts | None:
    """Erases a little, and says how much. None if all that can go has gone."""
    erasure = await Erasure.begin(conn, [agent.id])
    latest = max(filter(None, [cutoffs.messages, cutoffs.runs]), default=None)
    held = await held_conversations(conn, agent, latest) if latest else set()
    if latest and not cutoffs.is_retention:
        if held:
            return {}
        if is_first:
            await late_turns.date_back(erasure, agent, latest, with_learned=cutoffs.learned is not None)
    batch = _Batch(conn, agent, cutoffs, erasure, [each for each in erasure.locked if each not in held])
    # Summaries come after all that can taint one, so that each is written again only once.
    for stage in (
        batch.messages,
        batch.passages,
        batch.facts,
        batch.summaries,
        batch.runs,
        batch.prompts,
        batch.revisions,
        batch.wake_ups,
        batch.titles,
    ):
        if (counts := await stage()) is not None:
            return counts
    return None


def _old_messages(agent_ids: list[str], before: datetime) -> list[Condition]:
    return [_MESSAGES.agent_id.in_(agent_ids), _MESSAGES.created_at < before, _MESSAGES.role != Role.INSTRUCTIONS]


def _old_revisions(agent_ids: list[str], cutoffs: Cutoffs) -> list[Condition]:
    """Never a block's latest. A retention counts from when each was replaced, so that an edit can still be undone."""
    later = block_revisions.alias()
    replaced = select(later).where(
        later.c.block_id == block_revisions.c.block_id, later.c.version == block_revisions.c.version + 1
    )
    if cutoffs.is_retention:
        replaced = replaced.where(later.c.created_at < cutoffs.block_revisions)
    own = block_revisions.c.block_id.in_(blocks.unshared_ids(agent_ids))
    return [own, block_revisions.c.created_at < cutoffs.block_revisions, replaced.exists()]


@dataclass(frozen=True)
class _Batch:
    """Each stage returns None if it has nothing left to do."""

    conn: Connection
    agent: Agent
    cutoffs: Cutoffs
    erasure: Erasure
    free: list[str]  # The conversations that are not held.

    async def messages(self) -> Counts | None:
        if not (before := self.cutoffs.messages):
            return None
        conn, erasure, ids = self.conn, self.erasure, self.agent.with_helper
        current = {each.summary_id for each in erasure.locked.values() if each.summary_id}
        here = _MESSAGES.conversation_id.in_(self.free)
        old = select(_MESSAGES.id).where(*_old_messages(ids, before), here, ~(_MESSAGES.id.in_(current) & IS_ERASED))
        chosen = [
            each
            for one in ids
            for each in await conn.scalars(old.filter_by(agent_id=one).order_by(_MESSAGES.created_at).limit(BATCH))
        ]
        if not chosen:
            await conn.execute(
                delete(schema.refusals).where(
                    schema.refusals.c.agent_id.in_(ids), schema.refusals.c.created_at < before
                )
            )
            return None
        found = await erasure.find(here, or_(_MESSAGES.id.in_(chosen), _MESSAGES.copy_of.in_(chosen)))
        found += [each for where, message in found if message.calls for each in await self._results(where, message)]
        gone = {message.id: (where, message) for where, message in found if message.id not in current}
        for where, message in gone.values():
            erasure.rewritten[where][message.id] = redaction.erased(message)
        for where, summary in ((where, message) for where, message in found if message.id in current):
            await erasure.rewrite(where, redaction.erased(summary))  # It stays until `summaries` has replaced it.
        await waits.remove(conn, _WAITS.agent_id.in_(ids), waits.in_messages([*gone]))
        run_ids = {message.run_id for _, message in gone.values() if message.run_id}
        await conn.execute(delete(schema.previews).where(schema.previews.c.run_id.in_(run_ids)))
        await delete_rows(conn, schema.messages, _MESSAGES.id.in_([*gone]))
        await self._spread([*gone])
        for name in {message.name for _, message in gone.values() if message.name}:
            await corpora.forget_speaker(conn, self.agent.id, name)
        return {"messages": len(gone)}

    async def _results(self, conversation_id: str, reply: Message) -> list[tuple[str, Message]]:
        """A reply's results go with it, even if they came later: providers refuse a result with no call."""
        following = MESSAGES.where(_MESSAGES.conversation_id == conversation_id, _MESSAGES.position > reply.position)
        rows = await self.conn.execute(
            following.where(_MESSAGES.role == Role.TOOL).order_by(_MESSAGES.position).limit(len(reply.calls))
        )
        return [(conversation_id, each) for row in rows if (each := load(Message, row)).step_id == reply.step_id]

    async def _spread(self, ids: list[str]) -> None:
        """Scrubs the copies, and drops the prompts that held any. Our own summaries are left for `summaries`."""
        erasure = self.erasure
        await erasure.spread(ids, errors_until=self.cutoffs.messages if self.cutoffs.is_retention else None)
        for conversation in (erasure.locked[each] for each in [*erasure.rewritten]):
            if conversation.agent_id not in self.agent.with_helper:
                await erasure.rebuild(conversation)
            elif await erasure.scrub_prompts(conversation):
                await erasure.drop_prompt(conversation)

    async def passages(self) -> Counts | None:
        if not self.cutoffs.learned:
            return None
        own = archives.unshared_ids(self.agent.with_helper).where(schema.archives.c.kind == ArchiveKind.ARCHIVE)
        old = archival.PASSAGES.where(
            schema.passages.c.archive_id.in_(own), schema.passages.c.created_at < self.cutoffs.learned
        )
        if not (found := [load(Passage, row) for row in await self.conn.execute(old.limit(BATCH))]):
            return None
        await remove_passages(self.erasure, found)
        await self._spread([passage.id for passage in found])
        return {"passages": len(found)}

    async def facts(self) -> Counts | None:
        if not (
            self.cutoffs.learned
            and (ids := await facts.remove_before(self.conn, self.agent.id, self.cutoffs.learned, BATCH))
        ):
            return None
        await self.erasure.scrub_snapshots(self.erasure.locked, "fact_ids", ids)
        await self._spread(ids)
        return {"facts": len(ids)}

    async def summaries(self) -> Counts | None:
        current = [each.summary_id for each in self.erasure.locked.values() if each.summary_id]
        if not (erased := await self.erasure.find(_MESSAGES.id.in_(current), IS_ERASED)):
            return None
        for where, summary in erased:
            await self.erasure.drop_prompt(conversation := self.erasure.locked[where])
            await self.erasure.summarize_again(conversation, summary.span, self.cutoffs.summary_from)
        return {"summaries": len(erased)}

    async def runs(self) -> Counts | None:
        if not self.cutoffs.runs:
            return None
        old = select(runs.c.id).where(
            runs.c.agent_id.in_(self.agent.with_helper), runs.c.created_at < self.cutoffs.runs
        )
        if not (ids := list(await self.conn.scalars(old.where(runs.c.conversation_id.in_(self.free)).limit(BATCH)))):
            return None
        fired = _WAITS.payload["last_run_id"].as_string().in_(ids)
        for schedule in await waits.find(self.conn, Schedule, IS_SCHEDULE, fired, agent_id=self.agent.id):
            await waits.save(self.conn, schedule.but(last_run_id=None))
        return {"runs": await delete_rows(self.conn, runs, runs.c.id.in_(ids))}

    async def prompts(self) -> Counts | None:
        """Snapshots that no step is left to use."""
        if not self.cutoffs.runs:
            return None
        used = select(schema.steps.c.id).where(schema.steps.c.snapshot_id == snapshots.c.id).exists()
        old = select(snapshots.c.id).where(
            snapshots.c.conversation_id.in_(self.free), snapshots.c.created_at < self.cutoffs.runs, ~used
        )
        if not (ids := list(await self.conn.scalars(old.limit(BATCH)))):
            return None
        for conversation in (each for each in self.erasure.locked.values() if each.snapshot_id in ids):
            await conversations.change(self.conn, conversation, snapshot_id=None)
        await self.conn.execute(delete(snapshots).where(snapshots.c.id.in_(ids)))
        return {"prompts": len(ids)}

    async def revisions(self) -> Counts | None:
        if not self.cutoffs.block_revisions:
            return None
        key = (block_revisions.c.block_id, block_revisions.c.version)
        old = select(*key).where(*_old_revisions(self.agent.with_helper, self.cutoffs)).order_by(*key).limit(BATCH)
        if not (found := [(block_id, version) for block_id, version in await self.conn.execute(old)]):
            return None
        await self.conn.execute(delete(block_revisions).where(tuple_(*key).in_(found)))
        if not self.cutoffs.is_retention:  # There, the prompts that show them have days of their own.
            await self.erasure.scrub_blocks(dict(found))
            await self._spread([])
        return {"block_revisions": len(found)}

    async def wake_ups(self) -> Counts | None:
        """The notes that the agent has left for itself."""
        if not self.cutoffs.learned:
            return None
        old = (_WAITS.agent_id == self.agent.id, _WAITS.created_at < self.cutoffs.learned)
        count = await delete_rows(self.conn, schema.waits, IS_WAKE_UP, *old)
        return {"wake_ups": count} if count else None

    async def titles(self) -> Counts | None:
        """Of the conversations that have nothing left. A chat app makes a title from the first message."""
        if self.cutoffs.is_retention:
            return None
        table = schema.conversations.c
        left = select(_MESSAGES.id).where(
            _MESSAGES.conversation_id == table.id, _MESSAGES.role != Role.INSTRUCTIONS, ~IS_ERASED
        )
        emptied = update(schema.conversations).where(
            table.agent_id == self.agent.id,
            table.side.is_(None),
            table.updated_at < self.cutoffs.messages,
            table.next_position > 1,
            table.title.is_not(None) | table.description.is_not(None),
            ~left.exists(),
        )
        count = (await self.conn.execute(emptied.values(title=None, description=None))).rowcount
        return {"titles": count} if count else None

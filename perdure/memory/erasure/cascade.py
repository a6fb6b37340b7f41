"""One erasure's search for the copies that Perdure made: in forks, results, approvals, summaries and snapshots."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from sqlalchemy import TextClause, delete, func, literal_column, or_, select, text, update
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.base import Record
from perdure.domain.errors import Conflict
from perdure.domain.ids import DELETED_TENANT
from perdure.domain.models.prompts import Snapshot
from perdure.domain.runs.approvals import Approval
from perdure.domain.runs.conversations import Conversation
from perdure.domain.runs.messages import ERASED, OUTCOME_NOTICE, Decision, Message, Role, Span, ToolResult
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.runs import RunKind, RunOptions
from perdure.domain.runs.submissions import Submission
from perdure.domain.runs.waits import StartedCall, WaitKind
from perdure.domain.tools.tools import Trait, names_with
from perdure.memory.context.rendering import measured
from perdure.memory.erasure import redaction, request_texts, run_records
from perdure.store.agents import tools
from perdure.store.db import schema
from perdure.store.db.database import Connection, load
from perdure.store.db.paging import Condition
from perdure.store.runs import conversations, inbox, inner_calls, run_lifecycle, runs, waits
from perdure.store.runs.messages import MESSAGES
from perdure.store.runs.turns import in_turns_of

RESUMMARIZED = 2_000  # The most messages that are read again for a new summary.
_MESSAGES = schema.messages.c
IS_ERASED = func.coalesce(_MESSAGES.parts[0]["text"].as_string(), "") == ERASED
_IS_SUMMARY = _MESSAGES.role == literal_column("'summary'")  # As a literal, for the partial index.
_OUT_OF_REACH = [
    "Whatever repeats it in other words or places: replies, reasoning, blocks, passages, and messages to other agents.",
    "Other agents that were copied from this one: by a fork at a step, or by an export.",
    "What was sent to model providers, tools and webhooks.",
    "Temporal's history, if it came in a signal or left in a reply, until the namespace's retention ends.",
    "Backups, and Postgres's own files until it has vacuumed and recycled them.",
]


class Erased(Record):
    """What an erasure did, and what it could not reach."""

    id: str
    messages_scrubbed: int
    prompts_scrubbed: int
    summaries_to_regenerate: int
    facts_learned_from_it: list[str] = []  # noqa: RUF012
    blocks_edited_in_its_run: list[str] = []  # noqa: RUF012
    skills_written_in_its_run: list[str] = []  # noqa: RUF012
    forks_that_may_hold_it: list[str] = []  # noqa: RUF012
    not_reached: list[str] = _OUT_OF_REACH


@dataclass
class Erasure:
    """One erasure in progress, within its transaction."""

    conn: Connection
    locked: dict[str, Conversation]
    rewritten: defaultdict[str, dict[str, Message]] = field(default_factory=lambda: defaultdict(dict))
    snapshot_ids: set[str] = field(default_factory=set)

    @classmethod
    async def begin(cls, conn: Connection, agent_ids: Sequence[str]) -> "Erasure":
        """Locks every conversation that could quote it next, those of sleep-time agents too."""
        helpers = list(await conn.scalars(select(schema.agents.c.id).where(schema.agents.c.serves_id.in_(agent_ids))))
        locked = {
            each.id: each
            for agent_id in [*sorted(agent_ids), *helpers]
            for each in await conversations.of_agent(conn, agent_id)
        }
        # A pass that has not begun holds its transcript outside any message. It is repeated.
        for helper_id in (*helpers, *(each.id for each in locked.values() if each.side and not each.side.parent_id)):
            waiting = select(schema.runs.c.id).filter_by(conversation_id=helper_id, status="created")
            if run_ids := list(await conn.scalars(waiting.where(runs.IS_PASS))):
                await run_lifecycle.cancel(conn, helper_id, run_ids)
        return cls(conn, locked)

    async def find(self, *conditions: Condition) -> list[tuple[str, Message]]:
        rows = await self.conn.execute(
            MESSAGES.add_columns(_MESSAGES.conversation_id).where(*conditions).order_by(_MESSAGES.position)
        )
        return [(row.conversation_id, load(Message, row)) for row in rows]

    async def rewrite(self, conversation_id: str, message: Message) -> None:
        conn, message = self.conn, measured(message)
        if conversation_id not in self.locked:  # Its agent had the archive once.
            self.locked[conversation_id] = await conversations.get(conn, conversation_id, lock=True)
        self.rewritten[conversation_id][message.id] = message
        stored = message.model_dump(include={"parts", "tokens", "reasoning_tokens", "name", "sender_id"})
        await conn.execute(update(schema.messages).filter_by(id=message.id).values(**stored, file_data=None))
        if message.run_id:
            await conn.execute(delete(schema.previews).filter_by(run_id=message.run_id))
        if message.calls or message.request:
            for asked in await waits.find(
                conn, Approval, waits.in_messages([message.id]), conversation_id=conversation_id
            ):
                await waits.save(conn, asked.but(arguments="{}"))
            owner = self.locked[conversation_id].agent_id
            await conn.execute(delete(schema.refusals).filter_by(agent_id=owner, step_id=message.step_id))

    async def scrub_decisions(self, message: Message) -> list[str]:
        """A client's result, a reason or edited arguments are in an approval too. Returns what repeats them."""
        if not message.run_id:
            return []
        run_ids, went_on, call_ids = set(), set(), set()
        in_its_turn = schema.waits.c.run_id.in_(select(schema.runs.c.id).where(in_turns_of([message.run_id])))
        for asked in await waits.find(self.conn, Approval, waits.IS_APPROVAL, in_its_turn):
            if not (asked.result and _tells_of(message, asked)):
                continue
            is_edited = asked.result.arguments is not None
            if is_edited and await run_lifecycle.is_unfinished(self.conn, asked.next_run_id or ""):
                raise Conflict("A call there is about to run with an approver's arguments. Let its run finish first.")
            await waits.save(self.conn, asked.but(result=redaction.blank_decision(asked.result)))
            run_ids |= {asked.run_id, asked.next_run_id}
            went_on.add(asked.next_run_id)
            call_ids.add(asked.key)
        near = [m for _, m in await self.find(_MESSAGES.run_id.in_(run_ids))]
        answers = [m.id for m in near if m.role is Role.APPROVAL]
        for conversation_id, each in await self.find(or_(_MESSAGES.id.in_(answers), _MESSAGES.copy_of.in_(answers))):
            await self.rewrite(conversation_id, redaction.without_decisions(each, call_ids))
        verdicts = [m.id for m in near if _is_verdict(m) and m.run_id in went_on]
        return verdicts + [
            m.id for m in near if any(isinstance(p, ToolResult) and p.call_id in call_ids for p in m.parts)
        ]

    async def finish(self, item_id: str, ids: Sequence[str]) -> Erased:
        await self.spread(ids)
        regenerating = [await self.rebuild(self.locked[each]) for each in self.rewritten]
        return Erased(
            id=item_id,
            messages_scrubbed=len(self._rewritten_ids()),
            prompts_scrubbed=len(self.snapshot_ids),
            summaries_to_regenerate=sum(regenerating),
        )

    async def spread(self, ids: Sequence[str], errors_until: datetime | None = None) -> None:
        """Scrubs whatever quotes or covers those items and the rewritten messages, and whatever quotes that."""
        await self.conn.execute(
            delete(schema.entries).where(schema.entries.c.message_id.in_([*ids, *self._rewritten_ids()]))
        )
        gone = set[str]()
        while fresh := {*ids, *self._rewritten_ids()} - gone:
            gone |= fresh
            await self._scrub_quotes(fresh)
            await self._scrub_summaries()
        # What only lost a line or some arguments may still be quoted.
        wholly = {*ids, *(m.id for of_one in self.rewritten.values() for m in of_one.values() if m.is_erased)}
        if wholly:
            await self.conn.execute(insert(schema.erasures).on_conflict_do_nothing(), [{"id": each} for each in wholly])
        for conversation_id, changed in self.rewritten.items():
            await run_records.scrub(self.conn, self.locked[conversation_id], changed.values(), errors_until)
            if changed:
                self.snapshot_ids.update(await request_texts.scrub(self.conn, conversation_id, changed.values()))

    def _rewritten_ids(self) -> list[str]:
        return [message_id for of_one in self.rewritten.values() for message_id in of_one]

    async def _scrub_quotes(self, ids: set[str]) -> None:
        scripts = await inner_calls.citing(self.conn, ids)
        for conversation_id, message in await self.find(text("cites <> '{}'"), _MESSAGES.cites.overlap(list(ids))):  # type: ignore[arg-type]
            await self.rewrite(conversation_id, redaction.without(message, ids))
            if redaction.is_of_script(message):
                scripts.append((message.step_id or "", message.call_index or 0))
            elif message.role is Role.TOOL and message.cites[0] in ids:
                here = (_MESSAGES.conversation_id == conversation_id, _MESSAGES.step_id == message.step_id)
                for _, reply in await self.find(
                    *here, _MESSAGES.role == Role.ASSISTANT, _MESSAGES.position < message.position
                ):
                    tenant_id, name = self.locked[conversation_id].tenant_id, reply.calls[message.call_index or 0].name
                    if names_with(Trait.QUOTES_MEMORY, await tools.existing(self.conn, tenant_id, [name])):
                        await self.rewrite(conversation_id, redaction.without_arguments(reply, message.call_index or 0))
        for step_id, index in dict.fromkeys(scripts):
            await self._scrub_script(step_id, index)
        await self._scrub_kept_results(ids)

    async def _scrub_script(self, step_id: str, index: int) -> None:
        """Its code may hold what it wrote, and its requests for approval what it read."""
        of_step = (_MESSAGES.conversation_id.in_(self.locked), _MESSAGES.step_id == step_id)
        for conversation_id, message in await self.find(*of_step, _MESSAGES.role.in_([Role.ASSISTANT, Role.APPROVAL])):
            blank = redaction.erased(message) if message.request else redaction.without_arguments(message, index)
            await self.rewrite(conversation_id, blank)

    async def _scrub_kept_results(self, ids: set[str]) -> None:
        """Those that wait for the calls before them."""
        theirs = schema.waits.c.conversation_id.in_(self.locked)
        for kept in await waits.find(self.conn, StartedCall, theirs, kind=WaitKind.TOOL):
            if kept.result and not ids.isdisjoint(kept.result["cites"]):
                await waits.save(self.conn, kept.but(result=kept.result | {"value": ERASED, "cites": [], "files": []}))

    async def _scrub_summaries(self) -> None:
        """Those that cover a rewritten message, those that were built on one that did, and forks' copies of them."""
        for conversation_id, changed in [*self.rewritten.items()]:
            positions = [m.position for m in changed.values() if m.role is not Role.SUMMARY]
            tainted = [m.span for m in changed.values() if m.role is Role.SUMMARY]
            for _, summary in await self.find(_MESSAGES.conversation_id == conversation_id, _IS_SUMMARY, ~IS_ERASED):
                span = summary.span
                if any(map(span.covers, positions)) or any(
                    span.first == t.first and span.end >= t.end for t in tainted
                ):
                    original = summary.copy_of or summary.id
                    for owner, each in await self.find(or_(_MESSAGES.id == original, _MESSAGES.copy_of == original)):
                        if each.id not in self.rewritten[owner]:
                            await self.rewrite(owner, redaction.erased(each))

    async def scrub_snapshots(self, conversation_ids: Collection[str], key: str, ids: Sequence[str]) -> None:
        citing = text(f"(content::jsonb -> '{key}') ?| :ids").bindparams(ids=list(ids))
        await self._rewrite_snapshots(conversation_ids, citing, lambda each: redaction.snapshot_without(each, set(ids)))

    async def scrub_tags(self, tags: Sequence[str]) -> None:
        shown = schema.snapshots.c.content["external_memory"]["text"].as_string()
        naming = or_(*(shown.contains(redaction.as_shown(tag), autoescape=True) for tag in tags))
        await self._rewrite_snapshots(self.locked, naming, lambda each: redaction.snapshot_without_tags(each, tags))

    async def scrub_blocks(self, versions: dict[str, int]) -> None:
        """Blanks the core memory of each prompt that shows one of those blocks at that version, or an earlier one."""
        shown = schema.snapshots.c.content["block_versions"]
        old = or_(*(shown[block_id].as_integer() <= version for block_id, version in versions.items()))
        await self._rewrite_snapshots(self.locked, old, redaction.snapshot_without_blocks)

    async def _rewrite_snapshots(
        self, conversation_ids: Collection[str], which: Condition | TextClause, scrub: Callable[[Snapshot], Snapshot]
    ) -> None:
        table = schema.snapshots.c
        for content in await self.conn.scalars(
            select(table.content).where(table.conversation_id.in_(conversation_ids), which)
        ):
            snapshot = scrub(Snapshot.model_validate(content))
            await self.conn.execute(update(schema.snapshots).filter_by(id=snapshot.id).values(content=snapshot))
            self.snapshot_ids.add(snapshot.id)
        for conversation_id in conversation_ids:
            self.rewritten.setdefault(conversation_id, {})  # So that it is rebuilt.

    async def rebuild(self, conversation: Conversation) -> bool:
        """Has a conversation's next prompt made afresh. Returns whether its summary must be written again."""
        await self.scrub_prompts(conversation)
        await self.drop_prompt(conversation)
        current = self.rewritten[conversation.id].get(conversation.summary_id or "")
        return bool(current and await self.summarize_again(conversation, current.span))

    async def scrub_prompts(self, conversation: Conversation) -> bool:
        """Takes rewritten summaries out of its snapshots. Returns whether its present prompt has lost anything."""
        changed = self.rewritten[conversation.id]
        if summaries := [m.id for m in changed.values() if m.role is Role.SUMMARY]:
            await self.scrub_snapshots([conversation.id], "summary_id", summaries)
        in_view = any(conversation.window.holds(m.position) for m in changed.values() if m.role is not Role.SUMMARY)
        return in_view or conversation.summary_id in changed or conversation.snapshot_id in self.snapshot_ids

    async def drop_prompt(self, conversation: Conversation) -> None:
        # A new edition makes a model call or a summary that is in flight come to nothing.
        window = conversation.window.but(edition=conversation.window.edition + 1)
        await conversations.change(self.conn, conversation, window=window, snapshot_id=None)
        await waits.remove(self.conn, conversation_id=conversation.id, kind=WaitKind.CHECK)

    async def summarize_again(self, conversation: Conversation, span: Span, since: datetime | None = None) -> bool:
        """Moves the window back, and queues a run that moves it on. Returns whether anything is left to summarize."""
        if conversation.tenant_id == DELETED_TENANT:
            return False
        window, (base, start) = conversation.window, await self._last_sound_summary(conversation, span, since)
        await conversations.change(self.conn, conversation, window=window.but(start=start, kept=()), summary_id=base)
        if start == span.end:  # A fork does not hold what its first summary covered.
            return False
        to, options = ConversationRef.of(conversation), RunOptions(compact_to=window)
        await inbox.submit(
            self.conn, Submission(tenant_id=conversation.tenant_id, to=to, kind=RunKind.COMPACT, options=options)
        )
        return True

    async def _last_sound_summary(
        self, conversation: Conversation, span: Span, since: datetime | None
    ) -> tuple[str | None, int]:
        here = _MESSAGES.conversation_id == conversation.id
        sound = [
            m
            for _, m in await self.find(here, _IS_SUMMARY, ~IS_ERASED)
            if m.span.first == span.first and not m.replaced_at
        ]
        least = max(sound[-1].span.end if sound else span.first, span.end - RESUMMARIZED)
        start = select(_MESSAGES.position).where(
            here, _MESSAGES.position >= least, _MESSAGES.role.not_in([Role.TOOL, Role.APPROVAL])
        )
        start = start.where(_MESSAGES.created_at >= since) if since and not sound else start
        found = await self.conn.scalar(start.order_by(_MESSAGES.position).limit(1))
        return sound[-1].id if sound else None, min(found or span.end, span.end)


def _tells_of(message: Message, asked: Approval) -> bool:
    """Whether a message holds an approval's answer, or the call whose arguments that answer replaced."""
    if asked.part and asked.step_id == message.step_id:  # A script's code and result may hold any of it.
        return True
    if message.id == asked.message_id:
        return bool(asked.result and asked.result.arguments is not None)
    if asked.deferral and _is_verdict(message) and message.run_id == asked.next_run_id:
        return True
    told = [part.call_id for part in message.parts if isinstance(part, ToolResult | Decision)]
    return asked.key in told and message.run_id in (asked.run_id, asked.next_run_id)


def _is_verdict(message: Message) -> bool:
    """Whether it is the notice that tells of a deferred call's result."""
    return (message.role, message.name) == (Role.NOTICE, OUTCOME_NOTICE) and bool(message.cites)

"""Has an agent answer its last message afresh, or an edited one, as if the first attempt had not been.

The new run is part of the same turn. Nothing changes until it starts, so an edit that a check blocks costs nothing.
"""

from collections.abc import Sequence

from sqlalchemy import delete, select, text, update

from perdure.control import effects
from perdure.domain.base import now
from perdure.domain.errors import Conflict
from perdure.domain.ids import digest
from perdure.domain.rules.rules import ToolChoice
from perdure.domain.runs.conversations import Window
from perdure.domain.runs.messages import EFFECTS_NOTICE, OUTCOME_NOTICE, Message, Role
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.requesters import Audience, Requester
from perdure.domain.runs.runs import Effects, Run, RunKind, RunOptions
from perdure.domain.runs.submissions import OF_THE_TURN, Submission
from perdure.domain.runs.turns import Turn
from perdure.memory import undo
from perdure.memory.context import prompt_texts
from perdure.memory.context.rendering import notice
from perdure.store.db import schema
from perdure.store.db.database import Connection, load
from perdure.store.db.paging import Condition
from perdure.store.runs import approvals, conversations, inbox, messages, outbox, runs, turns, waits
from perdure.store.runs.run_lifecycle import LockedRun

_EFFECTS_SHOWN = 25
_INHERITED = ("model", "instructions", "include_memory", "client_instructions", "client_tools", "format", "audience")


async def regenerate(
    conn: Connection,
    old: Run,
    edited: Sequence[Message],
    options: RunOptions,
    requester: Requester | None,
    *,
    limit: int,
) -> Run:
    """Queues the run that replaces the turn of `old`. Asking for the same again returns that run."""
    here, key = old.conversation_id, f"regeneration of {old.id} {digest([each.parts for each in edited])[:16]}"
    await conversations.get(conn, here, lock=True)
    if first := await inbox.with_key(conn, here, key):
        if first.started_at or not first.status.finished:
            return first
        await runs.change(conn, first.id, idempotency_key=None)
    turn = await turns.of_run(conn, old.id)
    await _require_last(conn, old, turn)
    paused_id = await approvals.paused_run_id(conn, here)
    if going_on := [run.id for run in turn.runs if not run.status.finished or run.id == paused_id]:
        await approvals.cancel_runs_and_pause(conn, here, going_on)
    asked = next(run for run in reversed(turn.runs) if run.plan).options
    again = Submission(
        **old.model_dump(include=OF_THE_TURN),
        to=ConversationRef(agent_id=old.agent_id, conversation_id=here),
        said=list(edited),
        options=options.but(**{name: getattr(asked, name) for name in _INHERITED}, regenerates=old.id),
        requester=requester,
        idempotency_key=key,
    )
    await outbox.wake(conn, old.tenant_id, [again.to])
    return await inbox.submit(conn, again, limit=limit, wake=False)


async def _require_last(conn: Connection, old: Run, turn: Turn) -> None:
    """A customer's last turn may be followed by internal ones, of which they know nothing."""
    if old.kind is not RunKind.TURN or old.options.is_task or old.options.reflection:
        raise Conflict(f"{old.id} is a task, an aside or upkeep, and cannot be regenerated.")
    if not any(run.plan and run.options.respond for run in turn.runs):
        raise Conflict(f"The agent has not begun to answer {old.id}, so there is nothing to regenerate.")
    audience = Audience.CUSTOMER if old.shown_to is Audience.CUSTOMER else None
    last = await messages.latest_inputs(conn, old.conversation_id, audience, 1)
    queued = await runs.queued(conn, old.conversation_id, 1, *([runs.shown_to(audience)] if audience else []))
    if queued or not (last and last[0].run_id in {run.id for run in turn.runs}):
        raise Conflict("Only a conversation's last turn can be regenerated, and only while no other is queued.")
    if last[0].is_erased:
        raise Conflict(f"The message of {old.id} has been erased.")
    if await _started_since(conn, old, schema.runs.c.kind == RunKind.RESET):
        raise Conflict("The conversation has been reset since that turn.")
    late = await waits.count(conn, waits.IS_LATE, schema.waits.c.run_id.in_([run.id for run in turn.runs]))
    if late or any(each.deferral and each.is_open for each in turn.approvals):
        raise Conflict("A call of that turn still waits for its result or its approval.")


async def _started_since(conn: Connection, run: Run, which: Condition) -> bool:
    table = schema.runs.c
    later = select(table.id).filter_by(conversation_id=run.conversation_id).where(which, table.turn_id != run.turn_id)
    ordinal = select(table.ordinal).filter_by(id=run.id).scalar_subquery().correlate(None)
    return bool(await conn.scalar(later.where(table.ordinal > ordinal, table.started_at.is_not(None)).limit(1)))


async def begin(locked: LockedRun) -> list[Message]:
    """Takes the old attempt out of the conversation, before an edited message goes in. Returns what follows that."""
    conn, run, is_edited = locked.conn, locked.run, bool(locked.queued_input)
    if not _begins_attempt(run):
        return []
    turn = await turns.of_run(conn, run.id)
    written = [m for each in turn.runs for m in await messages.of_run(conn, each.id) if not m.replaced_at]
    if not (written := sorted(written, key=lambda message: message.position)):  # Retention has taken them.
        return []
    started = [each for each in turn.runs if each.plan and each.started_at]
    attempt = next(each for each in reversed(started) if each is started[0] or _begins_attempt(each))
    assert attempt.plan
    assert attempt.started_at
    done = await effects.of_turn(conn, turn, written)
    staying = await undo.undo(conn, locked.agent, written, attempt.started_at)
    await _replace(locked, written, is_edited=is_edited)
    if not await _started_since(conn, attempt, schema.runs.c.kind == RunKind.TURN):  # Or that has moved the flow on.
        await conversations.change(conn, locked.conversation, state=attempt.plan.start_state)
    earlier = attempt.options.effects.calls if attempt.options.effects else []
    known = Effects(calls=sorted({*earlier, *(effect.entry for effect in done)}), is_edited=is_edited)
    # A client's tool is not run by us, so only the rules can keep it from being called.
    barred = [] if is_edited else [tool.name for tool in run.options.client_tools if known.would_repeat(tool.name, {})]
    await locked.change_run(options=run.options.but(effects=known, tool_choice=ToolChoice(barred=barred)))
    told = [_effects_notice(done, staying)] if done or staying else []
    ends_with_input = all(
        m.role in (Role.NOTICE, Role.USER, Role.SYSTEM, Role.AGENT) for m in await _since(locked, written[0])
    )
    return told if is_edited or ends_with_input else [*told, notice(prompt_texts.ANSWER_AGAIN)]


async def _since(locked: LockedRun, first: Message) -> list[Message]:
    conversation = locked.conversation
    return await messages.in_window(
        locked.conn, conversation.id, Window(start=first.position), conversation.next_position
    )


def _begins_attempt(run: Run) -> bool:
    return bool(run.options.regenerates and not run.options.retry_of)


async def _replace(locked: LockedRun, written: Sequence[Message], *, is_edited: bool) -> None:
    """What stays of the turn becomes the new run's, so that it is kept, closed and retried with that."""
    conn, conversation, table = locked.conn, locked.conversation, schema.messages.c
    inputs = [message for message in written if message.role.is_input and not message.copy_of]
    reports = [
        m
        for m in written
        if m.role is Role.NOTICE and (m.name == EFFECTS_NOTICE or (m.name == OUTCOME_NOTICE and m.cites))
    ]
    kept = {message.id for message in (*(inputs[:-1] if is_edited else inputs), *reports)}
    first = written[0].position
    summary_id, start = await _summary_before(locked, first)
    gone = [m.id for m in written if m.id not in kept and m.id != summary_id]
    await conn.execute(update(schema.messages).where(table.id.in_(kept)).values(run_id=locked.run.id))
    await conn.execute(update(schema.messages).where(table.id.in_(gone)).values(replaced_at=now()))
    await conn.execute(delete(schema.entries).where(schema.entries.c.message_id.in_(gone)))
    window = conversation.window
    window = window.but(start=start, kept=tuple(p for p in window.kept if p < start), edition=window.edition + 1)
    await conversations.change(conn, conversation, window=window, summary_id=summary_id, snapshot_id=None)


async def _summary_before(locked: LockedRun, position: int) -> tuple[str | None, int]:
    """The summary and the window's start, with nothing from that position on summarized."""
    conn, conversation, table = locked.conn, locked.conversation, schema.messages.c
    summary = await messages.get(conn, locked.agent.id, conversation.summary_id) if conversation.summary_id else None
    if not summary or summary.span.end <= position:
        return conversation.summary_id, min(conversation.window.start, position)
    every = messages.MESSAGES.filter_by(conversation_id=conversation.id, replaced_at=None).where(
        text("role = 'summary'")
    )
    found = [load(Message, row) for row in await conn.execute(every.order_by(table.position))]
    sound = [m for m in found if m.span.first == summary.span.first and m.span.end <= position and not m.is_erased]
    tainted = [m.id for m in found if m.span.end > position]
    await conn.execute(update(schema.messages).where(table.id.in_(tainted)).values(replaced_at=now()))
    return (sound[-1].id, sound[-1].span.end) if sound else (None, min(summary.span.first, position))


def _effects_notice(done: Sequence[effects.Effect], staying: Sequence[str]) -> Message:
    quoting = [line for effect in done[:_EFFECTS_SHOWN] for line in effect.lines]
    more = [f"You made {len(done) - _EFFECTS_SHOWN} more such calls."] if done[_EFFECTS_SHOWN:] else []
    lines = [*(line for line, _ in quoting), *more, *staying, prompt_texts.EFFECTS]
    return notice("\n".join(lines)).but(name=EFFECTS_NOTICE, cites=[cited for _, cited in quoting])

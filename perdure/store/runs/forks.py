"""Starts a conversation with a copy of another's window, and finds the agents that were forked from one."""

from collections.abc import Sequence

from sqlalchemy import select

from perdure.domain.agents import Agent
from perdure.domain.errors import NotFound
from perdure.domain.ids import derived_id
from perdure.domain.models.prompts import Snapshot
from perdure.domain.runs.conversations import Conversation, Window
from perdure.domain.runs.messages import Message, Role
from perdure.domain.runs.runs import RunStatus
from perdure.store.db import schema
from perdure.store.db.database import Connection
from perdure.store.runs import approvals, closing, conversations, messages, runs


async def fork(conn: Connection, source: Conversation, new: Conversation, through: str | None) -> None:
    """Copies a conversation's window, as it stood at the message `through` or as it stands now."""
    window, summary_id, last = source.window, source.summary_id, source.next_position - 1
    if through:
        last = await _end_of_group(conn, source, through)
        if last < window.start:
            window, summary_id = await _window_at(conn, source, last)
    await copy_window(conn, source, new, window, summary_id, last)
    await _close_turn_in_progress(conn, source, new, last)
    if notice := await closing.left_behind(conn, source.id, last):
        await conversations.append(conn, new, [notice])


async def _close_turn_in_progress(conn: Connection, source: Conversation, new: Conversation, last: int) -> None:
    """It goes on in the source, so the fork must not carry it out a second time."""
    paused = await approvals.paused_run_id(conn, source.id)
    run = await (runs.get(conn, source.tenant_id, paused) if paused else runs.current(conn, source.id))
    if run and (paused or run.status is RunStatus.RUNNING):
        notice = await closing.notice(conn, run, source, reason=None)
        if notice.closing and notice.closing.first <= last:
            await conversations.append(conn, new, [notice])


async def copy_window(
    conn: Connection, source: Conversation, new: Conversation, window: Window, summary_id: str | None, last: int
) -> None:
    """The copies keep their positions, since the window refers to them by those."""
    shown = _without_open_calls(await messages.in_window(conn, source.id, window, last))
    end = max(last + 1, window.start)
    summary = [(await messages.get(conn, source.agent_id, summary_id)).but(position=end)] if summary_id else []
    copies = [_copy(message, new) for message in (*shown, *summary)]
    await conversations.put(conn, new, copies)
    if any(copy.files and not copy.file_data for copy in copies):
        await messages.copy_file_data(conn, new.id)
    await conversations.change(
        conn,
        new,
        window=window.but(
            tight_through=min(window.tight_through, last),
            images_from=min(window.images_from, end),
            pdfs_from=min(window.pdfs_from, end),
            withheld=tuple(p for p in window.withheld if p <= last),
            shrunk_through=min(window.shrunk_through, last),
            pinned=tuple(p for p in window.pinned if p <= last),
        ),
        summary_id=copies[-1].id if summary else None,
        next_position=end + len(summary),
        state=source.state,
    )


def _copy(message: Message, into: Conversation) -> Message:
    # A copy belongs to no run. Its step id only keeps the results of one reply together.
    step_id = message.step_id and derived_id("step", into.id, message.step_id)
    original = message.copy_of or message.id
    return message.but(id=derived_id("message", into.id, message.id), run_id=None, step_id=step_id, copy_of=original)


def _without_open_calls(shown: Sequence[Message]) -> Sequence[Message]:
    """Leaves out calls that have no result.

    Providers refuse a call with no result, and the results of a run in progress will not come here.
    """
    last = max((index for index, message in enumerate(shown) if message.calls), default=None)
    if last is None or sum(m.role is Role.TOOL for m in shown[last:]) == len(shown[last].calls):
        return shown
    return shown[:last]


async def _end_of_group(conn: Connection, source: Conversation, message_id: str) -> int:
    """A reply's calls come with all their results."""
    table = schema.messages
    here = select(table.c.position).filter_by(conversation_id=source.id)
    position: int | None = await conn.scalar(here.filter_by(id=message_id))
    if position is None:
        raise NotFound(f"Message {message_id} is not in this conversation.")
    following = here.where(table.c.position > position, table.c.role.not_in([Role.TOOL, Role.APPROVAL]))
    return (await conn.scalar(following.order_by(table.c.position).limit(1)) or source.next_position) - 1


async def _window_at(conn: Connection, source: Conversation, position: int) -> tuple[Window, str | None]:
    content = schema.snapshots.c.content
    held_it = select(content).filter_by(conversation_id=source.id).order_by(schema.snapshots.c.created_at.desc())
    is_agents = content["basis"].as_string() != ""  # A summarizer's snapshot has no basis.
    found = await conn.scalar(held_it.where(is_agents, content["window"]["start"].as_integer() <= position).limit(1))
    snapshot = Snapshot.model_validate(found) if found else None
    if not snapshot:
        return Window(), None
    is_kept = snapshot.summary_id and await messages.with_ids(conn, [snapshot.summary_id])
    return snapshot.window, snapshot.summary_id if is_kept else None


async def descendants(conn: Connection, agent: Agent) -> list[str]:
    """The agents that were forked at a step of this one, and their own forks."""
    table = schema.agents.c
    forked = select(table.id).where(table.tenant_id == agent.tenant_id, table.ancestors.overlap(agent.with_helper))
    return list(await conn.scalars(forked.order_by(table.ordinal)))

"""Reading messages. They are written by `conversations.append`, and changed only by an erasure or a regeneration.

A message's files are a column that most queries leave out, so whatever copies or erases the message takes them along.
"""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    ARRAY,
    ColumnElement,
    Integer,
    Select,
    any_,
    bindparam,
    case,
    cast,
    func,
    null,
    select,
    text,
    update,
)
from sqlalchemy.dialects.postgresql import JSONB

from perdure.domain.base import given
from perdure.domain.errors import NotFound
from perdure.domain.paging import Page
from perdure.domain.runs.conversations import Conversation, Window
from perdure.domain.runs.messages import Image, Message, Role
from perdure.domain.runs.requesters import Audience
from perdure.domain.runs.runs import Run
from perdure.store.db.database import Connection, columns, load
from perdure.store.db.paging import fetch_page, within
from perdure.store.db.schema import agents, conversations, messages, runs


def _with_file_data(which: ColumnElement[Any]) -> Select[*tuple[Any, ...]]:
    return select(*(which if column is messages.c.file_data else column for column in columns(messages, Message)))


MESSAGES, WITH_FILES = _with_file_data(null()), _with_file_data(messages.c.file_data)

_NOW = datetime.max.replace(tzinfo=UTC)
# A prompt can hold a user's files, and never a tool's.
_SHOWN = _with_file_data(case((messages.c.role == Role.USER, messages.c.file_data))).where(
    messages.c.conversation_id == bindparam("conversation"),
    messages.c.role != Role.SUMMARY,
    messages.c.role != Role.APPROVAL,
    messages.c.replaced_at.is_(None) | (messages.c.replaced_at > bindparam("as_of", _NOW)),
)
_RANGE = _SHOWN.where(messages.c.position.between(bindparam("first"), bindparam("last"))).order_by(messages.c.position)
_KEPT = _SHOWN.where(messages.c.position == any_(bindparam("kept", type_=ARRAY(Integer)))).order_by(messages.c.position)
_OF_RUN = MESSAGES.where(messages.c.run_id == bindparam("run"), messages.c.position > bindparam("after")).order_by(
    messages.c.position
)
_OF_STEP = MESSAGES.where(messages.c.run_id == bindparam("run"), messages.c.step_id == bindparam("step")).order_by(
    messages.c.position
)
_REPLY = _OF_STEP.where(messages.c.role == Role.ASSISTANT)


async def in_window(
    conn: Connection, conversation_id: str, window: Window, last: int, *, ahead: bool = False, as_of: datetime = _NOW
) -> list[Message]:
    """With `ahead`, none of them is among the connection's writes that are put off."""
    execute = conn.read_ahead if ahead else conn.execute
    here = {"conversation": conversation_id, "as_of": as_of}
    rows = list(await execute(_RANGE, {**here, "first": window.start, "last": last}))
    if earlier := window.before_start:
        rows[:0] = await execute(_KEPT, {**here, "kept": earlier})
    return [load(Message, row) for row in rows]


async def of_run(conn: Connection, run_id: str, after: int = -1) -> list[Message]:
    return [load(Message, row) for row in await conn.execute(_OF_RUN, {"run": run_id, "after": after})]


async def latest(conn: Connection, conversation: Conversation, count: int) -> list[Message]:
    """Oldest first."""
    end = conversation.next_position
    span = {"conversation": conversation.id, "first": end - count, "last": end}
    return [load(Message, row) for row in await conn.execute(_RANGE, span)]


async def of_answered(conn: Connection, run: Run) -> list[Message]:
    """Those of a run that a person has answered, though they may not be in the conversation yet."""
    note = select(runs.c.input).filter_by(conversation_id=run.conversation_id, idempotency_key=run.note_key)
    waiting = [Message.model_validate(each).but(run_id=run.id) for each in await conn.scalar(note) or ()]
    return waiting or await of_run(conn, run.id)


async def inputs_of(conn: Connection, run_ids: Sequence[str]) -> list[Message]:
    """What these runs were sent, with its files, and the notices that closed them."""
    is_input = messages.c.role.in_([role for role in Role if role.is_input]) & messages.c.copy_of.is_(None)
    found = WITH_FILES.where(messages.c.run_id.in_(run_ids), is_input | messages.c.closing.is_not(None))
    return [load(Message, row) for row in await conn.execute(found.order_by(messages.c.position))]


async def latest_inputs(conn: Connection, conversation_id: str, audience: Audience | None, limit: int) -> list[Message]:
    """What callers have sent, newest first."""
    sent = MESSAGES.filter_by(
        conversation_id=conversation_id, copy_of=None, replaced_at=None, **given(audience=audience)
    )
    sent = sent.where(messages.c.role.in_([role for role in Role if role.is_input]))
    return [load(Message, row) for row in await conn.execute(sent.order_by(messages.c.position.desc()).limit(limit))]


async def first_position(conn: Connection, run_ids: Sequence[str]) -> int | None:
    """Where the messages of these runs begin."""
    position: int | None = await conn.scalar(
        select(func.min(messages.c.position)).where(messages.c.run_id.in_(run_ids))
    )
    return position


async def of_step(conn: Connection, run_id: str, step_id: str) -> list[Message]:
    return [load(Message, row) for row in await conn.execute(_OF_STEP, {"run": run_id, "step": step_id})]


async def reply_of(conn: Connection, run_id: str, step_id: str) -> Message:
    return load(Message, (await conn.execute(_REPLY, {"run": run_id, "step": step_id})).one())


async def has_input_from(conn: Connection, conversation_id: str, position: int) -> bool:
    said = select(messages.c.id).where(messages.c.conversation_id == conversation_id, messages.c.position >= position)
    return bool(await conn.scalar(said.where(messages.c.role.in_([Role.USER, Role.SYSTEM, Role.AGENT])).limit(1)))


async def summary_of(conn: Connection, conversation: Conversation) -> str:
    return (await get(conn, conversation.agent_id, conversation.summary_id)).text if conversation.summary_id else ""


async def get(conn: Connection, agent_id: str, message_id: str) -> Message:
    row = (await conn.execute(MESSAGES.where(messages.c.id == message_id, messages.c.agent_id == agent_id))).first()
    if row is None:
        raise NotFound(f"Message {message_id} was not found.")
    return load(Message, row)


async def file_data(conn: Connection, message_id: str, number: int) -> str | None:
    """One file, in base64."""
    return await conn.scalar(select(messages.c.file_data[number].as_string()).where(messages.c.id == message_id))


async def copy_file_data(conn: Connection, fork_id: str) -> None:
    """Gives a fork's copies the files that were not read with their originals."""
    original = messages.alias()
    lacking = update(messages).where(messages.c.conversation_id == fork_id, messages.c.file_data.is_(None))
    lacking = lacking.where(messages.c.copy_of == original.c.id, original.c.file_data.is_not(None))
    await conn.execute(lacking.values(file_data=original.c.file_data))


async def latest_with_files(conn: Connection, conversation: Conversation, limit: int, size: int) -> list[Message]:
    """The window's messages that have files or images, newest first, until they hold about `size` bytes."""
    window, position = conversation.window, messages.c.position
    in_view = select(messages.c.id).where(
        messages.c.conversation_id == conversation.id, (position >= window.start) | position.in_(window.before_start)
    )
    in_view = in_view.where(messages.c.replaced_at.is_(None))
    has_image = cast(messages.c.parts, JSONB).contains([{"kind": "image"}])
    ids = in_view.where(messages.c.file_data.is_not(None) | ((messages.c.role == Role.USER) & has_image))
    found = []
    for message_id in await conn.scalars(ids.order_by(position.desc()).limit(limit)):
        for row in await conn.execute(WITH_FILES.filter_by(id=message_id)) if size > 0 else ():
            found.append(message := load(Message, row))
            size -= sum(file.size for file in message.files) + sum(
                len(p.url) for p in message.parts if isinstance(p, Image)
            )
    return found


async def with_ids(conn: Connection, ids: Sequence[str]) -> list[Message]:
    return [load(Message, row) for row in await conn.execute(MESSAGES.where(messages.c.id.in_(ids)))]


async def owner(conn: Connection, tenant_id: str, message_id: str) -> str:
    query = select(agents.c.id).join(messages).where(messages.c.id == message_id, agents.c.tenant_id == tenant_id)
    agent_id: str | None = await conn.scalar(query)
    if agent_id is None:
        raise NotFound(f"Message {message_id} was not found.")
    return agent_id


def grouped(ordered: Sequence[Message]) -> list[list[Message]]:
    """Messages one by one, except that the results of one step's calls are a group."""
    groups: list[list[Message]] = []
    for message in ordered:
        if message.call_index:
            groups[-1].append(message)
        else:
            groups.append([message])
    return groups


async def page_of_groups(
    conn: Connection,
    page: Page,
    since: datetime | None,
    until: datetime | None,
    audience: Audience | None,
    **owners: str,
) -> list[list[Message]]:
    """With an audience, each of its messages stands alone, since a step's other results may not be for it."""
    leads = messages.c.audience == audience if audience else func.coalesce(messages.c.call_index, 0) == 0
    leaders = MESSAGES.where(leads, *within(messages.c.created_at, since, until))
    if "conversation_id" not in owners:  # Further conversations repeat the instructions, and forks their source.
        repeated = (messages.c.role == Role.INSTRUCTIONS) & (messages.c.conversation_id != messages.c.agent_id)
        leaders = leaders.where(messages.c.copy_of.is_(None), ~repeated)
    if not owners.keys() & {"conversation_id", "run_id"}:
        aside = select(conversations.c.id).where(
            conversations.c.id == messages.c.conversation_id, conversations.c.side.is_not(None)
        )
        leaders = leaders.where(~aside.exists())
    if tenant_id := owners.pop("tenant_id", None):
        of_tenant = messages.c.agent_id.in_(select(agents.c.id).filter_by(tenant_id=tenant_id))
        leaders = leaders.where(of_tenant, messages.c.role != Role.INSTRUCTIONS)
    rows = await fetch_page(conn, leaders.filter_by(**owners), messages, page)
    found = [load(Message, row) for row in rows]
    return [[message] for message in found] if audience else await with_siblings(conn, found)


async def with_siblings(conn: Connection, leaders: Sequence[Message]) -> list[list[Message]]:
    results = {message.step_id: [message] for message in leaders if message.role is Role.TOOL}
    if results:
        later = MESSAGES.where(messages.c.step_id.in_(results), text("call_index > 0"))
        for row in await conn.execute(later.order_by(messages.c.position)):
            results[row.step_id].append(load(Message, row))
    return [results[message.step_id] if message.role is Role.TOOL else [message] for message in leaders]


async def count(conn: Connection, agent_id: str) -> int:
    query = select(func.count()).where(
        messages.c.agent_id == agent_id, messages.c.role != Role.INSTRUCTIONS, messages.c.copy_of.is_(None)
    )
    return (await conn.execute(query)).scalar_one()


async def ids_in_view(conn: Connection, conversation: Conversation) -> list[str]:
    """The instructions, the summary and the window's messages, in the order that the model reads them."""
    window, position = conversation.window, messages.c.position
    held = _SHOWN.with_only_columns(messages.c.id).where(
        (position >= window.start) | position.in_([0, *window.before_start])
    )
    first, *rest = await conn.scalars(held.order_by(position), {"conversation": conversation.id})
    return [first, *filter(None, [conversation.summary_id]), *rest]

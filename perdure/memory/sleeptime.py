"""Starts a pass: a run that keeps an agent's memory, whose input is a transcript of what has not been read yet."""

from collections.abc import Sequence

from sqlalchemy import select

from perdure import tracing
from perdure.domain.agents import Agent
from perdure.domain.ids import derived_id
from perdure.domain.paging import Page
from perdure.domain.runs.conversations import Conversation, Side
from perdure.domain.runs.messages import Message, Role, Text
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.runs import Run, RunOptions, SleepTimePass
from perdure.domain.runs.submissions import Submission
from perdure.domain.text import to_json_text
from perdure.llm import tokens
from perdure.memory import facts, recall
from perdure.memory.context import prompt_texts, rendering
from perdure.store.db import schema
from perdure.store.db.database import Connection, columns, load
from perdure.store.runs import conversations, inbox, runs, sleeptime_cursors
from perdure.store.runs.messages import MESSAGES
from perdure.store.runs.runs import RunFilter
from perdure.store.runs.sleeptime_cursors import Cursor

MAX_STEPS = 20
MAX_MESSAGES = 300
MAX_PREDICATES = 40
MAX_TRANSCRIPT_TOKENS = 12_000


async def start_pass(conn: Connection, conversation_id: str) -> bool:
    """Starts a pass over a conversation, if one is due. Returns whether its cursor has moved."""
    if not (cursor := await sleeptime_cursors.take(conn, conversation_id)):
        return False
    if not (reader := await _reader(conn, cursor)):  # It was turned off just as another conversation's turn ended.
        await sleeptime_cursors.remove(conn, cursor.agent_id)
        return False
    helper, ref = reader
    # Others lock the reader's conversation before the cursor, so waiting for it here could deadlock.
    free = select(schema.conversations.c.id).filter_by(id=ref.conversation_id).with_for_update(skip_locked=True)
    if not await conn.scalar(free):
        return False
    table = schema.messages.c
    unread = MESSAGES.where(table.conversation_id == cursor.conversation_id, table.position >= cursor.read_until)
    batch = [load(Message, row) for row in await conn.execute(unread.order_by(table.position).limit(MAX_MESSAGES))]
    lines, taken = _transcript(batch, helper)
    read = SleepTimePass(
        conversation_id=cursor.conversation_id,
        first=cursor.read_until,
        end=batch[taken - 1].position + 1 if taken else cursor.read_until,
        more=taken < len(batch) or taken == MAX_MESSAGES,
    )
    if not lines:
        await sleeptime_cursors.skip(conn, read)
        return True
    lines |= (predicates := await _predicates(conn, cursor.agent_id))
    closing = [*([prompt_texts.REUSE_PREDICATES] if predicates else []), prompt_texts.REFLECT]
    transcript = Message(
        role=Role.USER,
        parts=[Text(text="\n".join([*lines.values(), "", *closing]))],
        name="transcript",
        cites=[*lines],
    )
    cause_id = None
    if not cursor.failures:  # The budget of its cause may be why a pass failed, and that one never starts afresh.
        cause_id = next((message.run_id for message in reversed(batch[:taken]) if message.run_id), None)
    options = RunOptions(max_steps=MAX_STEPS, background=True, reflection=read, cause_id=cause_id)
    with tracing.apart():
        run = await inbox.submit(
            conn, Submission(tenant_id=helper.tenant_id, to=ref, said=[transcript], options=options)
        )
    await sleeptime_cursors.begin(conn, cursor, run)
    return True


async def _reader(conn: Connection, cursor: Cursor) -> tuple[Agent, ConversationRef] | None:
    """Who makes the pass, and where: the sleep-time agent or, for what was sent to be remembered, the agent itself."""
    either = select(*columns(schema.agents, Agent)).where(
        (schema.agents.c.serves_id == cursor.agent_id) | (schema.agents.c.id == cursor.agent_id)
    )
    found = [load(Agent, row) for row in await conn.execute(either)]
    for helper in (each for each in found if each.serves_id):
        return helper, ConversationRef.main(helper.id)
    if not (found and cursor.remembered):
        return None
    await _prepare_learning(conn, found[0])
    return found[0], ConversationRef(agent_id=cursor.agent_id, conversation_id=_learning_id(cursor.agent_id))


def _learning_id(agent_id: str) -> str:
    return derived_id("conv", agent_id, "learning")


async def _prepare_learning(conn: Connection, agent: Agent) -> None:
    if not await conn.scalar(select(schema.conversations.c.id).filter_by(id=_learning_id(agent.id))):
        side = Side(instructions=prompt_texts.SLEEPTIME_INSTRUCTIONS)
        await conversations.create(
            conn,
            Conversation(
                id=_learning_id(agent.id),
                tenant_id=agent.tenant_id,
                agent_id=agent.id,
                title="Learning",
                hidden=True,
                side=side,
            ),
        )


async def _predicates(conn: Connection, agent_id: str) -> dict[str, str]:
    """A line for each predicate in use, under the id of a fact that has it, so that erasing that takes the line."""
    in_use = await facts.predicates(conn, agent_id, MAX_PREDICATES)
    return {fact_id: to_json_text({"predicate_in_use": predicate}) for predicate, fact_id in in_use.items()}


async def remember(conn: Connection, agent: Agent, new: Sequence[Message]) -> None:
    """Stores a transcript, and has it read by a pass. The same messages again change nothing."""
    if first := await recall.shelve(conn, agent, shelf_id := recall.remembered_id(agent.id), new):
        await sleeptime_cursors.offer(conn, agent.id, shelf_id, first)


async def progress(conn: Connection, agent: Agent, first: int, last: int) -> tuple[bool, list[Run]]:
    """Whether the remembered messages at those positions have been read, and the latest passes over them, in order."""
    shelf_id = recall.remembered_id(agent.id)
    latest = await runs.search(
        conn, agent.tenant_id, RunFilter(agent.with_helper, passes=True), Page(100, ascending=False)
    )
    over_them = [
        run
        for run in reversed(latest)
        if (read := run.options.reflection)
        and read.conversation_id == shelf_id
        and read.first <= last
        and first < read.end
    ]
    return (await sleeptime_cursors.read_until(conn, shelf_id) or last + 1) > last, over_them


def _transcript(batch: Sequence[Message], helper: Agent) -> tuple[dict[str, str], int]:
    """A line for each message that says something, by id, and how many of the batch that covers."""
    room = budget = min(helper.context_window // 6, MAX_TRANSCRIPT_TOKENS)
    lines: dict[str, str] = {}
    for index, message in enumerate(batch):
        if message.voice is Role.TOOL or not message.spoken.strip() or message.copy_of or message.is_erased:
            continue
        text = tokens.head(message.spoken, budget * 3 // 4)
        entry = {
            "time": rendering.local_time(message.created_at, helper.timezone),
            "role": message.voice,
            "name": message.name,
            "text": text,
            "read_on": rendering.pointer(message, len(text)) if text != message.spoken else None,
        }
        line = to_json_text({key: value for key, value in entry.items() if value})
        if (room := room - tokens.count(line)) < 0 and lines:
            return lines, index
        lines[message.id] = line
    return lines, len(batch)

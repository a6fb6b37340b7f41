"""Starts a sleep-time agent's pass: a run whose input is a transcript of what it has not read yet."""

from collections.abc import Sequence

from sqlalchemy import select

from perdure.domain.agents import Agent
from perdure.domain.messages import Message, Role, Text
from perdure.domain.protocol import ConversationRef
from perdure.domain.runs import Reflection, Run, RunOptions
from perdure.domain.text import to_json_text
from perdure.llm import tokens
from perdure.memory.context import prompt_texts, rendering
from perdure.store import outbox, runs, schema, sleeptime_cursors
from perdure.store.database import Connection, columns, load
from perdure.store.messages import MESSAGES

MAX_STEPS = 20
MAX_MESSAGES = 300
MAX_TRANSCRIPT_TOKENS = 12_000


async def start_pass(conn: Connection, conversation_id: str) -> bool:
    """Starts a pass over a conversation, if one is due. Returns whether its cursor has moved."""
    if not (cursor := await sleeptime_cursors.take(conn, conversation_id)):
        return False
    row = (await conn.execute(select(*columns(schema.agents, Agent)).filter_by(serves_id=cursor.agent_id))).first()
    if row is None:  # It was turned off just as another conversation's turn ended.
        await sleeptime_cursors.remove(conn, cursor.agent_id)
        return False
    helper = load(Agent, row)
    # Others lock the helper's conversation before the cursor, so waiting for it here could deadlock.
    free = select(schema.conversations.c.id).filter_by(id=helper.id).with_for_update(skip_locked=True)
    if not await conn.scalar(free):
        return False
    table = schema.messages.c
    unread = MESSAGES.where(table.conversation_id == cursor.conversation_id, table.position >= cursor.read_until)
    batch = [load(Message, row) for row in await conn.execute(unread.order_by(table.position).limit(MAX_MESSAGES))]
    lines, taken = _transcript(batch, helper)
    read = Reflection(
        conversation_id=cursor.conversation_id,
        first=cursor.read_until,
        end=batch[taken - 1].position + 1 if taken else cursor.read_until,
        more=taken < len(batch) or taken == MAX_MESSAGES,
    )
    if not lines:
        await sleeptime_cursors.skip(conn, read)
        return True
    transcript = Message(
        role=Role.USER,
        parts=[Text(text="\n".join([*lines.values(), "", prompt_texts.REFLECT]))],
        name="transcript",
        cites=[*lines],
    )
    options = RunOptions(max_steps=MAX_STEPS, background=True, reflection=read)
    run = Run(tenant_id=helper.tenant_id, agent_id=helper.id, conversation_id=helper.id, options=options)
    await runs.accept(conn, run, [transcript])
    await sleeptime_cursors.begin(conn, cursor, run)
    await outbox.wake(conn, helper.tenant_id, [ConversationRef.main(helper.id)])
    return True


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

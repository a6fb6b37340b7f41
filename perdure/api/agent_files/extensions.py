"""Checks what a file has under the keys `perdure`, which anyone may have edited."""

from collections.abc import Sequence

from perdure.api.agent_files.format import AgentExtras
from perdure.api.shapes import MAX_INT
from perdure.domain.base import now
from perdure.domain.errors import Invalid
from perdure.domain.memory.bundles import ConversationCopy
from perdure.domain.runs.busy import MOST_MERGE_SECONDS
from perdure.domain.runs.limits import MOST_STEPS
from perdure.domain.runs.messages import Image, Message, Pdf, Role, Span, Text, ToolResult
from perdure.domain.runs.runs import RunOptions
from perdure.domain.runs.schedules import Schedule, next_match
from perdure.domain.text import parse_json
from perdure.memory.recall import imports_id, remembered_id

LEAST_WINDOW = 1_000


def conversations_of(agent_id: str, extras: AgentExtras) -> list[ConversationCopy]:
    for each in extras.conversations:
        if flaw := _flaw(each):
            raise Invalid(f"The agent file is damaged. In the conversation {each.conversation.id}, {flaw}.")
    # The main one has the agent's real id, from which its shelves' derive. The file calls the agent otherwise.
    real_id = extras.conversations[0].conversation.id
    renamed = {real_id: agent_id} | {shelf_id(real_id): shelf_id(agent_id) for shelf_id in (imports_id, remembered_id)}
    return [
        each.but(
            conversation=each.conversation.model_copy(update={"id": renamed.get(old := each.conversation.id, old)})
        )
        for each in extras.conversations
    ]


def _flaw(copy: ConversationCopy) -> str | None:
    conversation, window = copy.conversation, copy.conversation.window
    if not all(0 < position < MAX_INT for position in (window.start, *window.kept, *window.pinned)):
        return "the window is malformed"
    if not LEAST_WINDOW <= (conversation.context_window_limit or LEAST_WINDOW) <= MAX_INT:
        return "the context_window_limit is out of range"
    position, has_summary, asked, answered = 0, conversation.summary_id is None, list[str](), list[str]()
    for message in copy.messages:
        if not position < (position := message.position) < MAX_INT:
            return "the positions do not rise"
        if not _is_well_formed(message):
            return f"{message.id} is malformed"
        has_summary |= message.role is Role.SUMMARY and message.id == conversation.summary_id
        if window.holds(position):
            asked += [call.id for call in message.calls]
            answered += [part.call_id for part in message.parts if isinstance(part, ToolResult)]
    if not has_summary:
        return "the summary is missing"
    return None if asked == answered else "calls and results do not pair up"


def _is_well_formed(message: Message) -> bool:
    parts = message.parts
    try:
        if not all(isinstance(parse_json(call.arguments), dict) for call in message.calls):
            return False
    except ValueError:
        return False
    if any(isinstance(part, Image) and not part.url.startswith(("https://", "http://", "data:")) for part in parts):
        return False
    if message.cites and not (len(parts) - len(message.files) == 1 and isinstance(parts[0], Text | ToolResult)):
        return False
    if any(isinstance(part, Pdf) for part in parts) or len(message.file_data or message.files) != len(message.files):
        return False
    if message.files and message.role not in (Role.USER, Role.TOOL, Role.NOTICE):
        return False
    is_result = (
        len(parts) - len(message.files) == 1 and isinstance(parts[0], ToolResult) and message.call_index is not None
    )
    has_span = any(isinstance(part, Span) for part in parts)
    shaped = is_result == (message.role is Role.TOOL) and has_span == (message.role is Role.SUMMARY)
    return bool(parts) and shaped and message.role is not Role.INSTRUCTIONS and message.created_at.tzinfo is not None


def schedules_of(
    agent_id: str, name: str, timezone: str, extras: AgentExtras, further: Sequence[str], notes: list[str]
) -> list[Schedule]:
    found = []
    for each in extras.schedules:
        if each.callback_url:
            notes.append(f"{name}: a schedule's callback_url was left out. Endpoints in a file are not adopted.")
        if not all(
            message.role in (Role.USER, Role.SYSTEM, Role.ASSISTANT) and _is_well_formed(message) and not message.calls
            for message in each.messages
        ):
            raise Invalid(f"The agent file is damaged. A message of the schedule {each.id} is malformed.")
        due_at = next_match(each.cron, timezone, now()) if each.cron else each.due_at
        max_steps = each.options.max_steps and min(max(each.options.max_steps, 1), MOST_STEPS)
        merge_seconds = each.options.merge_seconds and min(each.options.merge_seconds, MOST_MERGE_SECONDS)
        kept = each.options.model_dump(include={"audience", "if_busy", "respond"})
        options = RunOptions(**kept, max_steps=max_steps, merge_seconds=merge_seconds, background=True)
        conversation_id = each.conversation_id if each.conversation_id in further else agent_id
        found.append(each.but(callback_url=None, due_at=due_at, options=options, conversation_id=conversation_id))
    return found

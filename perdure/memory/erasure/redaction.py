"""What is left of a message or a snapshot after an erasure. Calls and results keep their places."""

from collections.abc import Collection, Sequence

from perdure.domain.models.prompts import Snapshot
from perdure.domain.runs.messages import ERASED, Decision, Message, Part, Reasoning, Span, Text, ToolCall, ToolResult
from perdure.domain.text import to_json_text
from perdure.domain.tools.tools import RUN_SCRIPT
from perdure.memory.context import markup


def erased(message: Message) -> Message:
    parts: list[Part] = []
    for part in message.parts:
        match part:
            case ToolCall():
                parts.append(_blank(part))
            case ToolResult():
                parts.append(part.but(text=ERASED, speech=None, stdout=None, stderr=None))
            case Decision():
                parts.append(blank_decision(part))
            case Span():
                parts.append(part)
    marker = [] if any(isinstance(part, ToolResult) for part in parts) else [Text(text=ERASED)]
    return message.but(parts=[*marker, *parts], reasoning_tokens=0, name=None, sender_id=None)


def _blank(call: ToolCall) -> ToolCall:
    return call.but(arguments="{}", unparsed=None, prefilled=None, opaque=None)


def blank_decision(decision: Decision) -> Decision:
    return decision.but(reason=None, arguments=None, result="", stdout=None, stderr=None)


def without_decisions(answer: Message, call_ids: Collection[str]) -> Message:
    return answer.but(
        parts=[blank_decision(p) if isinstance(p, Decision) and p.call_id in call_ids else p for p in answer.parts]
    )


def without_arguments(reply: Message, index: int) -> Message:
    target = reply.calls[index]
    parts = [_blank(target) if part is target else part for part in reply.parts if not isinstance(part, Reasoning)]
    return reply.but(parts=parts, reasoning_tokens=0)


def is_of_script(message: Message) -> bool:
    return any(isinstance(part, ToolResult) and part.tool == RUN_SCRIPT for part in message.parts)


def without(message: Message, ids: Collection[str]) -> Message:
    part = message.parts[0]
    assert isinstance(part, Text | ToolResult), "only these cite"
    is_one_quote = len(message.cites) == 1 or is_of_script(message)
    text = ERASED if is_one_quote else "\n".join(_lines_without(part.text.split("\n"), message.cites, ids))
    return message.but(parts=[part.but(text=text)], file_data=None)


def _lines_without(lines: Sequence[str], cites: Sequence[str], ids: Collection[str]) -> list[str]:
    gone = {number for number, cited in enumerate(cites) if cited in ids}
    return [ERASED if number in gone else line for number, line in enumerate(lines)]


def snapshot_without(snapshot: Snapshot, ids: Collection[str]) -> Snapshot:
    if snapshot.summary_id in ids and snapshot.summary.text:
        snapshot = snapshot.but(summary=snapshot.summary.but(text=markup.element("conversation_summary", ERASED)))
    opening, *lines = snapshot.facts.text.split("\n")
    return snapshot.but(
        facts=snapshot.facts.but(text="\n".join([opening, *_lines_without(lines, snapshot.fact_ids, ids)]))
    )


def snapshot_without_blocks(snapshot: Snapshot) -> Snapshot:
    return snapshot.but(core_memory=snapshot.core_memory.but(text=markup.element("core_memory", ERASED)))


def snapshot_without_tags(snapshot: Snapshot, tags: Collection[str]) -> Snapshot:
    text = snapshot.external_memory.text
    for tag in tags:
        text = text.replace(as_shown(tag), to_json_text(ERASED))
    return snapshot.but(external_memory=snapshot.external_memory.but(text=text))


def as_shown(tag: str) -> str:
    return markup.escape(to_json_text(tag))

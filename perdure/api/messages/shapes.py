"""Stored messages as Letta's clients see them. One stored message can become several, all with its id."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field
from pydantic_core import from_json

from perdure.api.shapes import Input, Small
from perdure.domain.agents import Agent
from perdure.domain.base import Json, given
from perdure.domain.chat import Chat
from perdure.domain.rules.checks import Stage
from perdure.domain.runs.attachments import FileLink
from perdure.domain.runs.calls import Consent
from perdure.domain.runs.messages import (
    OUTCOME_NOTICE,
    Decision,
    Image,
    Message,
    Reasoning,
    Role,
    Text,
    ToolCall,
    ToolResult,
)
from perdure.domain.text import to_json_text
from perdure.domain.tools.tools import SEND_MESSAGE, TELL_CUSTOMER, THOUGHT_ARGUMENTS

MessageType = Literal[
    "system_message",
    "user_message",
    "assistant_message",
    "reasoning_message",
    "hidden_reasoning_message",
    "tool_call_message",
    "tool_return_message",
    "approval_request_message",
    "approval_response_message",
    "summary_message",
    "event_message",
]


class View(Input):
    """How a caller wants messages presented."""

    use_assistant_message: bool = True
    assistant_message_tool_name: Small[str] = SEND_MESSAGE
    assistant_message_tool_kwarg: Small[str] = "message"
    include_return_message_types: list[MessageType] | None = None
    include_compaction_messages: bool = False

    def speaks(self, tool: str) -> bool:
        return self.use_assistant_message and tool == self.assistant_message_tool_name

    def shows(self, tool: str) -> bool:
        return True

    def wants(self, message_type: str) -> bool:
        return not self.include_return_message_types or message_type in self.include_return_message_types


class CustomersView(View):
    """Words, and what the agent's `chat` adds. A tool's files come on an assistant's message with no words."""

    chat: Chat

    @classmethod
    def of(cls, agent: Agent) -> "CustomersView":
        kinds: list[MessageType] = ["user_message", "assistant_message"]
        kinds += ["tool_call_message", "tool_return_message", "approval_request_message"]
        if agent.chat.show_reasoning and all(check.on is not Stage.OUTPUT for check in agent.checks):  # None reads it.
            kinds.append("reasoning_message")
        return cls(chat=agent.chat, include_return_message_types=kinds)

    def speaks(self, tool: str) -> bool:
        return tool in (SEND_MESSAGE, TELL_CUSTOMER)

    def shows(self, tool: str) -> bool:
        return self.chat.shows(tool) and not self.speaks(tool)


class Envelope(BaseModel):
    id: str
    date: datetime
    name: str | None = None
    otid: str | None = None
    sender_id: str | None = None
    run_id: str | None = None
    step_id: str | None = None
    is_err: bool | None = None
    seq_id: int | None = None
    files: list[FileLink] | None = Field(None, exclude_if=lambda files: not files, description="Ours.")


class SystemMessage(Envelope):
    message_type: Literal["system_message"] = "system_message"
    content: str


class UserMessage(Envelope):
    message_type: Literal["user_message"] = "user_message"
    content: str | list[Json]


class AssistantMessage(Envelope):
    message_type: Literal["assistant_message"] = "assistant_message"
    content: str


class ReasoningMessage(Envelope):
    message_type: Literal["reasoning_message"] = "reasoning_message"
    reasoning: str
    source: Literal["reasoner_model", "non_reasoner_model"]


class HiddenReasoningMessage(Envelope):
    message_type: Literal["hidden_reasoning_message"] = "hidden_reasoning_message"
    state: Literal["redacted", "omitted"]


class CallEntry(BaseModel):
    tool_call_id: str
    name: str | None = Field(description="In a token stream, only the first delta has it.")
    arguments: str


class ToolCallMessage(Envelope):
    message_type: Literal["tool_call_message"] = "tool_call_message"
    tool_call: CallEntry
    tool_calls: list[CallEntry] | CallEntry = Field(description="In a token stream, the same delta as `tool_call`.")


class ApprovalRequestMessage(Envelope):
    message_type: Literal["approval_request_message"] = "approval_request_message"
    tool_call: CallEntry
    tool_calls: list[CallEntry]


class ApprovalResponseMessage(Envelope):
    message_type: Literal["approval_response_message"] = "approval_response_message"
    approvals: list[Json]
    approve: bool
    reason: str | None


class ReturnEntry(BaseModel):
    type: Literal["tool"] = "tool"
    tool_call_id: str
    status: Literal["success", "error"]
    tool_return: str
    stdout: list[str] | None = None
    stderr: list[str] | None = None


class ToolReturnMessage(Envelope, ReturnEntry):
    message_type: Literal["tool_return_message"] = "tool_return_message"
    tool_returns: list[ReturnEntry]


class SummaryMessage(Envelope):
    message_type: Literal["summary_message"] = "summary_message"
    summary: str


LettaMessage = Annotated[
    SystemMessage
    | UserMessage
    | AssistantMessage
    | ReasoningMessage
    | HiddenReasoningMessage
    | ToolCallMessage
    | ToolReturnMessage
    | ApprovalRequestMessage
    | ApprovalResponseMessage
    | SummaryMessage,
    Field(discriminator="message_type"),
]


@dataclass(frozen=True)
class Strand:
    """One continuous text of an assistant's message. While the model writes, it only grows."""

    kind: Literal["reasoning", "hidden", "thought", "speech", "call", "request"]
    text: str
    call: ToolCall | None = None

    @property
    def key(self) -> tuple[str, str | None]:
        return self.kind, self.call.id if self.call else None


def is_output(message: Message) -> bool:
    """Whether a run made it, rather than received it."""
    return not message.copy_of and (
        message.step_id is not None
        or message.role is Role.SUMMARY
        or (message.role, message.name) == (Role.NOTICE, OUTCOME_NOTICE)
    )


def envelope(message: Message, index: int = 0) -> Json:
    return {
        "id": message.id,
        "date": message.created_at,
        "name": message.name,
        "otid": message.otid or f"{message.id.removeprefix('message-')[:-2]}{index % 256:02x}",
        "sender_id": message.sender_id,
        "run_id": message.run_id,
        "step_id": message.step_id if message.run_id else None,
        "is_err": bool(message.rejected or message.replaced_at) or None,
    }


def show(group: Sequence[Message], view: View, *, instructions: str = "", errors: bool = False) -> list[LettaMessage]:
    """Presents stored messages in Letta's shapes. `group` is one message, or the results of one step's calls."""
    if group[1:] and isinstance(view, CustomersView):  # Its lists have each result alone, and ids must agree.
        return [item for result in group for item in show([result], view)]
    message = group[0]
    if message.is_held_back and not errors:
        return []
    shown: list[LettaMessage] = []
    match message.role:
        case Role.INSTRUCTIONS | Role.SYSTEM | Role.NOTICE:
            shown = [SystemMessage(**envelope(message), content=message.text or instructions, files=message.file_links)]
        case Role.AGENT:
            said = f"From the agent {to_json_text(message.name)} ({message.sender_id}):\n{message.text}"
            shown = [SystemMessage(**envelope(message), content=said)]
        case Role.USER:
            shown = [UserMessage(**envelope(message), content=shown_content(message), files=message.file_links)]
        case Role.ASSISTANT:
            shown = show_strands(message, list(enumerate(strands(message, view))))
        case Role.APPROVAL if asked := message.request:
            request = Strand("request", asked.effective_arguments, asked)
            shown = show_strands(message, [(0, request)]) if view.shows(asked.name) else []
        case Role.APPROVAL:
            shown = [_answers(message)]
        case Role.TOOL:
            shown = _returns(group, view)
        case Role.SUMMARY if view.include_compaction_messages:
            shown = [SummaryMessage(**envelope(message), summary=message.text)]
    files = [link for each in group if each.role is not Role.USER for link in each.file_links]
    if files and isinstance(view, CustomersView):
        shown.append(AssistantMessage(**envelope(message, len(group) + 1) | {"name": None}, content="", files=files))
    return [item for item in shown if view.wants(item.message_type)]


def strands(message: Message, view: View, *, partial: bool = False) -> Iterator[Strand]:
    reasoning = [part for part in message.parts if isinstance(part, Reasoning)]
    if readable := "\n".join(part.text for part in reasoning if part.text):
        yield Strand("reasoning", readable)
    elif reasoning:
        yield Strand("hidden", "redacted" if "data" in (reasoning[0].opaque or {}) else "omitted")
    if message.text and not (message.rejected and isinstance(view, CustomersView)):
        yield Strand("thought" if message.monologue else "speech", message.text)
    for call in message.calls:
        speaks = view.speaks(call.name) and not message.rejected and not call.in_doubt
        arguments = _arguments(call) if speaks or message.monologue else {}
        if message.monologue and (name := next((each for each in THOUGHT_ARGUMENTS if each in arguments), None)):
            thought = arguments.pop(name)
            yield from [Strand("thought", thought, call)] if thought and isinstance(thought, str) else []
        if speaks and isinstance(speech := arguments.get(view.assistant_message_tool_kwarg), str):
            yield Strand("speech", speech, call)
        elif not view.shows(call.name):
            continue
        elif call.unparsed is not None:
            yield Strand("call", to_json_text({"unparsed": call.unparsed}), call)
        elif not (partial and (speaks or message.monologue)):
            text = to_json_text(arguments) if message.monologue else call.effective_arguments
            yield Strand("request" if call.waits else "call", text, call)


def show_strands(
    message: Message, numbered: Sequence[tuple[int, Strand]], *, earlier: str | None = None
) -> list[LettaMessage]:
    """Presents a reply's reasoning, words and calls.

    In a token stream there is one strand, and `earlier` is what was sent of it before.
    """
    shown: list[LettaMessage] = []
    for index, strand in numbered:
        if strand.kind == "speech":
            shown.append(AssistantMessage(**envelope(message, index), content=strand.text))
        elif strand.kind == "hidden":
            shown.append(HiddenReasoningMessage.model_validate({**envelope(message, index), "state": strand.text}))
        elif strand.kind in ("reasoning", "thought"):
            source: Any = "reasoner_model" if strand.kind == "reasoning" else "non_reasoner_model"
            shown.append(ReasoningMessage(**envelope(message, index), reasoning=strand.text, source=source))
    if calls := _entries(numbered, "call", named=not earlier):
        first = min(calls)
        entries = [*calls.values()] if earlier is None else calls[first]
        shown.append(ToolCallMessage(**envelope(message, first), tool_call=calls[first], tool_calls=entries))
    if asked := _entries(numbered, "request", named=True):
        first = min(asked)
        shown.append(
            ApprovalRequestMessage(**envelope(message, first), tool_call=asked[first], tool_calls=[*asked.values()])
        )
    return shown


def _entries(numbered: Sequence[tuple[int, Strand]], kind: str, *, named: bool) -> dict[int, CallEntry]:
    return {
        index: CallEntry(tool_call_id=strand.call.id, name=strand.call.name if named else None, arguments=strand.text)
        for index, strand in numbered
        if strand.kind == kind and strand.call
    }


def _answers(message: Message) -> ApprovalResponseMessage:
    decisions = [part for part in message.parts if isinstance(part, Decision)]
    entries = [
        {"type": "tool", "tool_call_id": d.call_id, "tool_return": d.result, "status": "success" if d.ok else "error"}
        if d.consent is Consent.RETURNED
        else {
            "type": "approval",
            "tool_call_id": d.call_id,
            "approve": d.consent is Consent.APPROVED,
            "reason": d.reason,
            **given(arguments=d.arguments),
        }
        for d in decisions
    ]
    return ApprovalResponseMessage(
        **envelope(message),
        approvals=[
            entry | given(approver=d.decided_by, actor=d.actor, edited_arguments=d.arguments)
            for entry, d in zip(entries, decisions, strict=True)
        ],
        approve=all(entry.get("approve", True) for entry in entries),
        reason=decisions[0].reason,
    )


def _arguments(call: ToolCall) -> Json:
    try:
        arguments = from_json(call.effective_arguments, allow_partial="trailing-strings")
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}


def _returns(group: Sequence[Message], view: View) -> list[LettaMessage]:
    results = [part for message in group for part in message.parts if isinstance(part, ToolResult)]
    is_for_customer = isinstance(view, CustomersView)
    entries = [
        ReturnEntry(
            tool_call_id=result.call_id,
            status="success" if result.ok else "error",
            tool_return=result.text,
            stdout=None if is_for_customer else result.stdout,
            stderr=None if is_for_customer else result.stderr,
        )
        for result in results
        if view.shows(result.tool) and (result.speech is not None or not (result.ok and view.speaks(result.tool)))
    ]
    speeches = [result.speech for result in results if result.speech is not None and view.speaks(result.tool)]
    about = {**envelope(group[0]), "files": [link for message in group for link in message.file_links]}
    about |= {"files": []} if is_for_customer else {}
    returns = [ToolReturnMessage(**about, **dict(entries[0]), tool_returns=entries)] if entries else []
    return [*returns, *(AssistantMessage(**envelope(group[0], n), content=text) for n, text in enumerate(speeches, 1))]


def shown_content(message: Message) -> str | list[Json]:
    said = [part for part in message.parts if isinstance(part, Text | Image)]
    if len(said) <= 1 and all(isinstance(part, Text) for part in said):
        return message.text
    return [*map(_content, said)]


def _content(part: Text | Image) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if inline := part.inline():
        return {
            "type": "image",
            "source": {"type": "base64", "media_type": inline[0], "data": inline[1], "detail": part.detail},
        }
    return {"type": "image", "source": {"type": "url", "url": part.url}}

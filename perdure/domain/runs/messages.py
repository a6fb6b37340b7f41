"""The one message type, the same for every provider."""

import json
from collections.abc import Sequence
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from perdure.domain.base import Json, Record, now
from perdure.domain.ids import new_id
from perdure.domain.runs.attachments import PDF, FileLink, MediaType
from perdure.domain.runs.calls import Consent
from perdure.domain.runs.requesters import Audience
from perdure.domain.text import to_json_text
from perdure.domain.tools.tools import SEND_MESSAGE

ERASED = "[Erased.]"
SEARCHED_FILE_CHARS = 20_000  # Of a message's files. A folder is the place for what must be found whole.
OUTCOME_NOTICE = "outcome"  # The name on a notice that is for the run's caller too.
RETRY_NOTICE = "retry"
EFFECTS_NOTICE = "effects"  # Of a turn that was regenerated.


class Role(StrEnum):
    """Who a message is from."""

    INSTRUCTIONS = "instructions"  # Holds the place of the agent's instructions at the head of its history.
    USER = "user"
    SYSTEM = "system"  # From the caller's application.
    AGENT = "agent"  # From another agent, whose id is its `sender_id`.
    NOTICE = "notice"  # From Perdure.
    ASSISTANT = "assistant"
    TOOL = "tool"
    SUMMARY = "summary"
    APPROVAL = "approval"  # Answers to calls that waited, or a script's request. The model reads only results.

    @property
    def is_input(self) -> bool:
        """Whether a caller has sent it."""
        return self in (Role.USER, Role.SYSTEM, Role.AGENT)


class Text(Record):
    """Words, as part of a message."""

    kind: Literal["text"] = "text"
    text: str
    phase: str | None = None  # OpenAI tells commentary from the final answer, and wants that back.


NO_IMAGE = Text(text="[An image was left out.]")


class Image(Record):
    """An image, by its address or as a data URL."""

    kind: Literal["image"] = "image"
    url: str
    detail: str | None = None

    def inline(self) -> tuple[str, str] | None:
        """The media type and base64 data, if the URL carries them."""
        if not self.url.startswith("data:"):
            return None
        media_type, _, data = self.url.removeprefix("data:").partition(";base64,")
        return media_type, data


class File(Record):
    """A file that a user sent, or that a tool returned. Its content is in its message's `file_data`."""

    kind: Literal["file"] = "file"
    name: str
    media_type: MediaType
    size: int
    text: str = ""  # What could be read of a user's.
    pages: int | None = None  # Of a user's PDF.


class Pdf(Record):
    """A PDF in a prompt, for a provider that reads it itself. It is never stored."""

    kind: Literal["pdf"] = "pdf"
    name: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{PDF};base64,{self.data}"


class Reasoning(Record):
    """What a model thought before it answered."""

    kind: Literal["reasoning"] = "reasoning"
    text: str
    opaque: Json | None = None  # Signature or ciphertext, valid only for the model and prompt that made it.


class ToolCall(Record):
    """A model's request to run a tool."""

    kind: Literal["call"] = "call"
    id: str
    name: str
    arguments: str  # Always a JSON object, spelled as the model wrote it.
    unparsed: str | None = None  # What the model wrote, if that was no JSON object. Never run or replayed.
    opaque: Json | None = None
    prefilled: Json | None = None  # Rules' arguments, which override the model's.
    waits: bool = False  # For an approval, or for a client to run it.
    in_doubt: bool = False  # It may yet be refused, so what it says is delivered with its result.
    blocked: bool = Field(False, exclude_if=lambda blocked: not blocked)  # By a check.

    @property
    def effective_arguments(self) -> str:
        return to_json_text({**self.parsed(), **self.prefilled}) if self.prefilled else self.arguments

    def parsed(self) -> Json:
        arguments: Json = json.loads(self.arguments)
        return arguments

    def speech(self) -> str | None:
        """What this call says to the user, if it is a well-formed `send_message`."""
        message = {**self.parsed(), **(self.prefilled or {})}.get("message") if self.name == SEND_MESSAGE else None
        return message if isinstance(message, str) else None


class ToolResult(Record):
    """What a call returned, as the model is shown it."""

    kind: Literal["result"] = "result"
    call_id: str
    tool: str
    text: str
    ok: bool
    is_last: bool = True  # Of its step's results.
    speech: str | None = None  # Of a `send_message` that was in doubt.
    stdout: list[str] | None = None
    stderr: list[str] | None = None


class Span(Record):
    """The positions that a summary covers, with those of the summaries that it was built on."""

    kind: Literal["span"] = "span"
    first: int
    end: int

    def covers(self, position: int) -> bool:
        return self.first <= position < self.end


class Decision(Record):
    """Someone's answer to a call that waits."""

    kind: Literal["decision"] = "decision"
    call_id: str
    consent: Consent
    decided_by: str  # The name that they gave.
    actor: str | None = None  # Who it really was.
    reason: str | None = None
    arguments: Json | None = None  # In place of the model's.
    result: str = ""  # This and the rest come from a client that has run its own tool.
    ok: bool = True
    stdout: list[str] | None = None
    stderr: list[str] | None = None


Part = Annotated[
    Text | Image | File | Pdf | Reasoning | ToolCall | ToolResult | Decision | Span, Field(discriminator="kind")
]


class Closing(Record):
    """Marks the notice that ends a request which was never finished."""

    first: int  # The position at which the request began.
    caller: str  # A digest of who made it.


class Message(Record):
    """One item of a conversation, in a form that belongs to no provider."""

    id: str = Field(default_factory=lambda: new_id("message"))
    role: Role
    parts: list[Part]
    created_at: datetime = Field(default_factory=now)
    position: int = 0  # Its place in the conversation, given when it is stored.
    tokens: int = 0  # Its size in a prompt, unclipped and without reasoning.
    reasoning_tokens: int = 0
    run_id: str | None = None
    step_id: str | None = None
    call_index: int | None = None  # On a tool result: which of the step's calls it answers.
    name: str | None = None
    otid: str | None = None
    sender_id: str | None = None
    monologue: bool = False  # MemGPT style: its prose and `thinking` arguments are thoughts, not speech.
    rejected: bool = False  # It broke the response format, or a check refused it, or it tells the model of that check.
    replaced_at: datetime | None = None  # When its turn was regenerated.
    awaited: bool = False  # The agent that sent it waits for the reply.
    cites: list[str] = Field(default_factory=list)  # The ids of what it quotes: one for each line, or one for all.
    copy_of: str | None = None  # In a fork: the original, which is the one that recall shows.
    closing: Closing | None = None
    audience: Audience | None = None  # That of its turn. What was imported, or stored by an older release, has none.
    file_data: list[str] | None = None  # Its files in base64. Most queries leave this out.

    @property
    def files(self) -> list[File]:
        return [part for part in self.parts if isinstance(part, File)]

    @property
    def file_links(self) -> list[FileLink]:
        return [FileLink(**dict(file), url=f"/v1/messages/{self.id}/files/{n}") for n, file in enumerate(self.files)]

    @property
    def calls(self) -> list[ToolCall]:
        return [] if self.role is Role.APPROVAL else [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def request(self) -> ToolCall | None:
        """The call of a script for which it asks approval. No result follows it, so it is not among its `calls`."""
        asked = (part for part in self.parts if isinstance(part, ToolCall))
        return next(asked, None) if self.role is Role.APPROVAL else None

    def call_at(self, index: int) -> ToolCall:
        return self.request or self.calls[index]

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.parts if isinstance(part, Text | ToolResult))

    @property
    def spoken(self) -> str:
        """What it said to its reader. This is what recall searches."""
        if self.rejected or self.replaced_at or self.role in (Role.NOTICE, Role.SUMMARY):
            return ""
        if speech := self._late_speech:
            return speech
        if self.role is Role.USER and self.files:
            return self.written[: len(self.text) + SEARCHED_FILE_CHARS]
        said = [None if self.monologue else self.text, *(call.speech() for call in self.calls if not call.in_doubt)]
        return "\n".join(filter(None, said))

    @property
    def is_from_outside(self) -> bool:
        """Of a run's input: whether a caller wrote it, as a chat client does its whole history."""
        return self.role not in (Role.NOTICE, Role.APPROVAL)

    @property
    def is_held_back(self) -> bool:
        """Whether only those who ask for errors are shown it. A reply in the wrong format still makes its calls."""
        return bool(self.replaced_at) or (self.rejected and all(call.blocked for call in self.calls))

    @property
    def voice(self) -> Role:
        """Whose words `spoken` gives."""
        return Role.ASSISTANT if self._late_speech else self.role

    @property
    def _late_speech(self) -> str | None:
        return next((part.speech for part in self.parts if isinstance(part, ToolResult)), None)

    @property
    def span(self) -> Span:
        return next(part for part in self.parts if isinstance(part, Span))

    @property
    def is_erased(self) -> bool:
        return self.text == ERASED

    @property
    def written(self) -> str:
        """Its text followed by its calls, or by a user's files. Pointers into recall count characters of this."""
        files = [f"{file.name}:\n{file.text}" for file in self.files] if self.role is Role.USER else []
        return "\n".join(filter(None, [self.text, *(f"{call.name}({call.arguments})" for call in self.calls), *files]))


def last_said(of_turn: Sequence[Message]) -> str:
    """What reached the caller from the last step that said anything."""
    said: dict[str | None, list[str]] = {}
    for message in of_turn:
        if message.voice is Role.ASSISTANT and message.step_id and message.spoken and not message.copy_of:
            said.setdefault(message.step_id, []).append(message.spoken)
    return "\n".join(next(reversed(said.values()), []))


class Delta(Record):
    """A piece of a reply that the model is still writing."""

    part: int
    kind: Literal["text", "reasoning", "call"]
    offset: int
    text: str
    call_id: str = ""
    tool: str = ""


class Preview(Record):
    """Deltas on their way to a stream. Each attempt at a reply has its own message id."""

    message_id: str
    step_id: str
    monologue: bool
    deltas: list[Delta]

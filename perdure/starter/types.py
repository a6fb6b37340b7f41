"""What the client and the workflow helper return. Plain dataclasses, so that any Temporal converter can carry them."""

from base64 import b64encode
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

Audience = Literal["customer", "internal"]
IfBusy = Literal["queue", "merge", "steer", "interrupt", "reject"]
# Of a message's options.
SENT_AS_GIVEN = ("audience", "aside", "max_steps", "if_busy", "merge_seconds", "respond", "conversation_key")


class PerdureError(Exception):
    """The server refused a request, or could not be reached. `status` is HTTP's, or None if there was no answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class WaitingCall:
    """A tool call that waits for approval."""

    tool_call_id: str
    name: str
    arguments: str  # JSON.


@dataclass(frozen=True)
class File:
    """A file to send with a message, or for a tool to return."""

    name: str
    data: bytes = field(repr=False)
    media_type: str | None = None  # By default, as its content and name say.

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes | bytearray):
            raise TypeError(f"The `data` of {self.name} must be bytes. For a text, use its `encode()`.")

    def as_json(self) -> dict[str, Any]:
        return {"name": self.name, "media_type": self.media_type, "data": b64encode(self.data).decode()}


@dataclass(frozen=True)
class ReturnedFile:
    """A file that a tool returned. The client's `download` gets its content."""

    name: str
    media_type: str
    size: int
    url: str  # A path on the server.


@dataclass(frozen=True)
class Reply:
    """How a run ended or paused, and what the agent said last."""

    status: Literal["awaiting_approval", "completed", "failed", "cancelled"]
    text: str = ""
    run_id: str | None = None  # None if the message was refused.
    error: str | None = None
    approvals: list[WaitingCall] = field(default_factory=list)  # If it has completed, these were deferred.
    files: list[ReturnedFile] = field(default_factory=list)

    @classmethod
    def from_json(cls, sent: dict[str, Any]) -> "Reply":
        calls = [WaitingCall(c["tool_call_id"], c["name"], c["arguments"]) for c in sent.get("approvals") or ()]
        files = [ReturnedFile(f["name"], f["media_type"], f["size"], f["url"]) for f in sent.get("files") or ()]
        return cls(sent["status"], sent["text"], sent["run_id"], sent.get("error"), calls, files)


@dataclass(frozen=True)
class Retried:
    """What came of retrying many runs, by the id of each."""

    retried: dict[str, str | None]  # The id of the run that goes on, or None in a dry run.
    skipped: dict[str, str]  # Why.


@dataclass(frozen=True)
class TalkKey:
    """An API key for a customer's browser."""

    id: str  # For `revoke_key`.
    key: str = field(repr=False)
    expires_at: datetime


@dataclass(frozen=True)
class Block:
    """A labelled text that is always in an agent's view."""

    id: str
    label: str
    value: str
    description: str | None
    limit: int
    read_only: bool
    version: int


@dataclass(frozen=True)
class Agent:
    """An agent, with its blocks as they were when it was read."""

    id: str
    key: str | None
    name: str
    model: str
    tags: list[str]
    blocks: list[Block]
    tools: list[str] = field(default_factory=list)
    version: int = 1  # For `update_agent`'s `if_version`.
    template: str | None = None
    template_version: int | None = None
    paused: bool = False


@dataclass(frozen=True)
class Template:
    """A template, and how its versions are dealt out."""

    name: str
    version: int  # What its agents are on, but for the canary's share.
    canary: int | None
    rollout: float  # The canary's share, or 1.
    latest: int
    agents: int
    paused: bool = False


@dataclass(frozen=True)
class Usage:
    """What some runs have used."""

    group: str | None
    runs: int
    failed_runs: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    cost: float | None  # US dollars. None if any part of it is unknown.
    known_cost: float  # That of the tokens which have a price.
    unpriced_tokens: int
    unpriced_models: list[str]
    checks_passed: int = 0
    checks_retried: int = 0
    checks_blocked: int = 0
    checks_failed: int = 0


@dataclass(frozen=True)
class Fact:
    """A statement, with the time for which it holds."""

    id: str
    subject: str
    predicate: str
    object: str
    valid_from: datetime
    valid_to: datetime | None


@dataclass(frozen=True)
class Found:
    """A message or a passage."""

    id: str
    text: str
    created_at: datetime
    name: str | None = None  # The speaker.
    excerpt: str | None = None  # Of a message: the part that matched, if it is long.


@dataclass(frozen=True)
class Remembered:
    """A transcript that has been stored, and what has been learned from it so far."""

    message_ids: list[str]
    status: Literal["learning", "learned"]
    error: str | None  # Why the latest pass failed. It will be tried again.
    passes: list[dict[str, Any]]  # Each with its changes to `blocks`, and all its `writes`.


@dataclass(frozen=True)
class RecalledItem:
    """One block, fact, message or passage that `recall` has chosen."""

    kind: str
    id: str
    text: str
    score: float | None
    source: str | None
    created_at: datetime | None


@dataclass(frozen=True)
class Recalled:
    """Text for a prompt, and what it is made of."""

    text: str
    items: list[RecalledItem]
    tokens: int


@dataclass(frozen=True)
class Event:
    """One piece of a stream. `data` is the whole of it, in the shape that Letta's clients know."""

    type: str  # Such as `assistant_message`, `tool_call_message` or `stop_reason`.
    text: str  # What the agent says in it, if anything.
    data: dict[str, Any]

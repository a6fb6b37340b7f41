"""What other services send to an agent's workflow, as plain JSON."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictBool, model_validator

from perdure.domain.base import Json, Record
from perdure.domain.errors import Invalid
from perdure.domain.models.formats import AskedFormat
from perdure.domain.runs.attachments import SentFile
from perdure.domain.runs.busy import IfBusy, MergeSeconds, check_sending
from perdure.domain.runs.limits import MOST_STEPS
from perdure.domain.runs.requesters import Audience, RequestContext
from perdure.domain.text import clean_text, parse_json
from perdure.domain.tools.tools import CROSSING_BYTES

MESSAGE_SIGNAL = "message"
APPROVAL_SIGNAL = "approval"
PAUSE_SIGNAL, RESUME_SIGNAL, ANSWER_SIGNAL, RETRY_SIGNAL = "pause", "resume", "answer", "retry"
RESULT_SIGNAL = "result"
REPLY_SIGNAL = "reply"  # To the workflow behind a Nexus operation.
UNDECODABLE = b'"undecodable"'  # Stands for a payload that the operator's codec cannot decode.
_QUOTED_BYTES = 10_000

Name = Annotated[str, Field(min_length=1, max_length=256)]


class Signal(Record):
    """A signal as it came, whatever is wrong with it."""

    id: str
    name: str
    body: str
    flaw: str | None = None
    traceparent: str | None = None

    @classmethod
    def received(cls, signal_id: str, name: str, arguments: Sequence[bytes]) -> Self:
        """Wraps a signal's raw arguments.

        Runs in the workflow, so it must be quick, and neither raise nor return anything large.
        """
        data = b" ".join(arguments)
        quoted = cls(id=signal_id, name=clean_text(name), body=data[:_QUOTED_BYTES].decode(errors="replace"))
        if name in (PAUSE_SIGNAL, RESUME_SIGNAL) and data in (b"", b"null"):
            return quoted.but(body="{}")
        if len(arguments) != 1:
            return quoted.but(flaw=f"It must have one argument, a JSON object, and it has {len(arguments)}.")
        if data == UNDECODABLE:
            return quoted.but(flaw="PERDURE_TEMPORAL_CODEC cannot decode it. Give its sender the same codec.")
        if len(data) > CROSSING_BYTES:
            flaw = f"It takes {len(data)} bytes, and the limit is {CROSSING_BYTES}. Send a longer text over REST."
            return quoted.but(body=_address_in(data) or quoted.body, flaw=flaw)
        try:
            return quoted.but(body=data.decode())
        except UnicodeDecodeError:
            return quoted.but(flaw="It is not UTF-8.")

    def checked(self) -> Json:
        if self.flaw:
            raise Invalid(self.flaw)
        return self.parsed()

    def quotable(self) -> str:
        """Its body up to any secrets, which a sender may have put in by mistake."""
        return clean_text(self.body).partition('"secrets"')[0]

    def parsed(self) -> Json:
        try:
            body = parse_json(self.body)
        except ValueError as error:
            raise Invalid(f"It is not usable JSON: {error}") from None
        if not isinstance(body, dict):
            raise Invalid("It must be a JSON object.")
        return body


def _address_in(data: bytes) -> str | None:
    with suppress(ValueError, RecursionError, AttributeError):
        body = json.loads(data)
        return json.dumps({name: body.get(name) for name in ("key", "reply_to")})[:_QUOTED_BYTES]
    return None


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class ReplyAddress(BaseModel):
    """The workflow and signal that an answer goes to."""

    workflow_id: str = Field(min_length=1, max_length=1000)
    signal: Name


class _ExactReplyAddress(ReplyAddress, _Body):
    pass


class Envelope(BaseModel, coerce_numbers_to_str=True):
    """As much of a message as it takes to tell its sender that it was refused."""

    key: str | None = None
    reply_to: ReplyAddress


class MessageBody(_Body):
    """A message, in a signal or a Nexus operation."""

    text: str = Field(pattern=r"\S")
    key: str | None = Field(None, max_length=256)  # Empty is absent, here and below: Go sends its zero values.
    sender: str | None = Field(None, max_length=256)
    conversation_id: str | None = None
    conversation_key: str | None = Field(None, max_length=256)
    audience: Audience | Literal[""] | None = None
    aside: StrictBool | None = None
    context: RequestContext | None = None
    response_format: AskedFormat | None = None
    files: list[SentFile] | None = None
    max_steps: int | None = Field(None, ge=0, le=MOST_STEPS)
    if_busy: Annotated[IfBusy | None, BeforeValidator(lambda given: given or None)] = None
    merge_seconds: MergeSeconds | None = None
    respond: StrictBool | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.conversation_id and self.conversation_key:
            raise ValueError("give either `conversation_id` or `conversation_key`")
        check_sending(self.if_busy, self.merge_seconds, respond=self.respond is not False, aside=bool(self.aside))
        return self

    @model_validator(mode="before")
    @classmethod
    def _has_no_secrets(cls, body: Json) -> Json:
        if body.get("secrets"):
            raise ValueError("`secrets` would stay in Temporal's history. Send them over REST, from an activity")
        return {name: value for name, value in body.items() if name != "secrets"}


class MessageSignal(MessageBody):
    """The body of the signal `message`."""

    reply_to: _ExactReplyAddress | None = None


class NexusMessage(MessageBody):
    """The input of the Nexus operation `ask`."""

    agent_id: str = Field(min_length=1, max_length=300)
    template: str | None = Field(None, max_length=100)
    through_approvals: bool = False
    known_calls: list[Name] | None = None  # That these wait for approval is no news to the caller.


class ApprovalBody(_Body):
    """The body of the signal `approval`."""

    tool_call_id: Name
    approve: StrictBool
    reason: str | None = Field(None, max_length=10_000)
    approver: str | None = Field(None, max_length=256)
    conversation_id: str | None = None
    arguments: Json | None = None

    @model_validator(mode="after")
    def _only_an_approval_edits(self) -> Self:
        if self.arguments is not None and not self.approve:
            raise ValueError("`arguments` needs `approve` to be true")
        return self


class NexusApproval(ApprovalBody):
    """The input of the Nexus operation `answer_approval`."""

    agent_id: str = Field(min_length=1, max_length=300)


class Empty(_Body):
    """The body of the signals `pause` and `resume`."""


class Pausable(_Body):
    """The input of the Nexus operations `pause` and `resume`."""

    agent_id: str | None = Field(None, max_length=300)
    template: str | None = Field(None, max_length=100)

    @model_validator(mode="after")
    def _names_one(self) -> Self:
        if bool(self.agent_id) == bool(self.template):
            raise ValueError("give either `agent_id` or `template`")
        return self


class AnswerBody(_Body):
    """The body of `answer`."""

    run_id: Name
    text: str = Field(pattern=r"\S")
    name: Name


class RetryBody(_Body):
    """The body of `retry`."""

    run_id: Name
    max_steps: int | None = Field(None, ge=0, le=MOST_STEPS)


class ResultBody(_Body):
    """The body of `result`."""

    idempotency_key: Name
    ok: StrictBool = True
    value: Any = None

"""What other services send to an agent's workflow, as plain JSON."""

from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, StrictBool

from perdure.domain.base import Record
from perdure.domain.text import clean_text, parse_json, to_json_text
from perdure.domain.tools import CROSSING_BYTES

MESSAGE_SIGNAL = "message"
APPROVAL_SIGNAL = "approval"
_QUOTED_BYTES = 10_000

Name = Annotated[str, Field(min_length=1, max_length=256)]


class Signal(Record):
    """A signal as it came, whatever is wrong with it."""

    id: str
    name: str
    body: str
    flaw: str | None = None

    @classmethod
    def received(cls, signal_id: str, name: str, arguments: Sequence[bytes]) -> Self:
        """Runs in the workflow, so it must neither raise nor return anything large."""
        data = b" ".join(arguments)
        quoted = cls(
            id=signal_id, name=clean_text(name), body=clean_text(data[:_QUOTED_BYTES].decode(errors="replace"))
        )
        if len(arguments) != 1:
            return quoted.but(flaw=f"It must have one argument, a JSON object, and it has {len(arguments)}.")
        try:
            body = parse_json(data)
        except ValueError as error:
            return quoted.but(flaw=f"It is not usable JSON: {error}")
        if not isinstance(body, dict):
            return quoted.but(flaw="It must be a JSON object.")
        if len((text := to_json_text(body)).encode()) <= CROSSING_BYTES:
            return quoted.but(body=text)
        address = to_json_text({name: body.get(name) for name in ("key", "reply_to")})
        flaw = f"It takes {len(data)} bytes, and the limit is {CROSSING_BYTES}. Send a longer text over REST."
        return quoted.but(body=address[:_QUOTED_BYTES], flaw=flaw)


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class ReplyAddress(BaseModel):
    workflow_id: str = Field(min_length=1, max_length=1000)
    signal: Name


class _ExactReplyAddress(ReplyAddress, _Body):
    pass


class Envelope(BaseModel, coerce_numbers_to_str=True):
    """As much of a message as it takes to tell its sender that it was refused."""

    key: str | None = None
    reply_to: ReplyAddress


class MessageSignal(_Body):
    text: str = Field(pattern=r"\S")
    key: str | None = Field(None, max_length=256)  # Empty is absent, here and below: Go sends its zero values.
    sender: str | None = Field(None, max_length=256)
    conversation_id: str | None = None
    reply_to: _ExactReplyAddress | None = None


class ApprovalSignal(_Body):
    tool_call_id: Name
    approve: StrictBool
    reason: str | None = Field(None, max_length=10_000)
    approver: str | None = Field(None, max_length=256)
    conversation_id: str | None = None

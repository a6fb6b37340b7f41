"""How a run went, and who is to be told."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from perdure.domain.base import Record
from perdure.domain.runs.attachments import FileLink


class ReplyTo(Record):
    """Another service's workflow."""

    kind: Literal["signal"] = "signal"
    workflow_id: str
    signal: str
    key: str
    may_be_gone: bool = False  # It ends at the first reply that it wants, so a later one is not missed.


class Webhook(Record):
    """An address that is told when a run pauses or ends."""

    kind: Literal["webhook"] = "webhook"
    url: str


class Asker(Record):
    """An agent that waits."""

    kind: Literal["asker"] = "asker"
    question_id: str


Listener = Annotated[ReplyTo | Webhook | Asker, Field(discriminator="kind")]


class WebhookAttempt(Record):
    """What came of the latest try at a webhook."""

    sent_at: datetime
    status_code: int | None = None
    error: str | None = None


class ReportStatus(StrEnum):
    """How a run stands, for whoever asked."""

    RUNNING = "running"  # Only for those who ask. It is never sent.
    AWAITING_APPROVAL = "awaiting_approval"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


class WaitingCall(Record):
    """A call that waits for approval."""

    tool_call_id: str
    name: str
    arguments: str


class Report(Record):
    """What a run's listeners are told."""

    run_id: str | None  # None if the message was refused.
    status: ReportStatus
    text: str = ""
    error: str | None = None  # Never a provider's own words, which may quote a key or a prompt.
    approvals: list[WaitingCall] | None = None
    files: list[FileLink] | None = None  # Those that its tools returned.
    waits_for: str | None = Field(None, exclude_if=lambda reason: reason is None)  # While it has not ended.

"""Calls that wait for consent, and the answers to them."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from perdure.domain.base import Json, Record, now
from perdure.domain.errors import Conflict
from perdure.domain.runs.calls import Call, Consent
from perdure.domain.runs.requesters import Requester


class Decision(Record):
    """Someone's answer to a call that waits."""

    kind: Literal["decision"] = "decision"
    call_id: str
    consent: Consent
    decided_by: str
    reason: str | None = None
    arguments: Json | None = None  # In place of the model's.
    result: str = ""  # This and the rest come from a client that has run its own tool.
    ok: bool = True
    stdout: list[str] | None = None
    stderr: list[str] | None = None


class Deferral(Record):
    """What a call keeps while its conversation goes on without it."""

    call: Call  # Its outcome is that of the verdict's run.
    started_by: str | None = None
    state: str | None = None  # Of the flow, when it was asked for.
    requester: Requester | None = None  # Until the verdict.


class Approval(Record):
    """A call that waits, or waited, for a person's consent or a client's result."""

    id: str
    tenant_id: str
    agent_id: str
    conversation_id: str
    run_id: str  # The run that asked.
    step_id: str
    call_index: int
    message_id: str
    call_id: str
    tool: str
    arguments: str
    for_client: bool
    status: Consent = Consent.PENDING
    decision: Decision | None = None
    next_run_id: str | None = None  # The run that went on.
    created_at: datetime = Field(default_factory=now)
    expires_at: datetime
    decided_at: datetime | None = None
    deferral: Deferral | None = None

    @property
    def is_open(self) -> bool:
        """Whether it is deferred, and has no result yet."""
        return self.deferral is not None and self.deferral.call.outcome is None


class ApprovalPending(Conflict):
    """The conversation is paused, so a caller who waits for a reply would get none."""

    def __init__(self, waiting: list[Approval], *, discreet: bool = False) -> None:
        calls = ", ".join(f"{approval.tool} ({approval.call_id})" for approval in waiting)
        in_full = f"The agent is waiting for an answer about {calls}. Answer or cancel that first."
        super().__init__("The agent is waiting for an approval. Try again later." if discreet else in_full)
        self.message_id = waiting[0].message_id

"""Calls that wait for consent, and the answers to them."""

from datetime import datetime

from perdure.domain.base import Record
from perdure.domain.errors import Conflict
from perdure.domain.runs.calls import Call, Consent
from perdure.domain.runs.messages import Decision
from perdure.domain.runs.requesters import Requester
from perdure.domain.runs.waits import Wait, WaitKind


class Deferral(Record):
    """What a call keeps while its conversation goes on without it."""

    call: Call  # Its outcome is that of the verdict's run.
    started_by: str | None = None
    state: str | None = None  # Of the flow, when it was asked for.
    requester: Requester | None = None  # Until the verdict.


class Approval(Wait):
    """A call that waits, or waited, for a person's consent or a client's result. Its run is the one that asked."""

    key: str  # The call's id, which the model chose.
    due_at: datetime
    result: Decision | None = None
    step_id: str
    call_index: int
    part: int = 0  # If a script has made it. Its message is then one of its own.
    message_id: str
    tool: str
    arguments: str
    next_run_id: str | None = None  # The run that went on.
    deferral: Deferral | None = None

    @property
    def for_client(self) -> bool:
        return self.kind is WaitKind.CLIENT

    @property
    def status(self) -> Consent:
        return self.result.consent if self.result else Consent.PENDING

    @property
    def is_open(self) -> bool:
        """Whether it is deferred, and has no result yet."""
        return self.deferral is not None and self.deferral.call.outcome is None


class ApprovalPending(Conflict):
    """The conversation is paused, so a caller who waits for a reply would get none."""

    def __init__(self, waiting: list[Approval], *, discreet: bool = False) -> None:
        calls = ", ".join(f"{approval.tool} ({approval.key})" for approval in waiting)
        in_full = f"The agent is waiting for an answer about {calls}. Answer or cancel that first."
        super().__init__("The agent is waiting for an approval. Try again later." if discreet else in_full)
        self.message_id = waiting[0].message_id

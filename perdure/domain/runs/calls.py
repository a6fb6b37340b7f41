"""A model's reply and its tool calls, as far as rules need to know them. They hold no text."""

from enum import StrEnum

from pydantic import Field

from perdure.domain.base import Record
from perdure.domain.ids import derived_id


class Outcome(StrEnum):
    """How a call ended."""

    SUCCESS = "success"
    ERROR = "error"
    REFUSED = "refused"  # Not run, so no rule counts it as called.
    DEFERRED = "deferred"  # Not run yet. It counts as called, but nothing follows from it.
    SET_ASIDE = "set_aside"  # It runs on, and its result will come as a message. For rules, it is as the last.


WAS_MADE = (Outcome.SUCCESS, Outcome.ERROR, Outcome.SET_ASIDE)


class Consent(StrEnum):
    """Where a call stands that must wait for someone."""

    PENDING = "pending"
    APPROVED = "approved"
    RETURNED = "returned"  # A client has run its own tool, and given the result.
    DENIED = "denied"
    EXPIRED = "expired"
    CANCELLED = "cancelled"
    DEFERRED = "deferred"  # This and the next are only ever a call's, and never an approval's.
    NOT_NEEDED = "not_needed"


class Call(Record):
    """A tool call as the workflow knows it: without its arguments or its result."""

    tool: str | None  # None if the agent has no such tool: an invented name is the model's text.
    heartbeat: bool = False
    consent: Consent | None = None
    outcome: Outcome | None = None
    matched: list[str] = Field(default_factory=list)  # The labels of the values that its result equals.
    script: "Progress | None" = None  # If it is a script that has made calls: where those have left the rules.


class Flaw(StrEnum):
    """What is wrong with a reply as a whole."""

    CUT_OFF = "cut_off"
    WRONG_FORMAT = "wrong_format"
    UNFINISHED = "unfinished"  # In its last step, the model says that there is more to do.
    SENT_BACK = "sent_back"  # By a check. None of its calls is made.


class Progress(Record):
    """Where the rules stand between two replies. Its size does not grow with them."""

    state_name: str | None
    counts: dict[str, int]
    last: Call | None
    step: tuple[Call, ...]
    withdrawn: frozenset[str]
    only_speech: bool
    flaw: Flaw | None
    wrong_formats: int
    replies: int
    replies_without_calls: int


class Reply(Record):
    """A model's reply as the workflow knows it: without its text."""

    calls: list[Call] = Field(default_factory=list)
    flaw: Flaw | None = None

    @property
    def must_wait(self) -> bool:
        return any(call.consent is Consent.PENDING for call in self.calls)


class Objection(StrEnum):
    """Why a call is not run."""

    NOT_ALLOWED = "not_allowed"
    ONE_CALL_ONLY = "one_call_only"
    WRONG_FORMAT = "wrong_format"
    TURN_OVER = "turn_over"
    NO_CONSENT = "no_consent"
    DEFERRED = "deferred"


def call_id(kind: str, step_id: str, index: int, part: int = 0) -> str:
    """An id that belongs to one call. `part` counts a script's calls from 1."""
    return derived_id(kind, step_id, index, part) if part else derived_id(kind, step_id, index)


def call_key(step_id: str, index: int, part: int = 0) -> str:
    """A call's idempotency key."""
    return call_id("call", step_id, index, part)

"""What becomes of a message that arrives while its conversation is busy."""

from enum import StrEnum
from typing import Annotated

from pydantic import Field

from perdure.domain.errors import Conflict

MOST_MERGE_SECONDS = 3600
MergeSeconds = Annotated[float, Field(ge=0, le=MOST_MERGE_SECONDS, allow_inf_nan=False)]


class IfBusy(StrEnum):
    """How a message goes about a turn that is under way."""

    QUEUE = "queue"
    MERGE = "merge"  # One turn, with the others that wait.
    STEER = "steer"  # Into the running turn, before its next model call.
    INTERRUPT = "interrupt"  # It cancels the running turn, and goes next.
    REJECT = "reject"


class Busy(Conflict):
    """A message that was not to wait would have had to."""


def check_sending(
    if_busy: IfBusy | None, merge_seconds: float | None, *, respond: bool = True, aside: bool = False
) -> None:
    """Raises ValueError for options that contradict each other."""
    if merge_seconds and if_busy not in (None, IfBusy.MERGE):
        raise ValueError(f"`merge_seconds` needs `if_busy` to be merge, and it is {if_busy}")
    if not respond and (merge_seconds or if_busy not in (None, IfBusy.QUEUE, IfBusy.REJECT)):
        raise ValueError("with `respond: false` there is no turn, so `if_busy` can only be queue or reject")
    if aside and (if_busy or merge_seconds or not respond):
        raise ValueError("an `aside` is answered at once, so it has no `if_busy`, `merge_seconds` or `respond`")

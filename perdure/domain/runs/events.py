"""What has happened to an agent, as its feed tells it."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from perdure.domain.base import Record

MAX_PROGRESS_CHARS = 2_000


class Event(Record):
    """It holds ids and names. Only a tool's progress has text."""

    seq: int = Field(description="It rises, with gaps. Give the last one that you have read as `after`.")
    kind: Literal["run", "step", "call", "wait", "memory", "progress"]
    ref: str = Field(description="The id of the run, step, wait or block, or the call's idempotency key.")
    status: str | None
    name: str | None = Field(description="A stop reason, the kind of a step or a wait, a tool, or a block's label.")
    text: str | None
    agent_id: str
    conversation_id: str
    run_id: str | None
    created_at: datetime

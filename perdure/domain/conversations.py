from datetime import datetime

from pydantic import BaseModel, Field

from perdure.domain.base import Record


class Window(Record):
    """Which messages the model sees, and how. All numbers but `tight_tokens` are positions."""

    start: int = 1
    kept: tuple[int, ...] = ()  # Input from before `start`, kept because its run was still going.
    tight_tokens: int = 0  # Messages up to `tight_through` are clipped to this size.
    tight_through: int = 0
    images_from: int = 0  # Earlier images are left out: a provider refused a prompt that held them.
    withheld: tuple[int, ...] = ()  # Shown as pointers into recall: a provider refused them.

    def holds(self, position: int) -> bool:
        return position >= self.start or position in self.kept


class Conversation(BaseModel):
    """One serial thread of messages. An agent's main conversation has the agent's id.

    Mutable: the store keeps it in step with the row, whose lock the reader holds.
    """

    id: str
    agent_id: str
    next_position: int = 0
    window: Window = Window()
    summary_id: str | None = None
    snapshot_id: str | None = None
    paused_run_id: str | None = None  # While it is set, nothing is claimed.
    state: str | None = None  # Of the agent's flow.
    seen_blocks: dict[str, int] = Field(default_factory=dict)  # The version of each block that the model knows.
    outdated: bool = False  # A notice stands in for someone else's edit, until the next run rebuilds.
    token_ratio: float = 1.0  # The provider's count of the last prompt, over ours.
    last_reply_at: datetime | None = None

"""A conversation, and which of its messages are in view."""

from datetime import datetime

from pydantic import BaseModel, Field

from perdure.domain.agents import PASS_RULES, Agent, AgentType
from perdure.domain.base import Record, now
from perdure.domain.models.models import Model


class Window(Record):
    """Which messages the model sees, and how. All numbers but `tight_tokens` and `edition` are positions."""

    start: int = 1
    kept: tuple[int, ...] = ()  # Input from before `start`, kept because its run was still going.
    tight_tokens: int = 0  # Messages up to `tight_through` are clipped to this size.
    tight_through: int = 0
    images_from: int = 0  # Earlier images are left out: a provider refused a prompt that held them.
    pdfs_from: int = 0  # Earlier PDFs are sent as their text, for the same reason.
    withheld: tuple[int, ...] = ()  # Shown as pointers into recall: a provider refused them.
    edition: int = 0  # Counts the erasures and regenerations that reached it.
    shrunk_through: int = 0  # Tools' results up to here are shown as pointers into recall, unless they are pinned.
    pinned: tuple[int, ...] = ()  # A user has asked that these never leave.

    def holds(self, position: int) -> bool:
        return position >= self.start or position in self.kept or position in self.pinned

    @property
    def before_start(self) -> list[int]:
        """The earlier positions that it holds."""
        return sorted({*self.kept, *(position for position in self.pinned if position < self.start)})

    def with_nothing_withheld(self) -> "Window":
        """What one model refused gets another chance with the next."""
        return self.but(withheld=(), images_from=0, pdfs_from=0)


class Side(Record):
    """Marks a conversation in which an agent works by itself: on a delegated task, or on learning from a transcript."""

    parent_id: str | None = None  # Of a task: the conversation that it came from.
    depth: int = 0
    instructions: str | None = None  # Of learning.

    def applied_to(self, agent: Agent) -> Agent:
        """Nobody reads along, and its plan has no rules of the agent's."""
        agent = agent.but(
            rules=[], flow=None, response_format=None, sleeptime=None, compaction=agent.compaction.but(warn=False)
        )
        if self.parent_id:
            return agent.but(type=AgentType.LETTA_V1, autoclear=False)
        return agent.but(type=AgentType.SLEEPTIME, instructions=self.instructions, rules=PASS_RULES, autoclear=True)


class Conversation(BaseModel):
    """Ordered messages with one context window. An agent's main conversation has the agent's id.

    Mutable: the store keeps it in step with the row, whose lock the reader holds.
    """

    id: str
    tenant_id: str
    agent_id: str
    title: str | None = None
    description: str | None = None
    hidden: bool = False
    holder: str | None = Field(None, exclude_if=lambda holder: holder is None)  # The customer who has started it.
    side: Side | None = Field(None, exclude_if=lambda side: side is None)
    model: Model | None = None  # This and the next override the agent's.
    context_window_limit: int | None = None
    next_position: int = 0
    window: Window = Window()
    summary_id: str | None = None
    snapshot_id: str | None = None
    state: str | None = None  # Of the agent's flow.
    seen_blocks: dict[str, int] = Field(default_factory=dict)  # What the model knows, by stamp.
    outdated: bool = False  # A notice stands in for someone else's edit, until the next run rebuilds.
    warned_start: int = 0  # Where the window started when the agent was last warned of memory pressure.
    token_ratio: float = 1.0  # The provider's count of the last prompt, over ours.
    last_reply_at: datetime | None = None
    archived_at: datetime | None = None
    created_at: datetime = Field(default_factory=now)
    updated_at: datetime = Field(default_factory=now)

    def applied_to(self, agent: Agent) -> Agent:
        """The agent as it is in this conversation."""
        agent = self.side.applied_to(agent) if self.side else agent
        if not self.model and not self.context_window_limit:
            return agent
        limit = self.context_window_limit or agent.context_window_limit
        return agent.but(model=self.model or agent.model, context_window_limit=limit)

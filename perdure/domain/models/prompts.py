"""A prompt: its stored start, and the whole as a dialect gets it."""

from dataclasses import dataclass
from datetime import datetime

from pydantic import Field

from perdure.domain.base import Record
from perdure.domain.models.models import Model, ResponseFormat
from perdure.domain.models.profiles import Profile
from perdure.domain.runs.conversations import Window
from perdure.domain.runs.messages import Message, Span
from perdure.domain.tools.tools import ToolSchema


class Section(Record):
    """One part of the system prompt, with its size."""

    text: str = ""
    tokens: int = 0


class Snapshot(Record):
    """The part of a prompt before the messages, and all that decides how the messages are shown."""

    id: str
    basis: str = ""  # A digest of the configuration that it was built from.
    model: Model
    profile: Profile = Profile()  # Means nothing if renderer 1 built it.
    context_window: int
    response_format: ResponseFormat | None = None
    timezone: str
    tools: list[ToolSchema] = Field(default_factory=list)
    tool_tokens: int = 0
    instructions: Section
    core_memory: Section = Section()
    facts: Section = Section()
    fact_ids: list[str] = Field(default_factory=list)  # One for each line.
    expires_at: datetime | None = None  # When a fact begins or ends.
    files: Section = Section()
    skills: Section = Section()
    external_memory: Section = Section()
    summary: Section = Section()
    occasions: Section = Section()  # When to call which tool. Last, since a small model heeds best what it read last.
    summary_id: str | None = None
    block_versions: dict[str, int] = Field(default_factory=dict)
    window: Window
    left_out: tuple[Span, ...] = ()  # Closed requests of other callers. Each ends at the notice that closed it.
    built_at: int = 0  # Reasoning from before this position was signed for another prompt.
    room: int = 0  # Tokens left for the summary and the messages.
    clip_tokens: int = 0  # No one message is shown larger than this.

    @property
    def system(self) -> str:
        return "\n\n".join(section.text for section in (*self._opening, self.summary, self.occasions) if section.text)

    @property
    def _opening(self) -> tuple[Section, ...]:
        return self.instructions, self.skills, self.core_memory, self.facts, self.files, self.external_memory

    @property
    def fixed_tokens(self) -> int:
        """What compaction cannot make smaller."""
        return self.tool_tokens + sum(section.tokens for section in (*self._opening, self.occasions))

    @property
    def summary_room(self) -> int:
        return min(self.room // 5, 4_000)


@dataclass(frozen=True)
class Prompt:
    """A request to any provider. Its messages have only the roles user, assistant and tool."""

    model: Model
    profile: Profile
    context_window: int
    system: str
    messages: list[Message]
    tools: list[ToolSchema]
    allowed_tools: list[str]
    must_call: bool
    max_output_tokens: int
    response_format: ResponseFormat | None
    cache_key: str

    @property
    def model_id(self) -> str:
        return self.profile.model_id or self.model.id

    @property
    def narrowed_tools(self) -> list[ToolSchema]:
        return [tool for tool in self.tools if tool.name in self.allowed_tools]

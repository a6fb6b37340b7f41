"""An agent's identity and configuration."""

from datetime import datetime
from enum import StrEnum

from pydantic import Field

from perdure.domain.base import Json, Record, now
from perdure.domain.models import Compaction, Model, ResponseFormat
from perdure.domain.rules import Flow, Rule


class AgentType(StrEnum):
    """The style in which an agent talks and calls tools."""

    LETTA_V1 = "letta_v1_agent"
    MEMGPT = "memgpt_agent"
    MEMGPT_V2 = "memgpt_v2_agent"
    SLEEPTIME = "sleeptime_agent"

    @property
    def heartbeats(self) -> bool:
        """Whether every step is a tool call, and the agent must ask for another."""
        return self in (AgentType.MEMGPT, AgentType.MEMGPT_V2)


class Sleeptime(Record):
    """Which agent keeps this one's memory, and how often it makes a pass."""

    helper_id: str
    frequency: int = 5  # Runs in a conversation.
    idle_seconds: float = 600


class Agent(Record):
    """An agent, less its memory and its tools, which have tables of their own."""

    id: str
    tenant_id: str
    key: str | None = None  # Its creator's own name for it, unique in the tenant.
    name: str
    description: str | None = None
    type: AgentType = AgentType.LETTA_V1
    instructions: str
    model: Model
    fallback_model: str | None = None
    tokens_per_day: int | None = None
    context_window_limit: int | None = None  # The user's choice, which wins over the model's window.
    compaction: Compaction = Compaction()
    response_format: ResponseFormat | None = None
    rules: list[Rule] = Field(default_factory=list)
    flow: Flow | None = None
    timezone: str = "UTC"
    autoclear: bool = False
    embedding: str
    sleeptime: Sleeptime | None = None
    serves_id: str | None = None  # Of a sleep-time agent: whose memory it keeps.
    max_open_files: int = 5
    open_file_chars: int = 20_000
    tags: list[str] = Field(default_factory=list)
    metadata: Json | None = None
    created_at: datetime = Field(default_factory=now)
    updated_at: datetime = Field(default_factory=now)

    @property
    def context_window(self) -> int:
        return self.context_window_limit or self.model.window

    @property
    def memory_id(self) -> str:
        """The agent whose recall, facts and archives this one uses."""
        return self.serves_id or self.id

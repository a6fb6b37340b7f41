from datetime import datetime
from enum import StrEnum

from pydantic import Field

from perdure.domain.base import Json, Record, now
from perdure.domain.models import Compaction, Model, ResponseFormat
from perdure.domain.rules import Flow, Rule


class AgentType(StrEnum):
    LETTA_V1 = "letta_v1_agent"
    MEMGPT = "memgpt_agent"
    MEMGPT_V2 = "memgpt_v2_agent"

    @property
    def heartbeats(self) -> bool:
        """Whether every step is a tool call, and the agent must ask for another."""
        return self is not AgentType.LETTA_V1


class Agent(Record):
    id: str
    tenant_id: str
    key: str | None = None  # Its creator's own name for it, unique in the tenant.
    name: str
    description: str | None = None
    type: AgentType = AgentType.LETTA_V1
    instructions: str
    model: Model
    context_window_limit: int | None = None  # The user's choice, which wins over the model's window.
    compaction: Compaction = Compaction()
    response_format: ResponseFormat | None = None
    rules: list[Rule] = Field(default_factory=list)
    flow: Flow | None = None
    timezone: str = "UTC"
    autoclear: bool = False
    archive_id: str
    tags: list[str] = Field(default_factory=list)
    metadata: Json | None = None
    created_at: datetime = Field(default_factory=now)
    updated_at: datetime = Field(default_factory=now)

    @property
    def context_window(self) -> int:
        return self.context_window_limit or self.model.window

"""An agent's identity and configuration."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from enum import StrEnum
from typing import Any

from pydantic import Field

from perdure.domain.base import Json, Record, now
from perdure.domain.chat import Chat
from perdure.domain.models.models import Compaction, Model, ResponseFormat
from perdure.domain.rules.checks import Check
from perdure.domain.rules.rules import Flow, Rule, RuleType
from perdure.domain.runs.busy import IfBusy
from perdure.domain.runs.limits import DEFAULT_MAX_STEPS, Budget
from perdure.domain.tools.tools import FINISH_EDITS

# These have the same name and form in requests, answers and agent files.
JOB_SETTINGS = ("max_steps", "if_busy", "merge_seconds", "budget", "checks", "chat")
# The fields of an agent that follow its template. The others are only what a new agent starts with.
FOLLOWED = (
    *("instructions", "model", "fallback_model", "tokens_per_day", "context_window_limit", "compaction"),
    *("memory_instructions", *JOB_SETTINGS),
    *("response_format", "rules", "flow", "autoclear", "max_open_files", "open_file_chars", "retention"),
)
FOLLOWED_PARTS = ("tools", "blocks", "folders", "sleeptime")
PASS_RULES = [Rule(type=RuleType.EXIT, tool_name=FINISH_EDITS)]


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


class SleeptimePace(Record):
    """How often a sleep-time agent makes a pass."""

    frequency: int = 5  # Runs in a conversation.
    idle_seconds: float = 600


class Sleeptime(SleeptimePace):
    """Which agent keeps this one's memory."""

    helper_id: str


class Retention(Record):
    """For how many days each kind of record is kept. None: for as long as the agent."""

    messages: float | None = None
    block_revisions: float | None = None
    runs: float | None = None


class Overrides(Record):
    """Where an agent goes its own way, and not its template's."""

    fields: list[str] = Field(default_factory=list)  # Of FOLLOWED and FOLLOWED_PARTS.
    tools: dict[str, bool] = Field(default_factory=dict)  # Those that were added, or else removed, one by one.
    gates: dict[str, bool] = Field(default_factory=dict)  # Whether each needs approval, even while a version lacks it.


class Agent(Record):
    """An agent, less its memory and its tools, which have tables of their own."""

    id: str
    tenant_id: str
    key: str | None = None  # Its creator's own name for it, unique in the tenant.
    name: str
    description: str | None = None
    type: AgentType = AgentType.LETTA_V1
    instructions: str
    memory_instructions: bool = True  # Whether ours on using its memory tools follow its own.
    model: Model
    fallback_model: str | None = None
    tokens_per_day: int | None = None
    max_steps: int = DEFAULT_MAX_STEPS
    if_busy: IfBusy = IfBusy.QUEUE
    merge_seconds: float = 0
    budget: Budget | None = None  # It covers its sleep-time agent too.
    checks: list[Check] = Field(default_factory=list)
    chat: Chat = Chat()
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
    retention: Retention | None = None
    version: int = 1  # Counts the changes to its settings and tools.
    template: str | None = None
    template_version: int | None = None  # The one that has been applied to it. Its next run may bring another.
    overrides: Overrides | None = None
    ancestors: list[str] = Field(default_factory=list)  # Of a fork: the agents that it descends from.
    created_at: datetime = Field(default_factory=now)
    updated_at: datetime = Field(default_factory=now)

    @property
    def context_window(self) -> int:
        return self.context_window_limit or self.model.window

    @property
    def memory_id(self) -> str:
        """The agent whose recall, facts and archives this one uses."""
        return self.serves_id or self.id

    @property
    def with_helper(self) -> list[str]:
        """Its id, and that of its sleep-time agent if it has one."""
        return [self.id, *([self.sleeptime.helper_id] if self.sleeptime else [])]

    @property
    def model_handles(self) -> list[str]:
        """Of the models that its own settings have it call."""
        summarizer = self.compaction.model.handle if self.compaction.model else None
        judges = [check.model for check in self.checks]
        return [handle for handle in (self.model.handle, summarizer, self.fallback_model, *judges) if handle]

    def revised(self, **changes: Any) -> "Agent":
        return self.but(**changes, version=self.version + 1, updated_at=now())

    def has_own(self, field: str) -> bool:
        return bool(self.overrides and field in self.overrides.fields)

    def overriding(
        self,
        fields: Iterable[str] = (),
        tools: Mapping[str, bool] | None = None,
        gates: Mapping[str, bool] | None = None,
    ) -> "Agent":
        """The agent with those fields and tools as its own. Without a template, all of them are anyway."""
        if not self.template:
            return self
        own = self.overrides or Overrides()
        followed = {*own.fields, *fields}.intersection(FOLLOWED + FOLLOWED_PARTS)
        tools, gates = {**own.tools, **(tools or {})}, {**own.gates, **(gates or {})}
        return self.but(overrides=Overrides(fields=sorted(followed), tools=tools, gates=gates))

    def no_longer_overriding(self, fields: set[str]) -> "Agent":
        own = self.overrides or Overrides()
        tools = {} if "tools" in fields else own.tools
        return self.but(overrides=own.but(fields=sorted(set(own.fields) - fields), tools=tools))

    def for_helper(self, model: Model | None) -> Json:
        """The fields that its sleep-time agent takes from it. Without a `model`, that too."""
        return {
            "model": model or self.model,
            "context_window_limit": None if model else self.context_window_limit,
            "fallback_model": self.fallback_model,
            "tokens_per_day": self.tokens_per_day,
        }

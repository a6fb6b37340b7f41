"""Letta's shapes for agents."""

from datetime import datetime
from functools import cache
from typing import Annotated, Any, ClassVar, Literal
from zoneinfo import available_timezones

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from perdure.api.archives.shapes import ArchiveResponse, ChoosesEmbedding
from perdure.api.blocks.shapes import BlockCreate, BlockResponse, Version
from perdure.api.messages.inputs import MAX_MESSAGES, MessageInput
from perdure.api.messages.shapes import LettaMessage
from perdure.api.rules.shapes import FlowInput, ToolRule
from perdure.api.server.model_shapes import (
    CompactionInput,
    ContextWindow,
    EmbeddingConfig,
    Handle,
    LlmConfig,
    LlmConfigInput,
    ModelSettingsInput,
    OutputTokens,
    ReasoningTokens,
    ResponseFormatInput,
)
from perdure.api.shapes import Document, Input, Name, PageQuery, Small, Tags
from perdure.api.tools.shapes import ToolResponse
from perdure.domain.agents import FOLLOWED, FOLLOWED_PARTS, Agent, AgentType, Retention, Sleeptime
from perdure.domain.base import Json, given
from perdure.domain.chat import Chat
from perdure.domain.memory.skills import MAX_SKILLS
from perdure.domain.rules.checks import Check, Checks
from perdure.domain.rules.rules import Flow
from perdure.domain.runs.busy import IfBusy, MergeSeconds
from perdure.domain.runs.limits import Budget, MaxSteps
from perdure.domain.runs.requesters import SecretName
from perdure.domain.runs.stop_reasons import StopReason
from perdure.domain.templates import TEMPLATE_NAME
from perdure.store.agents.agents import AgentFilter, AgentOrder

MAX_BLOCKS = MAX_TOOLS = MAX_RULES = 1_000

Secrets = Annotated[dict[SecretName, Annotated[str, Field(max_length=100_000)]], Field(max_length=200)]

# What an agent can override, and each one's name in requests.
OVERRIDES = {name: name for name in FOLLOWED + FOLLOWED_PARTS} | {
    "instructions": "system",
    "compaction": "compaction_settings",
    "rules": "tool_rules",
    "autoclear": "message_buffer_autoclear",
    "max_open_files": "max_files_open",
    "open_file_chars": "per_file_view_window_char_limit",
}

_timezones = cache(available_timezones)


def _known_timezone(name: str) -> str:
    if name not in _timezones():
        raise ValueError(f"{name!r} is not an IANA time zone, such as Europe/Lisbon")
    return name


def _no_flag(name: Any) -> Any:
    """Letta's clients have a flag of this name, which is off."""
    return name or None


def _overridable(name: str) -> str:
    if name not in OVERRIDES.values():
        raise ValueError(f"must be one of {', '.join(OVERRIDES.values())}")
    return name


TemplateName = Annotated[str, Field(pattern=TEMPLATE_NAME)]
Frequency = Annotated[int, Field(ge=1, le=100_000, description="A pass follows this many runs in a conversation.")]


class SleeptimeInput(Input):
    model: Handle | None = None
    frequency: Frequency | None = None
    idle_seconds: float | None = Field(None, gt=0, le=10**8, description="So does this much silence.")

    def pace(self) -> Json:
        return self.given("frequency", "idle_seconds")


Days = Annotated[float, Field(gt=0, le=36_500, strict=True)]


class RetentionInput(Input):
    messages: Days | None = None
    block_revisions: Days | None = Field(None, description="Counted from when a newer one replaced each.")
    runs: Days | None = Field(None, description="With their steps and prompts.")

    @model_validator(mode="before")
    @classmethod
    def _one_number_for_all(cls, data: Any) -> Any:
        if isinstance(data, str):
            raise ValueError("must be a number of days, such as 90, or have one for each kind")
        return dict.fromkeys(cls.model_fields, data) if isinstance(data, int | float) else data

    def retention(self) -> Retention | None:
        return Retention(**dict(self)) if self.model_fields_set else None


class AgentSettings(ChoosesEmbedding):
    unsupported: ClassVar[tuple[str, ...]] = (
        *("base_template_id", "template_id", "project_id", "hidden", "identity_ids"),
        *("message_ids", "last_run_completion", "last_run_duration_ms", "last_stop_reason"),
    )

    name: Name | None = None
    description: str | None = Field(None, max_length=10_000)
    system: Small[str] | None = Field(None, description="The agent's instructions. Its memory is shown after them.")
    memory_instructions: bool | None = Field(
        None, description="Ours. False leaves out the lines on using its memory tools, which follow a `system`."
    )
    model: Handle | None = None
    model_settings: ModelSettingsInput | None = None
    fallback_model: Handle | Literal["", "default"] | None = Field(
        None, description="Ours. For outages of its model. Empty: none. `default`: the server's."
    )
    tokens_per_day: int | None = Field(None, ge=0, le=10**15, description="Ours. 0: no limit but the server's.")
    max_steps: MaxSteps | None = Field(None, description="Ours. For each message that names none.")
    if_busy: IfBusy | None = Field(None, description="Ours. Likewise.")
    merge_seconds: MergeSeconds | None = Field(None, description="Ours. Likewise, for those that merge.")
    budget: Budget | None = Field(None, description="Ours. `{}`: none.")
    checks: Checks | None = Field(None, description="Ours. On its input, its calls and its words.")
    chat: Chat | None = Field(None, description="Ours. What a talk key is shown, and the tools that its page runs.")
    context_window_limit: ContextWindow | None = None
    compaction_settings: CompactionInput | None = None
    response_format: ResponseFormatInput | None = None
    enable_sleeptime: bool | None = None
    sleeptime: SleeptimeInput | None = Field(None, description="Ours. The sleep-time agent's settings.")
    folder_ids: list[str] | None = Field(None, max_length=100)
    source_ids: list[str] | None = Field(None, max_length=100)
    max_files_open: int | None = Field(None, ge=1, le=100)
    per_file_view_window_char_limit: int | None = Field(None, ge=1, le=10_000_000)
    timezone: Annotated[str, AfterValidator(_known_timezone)] | None = None
    message_buffer_autoclear: bool | None = None
    block_ids: list[str] | None = Field(None, max_length=MAX_BLOCKS)
    tool_ids: list[str] | None = Field(
        None,
        max_length=MAX_TOOLS,
        description="In an update, it replaces all but the memory tools. See `add_tools`.",
    )
    tool_rules: list[ToolRule] | None = Field(None, max_length=MAX_RULES)
    flow: FlowInput | None = Field(None, description="Ours. Named states, each with its instruction and tools.")
    secrets: Secrets | None = Field(None, description="Environment variables for Python tools. Replaces them all.")
    tags: Tags | None = None
    metadata: Document | None = None
    retention: RetentionInput | None = Field(
        None, description="Ours. Days to keep each, or one number. `{}`: for ever."
    )

    llm_config: LlmConfigInput | None = None
    tool_exec_environment_variables: Secrets | None = None
    max_tokens: OutputTokens | None = None
    parallel_tool_calls: bool | None = None
    reasoning: bool | None = None
    enable_reasoner: bool | None = None
    max_reasoning_tokens: ReasoningTokens | None = None

    def given_secrets(self) -> dict[str, str] | None:
        given = self.given("tool_exec_environment_variables", "secrets").values()
        return {name: value for secrets in given for name, value in secrets.items()} if given else None

    def given_folders(self) -> list[str] | None:
        given = self.given("source_ids", "folder_ids").values()
        return [folder_id for ids in given for folder_id in ids] if given else None


class AgentUpdate(AgentSettings):
    if_version: Version | None = Field(None, description="Ours. The change is refused unless the agent is at this one.")
    add_tools: list[str] = Field([], max_length=MAX_TOOLS, description="Ours. Names or ids. Its other tools stay.")
    include_base_tools: bool | None = Field(
        None, description="True attaches any of its type's own tools that it lacks. False: `tool_ids` are all it keeps."
    )
    remove_tools: list[str] = Field([], max_length=MAX_TOOLS, description="Ours. Names or ids.")
    template: TemplateName | Literal[""] | None = Field(None, description="Ours. One to join. Empty: leave its own.")
    drop_overrides: list[Annotated[str, AfterValidator(_overridable)]] = Field(
        [], max_length=100, description="Ours. Of its `overrides`, those that are to follow its template again."
    )

    def overridden_parts(self) -> list[str]:
        parts = {
            "tools": self.tool_ids,
            "blocks": self.block_ids,
            "folders": self.given_folders(),
            "sleeptime": self.sleeptime or self.enable_sleeptime,
        }
        return [*given(**parts)]


class AgentCreate(AgentSettings):
    unsupported = (
        *AgentSettings.unsupported,
        "from_template",
        "project",
        "memory_variables",
        "include_default_source",
    )
    without_effect = ("embedding_chunk_size",)

    key: Name | None = Field(None, description="Ours. If an agent already has this key, it is returned unchanged.")
    template: Annotated[TemplateName | None, BeforeValidator(_no_flag)] = Field(
        None, description="Ours. The template to put it on. What else the request gives is the agent's own."
    )
    agent_type: AgentType = AgentType.LETTA_V1
    memory_blocks: list[BlockCreate] = Field([], max_length=MAX_BLOCKS)
    tools: list[str] = Field([], max_length=MAX_TOOLS, description="Names.")
    skill_ids: list[str] = Field([], max_length=MAX_SKILLS, description="Ours. Skills to share.")
    include_base_tools: bool = True
    include_base_tool_rules: bool = True
    initial_message_sequence: list[MessageInput] = Field([], max_length=MAX_MESSAGES)


class IncludeQuery(Input):
    without_effect = ("include", "include_relationships")  # Blocks, tools and tags always come along.


class AgentPageQuery(PageQuery):
    without_effect = IncludeQuery.without_effect


class AgentQuery(AgentPageQuery):
    unsupported = ("base_template_id", "template_id", "project_id", "created_by_id", "identifier_keys", "identity_id")

    key: str | None = None
    template: str | None = Field(None, description="Ours.")
    name: str | None = None
    query_text: str | None = Field(None, description="Part of the name.")
    tags: list[str] = []
    match_all_tags: bool = False
    last_stop_reason: str | None = None
    order_by: AgentOrder = "created_at"
    sort_by: AgentOrder | None = None
    ascending: bool = False

    def filter(self) -> AgentFilter:
        return AgentFilter(
            self.name,
            self.query_text,
            self.tags,
            self.match_all_tags,
            last_stop_reason=self.last_stop_reason,
            key=self.key,
            template=self.template,
        )


class Memory(BaseModel):
    blocks: list[BlockResponse]


class Group(BaseModel):
    """How Letta's clients know an agent and its sleep-time agent."""

    id: str
    manager_type: Literal["sleeptime"] = "sleeptime"
    description: str = ""
    manager_agent_id: str
    agent_ids: list[str]
    sleeptime_agent_frequency: int
    idle_seconds: float

    @classmethod
    def of(cls, agent: Agent, settings: Sleeptime) -> "Group":
        return cls(
            id=agent.id.replace("agent", "group"),
            manager_agent_id=agent.id,
            agent_ids=[settings.helper_id],
            sleeptime_agent_frequency=settings.frequency,
            idle_seconds=settings.idle_seconds,
        )


class AgentState(BaseModel):
    id: str
    key: str | None
    name: str
    description: str | None
    agent_type: AgentType
    system: str
    memory_instructions: bool
    model: str
    model_settings: Json
    fallback_model: str | None
    tokens_per_day: int | None
    max_steps: int
    if_busy: IfBusy
    merge_seconds: float
    budget: Budget | None
    checks: list[Check]
    chat: Chat
    paused: bool = Field(description="Ours. By itself, or with its template.")
    llm_config: LlmConfig
    embedding: str
    embedding_config: EmbeddingConfig
    compaction_settings: Json
    response_format: Json | None
    timezone: str
    message_buffer_autoclear: bool
    message_ids: list[str] | None = Field(description="The messages in the context window. Null in a list of agents.")
    blocks: list[BlockResponse]
    memory: Memory
    tools: list[ToolResponse]
    tool_rules: list[Json]
    flow: Flow | None
    pending_approval: LettaMessage | None
    tags: list[str]
    metadata: Json | None
    created_at: datetime
    updated_at: datetime
    last_run_completion: datetime | None
    last_run_duration_ms: int | None
    last_stop_reason: StopReason | None
    sources: list[ArchiveResponse]
    max_files_open: int
    per_file_view_window_char_limit: int
    secrets: list[Json] = Field(description="Their names. The values are masked.")
    identities: list[Json] = []
    enable_sleeptime: bool
    managed_group: Group | None
    multi_agent_group: Group | None
    retention: Retention | None
    version: int = Field(description="Ours. For `if_version`.")
    template: str | None
    template_version: int | None = Field(description="Ours. The one that its next run will have.")
    overrides: list[str] = Field(description="Ours. The fields in which it does not follow its template.")

"""Which model an agent uses, and how."""

from enum import StrEnum
from typing import Annotated, Literal, TypeVar

from pydantic import Field

from perdure.domain.base import Json, Record

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]
T = TypeVar("T")
Unlisted = Annotated[T | None, Field(exclude_if=lambda value: value is None)]  # Left out of JSON when None.


class ModelSettings(Record):
    """None leaves the choice to Perdure or the provider."""

    max_output_tokens: int | None = None
    parallel_tool_calls: bool | None = None
    temperature: float | None = None
    frequency_penalty: float | None = None
    reasoning: bool | None = None
    reasoning_effort: Effort | None = None
    reasoning_budget: int | None = None
    verbosity: Verbosity | None = None
    # Only a chat client's request sets these. Unlisted, so that the hashes which are stored still match.
    top_p: Unlisted[float] = None
    top_k: Unlisted[int] = None
    presence_penalty: Unlisted[float] = None
    seed: Unlisted[int] = None
    stop: Unlisted[list[str]] = None

    def portable(self) -> "ModelSettings":
        """The settings that mean the same to every provider."""
        return ModelSettings(max_output_tokens=self.max_output_tokens, parallel_tool_calls=self.parallel_tool_calls)


class Model(Record):
    """A chat model, with its window and the settings that an agent uses it with."""

    handle: str  # `<provider>/<id>`
    window: int  # The model's own context window, as far as we could learn it.
    settings: ModelSettings = ModelSettings()
    listed: Json = Field(default_factory=dict)  # The fields of its profile that its server's listing told.

    @property
    def provider(self) -> str:
        return self.handle.partition("/")[0]

    @property
    def id(self) -> str:
        return self.handle.partition("/")[2]


class ResponseFormat(Record):
    """Replies must be JSON: any object, or whatever the schema describes."""

    json_schema: Json | None = None
    name: str | None = None
    strict: bool | None = None


class TurnFormat(Record):
    """One request's format, in place of its agent's."""

    wanted: ResponseFormat | None  # None: prose.


class CompactionMode(StrEnum):
    """How much of the window a compaction evicts, and who summarizes it."""

    SLIDING_WINDOW = "sliding_window"
    ALL = "all"


class Compaction(Record):
    """An agent's settings for compaction."""

    mode: CompactionMode = CompactionMode.SLIDING_WINDOW
    summarize: bool = True  # False: plain truncation.
    warn: bool = True  # Whether the agent gets to save what matters first.
    shrink_results: bool = False  # Whether old results become pointers before anything is evicted. On for new agents.
    share: float = 0.3  # The least part of the window's messages, by tokens, that one pass evicts.
    model: Model | None = None  # None: the agent's own.
    prompt: str | None = None
    summary_chars: int | None = 50_000


NEW_COMPACTION = Compaction(shrink_results=True)

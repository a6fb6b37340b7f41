"""What a model's server takes, and how it answers. docs/providers.md describes each field."""

import re
from typing import Literal

from pydantic import Field, PositiveInt, field_validator

from perdure.domain.base import Json, Record
from perdure.domain.models.models import Effort, Model

DialectName = Literal["chat", "responses", "messages", "ollama"]
ThinkingType = Literal["adaptive", "enabled", "disabled"]


class Profile(Record):
    """How to talk to one model on one endpoint.

    Each snapshot stores its profile, so that its prompts can be rendered again. A new field's default must therefore
    leave requests as they were without it.
    """

    dialect: DialectName = "chat"
    model_id: str | None = None  # What the server calls the model, if not what its handle does.

    forced_calls: bool = True
    guided_calls: bool = False
    parallel_calls_field: bool = True
    short_call_ids: bool = False
    call_signatures: bool = False
    user_after_tool: bool = True
    schemas: Literal["full", "plain_keys", "simple"] = "full"
    thought_argument: Literal["thinking", "step_note"] = "thinking"

    efforts: tuple[Effort, ...] | None = None  # None: not known, so any is sent.
    thinks_by_default: bool = False
    thinking_types: tuple[ThinkingType, ...] = ("adaptive", "enabled")
    no_reasoning_body: Json = Field(default_factory=dict)
    reasoning_back: Literal["with_calls", "always", "never"] = "with_calls"
    ask_for_encrypted_reasoning: bool = False

    output_limit_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    temperature_while_reasoning: bool = True
    refused_settings: tuple[Literal["temperature", "frequency_penalty", "verbosity"], ...] = ()
    response_format: Literal["json_schema", "json_object", "none"] = "json_schema"
    format_with_tools: bool = True
    images: bool = True
    image_links: bool = True
    pdfs: bool = False
    instructions_as_input: bool = False
    automatic_cache: bool = True
    stream_options: bool = True
    extra_body: Json = Field(default_factory=dict)

    control_tokens: bool = False
    inline_tags: bool = True
    overflow_wording: str | None = None
    embedding_batch: PositiveInt = 128


class ProfileOverrides(Profile, extra="forbid"):
    """The fields of a profile that an operator has set."""

    @field_validator("dialect")
    @classmethod
    def _set_elsewhere(cls, _: DialectName) -> DialectName:
        raise ValueError("set the endpoint's DIALECT instead")

    @field_validator("overflow_wording")
    @classmethod
    def _is_a_pattern(cls, pattern: str) -> str:
        try:
            return re.compile(pattern).pattern
        except re.error as error:
            raise ValueError(f"it is not a regular expression: {error}") from None


def first_profile(model: Model) -> Profile:
    """The profile under which renderer 1 made its requests. Its snapshots hold none, so this must never change."""
    if model.provider == "anthropic":
        return Profile(dialect="messages")
    efforts: tuple[Effort, ...] | None = None
    if model.id.startswith(("gpt-3", "gpt-4")):
        efforts = ()
    elif model.settings.reasoning is False and re.match(r"o\d", model.id):
        efforts = ("low",)
    newer = model.id.startswith(("gpt-5", "gpt-6", "o1", "o3", "o4"))
    return Profile(
        dialect="responses" if model.provider == "openai" else "chat",
        efforts=efforts,
        output_limit_field="max_completion_tokens" if newer else "max_tokens",
    )

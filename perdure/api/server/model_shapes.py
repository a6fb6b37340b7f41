"""Model settings, response formats and compaction settings."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from perdure import schema_checks
from perdure.api.shapes import Document, Input, Name
from perdure.domain.base import Json, given
from perdure.domain.models.formats import AskedFormat, TurnSchema
from perdure.domain.models.models import (
    Compaction,
    CompactionMode,
    Effort,
    Model,
    ModelSettings,
    ResponseFormat,
    TurnFormat,
    Unlisted,
    Verbosity,
)
from perdure.llm.catalog import Catalog
from perdure.llm.embeddings import LOCAL_WIDTH
from perdure.settings import LOCAL_EMBEDDING

Handle = Annotated[Name, Field(description="`<provider>/<model id>`")]
ContextWindow = Annotated[int, Field(ge=1_000, le=100_000_000)]
OutputTokens = Annotated[int, Field(ge=1, le=10_000_000)]
ReasoningTokens = Annotated[int, Field(ge=0, le=10_000_000)]
Temperature = Annotated[float, Field(ge=0, le=2)]


class ResponseFormatInput(Input, AskedFormat):
    json_schema: Document | None = Field(None, description="A JSON Schema, bare or as `{name, schema, strict}`.")

    async def response_format(self) -> ResponseFormat | None:
        return await schema_checks.checked_format(self)


class TurnFormatInput(ResponseFormatInput):
    json_schema: TurnSchema | None = Field(None, description="A JSON Schema, bare or as `{name, schema, strict}`.")

    async def turn_format(self) -> TurnFormat:
        return TurnFormat(wanted=await self.response_format())


class ReasoningInput(Input):
    reasoning_effort: Effort | None = None


class ThinkingInput(Input):
    type: Literal["enabled", "disabled"] = "enabled"
    budget_tokens: ReasoningTokens | None = None


class ModelSettingsInput(Input):
    unsupported = ("tool_call_parser", "thinking_config", "response_schema")
    # The handle names the provider, and arguments are checked against their schema whatever `strict` says.
    without_effect = ("provider_type", "strict")

    max_output_tokens: OutputTokens | None = None
    parallel_tool_calls: bool | None = None
    temperature: Temperature | None = None
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    reasoning: ReasoningInput | None = None
    thinking: ThinkingInput | None = None
    effort: Effort | None = None
    verbosity: Verbosity | None = None
    response_format: ResponseFormatInput | None = None

    def settings(self) -> Json:
        thinks = self.thinking.type == "enabled" if self.thinking else None
        return given(
            **self.given("max_output_tokens", "parallel_tool_calls", "temperature", "frequency_penalty", "verbosity"),
            reasoning=thinks,
            reasoning_budget=self.thinking.budget_tokens if self.thinking and thinks else None,
            reasoning_effort=self.effort or (self.reasoning.reasoning_effort if self.reasoning else None),
        )


class LlmConfigInput(Input):
    """Letta's older way to name a model. Endpoints are the operator's to set, so it cannot name one."""

    unsupported = (
        *("model_endpoint", "model_wrapper", "compatibility_type", "tool_call_parser", "tier"),
        *("return_logprobs", "return_token_ids", "top_logprobs"),
    )
    without_effect = ("display_name", "provider_category", "put_inner_thoughts_in_kwargs", "strict")

    handle: Handle | None = None
    model: Name
    model_endpoint_type: Name
    provider_name: Name | None = None
    context_window: ContextWindow
    max_tokens: OutputTokens | None = None
    parallel_tool_calls: bool | None = None
    temperature: Temperature | None = None
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    enable_reasoner: bool | None = None
    max_reasoning_tokens: ReasoningTokens | None = None
    reasoning_effort: Effort | None = None
    effort: Effort | None = None
    verbosity: Verbosity | None = None
    response_format: ResponseFormatInput | None = None

    def full_handle(self) -> str:
        return self.handle or f"{self.provider_name or self.model_endpoint_type}/{self.model}"

    def settings(self) -> Json:
        return given(
            **self.given("parallel_tool_calls", "temperature", "frequency_penalty", "verbosity"),
            max_output_tokens=self.max_tokens,
            reasoning=self.enable_reasoner,
            reasoning_budget=self.max_reasoning_tokens,
            reasoning_effort=self.effort or self.reasoning_effort,
        )


class EmbeddingConfigInput(Input):
    unsupported = ("embedding_endpoint", "azure_endpoint", "azure_version", "azure_deployment")
    without_effect = ("embedding_dim", "embedding_chunk_size", "batch_size")

    handle: Handle | None = None
    embedding_model: Name
    embedding_endpoint_type: Name

    def full_handle(self) -> str:
        return self.handle or f"{self.embedding_endpoint_type}/{self.embedding_model}"


async def resolve_model(catalog: Catalog, handle: str, settings: Json, last: Model | None = None) -> Model:
    """A model that a caller has chosen. One that is known not to exist, or that has no key, is refused.

    `last` is the model that an agent comes from. It keeps those of its settings that mean the same to the new one.
    """
    if not last or last.handle != handle:
        await catalog.confirms(handle)
    return await with_settings(catalog, handle, settings, last)


async def with_settings(catalog: Catalog, handle: str, settings: Json, last: Model | None = None) -> Model:
    """Drops settings that only restate what happens anyway, since some providers take no such parameter."""
    neutral = {"frequency_penalty": 0, "reasoning_budget": 0}
    meant = {name: value for name, value in settings.items() if value != neutral.get(name)}
    carried = last.settings if last else ModelSettings()
    if last and handle.partition("/")[0] != last.provider:
        carried = carried.portable()
    return await catalog.resolve(handle, ModelSettings(**meant), carried.but(**dict.fromkeys(settings)))


async def model_with(catalog: Catalog, own: Model, wishes: Json) -> tuple[Model | None, list[str]]:
    """An agent's model with one request's settings, if it has any, and the names of those that it does not take."""
    if not wishes:
        return None, []
    model = await catalog.resolve(own.handle, ModelSettings(), own.settings.but(**wishes))
    return model, sorted(name for name in wishes if getattr(model.settings, name) is None)


class CompactionInput(Input):
    without_effect = ("prompt_acknowledgement",)

    mode: Literal["sliding_window", "all", "self_compact_sliding_window", "self_compact_all"] | None = None
    summarize: bool | None = Field(None, description="Ours. False evicts messages without calling a model.")
    warn: bool | None = Field(None, description="Ours. False gives the agent no chance to save what matters first.")
    shrink_results: bool | None = Field(
        None, description="Ours. Old results become pointers before anything is evicted."
    )
    sliding_window_percentage: float | None = Field(None, gt=0, le=1, description="The least share to evict.")
    model: Handle | None = None
    model_settings: ModelSettingsInput | None = None
    prompt: str | None = Field(None, max_length=100_000)
    clip_chars: int | None = Field(None, ge=1)

    async def applied_to(self, current: Compaction, agent_model: Model, catalog: Catalog) -> Compaction:
        changes = given(
            share=self.sliding_window_percentage,
            prompt=self.prompt,
            summary_chars=self.clip_chars,
            summarize=self.summarize,
            warn=self.warn,
            shrink_results=self.shrink_results,
        )
        by_itself = self.mode is not None and self.mode.startswith("self_compact_")
        if self.mode:
            changes["mode"] = CompactionMode(self.mode.removeprefix("self_compact_"))
        if by_itself:
            changes["model"] = None
        elif self.model or self.model_settings:
            handle = self.model or (current.model or agent_model).handle
            changes["model"] = await resolve_model(
                catalog, handle, self.model_settings.settings() if self.model_settings else {}
            )
        return current.but(**changes)

    @model_validator(mode="after")
    def _self_compaction_has_no_model(self) -> Self:
        if (self.mode or "").startswith("self_compact_") and (self.model or self.model_settings):
            raise ValueError("`model` and `model_settings` do not go with a self_compact mode")
        if self.model_settings and self.model_settings.response_format:
            raise ValueError("a summary has no `response_format`")
        return self


def provider_type(provider: str) -> str:
    return provider if provider in ("anthropic", "ollama") else "openai"


def show_format(wanted: ResponseFormat | None) -> Json | None:
    if wanted is None:
        return None
    if wanted.json_schema is None:
        return {"type": "json_object"}
    wrapped = given(name=wanted.name, schema=wanted.json_schema, strict=wanted.strict)
    return {"type": "json_schema", "json_schema": wrapped if wanted.name else wanted.json_schema}


def show_settings(model: Model, wanted: ResponseFormat | None = None) -> Json:
    settings, is_anthropic = model.settings, model.provider == "anthropic"
    thinking = given(type="enabled" if settings.reasoning else "disabled", budget_tokens=settings.reasoning_budget)
    effort: dict[str, Any] = {"reasoning_effort": settings.reasoning_effort}
    return given(
        **settings.model_dump(include={"max_output_tokens", "temperature", "frequency_penalty", "verbosity"}),
        provider_type="anthropic" if is_anthropic else "openai",
        parallel_tool_calls=settings.parallel_tool_calls is not False,
        thinking=thinking if settings.reasoning is not None else None,
        effort=settings.reasoning_effort if is_anthropic else None,
        reasoning=effort if settings.reasoning_effort and not is_anthropic else None,
        response_format=show_format(wanted),
    )


def show_compaction(compaction: Compaction) -> Json:
    return {
        "mode": compaction.mode,
        "summarize": compaction.summarize,
        "warn": compaction.warn,
        "shrink_results": compaction.shrink_results,
        "sliding_window_percentage": compaction.share,
        "model": compaction.model.handle if compaction.model else None,
        "model_settings": show_settings(compaction.model) if compaction.model else None,
        "prompt": compaction.prompt,
        "clip_chars": compaction.summary_chars,
    }


class LlmConfig(BaseModel):
    handle: str
    model: str
    model_endpoint_type: str
    provider_name: str
    context_window: int
    # Letta and lettactl refuse a null in these four.
    max_tokens: Unlisted[int] = None
    temperature: Unlisted[float] = None
    enable_reasoner: Unlisted[bool] = None
    max_reasoning_tokens: Unlisted[int] = None
    parallel_tool_calls: bool
    reasoning_effort: str | None
    effort: str | None

    @classmethod
    def of(cls, model: Model, context_window: int) -> "LlmConfig":
        settings, is_anthropic = model.settings, model.provider == "anthropic"
        return cls(
            handle=model.handle,
            model=model.id,
            model_endpoint_type=provider_type(model.provider),
            provider_name=model.provider,
            context_window=context_window,
            max_tokens=settings.max_output_tokens,
            temperature=settings.temperature,
            parallel_tool_calls=settings.parallel_tool_calls is not False,
            enable_reasoner=settings.reasoning,
            max_reasoning_tokens=settings.reasoning_budget,
            reasoning_effort=None if is_anthropic else settings.reasoning_effort,
            effort=settings.reasoning_effort if is_anthropic else None,
        )


class EmbeddingConfig(BaseModel):
    handle: str
    embedding_model: str
    embedding_endpoint_type: str
    embedding_dim: int = Field(description="0 until the model has embedded something.")

    @classmethod
    def of(cls, handle: str, width: int | None = None) -> "EmbeddingConfig":
        provider, _, model_id = handle.partition("/")
        local = handle == LOCAL_EMBEDDING
        endpoint_type = "hugging-face" if local else provider_type(provider)
        width = LOCAL_WIDTH if local else width or 0
        return cls(handle=handle, embedding_model=model_id, embedding_endpoint_type=endpoint_type, embedding_dim=width)

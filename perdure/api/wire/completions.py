"""OpenAI's Chat Completions, as chat clients send it."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from perdure.api.wire.common import Input, Name
from perdure.api.wire.inputs import ClientTool, SentMessage
from perdure.api.wire.models import OutputTokens, Temperature, TurnFormatInput
from perdure.domain.attachments import MAX_FILES
from perdure.domain.base import Json, given
from perdure.domain.models import Effort
from perdure.domain.requesters import RequestContext, RequestSecrets

# What each is when it asks for nothing. Clients often send them so.
_NEUTRAL = {
    "n": 1,
    "top_p": 1,
    "presence_penalty": 0,
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "service_tier": "auto",
    "modalities": ["text"],
}


def _parts(content: Any) -> Any:
    if not isinstance(content, list):
        return [{"text": content}]
    return [*map(_part, content)]


def _part(part: Any) -> Any:
    match part:
        case {"type": "image_url"}:
            return {"source": part.get("image_url")}
        case {"type": "file", "file": dict(file)}:
            ours = {"filename": "name", "file_data": "data"}
            return {"type": "file", "name": "file", **{ours.get(name, name): value for name, value in file.items()}}
    return part


class ChatMessage(Input, extra="ignore"):
    """Earlier ones are the client's copy of what the agent already has, and may hold anything."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Json], BeforeValidator(_parts, json_schema_input_type=str | list[Json])] = []
    name: Name | None = None
    tool_call_id: str = ""

    @property
    def text(self) -> str:
        return "\n".join(str(part.get("text") or "") for part in self.content)

    @property
    def instructs(self) -> bool:
        return self.role in ("system", "developer")

    def as_input(self) -> SentMessage:
        return SentMessage.model_validate(
            {"role": "system" if self.instructs else self.role, "content": self.content, "name": self.name}
        )


class Function(ClientTool):
    without_effect = ("strict",)


class ChatTool(Input):
    type: Literal["function"] = "function"
    function: Function


class StreamOptions(Input):
    without_effect = ("include_obfuscation",)

    include_usage: bool = False


class CompletionRequest(Input):
    unsupported = (
        "stop",
        "seed",
        "logprobs",
        "top_logprobs",
        "logit_bias",
        "audio",
        "prediction",
        "functions",
        "function_call",
        "web_search_options",
    )
    # Labels for a provider's own records and caches.
    without_effect = ("user", "safety_identifier", "prompt_cache_key", "metadata", "store")

    model: str = Field(description="An agent's id, `key:` and its key, or a conversation's id.")
    messages: list[ChatMessage] = Field(min_length=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    tools: list[ChatTool] = Field([], max_length=1_000)
    temperature: Temperature | None = None
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    max_tokens: OutputTokens | None = None
    max_completion_tokens: OutputTokens | None = None
    reasoning_effort: Effort | None = None
    context: RequestContext | None = Field(None, description="Ours. For this turn's tools, and never for the model.")
    secrets: RequestSecrets | None = Field(None, description="Ours. As `context`, but encrypted.")
    response_format: TurnFormatInput | None = None

    @model_validator(mode="before")
    @classmethod
    def _only_neutral_values(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name, neutral in _NEUTRAL.items():
            if data.get(name) not in (None, neutral):
                raise ValueError(f"Perdure supports `{name}` only as {neutral!r}")
        return {name: value for name, value in data.items() if name not in _NEUTRAL}

    @model_validator(mode="after")
    def _ends_with_something_new(self) -> Self:
        if not self.news:
            raise ValueError("the last of the `messages` must be a user's or a tool's")
        if sum(part.get("type") == "file" for each in self.news for part in each.content) > MAX_FILES:
            raise ValueError(f"a request can have {MAX_FILES} new files")
        return self

    @property
    def news(self) -> list[ChatMessage]:
        """What came after the agent last spoke."""
        last_reply = max((index for index, each in enumerate(self.messages) if each.role == "assistant"), default=-1)
        return [each for each in self.messages[last_reply + 1 :] if not each.instructs]

    def settings(self) -> Json:
        return given(
            max_output_tokens=self.max_completion_tokens or self.max_tokens,
            **self.given("temperature", "frequency_penalty", "reasoning_effort"),
        )

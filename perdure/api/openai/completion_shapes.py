"""OpenAI's Chat Completions, as chat clients send it."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from perdure.api.messages.inputs import ClientTool, SentMessage
from perdure.api.server.model_shapes import OutputTokens, Temperature, TurnFormatInput
from perdure.api.shapes import MAX_DOCUMENT_BYTES, MAX_INT, Input, Name
from perdure.domain.base import Json, given
from perdure.domain.models.models import Effort, Verbosity
from perdure.domain.rules.rules import ToolChoice
from perdure.domain.runs.attachments import MAX_FILES
from perdure.domain.runs.busy import IfBusy
from perdure.domain.runs.limits import MaxSteps
from perdure.domain.runs.requesters import Audience, RequestContext, RequestSecrets

# What each is when it asks for nothing. Clients often send them so.
_ONLY: dict[str, list[Any]] = {
    "n": [1],
    "service_tier": ["auto", "default"],
    "modalities": [["text"]],
    "access_programs": [{}, {"cyber": "standard"}],
}
_CACHE_MARKS = ("prompt_cache_breakpoint", "cache_control")  # The agent places its own.
_NEUTRAL = {"top_p": 1, "presence_penalty": 0, "frequency_penalty": 0, "parallel_tool_calls": True, "stop": []}

Penalty = Annotated[float, Field(ge=-2, le=2)]
Stops = Annotated[
    list[Name],
    Field(max_length=16),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, json_schema_input_type=str | list[str]),
]


def _parts(content: Any) -> Any:
    if not isinstance(content, list):
        return [{"text": content}]
    return [*map(_part, content)]


def _part(part: Any) -> Any:
    if isinstance(part, dict):
        part = {name: value for name, value in part.items() if name not in _CACHE_MARKS}
    match part:
        case {"type": "image_url", "image_url": {"detail": "original"}}:  # The nearest that every model has.
            return {"source": part["image_url"] | {"detail": "high"}}
        case {"type": "image_url"}:
            return {"source": part.get("image_url")}
        case {"type": "file", "file": dict(file)}:
            if unserved := sorted({"file_id", "file_url"} & file.keys()):
                raise ValueError(f"Perdure does not support `{unserved[0]}`. Send the file as `file_data`")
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
    without_effect: ClassVar[tuple[str, ...]] = ("strict",)


def _is_function(tool: Any) -> Any:
    if isinstance(tool, dict) and (kind := tool.get("type") or "function") != "function":
        raise ValueError(f"Perdure takes only `function` tools, not `{str(kind)[:100]}`. Attach others to the agent")
    return tool


OnlyFunctions = BeforeValidator(_is_function)


class ChatTool(Input):
    type: Literal["function"] = "function"
    function: Function


class StreamOptions(Input):
    without_effect = ("include_obfuscation",)

    include_usage: bool = False


class FunctionName(Input):
    name: Name


class NamedTool(Input):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedFunction(FunctionName):
    without_effect = ("description", "parameters", "strict")  # Some clients repeat the whole tool.


class AllowedTool(NamedTool):
    function: AllowedFunction


class AllowedTools(Input):
    mode: Literal["auto", "required"]
    tools: list[Annotated[AllowedTool, OnlyFunctions]] = Field(max_length=1_000)


class AllowedToolChoice(Input):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class CacheOptions(Input):
    unsupported = ("prewarm",)  # It asks for no reply, and an agent would take its turn all the same.
    without_effect = ("mode", "ttl", "comparison_response_id")


class TurnSettings(Input):
    """What both of OpenAI's APIs send alike."""

    # Labels for a provider's own records and caches.
    without_effect: ClassVar[tuple[str, ...]] = (
        *("user", "safety_identifier", "metadata", "store", "prompt_cache_key", "prompt_cache_retention"),
    )

    model: str = Field(description="An agent's id, `key:` and its key, or a conversation's id. See also `aside:`.")
    stream: bool = False
    temperature: Temperature | None = None
    top_p: float | None = Field(None, ge=0, le=1)
    parallel_tool_calls: bool | None = None
    if_busy: IfBusy | None = Field(None, description="Ours. By default, the agent's.")
    max_steps: MaxSteps | None = Field(None, description="Ours. By default, the agent's.")
    audience: Audience = Field(Audience.INTERNAL, description="Ours. `customer` shows the turn to talk keys.")
    prompt_cache_options: CacheOptions | None = None
    context: RequestContext | None = Field(None, description="Ours. For this turn's tools, and never for the model.")
    secrets: RequestSecrets | None = Field(None, description="Ours. As `context`, but encrypted.")

    @model_validator(mode="before")
    @classmethod
    def _only_neutral_values(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name, neutral in _ONLY.items():
            if data.get(name) not in (None, *neutral):
                raise ValueError(f"Perdure supports `{name}` only as {' or '.join(map(repr, neutral))}")
        return {name: value for name, value in data.items() if name not in _ONLY}


class CompletionRequest(TurnSettings):
    unsupported = (
        *("logprobs", "top_logprobs", "logit_bias", "audio", "prediction"),
        *("functions", "function_call", "web_search_options", "moderation"),
    )

    messages: list[ChatMessage] = Field(min_length=1)
    stream_options: StreamOptions = StreamOptions()
    tools: list[Annotated[ChatTool, OnlyFunctions]] = Field([], max_length=1_000)
    tool_choice: Literal["auto", "none", "required"] | NamedTool | AllowedToolChoice = "auto"
    top_k: int | None = Field(None, ge=0, le=MAX_INT)
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Stops | None = None
    max_tokens: OutputTokens | None = None
    max_completion_tokens: OutputTokens | None = None
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None
    response_format: TurnFormatInput | None = None

    @model_validator(mode="after")
    def _ends_with_something_new(self) -> Self:
        if not self.news:
            raise ValueError("the last of the `messages` must be a user's or a tool's")
        if sum(part.get("type") == "file" for each in self.news for part in each.content) > MAX_FILES:
            raise ValueError(f"a request can have {MAX_FILES} new files")
        if len((self.instructions or "").encode()) > MAX_DOCUMENT_BYTES:
            raise ValueError(f"the system `messages` can take {MAX_DOCUMENT_BYTES:,} bytes")
        allowed, must_call = self._allowed()
        if (must_call and not allowed) or set(allowed) - {tool.function.name for tool in self.tools}:
            raise ValueError("`tool_choice` asks for a call, and `tools` has no such tool")
        return self

    @property
    def news(self) -> list[ChatMessage]:
        """What came after the agent last spoke."""
        last_reply = max((index for index, each in enumerate(self.messages) if each.role == "assistant"), default=-1)
        return [each for each in self.messages[last_reply + 1 :] if not each.instructs]

    @property
    def instructions(self) -> str | None:
        return "\n\n".join(each.text for each in self.messages if each.instructs).strip() or None

    def choice(self) -> ToolChoice:
        names = [tool.function.name for tool in self.tools]
        allowed, must_call = self._allowed()
        return ToolChoice(one_of=allowed if must_call else [], barred=[name for name in names if name not in allowed])

    def _allowed(self) -> tuple[list[str], bool]:
        """Which of the client's tools may be called, and whether one must be."""
        match self.tool_choice:
            case NamedTool(function=function):
                return [function.name], True
            case AllowedToolChoice(allowed_tools=allowed):
                return [tool.function.name for tool in allowed.tools], allowed.mode == "required"
            case "none":
                return [], False
            case mode:
                return [tool.function.name for tool in self.tools], mode == "required"

    def settings(self) -> Json:
        """Less those that ask for nothing."""
        sampling = self.given("temperature", "top_k", "seed", "reasoning_effort", "verbosity", *_NEUTRAL)
        meant = {name: value for name, value in sampling.items() if value != _NEUTRAL.get(name)}
        return given(max_output_tokens=self.max_completion_tokens or self.max_tokens, **meant)

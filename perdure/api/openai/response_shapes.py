"""OpenAI's Responses API, as clients send it. It is served as the Chat Completions request that means the same."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError

from perdure.api.openai.completion_shapes import (
    AllowedFunction,
    CompletionRequest,
    Function,
    OnlyFunctions,
    TurnSettings,
)
from perdure.api.server.model_shapes import OutputTokens
from perdure.api.shapes import Document, Input, Name
from perdure.domain.base import Json, given
from perdure.domain.errors import Invalid, describe_violations
from perdure.domain.models.models import Effort, Verbosity

_OURS = ("function_call", "item_reference", "reasoning")  # The client's copies of what the agent has made.
_NOT_OF_THE_FILE = ("type", "detail", "prompt_cache_breakpoint")


class ResponseTool(Function):
    unsupported = ("defer_loading", "async")
    without_effect = (*Function.without_effect, "output_schema")  # Only a program that calls the tool would read it.

    allowed_callers: list[Literal["direct"]] = Field([], exclude=True)
    type: Literal["function"] = Field("function", description="Hosted tools are not served. Attach the agent's own.")


class NamedFunction(Input):
    type: Literal["function"]
    name: Name

    def as_chat(self) -> Json:
        return {"function": {"name": self.name}}


class AllowedResponseTool(NamedFunction, AllowedFunction):
    pass


class AllowedFunctions(Input):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[Annotated[AllowedResponseTool, OnlyFunctions]] = Field(max_length=1_000)

    def as_chat(self) -> Json:
        allowed = {"mode": self.mode, "tools": [tool.as_chat() for tool in self.tools]}
        return {"type": self.type, "allowed_tools": allowed}


class TextFormat(Input):
    without_effect = ("description",)

    type: Literal["text", "json_object", "json_schema"]
    name: Name | None = None
    json_schema: Document | None = Field(None, alias="schema")
    strict: bool | None = None

    def as_chat(self) -> Json:
        wrapped = self.json_schema and given(name=self.name, schema=self.json_schema, strict=self.strict)
        return {"type": self.type, "json_schema": wrapped}


class TextSettings(Input):
    format: TextFormat | None = None
    verbosity: Verbosity | None = None


class ReasoningSettings(Input):
    unsupported = ("experimental",)
    # A model is free to give no summary, and the agent keeps its own reasoning.
    without_effect = ("summary", "generate_summary", "context")

    effort: Effort | None = None
    mode: Literal["standard"] = "standard"


class BackgroundOptions(Input):
    without_effect = ("continuation_id",)

    completion_window: Literal["soonest"] = "soonest"


def _items(sent: Any) -> Any:
    return [{"role": "user", "content": sent}] if isinstance(sent, str) else sent


class ResponseRequest(TurnSettings):
    unsupported = (
        *("background", "conversation", "max_tool_calls", "prompt", "top_logprobs", "context_management"),
        *("moderation", "storage_routing"),
    )
    # The agent keeps its own window, and has no encrypted reasoning or hosted tools' results to include.
    without_effect = (*TurnSettings.without_effect, "include", "truncation", "image", "stream_options")

    input: Annotated[list[Json], BeforeValidator(_items, json_schema_input_type=str | list[Json]), Field(min_length=1)]
    instructions: str | None = None
    previous_response_id: Name | None = None
    tools: list[Annotated[ResponseTool, OnlyFunctions]] = Field([], max_length=1_000)
    tool_choice: Literal["auto", "none", "required"] | NamedFunction | AllowedFunctions = "auto"
    background_options: BackgroundOptions | None = None
    max_output_tokens: OutputTokens | None = None
    reasoning: ReasoningSettings = ReasoningSettings()
    text: TextSettings = TextSettings()

    def as_chat(self) -> CompletionRequest:
        opening = [{"role": "system", "content": self.instructions}] if self.instructions else []
        choice = self.tool_choice
        fields = self.given(*TurnSettings.model_fields) | {
            "messages": [*opening, *map(_message, self.input)],
            "tools": [{"function": tool.model_dump(exclude={"type"})} for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else choice.as_chat(),
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort,
            "verbosity": self.text.verbosity,
            "response_format": self.text.format and self.text.format.as_chat(),
        }
        try:
            return CompletionRequest.model_validate(fields)
        except ValidationError as error:
            raise Invalid(describe_violations(error.errors()).replace("messages", "input")) from None

    def echoed(self) -> Json:
        """What a response repeats of its request."""
        repeated = {"model", "instructions", "previous_response_id", "tool_choice", "temperature", "top_p"}
        return self.model_dump(include=repeated) | {
            "tools": [tool.model_dump() | {"strict": False} for tool in self.tools],
            "parallel_tool_calls": self.parallel_tool_calls is not False,
        }


def _message(item: Json) -> Json:
    match item.get("type") or ("message" if "role" in item else "item_reference"):
        case "message":
            return {"role": item.get("role"), "content": _content(item.get("content"))}
        case "function_call_output":
            parts = _content(item.get("output"))
            if isinstance(parts, list) and any(not isinstance(part, dict) or "text" not in part for part in parts):
                raise Invalid("input: the `output` of a function can hold only text.")
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": parts}
        case kind if kind in _OURS:
            return {"role": "assistant"}
        case kind:
            raise Invalid(f"input: Perdure does not support items of the type {str(kind)[:100]}.")


def _content(content: Any) -> Any:
    return [*map(_part, content)] if isinstance(content, list) else content


def _part(part: Any) -> Any:
    match part:
        case {"type": "input_text" | "output_text"}:
            return {"text": part.get("text")}
        case {"type": "input_image"}:
            source = given(url=part.get("image_url"), file_id=part.get("file_id"), detail=part.get("detail"))
            return {"type": "image_url", "image_url": source}
        case {"type": "input_file"}:
            file = {name: value for name, value in part.items() if name not in _NOT_OF_THE_FILE}
            return {"type": "file", "file": given(**file)}
    return part

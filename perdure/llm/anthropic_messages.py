"""Anthropic's Messages API."""

from collections.abc import Iterator
from contextlib import suppress

from perdure.domain.base import Json
from perdure.domain.messages import Image, Message, Reasoning, Role, Text, ToolCall, ToolResult
from perdure.domain.models import ModelSettings, ResponseFormat
from perdure.domain.prompts import Prompt
from perdure.llm.draft import Draft
from perdure.llm.faults import FaultKind, ProviderFault
from perdure.llm.wire import counted, given

PATH = "/v1/messages"
UNSUPPORTED = ("temperature", "frequency_penalty", "verbosity")

_CACHED = {"type": "ephemeral"}
_LEAST_THINKING = 1_024


def body(prompt: Prompt) -> Json:
    settings = prompt.model.settings
    tools = [{"name": t.name, "description": t.description, "input_schema": t.parameters} for t in prompt.tools]
    one_call = True if settings.parallel_tool_calls is False else None
    effort = {"none": None, "minimal": "low"}.get(settings.reasoning_effort or "none", settings.reasoning_effort)
    return given(
        model=prompt.model.id,
        tools=tools or None,
        system=[{"type": "text", "text": prompt.system, "cache_control": _CACHED}],
        messages=_turns(prompt.messages),
        # Never forced: the newest models refuse that. The instructions ask, and the workflow enforces.
        tool_choice=given(type="auto", disable_parallel_tool_use=one_call) if tools else None,
        max_tokens=prompt.max_output_tokens,
        thinking=_thinking(settings, prompt.max_output_tokens),
        output_config=given(effort=effort, format=_format(prompt.response_format)) or None,
        cache_control=_CACHED,  # Moves a second cache point to the end of the conversation.
        stream=True,
    )


def _thinking(settings: ModelSettings, max_tokens: int) -> Json | None:
    # Never "disabled": the newest models refuse that, and the others think only when asked.
    if settings.reasoning is False or not (settings.reasoning or settings.reasoning_budget):
        return None
    if settings.reasoning_budget is None:
        return {"type": "adaptive", "display": "summarized"}
    if max_tokens <= _LEAST_THINKING:
        return None
    return {
        "type": "enabled",
        "budget_tokens": max(min(settings.reasoning_budget, max_tokens * 3 // 4), _LEAST_THINKING),
    }


def _format(wanted: ResponseFormat | None) -> Json | None:
    """Anthropic enforces a subset of JSON Schema. Beyond it, the instructions and our own check do the work."""
    from anthropic import transform_schema

    if (
        wanted
        and wanted.json_schema
        and wanted.json_schema.get("properties")
        and not _has_open_object(wanted.json_schema)
    ):
        with suppress(ValueError, AssertionError, TypeError):
            return {"type": "json_schema", "schema": transform_schema(wanted.json_schema)}
    return None


def _has_open_object(schema: object) -> bool:
    """Anthropic closes every object, which would leave a map no keys at all."""
    if not isinstance(schema, dict):
        return isinstance(schema, list) and any(map(_has_open_object, schema))
    is_open = schema.get("additionalProperties") or (schema.get("type") == "object" and not schema.get("properties"))
    return bool(is_open) or any(map(_has_open_object, schema.values()))


def _turns(messages: list[Message]) -> list[Json]:
    turns: list[Json] = []
    for message in messages:
        if message.call_index:  # The results of parallel calls share one turn.
            turns[-1]["content"].extend(_blocks(message))
        else:
            turns.append(
                {"role": "assistant" if message.role is Role.ASSISTANT else "user", "content": [*_blocks(message)]}
            )
    return turns


def _blocks(message: Message) -> Iterator[Json]:
    for part in message.parts:
        match part:
            case Text():
                yield {"type": "text", "text": part.text}
            case Image():
                inline = part.inline()
                source = {"type": "base64", "media_type": inline[0], "data": inline[1]} if inline else None
                yield {"type": "image", "source": source or {"type": "url", "url": part.url}}
            case Reasoning(opaque={"data": data}):
                yield {"type": "redacted_thinking", "data": data}
            case Reasoning(opaque={"signature": signature}):
                yield {"type": "thinking", "thinking": part.text, "signature": signature}
            case ToolCall():
                yield {"type": "tool_use", "id": part.id, "name": part.name, "input": part.parsed()}
            case ToolResult():
                yield {
                    "type": "tool_result",
                    "tool_use_id": part.call_id,
                    "content": part.text,
                    "is_error": not part.ok,
                }


def read(event: Json, draft: Draft) -> None:
    match event.get("type"):
        case "message_start":
            _count(event["message"].get("usage"), draft)
        case "content_block_start":
            _read_content(event["index"], event["content_block"], draft)
        case "content_block_delta":
            _read_content(event["index"], event["delta"], draft)
        case "message_delta":
            _count(event.get("usage"), draft)
            reason = event["delta"].get("stop_reason")
            if reason == "refusal":
                raise ProviderFault(FaultKind.REJECTED, "The model refused to continue this conversation.")
            draft.cut_off = reason in ("max_tokens", "model_context_window_exceeded")
        case "message_stop":
            draft.complete = True


def _read_content(index: int, content: Json, draft: Draft) -> None:
    match content["type"]:
        case "text" | "text_delta":
            draft.write(index, "text", content["text"])
        case "thinking" | "thinking_delta" | "signature_delta":
            draft.write(index, "reasoning", content.get("thinking", ""))
            if content.get("signature"):
                draft.annotate(index, "reasoning", opaque={"signature": content["signature"]})
        case "redacted_thinking":
            draft.annotate(index, "reasoning", opaque={"data": content["data"]})
        case "tool_use":
            draft.open_call(index, content.get("id"), content.get("name"))
            draft.write_arguments(index, content.get("input") or None)
        case "input_json_delta":
            draft.write_arguments(index, content["partial_json"])


def _count(usage: Json | None, draft: Draft) -> None:
    """Counts are cumulative, and a later event may leave out what an earlier one gave."""
    cached, written = counted(usage, "cache_read_input_tokens"), counted(usage, "cache_creation_input_tokens")
    counts = {
        "prompt_tokens": counted(usage, "input_tokens") + cached + written,
        "completion_tokens": counted(usage, "output_tokens"),
        "cached_tokens": cached,
        "cache_write_tokens": written,
        "reasoning_tokens": counted(usage, "output_tokens_details", "thinking_tokens"),
    }
    draft.usage = draft.usage.but(**{name: max(count, getattr(draft.usage, name)) for name, count in counts.items()})

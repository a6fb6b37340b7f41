"""Anthropic's Messages API."""

from collections.abc import Iterator
from contextlib import suppress

from perdure.domain.base import Json, given
from perdure.domain.models.models import ModelSettings, ResponseFormat
from perdure.domain.models.profiles import Profile
from perdure.domain.models.prompts import Prompt
from perdure.domain.runs.messages import Image, Message, Pdf, Reasoning, Role, Text, ToolCall, ToolResult
from perdure.llm.dialects.common import counted
from perdure.llm.draft import Draft
from perdure.llm.faults import FaultKind, ProviderFault
from perdure.llm.model_settings import nearest_effort

PATH = "/v1/messages"

_CACHED = {"type": "ephemeral"}
_ADAPTIVE = {"type": "adaptive", "display": "summarized"}
_LEAST_THINKING, _USUAL_THINKING = 1_024, 4_096
_PROPER_ENDS = ("end_turn", "tool_use", "stop_sequence", "stop")


def body(prompt: Prompt) -> Json:
    settings, profile = prompt.model.settings, prompt.profile
    tools = [{"name": t.name, "description": t.description, "input_schema": t.parameters} for t in prompt.tools]
    one_call = True if settings.parallel_tool_calls is False else None
    effort = {"none": None, "minimal": "low"}.get(settings.reasoning_effort or "none", settings.reasoning_effort)
    turns = _turns(prompt.messages)
    if not profile.automatic_cache:
        turns[-1]["content"][-1]["cache_control"] = _CACHED
    return given(
        model=prompt.model_id,
        tools=tools or None,
        system=[{"type": "text", "text": prompt.system, "cache_control": _CACHED}],
        messages=turns,
        # Never forced: the newest models refuse that. The instructions ask, and the workflow enforces.
        tool_choice=given(type="auto", disable_parallel_tool_use=one_call) if tools else None,
        max_tokens=prompt.max_output_tokens,
        stop_sequences=settings.stop or None,
        thinking=_thinking(settings, profile, prompt.max_output_tokens),
        output_config=given(effort=nearest_effort(effort, profile), format=_format(prompt.response_format)) or None,
        cache_control=_CACHED if profile.automatic_cache else None,  # A second cache point, which follows the end.
        stream=True,
    )


def _thinking(settings: ModelSettings, profile: Profile, max_tokens: int) -> Json | None:
    types, budget = profile.thinking_types, settings.reasoning_budget
    if settings.reasoning is False or not (settings.reasoning or budget):
        if not profile.thinks_by_default:
            return None
        can_stop = "disabled" in types and settings.reasoning_effort not in ("xhigh", "max")
        # Unless it is summarized, what such a model writes between calls arrives as empty thinking blocks.
        return {"type": "disabled"} if settings.reasoning is False and can_stop else _ADAPTIVE
    if "adaptive" in types and (budget is None or "enabled" not in types):
        return _ADAPTIVE
    if max_tokens <= _LEAST_THINKING or "enabled" not in types:
        return None
    budget = min(budget or _USUAL_THINKING, max_tokens * 3 // 4)
    return {"type": "enabled", "budget_tokens": max(budget, _LEAST_THINKING)}


def _format(wanted: ResponseFormat | None) -> Json | None:
    """The output format to ask for, if any.

    Anthropic enforces a subset of JSON Schema. Beyond it, the instructions and our own check do the work.
    """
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
    """Whether a schema holds a map. Anthropic closes every object, which would leave a map no keys at all."""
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
            case Pdf():
                document = {"type": "base64", "media_type": "application/pdf", "data": part.data}
                yield {"type": "document", "source": document, "title": part.name[:500]}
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
                raise _refusal(event["delta"].get("stop_details") or {})
            if reason == "schema_enforcement_failed":
                raise ProviderFault(
                    FaultKind.USELESS_REPLY, "The model's reply did not fit the schema that it was given."
                )
            if reason and reason not in _PROPER_ENDS:
                draft.cut_off_by = str(reason)
        case "message_stop":
            draft.complete = True


def _refusal(details: Json) -> ProviderFault:
    category = f" ({details['category']})" if details.get("category") else ""
    said = f"The model refused to continue this conversation{category}. {details.get('explanation') or ''}".strip()
    if details.get("category") != "reasoning_extraction":
        return ProviderFault(FaultKind.REJECTED, said)
    cause = "Instructions that ask it to write out its reasoning cause this, as does a tool argument with such a name."
    return ProviderFault(FaultKind.UNCLEAR, f"{said} {cause}")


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

"""Chat Completions, as OpenAI-compatible servers speak it."""

from perdure.domain.base import Json
from perdure.domain.messages import Image, Message, Reasoning, Role, Text, ToolResult
from perdure.domain.models import ResponseFormat
from perdure.domain.prompts import Prompt
from perdure.domain.steps import Usage
from perdure.llm.draft import Draft
from perdure.llm.faults import FaultKind, ProviderFault
from perdure.llm.wire import counted, format_name, given, openai_effort, result_text

PATH = "/chat/completions"
UNSUPPORTED = ("reasoning_budget",)

_REASONING_FIELDS = ("reasoning_content", "reasoning")
_NEEDS_COMPLETION_LIMIT = ("gpt-5", "gpt-6", "o1", "o3", "o4")  # These refuse `max_tokens`; Ollama knows no other.


def body(prompt: Prompt) -> Json:
    settings = prompt.model.settings
    # The list itself is narrowed: servers differ on every other way, and none binds reasoning to it.
    tools = [{"type": "function", "function": tool.model_dump()} for tool in prompt.narrowed_tools or prompt.tools]
    choice = "none" if not prompt.narrowed_tools else "required" if prompt.must_call else "auto"
    limit = "max_completion_tokens" if prompt.model.id.startswith(_NEEDS_COMPLETION_LIMIT) else "max_tokens"
    return given(
        model=prompt.model.id,
        tools=tools or None,
        messages=[{"role": "system", "content": prompt.system}, *map(_message, _joined(prompt.messages))],
        tool_choice=choice if tools else None,
        parallel_tool_calls=settings.parallel_tool_calls if tools else None,
        **{limit: prompt.max_output_tokens},
        temperature=settings.temperature,
        frequency_penalty=settings.frequency_penalty,
        reasoning_effort=openai_effort(prompt.model),
        verbosity=settings.verbosity,
        response_format=_format(prompt.response_format),
        stream=True,
        stream_options={"include_usage": True},
    )


def _format(wanted: ResponseFormat | None) -> Json | None:
    if wanted is None:
        return None
    if wanted.json_schema is None:
        return {"type": "json_object"}
    return {
        "type": "json_schema",
        "json_schema": given(name=format_name(wanted), schema=wanted.json_schema, strict=wanted.strict),
    }


def _joined(messages: list[Message]) -> list[Message]:
    """Many open models' chat templates refuse two user messages in a row."""
    joined: list[Message] = []
    for message in messages:
        if joined and message.role is joined[-1].role is Role.USER:
            joined[-1] = joined[-1].but(parts=[*joined[-1].parts, *message.parts])
        else:
            joined.append(message)
    return joined


def _message(message: Message) -> Json:
    if isinstance(result := message.parts[0], ToolResult):
        return {"role": "tool", "tool_call_id": result.call_id, "content": result_text(result)}
    if message.role is Role.USER:
        if not any(isinstance(part, Image) for part in message.parts):
            return {"role": "user", "content": message.text}
        return {"role": "user", "content": [_content(part) for part in message.parts if isinstance(part, Text | Image)]}
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        | (call.opaque or {})
        for call in message.calls
    ]
    # Servers that think between calls want it back. Without calls, some refuse it.
    thoughts = {p.opaque["field"]: p.text for p in message.parts if calls and isinstance(p, Reasoning) and p.opaque}
    return {"role": "assistant", "content": message.text or None, **thoughts, **given(tool_calls=calls or None)}


def _content(part: Text | Image) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    return {"type": "image_url", "image_url": given(url=part.url, detail=part.detail)}


def read(event: Json, draft: Draft) -> None:
    if usage := event.get("usage"):
        draft.usage = Usage(
            prompt_tokens=counted(usage, "prompt_tokens"),
            completion_tokens=counted(usage, "completion_tokens"),
            cached_tokens=counted(usage, "prompt_tokens_details", "cached_tokens"),
            cache_write_tokens=counted(usage, "prompt_tokens_details", "cache_write_tokens"),
            reasoning_tokens=counted(usage, "completion_tokens_details", "reasoning_tokens"),
        )
    for choice in (event.get("choices") or [])[:1]:
        _read_delta(choice.get("delta") or {}, draft)
        if (reason := choice.get("finish_reason")) == "content_filter":
            raise ProviderFault(FaultKind.REJECTED, "The provider's content filter stopped the reply.")
        if reason:
            draft.complete, draft.cut_off = True, reason == "length"


def _read_delta(delta: Json, draft: Draft) -> None:
    if field := next((name for name in _REASONING_FIELDS if delta.get(name)), None):
        draft.annotate("reasoning", "reasoning", opaque={"field": field})
        draft.write("reasoning", "reasoning", delta[field])
    if text := delta.get("content") or delta.get("refusal"):
        draft.write("text", "text", text)
    for call in delta.get("tool_calls") or []:
        _read_call(call, draft)


def _read_call(call: Json, draft: Draft) -> None:
    # Some servers give every call index 0, or none. There, a name after finished arguments starts the next call.
    function, index = call.get("function") or {}, call.get("index") or 0
    repeat = 0
    while (index, repeat + 1) in draft:
        repeat += 1
    is_another = function.get("arguments") or (call.get("id") and call["id"] not in draft.taken_call_ids)
    if function.get("name") and is_another and draft.is_whole_object((index, repeat)):
        repeat += 1
    key = (index, repeat)
    if function.get("name") or key not in draft:
        draft.open_call(key, call.get("id"), function.get("name"))
    if signature := call.get("extra_content"):  # Gemini signs its thinking here.
        draft.annotate(key, "call", opaque={"extra_content": signature})
    draft.write_arguments(key, function.get("arguments"))

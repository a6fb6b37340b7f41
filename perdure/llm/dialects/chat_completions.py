"""Chat Completions, as OpenAI-compatible servers speak it."""

import re

from perdure.domain.base import Json, given
from perdure.domain.models.models import ResponseFormat
from perdure.domain.models.profiles import Profile
from perdure.domain.models.prompts import Prompt
from perdure.domain.runs.messages import Image, Message, Pdf, Reasoning, Role, Text, ToolResult
from perdure.domain.runs.steps import Usage
from perdure.llm.dialects.common import adding_up_to, counted, format_name, joined, result_text
from perdure.llm.draft import Draft
from perdure.llm.faults import BrokenOff, FaultKind, ProviderFault, classify
from perdure.llm.model_settings import effort_of

PATH = "/chat/completions"

_REASONING_FIELDS = ("reasoning_content", "reasoning")
_DETAILS = "reasoning_details"
_NO_REASONING = " "  # Servers that demand some refuse an empty text.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}  # Gemini's own placeholder.
# Servers have many words for the end of a reply. Any that is not known as a proper one means that it was cut off.
_PROPER_END = re.compile(r"stop|eos|end(_|$)|tool|function.?call|complete|finish|normal|success|unknown|null|none")
_FILTERED = re.compile(r"content.?filter|sensitive|safety|recitation|prohibited|blocklist|guardrail|refusal")


def body(prompt: Prompt) -> Json:
    settings, profile = prompt.model.settings, prompt.profile
    # The list itself is narrowed: servers differ on every other way, and none binds reasoning to it.
    tools = [{"type": "function", "function": tool.model_dump()} for tool in prompt.narrowed_tools or prompt.tools]
    choice = "none" if not prompt.narrowed_tools else "required" if prompt.must_call else "auto"
    messages = [_message(message, profile) for message in joined(prompt.messages)]
    switched_off = (
        profile.no_reasoning_body if settings.reasoning is False or settings.reasoning_effort == "none" else {}
    )
    return (
        given(
            model=prompt.model_id,
            tools=tools or None,
            messages=[{"role": "system", "content": prompt.system}, *messages],
            tool_choice=choice if tools else None,
            parallel_tool_calls=settings.parallel_tool_calls if tools and profile.parallel_calls_field else None,
            **{str(profile.output_limit_field): prompt.max_output_tokens},
            temperature=settings.temperature,
            frequency_penalty=settings.frequency_penalty,
            **settings.model_dump(include={"top_p", "presence_penalty", "stop"}),
            reasoning_effort=None if switched_off else effort_of(settings, profile),
            verbosity=settings.verbosity,
            response_format=_format(prompt.response_format),
            stream=True,
            stream_options={"include_usage": True} if profile.stream_options else None,
        )
        | switched_off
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


def _message(message: Message, profile: Profile) -> Json:
    if isinstance(result := message.parts[0], ToolResult):
        return {"role": "tool", "tool_call_id": result.call_id, "content": result_text(result)}
    if message.role is Role.USER:
        if not any(isinstance(part, Image | Pdf) for part in message.parts):
            return {"role": "user", "content": message.text}
        return {
            "role": "user",
            "content": [_content(part) for part in message.parts if isinstance(part, Text | Image | Pdf)],
        }
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        | (call.opaque or {})
        for call in message.calls
    ]
    if calls and profile.call_signatures:
        calls[0].setdefault("extra_content", _NO_SIGNATURE)
    thoughts = _thoughts(message, profile)
    return {"role": "assistant", "content": message.text or None, **thoughts, **given(tool_calls=calls or None)}


def _thoughts(message: Message, profile: Profile) -> Json:
    """The fields in which a past message's reasoning goes back."""
    thoughts = [part for part in message.parts if isinstance(part, Reasoning)]
    if profile.reasoning_back == "always":
        return {"reasoning_content": "".join(part.text for part in thoughts) or _NO_REASONING}
    if profile.reasoning_back == "never" or not message.calls:  # Without calls, some servers refuse it.
        return {}
    return dict(
        (_DETAILS, part.opaque[_DETAILS]) if _DETAILS in part.opaque else (part.opaque["field"], part.text)
        for part in thoughts
        if part.opaque
    )


def _content(part: Text | Image | Pdf) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part, Pdf):
        return {"type": "file", "file": {"filename": part.name, "file_data": part.url}}
    return {"type": "image_url", "image_url": given(url=part.url, detail=part.detail)}


def read(event: Json, draft: Draft) -> None:
    choices = event.get("choices") or []
    if usage := event.get("usage") or (event.get("x_groq") or {}).get("usage"):
        reported = Usage(
            prompt_tokens=counted(usage, "prompt_tokens"),
            completion_tokens=counted(usage, "completion_tokens"),
            cached_tokens=counted(usage, "prompt_tokens_details", "cached_tokens")
            or counted(usage, "prompt_cache_hit_tokens")
            or counted(usage, "cached_tokens"),
            cache_write_tokens=counted(usage, "prompt_tokens_details", "cache_write_tokens"),
            reasoning_tokens=counted(usage, "completion_tokens_details", "reasoning_tokens"),
        )
        draft.usage = adding_up_to(counted(usage, "total_tokens"), reported)
        # Usage on its own is a stream's last chunk, and the only sign of the end that some servers give.
        draft.complete |= not choices and not draft.is_empty()
    for choice in choices[:1]:
        if choice.get("error"):
            raise classify(choice)
        _read_delta(choice.get("delta") or {}, draft)
        if reason := choice.get("finish_reason"):
            _finish(reason.lower(), draft)


def _finish(reason: str, draft: Draft) -> None:
    if "error" in reason or reason in ("abort", "insufficient_system_resource"):
        raise BrokenOff(f"The provider failed mid-reply ({reason}).")
    draft.complete = True
    if _FILTERED.match(reason):
        draft.fault = ProviderFault(FaultKind.REJECTED, "The provider's content filter stopped the reply.")
    elif "malformed" in reason:
        draft.fault = ProviderFault(
            FaultKind.USELESS_REPLY, f"The provider could not read the model's call ({reason})."
        )
    elif not _PROPER_END.match(reason):
        draft.cut_off_by = reason


def _read_delta(delta: Json, draft: Draft) -> None:
    details = delta.get(_DETAILS) or []
    if field := next((name for name in _REASONING_FIELDS if delta.get(name)), None):
        draft.opaque("reasoning", "reasoning")["field"] = field
        draft.write("reasoning", "reasoning", delta[field])
    for detail in details:
        _add_detail(draft.opaque("reasoning", "reasoning").setdefault(_DETAILS, []), detail)
        draft.write("reasoning", "reasoning", "" if field else detail.get("text") or detail.get("summary") or "")
    content = delta.get("content") or delta.get("refusal") or []
    for chunk in [{"text": content}] if isinstance(content, str) else content:
        if thinking := chunk.get("thinking"):
            thought = thinking if isinstance(thinking, str) else "".join(each.get("text", "") for each in thinking)
            draft.write("reasoning", "reasoning", thought)
        draft.write_content(chunk.get("text") or "")
    for call in delta.get("tool_calls") or []:
        _read_call(call, draft)


def _add_detail(details: list[Json], new: Json) -> None:
    """Puts a reasoning block together from its pieces, since a signature is valid only for the whole."""
    last = details[-1] if details else {}
    if "data" in new or (last.get("type"), last.get("index")) != (new.get("type"), new.get("index")) or not last:
        details.append(dict(new))
        return
    for name, value in new.items():
        if value:
            last[name] = (last.get(name) or "") + value if name in ("text", "summary") else value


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

"""OpenAI's Responses API."""

from collections.abc import Iterator

from perdure.domain.base import Json, given
from perdure.domain.models.models import ResponseFormat
from perdure.domain.models.prompts import Prompt
from perdure.domain.runs.messages import Image, Message, Pdf, Reasoning, Role, Text, ToolCall, ToolResult
from perdure.domain.runs.steps import Usage
from perdure.llm.dialects.common import adding_up_to, counted, format_name, result_text
from perdure.llm.draft import Draft
from perdure.llm.faults import FaultKind, ProviderFault, classify
from perdure.llm.model_settings import effort_of

PATH = "/responses"


def body(prompt: Prompt) -> Json:
    settings, profile = prompt.model.settings, prompt.profile
    effort = effort_of(settings, profile)
    opening = [{"role": "developer", "content": prompt.system}] if profile.instructions_as_input else []
    summary = None if effort in (None, "none") else "auto"
    tools = [{"type": "function", **tool.model_dump(), "strict": False} for tool in prompt.tools]
    return given(
        model=prompt.model_id,
        tools=tools or None,
        instructions=None if opening else prompt.system,
        input=[*opening, *(item for message in prompt.messages for item in _items(message))],
        tool_choice=_tool_choice(prompt) if tools else None,
        parallel_tool_calls=settings.parallel_tool_calls if tools else None,
        max_output_tokens=prompt.max_output_tokens,
        temperature=settings.temperature,
        top_p=settings.top_p,
        reasoning=given(effort=effort, summary=summary) or None,
        text=given(format=_format(prompt.response_format), verbosity=settings.verbosity) or None,
        prompt_cache_key=prompt.cache_key,
        include=["reasoning.encrypted_content"] if profile.ask_for_encrypted_reasoning else None,
        store=False,
        stream=True,
    )


def _tool_choice(prompt: Prompt) -> str | Json:
    """Narrows the choice, not the list, which keeps the cache warm."""
    mode, allowed = "required" if prompt.must_call else "auto", prompt.narrowed_tools
    if len(allowed) in (0, len(prompt.tools)):
        return mode if allowed else "none"
    return {
        "type": "allowed_tools",
        "mode": mode,
        "tools": [{"type": "function", "name": tool.name} for tool in allowed],
    }


def _format(wanted: ResponseFormat | None) -> Json | None:
    if wanted is None:
        return None
    # Not `json_object` for "any object": that mode is refused unless the input happens to say "JSON".
    schema = wanted.json_schema or {"type": "object"}
    if schema.get("type") != "object":
        return None  # OpenAI takes no other root. The instructions and our own check still apply.
    return {"type": "json_schema", "name": format_name(wanted), "schema": schema, "strict": bool(wanted.strict)}


def _items(message: Message) -> Iterator[Json]:
    if message.role is Role.USER:
        yield {
            "role": "user",
            "content": [_content(part) for part in message.parts if isinstance(part, Text | Image | Pdf)],
        }
        return
    for part in message.parts:
        match part:
            case Reasoning(opaque=item) if item:
                yield item
            case Text():
                yield given(role="assistant", content=part.text, phase=part.phase)
            case ToolCall():
                yield {"type": "function_call", "call_id": part.id, "name": part.name, "arguments": part.arguments}
            case ToolResult():
                yield {"type": "function_call_output", "call_id": part.call_id, "output": result_text(part)}


def _content(part: Text | Image | Pdf) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if isinstance(part, Pdf):  # OpenAI goes by the name's suffix.
        return {"type": "input_file", "filename": f"{part.name.removesuffix('.pdf')}.pdf", "file_data": part.url}
    return {"type": "input_image", "image_url": part.url, "detail": part.detail or "auto"}


def read(event: Json, draft: Draft) -> None:
    index = event.get("output_index")
    match event.get("type"):
        case "response.output_text.delta" | "response.refusal.delta":
            draft.write(index, "text", event["delta"])
        case "response.reasoning_summary_part.added" if event.get("summary_index"):
            draft.write(index, "reasoning", "\n\n")
        case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
            draft.write(index, "reasoning", event["delta"])
        case "response.output_item.added" if event["item"]["type"] == "function_call":
            draft.open_call(index, event["item"].get("call_id"), event["item"].get("name"))
        case "response.function_call_arguments.delta":
            draft.write_arguments(index, event["delta"])
        case "response.output_item.done":
            _finish_item(index, event["item"], draft)
        case "response.completed":
            _finish(event["response"], draft)
        case "response.incomplete":
            _finish(event["response"] | {"status": "incomplete"}, draft)
        case "response.failed":
            draft.usage = _usage(event["response"].get("usage"))
            raise classify(event["response"].get("error"))
        case "error":
            raise classify(event)


def _finish_item(key: object, item: Json, draft: Draft) -> None:
    """A finished item is whole, so it fills in for deltas that never came."""
    streamed = draft.has_text(key)
    match item["type"]:
        case "message":
            draft.annotate(key, "text", phase=item.get("phase"))
            for content in [] if streamed else item.get("content") or []:
                draft.write(key, "text", content.get("text") or content.get("refusal") or "")
        case "reasoning":
            summary, content = item.get("summary") or [], item.get("content")
            if not streamed:
                draft.write(key, "reasoning", "\n\n".join(entry["text"] for entry in summary or content or []))
            # OpenAI seals its reasoning. Other servers give it in the clear, and want that back.
            sealed = item.get("encrypted_content")
            if whole := {"encrypted_content": sealed} if sealed else content and {"content": content}:
                draft.annotate(
                    key, "reasoning", opaque={"type": "reasoning", "id": item["id"], "summary": summary, **whole}
                )
        case "function_call" if not streamed:
            draft.open_call(key, item.get("call_id"), item.get("name"))
            draft.write_arguments(key, item.get("arguments"))


def _finish(response: Json, draft: Draft) -> None:
    reason = (response.get("incomplete_details") or {}).get("reason")
    draft.unsign_last_reasoning()
    draft.complete, draft.usage = True, _usage(response.get("usage"))
    if reason == "content_filter":
        raise ProviderFault(FaultKind.REJECTED, "The provider's content filter stopped the reply.")
    if reason or response.get("status") in ("incomplete", "cancelled", "failed"):
        draft.cut_off_by = str(reason or response["status"])


def _usage(usage: Json | None) -> Usage:
    reported = Usage(
        prompt_tokens=counted(usage, "input_tokens"),
        completion_tokens=counted(usage, "output_tokens"),
        cached_tokens=counted(usage, "input_tokens_details", "cached_tokens"),
        cache_write_tokens=counted(usage, "input_tokens_details", "cache_write_tokens"),
        reasoning_tokens=counted(usage, "output_tokens_details", "reasoning_tokens"),
    )
    return adding_up_to(counted(usage, "total_tokens"), reported)

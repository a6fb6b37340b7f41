"""Ollama's native API. Its OpenAI route cannot set the window, and replaces a model's own sampling."""

from perdure.domain.base import Json, given
from perdure.domain.models.prompts import Prompt
from perdure.domain.runs.messages import Image, Message, Reasoning, Role, ToolResult
from perdure.domain.runs.steps import Usage
from perdure.llm.dialects import guided_calls
from perdure.llm.dialects.common import counted, joined, result_text, unfetched
from perdure.llm.draft import Draft
from perdure.llm.faults import classify
from perdure.llm.model_settings import effort_of

PATH = "/api/chat"


def body(prompt: Prompt) -> Json:
    settings, wanted = prompt.model.settings, prompt.response_format
    effort = effort_of(settings, prompt.profile)
    guided = guided_calls.is_guided(prompt)
    tools = guided_calls.tools_of(prompt) if guided else prompt.narrowed_tools
    messages = [_message(message, guided) for message in joined(prompt.messages)]
    if guided:
        messages[-1]["content"] += guided_calls.reminder(prompt)
    return given(
        model=prompt.model_id,
        tools=[{"type": "function", "function": tool.model_dump()} for tool in tools] or None,
        messages=[{"role": "system", "content": prompt.system}, *messages],
        think=effort if prompt.profile.efforts or effort is None else effort != "none",
        format=guided_calls.grammar(prompt) if guided else wanted and (wanted.json_schema or "json"),
        options=given(
            num_ctx=prompt.context_window,
            num_predict=prompt.max_output_tokens,
            temperature=settings.temperature,
            frequency_penalty=settings.frequency_penalty,
            **settings.model_dump(include={"top_p", "top_k", "presence_penalty", "seed", "stop"}),
        ),
        # Otherwise it drops what does not fit, without a word.
        truncate=False,
        shift=False,
        stream=True,
    )


def _message(message: Message, guided: bool) -> Json:
    if guided and message.role is Role.ASSISTANT:
        return {"role": "assistant", "content": guided_calls.as_written(message)}
    if isinstance(result := message.parts[0], ToolResult):
        return {
            "role": "tool",
            "tool_name": result.tool,
            "tool_call_id": result.call_id,
            "content": result_text(result),
        }
    images = [part for part in message.parts if isinstance(part, Image)]
    links = [unfetched(image) for image in images if not image.inline()]
    calls = [{"id": call.id, "function": {"name": call.name, "arguments": call.parsed()}} for call in message.calls]
    return given(
        role=message.role.value,
        content="\n".join([message.text, *links]),
        thinking="".join(part.text for part in message.parts if calls and isinstance(part, Reasoning)) or None,
        images=[inline[1] for image in images if (inline := image.inline())] or None,
        tool_calls=calls or None,
    )


def read(event: Json, draft: Draft) -> None:
    if event.get("error"):
        raise classify(event)
    message = event.get("message") or {}
    if thought := message.get("thinking"):
        draft.opaque("reasoning", "reasoning")["field"] = "thinking"
        draft.write("reasoning", "reasoning", thought)
    draft.write_content(message.get("content") or "")
    for call in message.get("tool_calls") or []:
        # Where a model's own calls are bare JSON, Ollama takes a guided reply for one.
        if isinstance(draft.reader, guided_calls.GuidedReader) and call["function"].get("name") == guided_calls.REPLY:
            draft.write("text", "text", guided_calls.said(call["function"].get("arguments")))
            continue
        key = object()  # Each arrives whole.
        draft.open_call(key, call.get("id"), call["function"].get("name"))
        draft.write_arguments(key, call["function"].get("arguments"))
    if event.get("done"):
        draft.complete = True
        if (reason := event.get("done_reason")) and reason != "stop":
            draft.cut_off_by = str(reason)
        draft.usage = Usage(
            prompt_tokens=counted(event, "prompt_eval_count"), completion_tokens=counted(event, "eval_count")
        )

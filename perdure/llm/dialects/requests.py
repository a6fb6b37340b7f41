"""Makes a prompt into a request, in the dialect and within the rules of its profile."""

import re
from collections.abc import Iterator
from dataclasses import replace

from perdure.domain.base import Json
from perdure.domain.ids import digest
from perdure.domain.models.models import ResponseFormat
from perdure.domain.models.profiles import DialectName, Profile
from perdure.domain.models.prompts import Prompt
from perdure.domain.runs.messages import NO_IMAGE, Image, Message, Part, Role, Text, ToolCall, ToolResult
from perdure.llm.dialects import anthropic_messages, chat_completions, ollama_chat, openai_responses
from perdure.llm.dialects.common import Dialect, unfetched
from perdure.llm.dialects.guided_calls import is_guided
from perdure.llm.model_settings import taken

DIALECTS: dict[DialectName, Dialect] = {
    "chat": chat_completions,
    "responses": openai_responses,
    "messages": anthropic_messages,
    "ollama": ollama_chat,
}

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
# What the chat templates of open models mark turns with. Their servers would read it in a message as the real thing.
_CONTROL_TOKEN = re.compile(r"<(?=[|\uff5c][\w\u2581]+[|\uff5c]>|(start|end)_of_turn>|/?tool_response>)|\[(?=/?INST\])")
_ACKNOWLEDGEMENT = Message(role=Role.ASSISTANT, parts=[Text(text="OK.")])


def request_for(prompt: Prompt) -> Json:
    """Builds a request's body. It is pure, so that a past prompt can be rendered again."""
    profile = prompt.profile
    fitted = replace(
        prompt,
        model=prompt.model.but(settings=taken(prompt.model.settings, profile)),
        system=_defused(prompt.system) if profile.control_tokens else prompt.system,
        messages=list(_messages(prompt.messages, profile)),
        must_call=prompt.must_call and (profile.forced_calls or is_guided(prompt)),
        response_format=_format(prompt),
    )
    return _merged(DIALECTS[profile.dialect].body(fitted), profile.extra_body)


def _merged(body: Json, extra: Json) -> Json:
    both = [name for name in extra if isinstance(extra[name], dict) and isinstance(body.get(name), dict)]
    return body | extra | {name: body[name] | extra[name] for name in both}


def _format(prompt: Prompt) -> ResponseFormat | None:
    """What the provider is asked to enforce. The instructions and our own check apply in any case."""
    profile = prompt.profile
    if profile.response_format == "none" or (
        prompt.narrowed_tools and not profile.format_with_tools and not is_guided(prompt)
    ):
        return None
    return prompt.response_format and (
        ResponseFormat() if profile.response_format == "json_object" else prompt.response_format
    )


def _messages(messages: list[Message], profile: Profile) -> Iterator[Message]:
    changes_parts = profile.short_call_ids or profile.control_tokens or not (profile.images and profile.image_links)
    last = None
    for message in messages:
        if last is Role.TOOL and message.role is Role.USER and not profile.user_after_tool:
            yield _ACKNOWLEDGEMENT
        yield message.but(parts=[_part(part, profile) for part in message.parts]) if changes_parts else message
        last = message.role


def _part(part: Part, profile: Profile) -> Part:
    if isinstance(part, Image) and profile.images and not (profile.image_links or part.inline()):
        part = Text(text=unfetched(part))
    if isinstance(part, Text | ToolResult) and profile.control_tokens and _CONTROL_TOKEN.search(part.text):
        part = part.but(text=_defused(part.text))
    if isinstance(part, ToolCall) and profile.short_call_ids:
        return part.but(id=_short(part.id))
    if isinstance(part, ToolResult) and profile.short_call_ids:
        return part.but(call_id=_short(part.call_id))
    return NO_IMAGE if isinstance(part, Image) and not profile.images else part


def _defused(text: str) -> str:
    return _CONTROL_TOKEN.sub(lambda found: "&lt;" if found[0] == "<" else "&#91;", text)


def _short(call_id: str) -> str:
    return call_id if _SHORT_ID.fullmatch(call_id) else digest(call_id)[:9]

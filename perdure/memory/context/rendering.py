"""How stored messages are shown to a model. Pure: the same snapshot always shows a message the same way."""

import asyncio
from collections.abc import Iterator, Sequence
from datetime import datetime
from zoneinfo import ZoneInfo

from perdure.domain.models.prompts import Prompt, Snapshot
from perdure.domain.runs.conversations import Window
from perdure.domain.runs.messages import (
    NO_IMAGE,
    File,
    Image,
    Message,
    Part,
    Pdf,
    Reasoning,
    Role,
    Text,
    ToolCall,
    ToolResult,
)
from perdure.domain.runs.steps import Recipe
from perdure.domain.text import to_json_text
from perdure.domain.tools.tools import THOUGHT_ARGUMENTS
from perdure.llm import tokens
from perdure.memory.context import markup, prompt_texts

# Raise this when the same records would give a different request, and keep the old rendering for old steps.
# Renderer 1 knew no profiles. From 2 on, a snapshot holds the one that its prompts are made under.
RENDERER = 2

STUB_TOKENS = 95  # The least that a text or a call can be clipped to: a few words and a pointer into recall.
IMAGE_TOKENS = 800
PAGE_TOKENS = 1_000  # Providers look at each page of a PDF as an image, besides reading its text.
MOST_PAGES = 100  # That they take in a PDF.
_FILE_TOKENS = 40
_POINTER_TOKENS = 65
_FRAME_TOKENS = {Role.USER: 26, Role.SYSTEM: 32, Role.AGENT: 90, Role.NOTICE: 14, Role.ASSISTANT: 6, Role.TOOL: 12}
_CALL_TOKENS = 12
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")  # Not strftime's, which follow the locale.
_MOST_COUNTED_CHARS = 2**21
_SHORT_CHARS = 20_000
# Follows the notice that closes a request. A small model takes up whatever it has not yet answered, notice or not.
_APOLOGY = "Sorry, that request was not finished. I have dropped it. What else can I do?"


def measured(message: Message, share: float = 1) -> Message:
    """Counts a new message's tokens, once, so that no later turn has to."""
    images = sum(isinstance(part, Image) for part in message.parts)
    size = tokens.count(markup.escape(message.written), share) + images * IMAGE_TOKENS
    size += sum(file.pages or 0 for file in message.files if _may_go_whole(file)) * PAGE_TOKENS
    return message.but(tokens=_frame(message) + size)


async def all_measured(messages: Sequence[Message]) -> list[Message]:
    """Measures messages: in a thread, unless they are short. A lock may be held, so of very many it samples."""
    size = sum(len(message.written) for message in messages)
    if size < _SHORT_CHARS:
        return [*map(measured, messages)]
    share = min(_MOST_COUNTED_CHARS / size, 1)
    return await asyncio.to_thread(list, (measured(message, share) for message in messages))


def notice(text: str) -> Message:
    return measured(Message(role=Role.NOTICE, parts=[Text(text=text)]))


def local_time(moment: datetime, timezone: str) -> str:
    local = moment.astimezone(ZoneInfo(timezone))
    return f"{_WEEKDAYS[local.weekday()]} {local:%Y-%m-%d %H:%M %Z}"


def shown_tokens(messages: Sequence[Message], window: Window, clip_tokens: int) -> int:
    """The size of messages as they are shown, without reasoning, which a rebuild drops."""
    return sum(_shown_size(message, window, clip_tokens) for message in messages)


def _shown_size(message: Message, window: Window, clip_tokens: int) -> int:
    if message.tokens <= STUB_TOKENS:
        return message.tokens
    if message.position in window.withheld or _is_shrunk(message, window):
        clip_tokens = 0
    elif message.position <= window.tight_through and not _is_spared(message, window):
        clip_tokens = min(clip_tokens, window.tight_tokens)
    return min(message.tokens, max(clip_tokens, _frame(message) + STUB_TOKENS * _pieces(message)))


def _is_spared(message: Message, window: Window) -> bool:
    """A pinned message is clipped only once all else is down to stubs."""
    return message.position in window.pinned and window.tight_tokens > STUB_TOKENS


def _is_shrunk(message: Message, window: Window) -> bool:
    return (
        message.role is Role.TOOL
        and message.position <= window.shrunk_through
        and message.position not in window.pinned
    )


def render(
    snapshot: Snapshot, messages: Sequence[Message], recipe: Recipe, cache_key: str, rendered: dict[str, Message]
) -> Prompt:
    """Turns stored messages into those of a prompt.

    `rendered` holds what this snapshot has made of messages before, and gains the rest.
    """
    rendered.update({message.id: as_shown(message, snapshot) for message in messages if message.id not in rendered})
    shown = []
    for message in messages:
        shown.append(rendered[message.id])
        if message.closing and message is not messages[-1]:
            shown.append(Message(role=Role.ASSISTANT, parts=[Text(text=_APOLOGY)]))
    if not shown or shown[0].role is not Role.USER:  # Providers want the user to speak first.
        shown.insert(0, _framed(Message(role=Role.NOTICE, parts=[Text(text=prompt_texts.EARLIER_MESSAGES)]), "UTC"))
    return Prompt(
        model=snapshot.model,
        profile=snapshot.profile,
        context_window=snapshot.context_window,
        system=snapshot.system,
        messages=shown,
        tools=snapshot.tools,
        allowed_tools=recipe.allowed_tools,
        must_call=recipe.must_call,
        max_output_tokens=recipe.max_output_tokens,
        response_format=recipe.format.wanted if recipe.format else snapshot.response_format,
        cache_key=cache_key,
    )


def as_shown(message: Message, snapshot: Snapshot) -> Message:
    shown = abridged(message, snapshot)
    if message.monologue:
        shown = shown.but(parts=[_with_thought_in(snapshot.profile.thought_argument, part) for part in shown.parts])
    if message.role is Role.USER and shown.files:
        whole = message.file_data or [] if sends_pdfs(message, snapshot) else []
        shown = shown.but(parts=[*_with_pdfs(shown.parts, iter(whole))], file_data=None)
    return _framed(shown, snapshot.timezone)


def sends_pdfs(message: Message, snapshot: Snapshot) -> bool:
    """Whether the provider gets a PDF of this message whole, and not just its text."""
    is_wanted = snapshot.profile.pdfs and snapshot.profile.images and message.position >= snapshot.window.pdfs_from
    fits = message.tokens <= _shown_size(message, snapshot.window, snapshot.clip_tokens)
    return is_wanted and fits and any(map(_may_go_whole, message.files))


def _may_go_whole(file: File) -> bool:
    return 0 < (file.pages or 0) <= MOST_PAGES


def _with_pdfs(parts: Sequence[Part], file_data: Iterator[str]) -> Iterator[Part]:
    for part in parts:
        data = next(file_data, None) if isinstance(part, File) else None
        yield Pdf(name=part.name, data=data) if isinstance(part, File) and data and _may_go_whole(part) else part


def _with_thought_in(name: str, part: Part) -> Part:
    """A call that another model made, with its thought under the name that this model knows."""
    if (
        not isinstance(part, ToolCall)
        or name in (arguments := part.parsed())
        or arguments.keys().isdisjoint(THOUGHT_ARGUMENTS)
    ):
        return part
    renamed = {name if key in THOUGHT_ARGUMENTS else key: value for key, value in arguments.items()}
    return part.but(arguments=to_json_text(renamed))


def abridged(message: Message, snapshot: Snapshot) -> Message:
    """The message less whatever the model should not be sent."""
    window, parts = snapshot.window, message.parts
    if message.position in window.withheld:
        parts = _withheld(message)
    elif message.tokens > (limit := _shown_size(message, window, snapshot.clip_tokens)):
        parts = _clipped(message, limit - _frame(message))
    if message.position < window.images_from:
        parts = [NO_IMAGE if isinstance(part, Image) else part for part in parts]
    if message.position < snapshot.built_at and message.role is Role.ASSISTANT:
        parts = [_unsigned(part) for part in parts if not isinstance(part, Reasoning)]
    return message if parts == message.parts else message.but(parts=parts)


def _frame(message: Message) -> int:
    pieces = _CALL_TOKENS * len(message.calls) + _FILE_TOKENS * len(message.files)
    return _FRAME_TOKENS.get(message.role, 0) + pieces + len(message.name or "")


def _pieces(message: Message) -> int:
    pieces = len(message.calls)
    if message.role is Role.USER:
        pieces += len(message.files)
    if message.text:
        pieces += 1
    return max(pieces, 1)


def _unsigned(part: Part) -> Part:
    return part.but(opaque=None) if isinstance(part, ToolCall) and part.opaque else part


def _framed(message: Message, timezone: str) -> Message:
    if message.role is Role.ASSISTANT:
        return message
    if message.role is Role.NOTICE:
        return message.but(role=Role.USER, parts=[Text(text=markup.element("system_notice", message.text))])
    if isinstance(result := message.parts[0], ToolResult):
        return message.but(parts=[result.but(text=markup.escape(result.text) or "(no output)")])
    origin = {"time": local_time(message.created_at, timezone), "by": message.name}
    if message.role is Role.AGENT:
        reply = prompt_texts.REPLY_AWAITED if message.awaited else prompt_texts.REPLY_NOT_AWAITED
        text = markup.element("agent_message", message.text, **origin, agent_id=message.sender_id, reply=reply)
        return message.but(role=Role.USER, parts=[Text(text=text)])
    if message.role is Role.SYSTEM:
        return message.but(role=Role.USER, parts=[Text(text=markup.element("system_notice", message.text, **origin))])
    parts = [*map(_escaped, message.parts)]
    header = markup.empty_element("sent", **origin)
    if isinstance(first := parts[0], Text):
        return message.but(parts=[Text(text=f"{header}\n{first.text}"), *parts[1:]])
    return message.but(parts=[Text(text=header), *parts])


def _escaped(part: Part) -> Part:
    if isinstance(part, File):
        header = markup.empty_element("sent", file=part.name, type=part.media_type)
        return Text(text=f"{header}\n{markup.escape(part.text) or prompt_texts.NO_TEXT_IN_FILE}")
    return Text(text=markup.escape(part.text)) if isinstance(part, Text) else part


def pointer(message: Message, offset: int) -> str:
    return f'conversation_search(message_id="{message.id}", offset={offset})'


def _withheld(message: Message) -> list[Part]:
    stub = f"[Left out, because the provider refused a request that held it. To read it: {pointer(message, 0)}]"
    if isinstance(result := message.parts[0], ToolResult):
        return [result.but(text=stub)]
    return [Text(text=stub), *(call.but(arguments="{}", opaque=None) for call in message.calls)]


def _clipped(message: Message, room: int) -> list[Part]:
    if isinstance(result := message.parts[0], ToolResult):
        return [result.but(text=_clip(message, result.text, 0, room))]
    images = [part for part in message.parts if isinstance(part, Image)]
    fitting = images[: max(room - STUB_TOKENS, 0) // IMAGE_TOKENS]
    share = (room - len(fitting) * IMAGE_TOKENS) // _pieces(message)
    parts: list[Part] = [part for part in message.parts if isinstance(part, Reasoning)]
    if message.text:
        parts.append(Text(text=_clip(message, message.text, 0, share - (10 if fitting != images else 0))))
    if files := message.files * (message.role is Role.USER):
        unused = share - sum(tokens.count(part.text) for part in parts if isinstance(part, Text)) if message.text else 0
        for file in files:
            offset = message.written.find(file.text, len(message.text))
            parts.append(file.but(text=_clip(message, file.text, offset, share + max(unused, 0) // len(files))))
    for call in message.calls:
        offset = message.written.find(call.arguments)
        # Quoting the arguments as one string can double their size.
        kept = _clip(message, call.arguments, offset, _POINTER_TOKENS + (share - _POINTER_TOKENS - 20) // 2)
        parts.append(call if kept == call.arguments else call.but(arguments=to_json_text({"clipped": kept})))
    return [*parts, *fitting, *([NO_IMAGE] if fitting != images else [])]


def _clip(message: Message, text: str, offset: int, room: int) -> str:
    """Keeps the start and the end: the question about a long text often comes last."""
    if tokens.head(text, room) == text:
        return text
    room -= _POINTER_TOKENS
    start = tokens.head(text, room - min(room // 4, 300))
    end = tokens.tail(text, min(room // 4, 300))
    left_out = len(text) - len(start) - len(end)
    return f"{start}\n[{left_out} characters clipped. To read them: {pointer(message, offset + len(start))}]\n{end}"

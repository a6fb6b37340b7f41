"""Recursive summarization: each pass folds some evicted messages into the summary so far."""

from collections.abc import Sequence
from itertools import pairwise

from perdure.domain.conversations import Window
from perdure.domain.ids import derived_id
from perdure.domain.messages import Image, Message, Role, Text, ToolResult
from perdure.domain.models import Compaction
from perdure.domain.profiles import Profile
from perdure.domain.prompts import Prompt, Section, Snapshot
from perdure.domain.steps import Recipe
from perdure.domain.text import to_json_text
from perdure.llm import tokens
from perdure.memory.context import markup, prompt_texts, rendering, snapshots

_FRAME_TOKENS = 60
_LEAST_TRANSCRIPT = 200


def summarizer(
    agent: Snapshot, settings: Compaction, profile: Profile, summary_so_far: str, conversation_id: str
) -> Snapshot | None:
    """The snapshot of a summarizing step, or None if its model has no room for a transcript."""
    model = settings.model or agent.model
    context_window = settings.model.window if settings.model else agent.context_window
    words = max(agent.summary_room * 3 // 5, 30)
    instructions = (
        f"{settings.prompt or prompt_texts.SUMMARIZER_INSTRUCTIONS}\n{prompt_texts.SUMMARIZE_NOW.format(words=words)}"
    )
    summary = snapshots.section(markup.element("conversation_summary", summary_so_far)) if summary_so_far else Section()
    snapshot = Snapshot(
        id="",
        model=model,
        profile=profile,
        context_window=context_window,
        timezone=agent.timezone,
        instructions=snapshots.section(instructions),
        summary=summary,
        summary_id=agent.summary_id,
        window=Window(start=agent.window.start, withheld=agent.window.withheld),
    )
    reserved = max(agent.summary_room, context_window // 5)
    room = context_window - reserved - snapshot.fixed_tokens - summary.tokens - _FRAME_TOKENS
    if room < _LEAST_TRANSCRIPT:
        return None
    snapshot = snapshot.but(room=room, clip_tokens=room // 2)
    # Derived from the content, so that a retry finds the snapshot that the first attempt stored.
    return snapshot.but(id=derived_id("snapshot", conversation_id, snapshot.model_dump_json()))


def next_batch(snapshot: Snapshot, leaving: Sequence[Message]) -> list[Message]:
    """As many of the oldest messages as one pass can read, and never a call without its results."""
    starts = [index for index, message in enumerate(leaving) if message.role is not Role.TOOL]
    size = 0
    for start, end in pairwise([*starts, len(leaving)]):
        size += sum(tokens.count(_line(message, snapshot)) + 1 for message in leaving[start:end])
        if start and size > snapshot.room:
            return list(leaving[:start])
    return list(leaving)


def render(snapshot: Snapshot, batch: Sequence[Message], recipe: Recipe, cache_key: str) -> Prompt:
    transcript = tokens.head("\n".join(_line(message, snapshot) for message in batch), snapshot.room)
    text = "\n\n".join(
        filter(None, [snapshot.summary.text, markup.element("transcript", transcript), "Write the summary."])
    )
    return Prompt(
        model=snapshot.model,
        profile=snapshot.profile,
        context_window=snapshot.context_window,
        system=snapshot.instructions.text,
        messages=[Message(role=Role.USER, parts=[Text(text=text)])],
        tools=[],
        allowed_tools=[],
        must_call=False,
        max_output_tokens=recipe.max_output_tokens,
        response_format=None,
        cache_key=cache_key,
    )


def output_tokens(snapshot: Snapshot) -> int:
    prompt = snapshot.fixed_tokens + snapshot.summary.tokens + snapshot.room + _FRAME_TOKENS
    return min(snapshots.wanted_output(snapshot.model), snapshot.context_window - prompt)


def without_a_model(summary_so_far: str, leaving: Sequence[Message]) -> str:
    """The old summary, then how the user's latest messages began, for as long as there is room."""
    said = [to_json_text(m.text[:200]) for m in reversed(leaving) if m.role is Role.USER and m.text][:50]
    unsummarized = "Not summarized, newest first, the user also said:\n" + "\n".join(said) if said else ""
    return "\n\n".join(filter(None, [summary_so_far, unsummarized]))


def _line(message: Message, snapshot: Snapshot) -> str:
    """One JSON object a message, so that no text can pass for another message."""
    shown = rendering.abridged(message, snapshot)
    entry = {"role": message.role.value, "name": message.name, "text": shown.written}
    if isinstance(result := message.parts[0], ToolResult):
        entry["name"] = result.tool if result.ok else f"{result.tool} (failed)"
    elif message.role in (Role.USER, Role.AGENT):
        entry["time"] = rendering.local_time(message.created_at, snapshot.timezone)
        entry["images"] = str(sum(isinstance(part, Image) for part in message.parts) or "")
    return to_json_text({key: value for key, value in entry.items() if value})

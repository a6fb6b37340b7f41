"""Recursive summarization: each pass folds some evicted messages into the summary so far."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from perdure.domain.ids import derived_id
from perdure.domain.models.models import Compaction, Model
from perdure.domain.models.profiles import Profile
from perdure.domain.models.prompts import Prompt, Section, Snapshot
from perdure.domain.runs.conversations import Window
from perdure.domain.runs.messages import Image, Message, Role, Text, ToolResult
from perdure.domain.runs.steps import Recipe
from perdure.domain.text import to_json_text
from perdure.llm import tokens
from perdure.memory.context import markup, prompt_texts, rendering, snapshots

_FRAME_TOKENS = 60
_LEAST_TRANSCRIPT = 200
_MOST_EXCERPTS = 50
_EXCERPT_CHARS = (4_000, 2_000, 1_000, 500, 250, 120)  # The longest at which all fit is used.
NOT_SUMMARIZED = "[Some messages could not be summarized. Search recall for them. The user said, newest first:]"


def summarizer(
    agent: Snapshot, settings: Compaction, model: Model, profile: Profile, summary_so_far: str, conversation_id: str
) -> Snapshot | None:
    """The snapshot of a summarizing step, or None if its model has no room for a transcript."""
    context_window = model.window if model == settings.model else agent.context_window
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
        left_out=agent.left_out,
    )
    reserved = max(agent.summary_room, context_window // 5)
    room = context_window - reserved - snapshot.fixed_tokens - summary.tokens - _FRAME_TOKENS
    if room < _LEAST_TRANSCRIPT:
        return None
    return _with_room(snapshot, room, conversation_id)


def narrowed(snapshot: Snapshot, leaving: Sequence[Message], overflows: int, conversation_id: str) -> Snapshot:
    """The snapshot with a third of the transcript for each time that the provider has found it too long."""
    if not overflows:
        return snapshot
    size = min(snapshot.room, sum(message.tokens for message in leaving))
    return _with_room(snapshot, max(size // 3**overflows, _LEAST_TRANSCRIPT), conversation_id)


def _with_room(snapshot: Snapshot, room: int, conversation_id: str) -> Snapshot:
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


def without_a_model(summary_so_far: str, leaving: Sequence[Message], fitted: Callable[[str], str]) -> str:
    """The old summary, a note that messages are missing from it, and as much of the user's words as is `fitted`.

    The next summary that a model writes takes those words in.
    """
    sound, _, quoted = summary_so_far.partition(NOT_SUMMARIZED)
    said = [to_json_text(message.text) for message in reversed(leaving) if message.role is Role.USER and message.text]
    said = [*said, *filter(None, quoted.split("\n"))][:_MOST_EXCERPTS]
    sound = sound.strip()
    while sound and fitted(noted := f"{sound}\n\n{NOT_SUMMARIZED}") != noted:
        sound = sound[: len(sound) * 9 // 10]  # The note matters more than the end of a summary that fills its room.
    for chars in _EXCERPT_CHARS:
        summary = "\n".join([sound, "", NOT_SUMMARIZED, *(_both_ends(text, chars) for text in said)]).lstrip()
        if fitted(summary) == summary:
            break
    return fitted(summary)


def _both_ends(text: str, chars: int) -> str:
    """What is asked of the agent often comes last."""
    return text if len(text) <= chars else f"{text[: chars // 2]} […] {text[-chars // 2 :]}"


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

import re

from hypothesis import given
from hypothesis import strategies as st

from perdure.domain.models.models import Model
from perdure.domain.models.prompts import Section, Snapshot
from perdure.domain.runs.conversations import Window
from perdure.domain.runs.messages import Image, Message, Role, Text, ToolCall, ToolResult
from perdure.domain.text import to_json_text
from perdure.memory.context import eviction, rendering, summaries

sizes = st.sampled_from([10, 40, 300, 1500, 9000])
turns = st.lists(st.tuples(sizes, st.lists(st.lists(sizes, max_size=4), max_size=4)), min_size=1, max_size=6)


def snapshot(clip_tokens, room=0):
    model = Model(handle="openai/x", window=4000)
    return Snapshot(
        id="",
        model=model,
        context_window=4000,
        timezone="UTC",
        instructions=Section(),
        window=Window(),
        clip_tokens=clip_tokens,
        room=room,
    )


def conversation(shape):
    """Each turn is the size of its input, and for each of its steps the sizes of the results."""
    messages = []

    def add(role, parts, size, run):
        messages.append(Message(role=role, parts=parts, tokens=size, run_id=str(run), position=len(messages) + 1))

    for run, (asked, steps) in enumerate(shape):
        add(Role.USER, [Text(text="word " * (asked // 10))], asked, run)
        for results in steps:
            add(
                Role.ASSISTANT, [ToolCall(id="c", name="t", arguments="{}")] * len(results) or [Text(text="x")], 20, run
            )
            for size in results:
                add(Role.TOOL, [ToolResult(call_id="c", tool="t", text="word " * (size // 10), ok=True)], size, run)
    return messages


@given(turns, st.integers(400, 6000), st.floats(0.05, 1))
def test_a_plan_fits_keeps_what_was_asked_and_never_orphans_a_result(shape, room, share):
    messages, clip, live = conversation(shape), room * 2 // 5, str(len(shape) - 1)
    planned = eviction.plan(messages, Window(), clip, room, int(room * (1 - share)), [live])
    left = [message for message in messages if planned.holds(message.position)]
    of_live_run = [message for message in messages if message.run_id == live]
    assert rendering.shown_tokens(left, planned, clip) <= room
    assert of_live_run[0] in left
    assert sum(len(message.calls) for message in left) == sum(message.role is Role.TOOL for message in left)
    assert left[0].role is Role.USER
    if rendering.shown_tokens(of_live_run, Window(), clip) <= room:
        assert (left[-len(of_live_run) :], planned.tight_tokens) == (of_live_run, 0)
    assert eviction.plan(left, planned, clip, room, room, [live]) == planned


@given(turns, st.integers(200, 3000))
def test_a_summarizer_s_batches_cover_everything_once_and_keep_calls_with_their_results(shape, room):
    leaving, read = conversation(shape), []
    while len(read) < len(leaving):
        batch = summaries.next_batch(snapshot(room // 2, room), leaving[len(read) :])
        assert batch[0].role is not Role.TOOL
        read += batch
    assert read == leaving


texts = st.builds(
    lambda piece, times: piece * times, st.text('a 語😀"\\\n<7é', min_size=1, max_size=8), st.integers(1, 1500)
)


@given(texts, st.integers(160, 2000), st.sampled_from(["user", "image", "assistant", "tool"]))
def test_a_clipped_message_is_about_as_small_as_planned_and_points_to_the_rest(text, clip, kind):
    role, parts = {
        "user": (Role.USER, [Text(text=text)]),
        "image": (Role.USER, [Text(text=text), *[Image(url="https://example.com/a.png")] * 2]),
        "assistant": (
            Role.ASSISTANT,
            [Text(text=text), ToolCall(id="c", name="t", arguments=to_json_text({"a": text}))],
        ),
        "tool": (Role.TOOL, [ToolResult(call_id="c", tool="t", text=text, ok=True)]),
    }[kind]
    message = rendering.measured(
        Message(id="message-1b9d6bcd-bbfd-4b2d-9b5d-ab8dfbbd4bed", role=role, parts=parts, position=1)
    )
    shown = rendering.abridged(message, snapshot(clip))
    assert rendering.measured(shown).tokens <= rendering.shown_tokens([message], Window(), clip) * 1.05 + 10
    clipped = shown.parts[0].text
    if cut := re.search(r"\n\[(\d+) characters clipped.*offset=(\d+)\)\]\n", clipped):
        start, skipped = int(cut[2]), int(cut[1])
        assert clipped[: cut.start()] + text[start : start + skipped] + clipped[cut.end() :] == text


@given(turns, st.integers(400, 6000), st.sets(st.integers(1, 30), max_size=2))
def test_shrinking_spares_what_was_said_the_unread_and_the_pinned(shape, room, pins):
    messages, clip, live = conversation(shape), room * 2 // 5, [str(len(shape) - 1)]
    window = Window(pinned=tuple(m.position for m in messages if m.position in pins and not m.calls))
    shrunk, is_enough = eviction.shrunk(messages, window, clip, room, live)
    last_reply = max((m.position for m in messages if m.role is Role.ASSISTANT), default=0)
    for message in messages:
        is_unread = message.position > last_reply and message.run_id in live
        if message.role is not Role.TOOL or is_unread or message.position in window.pinned:
            assert rendering.shown_tokens([message], shrunk, clip) == rendering.shown_tokens([message], window, clip)
    assert shrunk.start == window.start
    assert not is_enough or rendering.shown_tokens(messages, shrunk, clip) <= room
    planned = eviction.plan(messages, shrunk, clip, room, room // 2, live)
    assert all(planned.holds(position) for position in window.pinned)
    assert rendering.shown_tokens([m for m in messages if planned.holds(m.position)], planned, clip) <= room

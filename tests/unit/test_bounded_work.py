"""The pure parts that keep work small: diffs, long JSON, and tenants' shares."""

import difflib
import json
import re
from io import BytesIO

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perdure.activities.shares import BackgroundSlots, StartTimes
from perdure.api.agent_files import long_json
from perdure.domain.memory.diffs import hunks
from perdure.domain.runs.runs import Run, RunOptions
from perdure.domain.text import has_more_values
from perdure.settings import Settings
from tests.support.costly import EVERY_OTHER_LINE, SHORT_LINES

LINES = st.lists(st.sampled_from("abcde"), max_size=30)
TEXT = st.text('ab,[{"\\ é', max_size=6)
VALUES = st.recursive(
    st.none() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4),
)


def patched(old, diff):
    new, at = [], 0
    for line in diff:
        if heading := re.match(r"@@ -(\d+)(,0)?", line):
            start = int(heading[1]) - (not heading[2])
            new, at = new + old[at:start], start
            continue
        if line[0] != "+":
            assert old[at] == line[1:]
            at += 1
        new += [line[1:]] * (line[0] != "-")
    return new + old[at:]


@given(LINES, LINES, st.integers(0, 3))
def test_a_diff_turns_the_old_text_into_the_new(old, new, context):
    assert patched(old, hunks(old, new, context)) == new


def test_a_diff_that_runs_out_of_work_is_still_right():
    old, new = SHORT_LINES.splitlines(), EVERY_OTHER_LINE.splitlines()
    assert patched(old, hunks(old, new, 1)) == new


def test_a_small_change_in_a_long_text_shows_as_in_a_unified_diff():
    old = SHORT_LINES.splitlines()
    new = [*old[:9000], "new", *old[9001:]]
    assert [*hunks(old, new, 3)] == [*difflib.unified_diff(old, new, lineterm="")][2:]


@given(st.lists(VALUES, max_size=5), VALUES, st.sampled_from([None, 1]))
def test_long_json_is_read_as_json_is_wherever_its_chunks_end(items, other, indent):
    text = json.dumps(document := {"agents": [{"long": items, "other": other}]}, indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(long_json, "_CHUNK", 3)
        assert long_json.read(BytesIO(text.encode()), {("agents", "*", "long"): list}) == document
        with pytest.raises(ValueError, match="Incomplete"):
            long_json.read(BytesIO(text[:-1].encode()), {("agents", "*", "long"): list})


def test_half_an_emoji_in_long_json_changes_none_of_its_neighbours():
    assert long_json.read(BytesIO(rb'["\ud83d\u0041", "\ude00"]'), {}) == ["\ufffdA", "\ufffd"]


def test_a_flaw_in_a_string_of_long_json_names_no_wrong_line():
    with pytest.raises(ValueError, match=r"^Invalid control character in a string$"):
        long_json.read(BytesIO(b'[\n\n"a\nb"]'), {})


def test_marks_inside_strings_are_not_counted_as_values():
    assert not has_more_values(json.dumps(['\\",[{' * 100]), 10)
    assert has_more_values(json.dumps([[]] * 11), 10)


def run_of(tenant_id, background=True):
    return Run(
        id="run",
        turn_id="run",
        tenant_id=tenant_id,
        agent_id="agent",
        conversation_id="agent",
        options=RunOptions(background=background),
    )


def test_queued_runs_are_spread_out_only_while_another_tenant_is_active():
    times = StartTimes(runs_per_second=5)
    assert {times.book(run_of("busy")) for _ in range(100)} == {0}
    assert times.book(run_of("other")) == 0
    waits = [times.book(run_of("busy")) for _ in range(101)]
    assert (waits[5], round(waits[-1])) == (0, 18)
    assert times.book(run_of("busy", background=False)) == times.book(run_of("other")) == 0


def test_one_tenant_s_queue_leaves_slots_for_callers_and_other_tenants():
    slots, queued = BackgroundSlots(Settings(concurrent_activities=4)), run_of("busy")
    with slots.held_by(queued), slots.held_by(queued), slots.held_by(queued):
        assert [*map(slots.has_room_for, (queued, run_of("busy", background=False), run_of("other")))] == [0, 1, 1]
    assert slots.has_room_for(queued)

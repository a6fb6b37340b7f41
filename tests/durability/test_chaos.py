import re

import pytest

from benchmarks.chaos.faults import WEIGHTS
from benchmarks.chaos.trial import run_trial


@pytest.mark.timeout(420)
def test_each_kind_of_fault_breaks_no_promise(tmp_path):
    verdict = run_trial(tmp_path, [*WEIGHTS], agents=10, seed=1, pause=2)
    assert verdict.violations == []
    exercised = ("edits", "effects", "messages between agents", "runs finished during a freeze")
    exercised += ("approvals", "schedules", "messages read in sleep-time", "erasures", "deleted agents")
    exercised += (
        "deferred approvals",
        "tasks",
        "steps on a template",
        "long erasures and purges",
        "answers by a person",
        "workflows",
        "scripts",
    )
    assert all(verdict.counts[each] for each in exercised), verdict.counts


@pytest.mark.slow
@pytest.mark.timeout(420)
@pytest.mark.parametrize(
    ("safeguard", "task", "fault"),
    [("fence", "effect", "kill_worker_in_a_tool"), ("receipt", "edit", "kill_worker_between_edits")],
)
def test_the_checker_notices_a_safeguard_that_is_taken_out(tmp_path, safeguard, task, fault):
    faults = [fault] * 2
    verdict = run_trial(
        tmp_path, faults, agents=3, seed=1, tasks=[task], gap=0, pause=0.1, sabotage=safeguard, apis=1, workers=1
    )
    assert any(re.fullmatch(rf"{task}: .* [2-9] times", found) for found in verdict.violations), verdict.violations

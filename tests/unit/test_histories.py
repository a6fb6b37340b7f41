"""The histories that released workflows wrote still replay."""

import pytest
from temporalio.client import WorkflowHistory

from tests.support.replay import RECORDED, replay


@pytest.mark.parametrize("path", sorted(RECORDED.glob("*.json")) or [RECORDED], ids=lambda path: path.name)
def test_recorded_histories_replay(path):
    assert replay(WorkflowHistory.from_json("agent", path.read_text())).replay_failure is None

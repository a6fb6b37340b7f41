"""Each renderer that has been released still makes the same requests."""

import json

import pytest

from perdure.memory.context.rendering import RENDERER
from tests.formats import record_prompts


@pytest.mark.parametrize("renderer", range(1, RENDERER + 1))
def test_each_renderer_still_makes_the_requests_that_it_made(renderer):
    recorded = json.loads((record_prompts.FOLDER / f"{renderer}.json").read_text())
    assert record_prompts.hashes(recorded) == recorded["hashes"]

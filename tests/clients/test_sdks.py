"""Other people's SDKs, with their defaults, each in an environment of its own."""

import json
import shutil
import subprocess

import pytest

from perdure.testing import Call
from perdure.testing.server import isolated_environment
from tests.support.helpers import ROOT, prepared, said

SCRIPTS = ROOT / "tests/clients/sdks"
ASKED = ["Say hello", "Say hello", "Check the weather", "Name a city", "Say hello"]
ANSWERED = ["Hello there.", "Hello there.", "Rain in Porto", "Lima", "Hello there."]


def reply(request):
    asked = [turn.text for turn in request.turns if any(text in turn.text for text in ASKED)][-1]
    if "Say hello" in asked:
        return "Hello there."
    if "Check the weather" in asked:
        return request.last.text if request.last.role == "tool" else Call("weather", {"city": "Porto"})
    return Call("final_result", {"name": "Lima"}) if "final_result" in request.tools else '{"name": "Lima"}'


@pytest.mark.parametrize(("sdk", "rounds"), [("pydantic_ai", 1), ("openai_agents", 1), ("langchain", 2), ("vercel", 1)])
def test_an_sdk_talks_streams_calls_its_tools_and_gets_typed_output(sdk, rounds, make_agent, server, tmp_path):
    if sdk == "vercel":
        (tmp_path / "node_modules").symlink_to(prepared("sdk-node") / "node_modules")
        command = ["node", shutil.copy(SCRIPTS / "vercel.mjs", tmp_path)]
    else:
        command = [prepared("sdks") / "bin/python", SCRIPTS / "python_sdks.py", sdk]
    agent = make_agent(otherwise=reply)
    environment = isolated_environment() | {
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": "unused",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
    }
    done = subprocess.run([*command, agent.id], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.loads(done.stdout.splitlines()[-1]) == ANSWERED * rounds
    assert said(agent.history(), "user") == ASKED * rounds

"""A command that waits for a run says why."""

import json
import subprocess
import sys

import pytest

from perdure.testing import Fault
from tests.support.helpers import run_cli

CRASH = "llama runner process has terminated"


def test_an_eval_says_that_the_provider_fails_and_gives_up(model, server, tmp_path):
    script = model.script(provider="openai-proxy", otherwise=Fault(500, CRASH))
    case = {"name": "greets", "steps": [{"say": "Hi", "expect": {"no_calls": True}}]}
    (suite := tmp_path / "suite.yaml").write_text(json.dumps({"agent": {"model": script.handle}, "cases": [case]}))
    done = run_cli(server, "eval", str(suite), "--patience", "1")
    assert ("Waiting for: its provider" in done.stderr, CRASH in done.stderr) == (True, True)
    assert (done.returncode, "The model failed" in done.stdout, CRASH in done.stdout) == (2, True, True)


@pytest.mark.parametrize("typed", ["/compact", "Hello"])
def test_a_chat_says_why_it_waits(make_agent, server, letta, typed):
    down = Fault(500, CRASH)
    agent = make_agent("Hi.", otherwise=down, summary=down, compaction_settings={"warn": False})
    agent.send()
    command = [sys.executable, "-m", "perdure", "chat", "--agent", agent.id, "--url", server.url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **pipes) as chat:
        chat.stdin.write(f"{typed}\n")
        chat.stdin.close()
        told = next(line for line in chat.stdout if "Waiting for" in line)
        letta.agents.messages.cancel(agent.id)
        chat.stdout.read()
    assert CRASH in told

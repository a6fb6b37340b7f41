import asyncio
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from perdure.starter import WorkerTools, tool
from perdure.testing import Call
from tests.support.helpers import ROOT, asked, eventually, finished, results, yes


@contextmanager
def worker(server, script, *more):
    with subprocess.Popen(
        [sys.executable, ROOT / script, server.temporal_address, server.url, *more], stdout=subprocess.PIPE
    ) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def test_registering_reads_the_server_s_address_from_the_environment_and_names_a_refusal(server, letta, monkeypatch):
    @tool
    def from_afar() -> str:
        """Does nothing."""

    monkeypatch.setenv("PERDURE_URL", server.url)
    (tool_id,) = asyncio.run(WorkerTools("afar", [from_afar]).register())
    assert letta.tools.retrieve(tool_id).name == "from_afar"
    with pytest.raises(RuntimeError, match=r"refused the tool from_afar: .*another:afar"):
        asyncio.run(WorkerTools("another:afar", [from_afar]).register())


def lines(file):
    return file.read_text().splitlines() if file.exists() else []


def test_the_example(make_agent, letta, server):
    with worker(server, "examples/order_tools.py"):
        steps = [Call("order_status", {"order_id": "B-1"}), Call("refund_order", {"order_id": "A-17"})]
        agent = make_agent(*steps, tools=["order_status", "refund_order"])
        paused = agent.send()
        assert results(paused)[0].tool_return == "LookupError: There is no order B-1."
        assert results(agent.answer(yes(asked(paused)[0])))[0].tool_return == '{"refunded": true}'
        assert (
            letta.agents.tools.run("order_status", agent_id=agent.id, args={"order_id": "A-17"}).func_return
            == "refunded"
        )
    shown = {each.name: each.json_schema["parameters"]["properties"] for each in agent.state.tools}
    assert (list(shown["refund_order"]), shown["order_status"]["order_id"]["description"]) == (
        ["order_id"],
        "As on the receipt, such as A-17.",
    )


def test_when_a_user_s_worker_dies_only_an_idempotent_tool_runs_again(make_agent, letta, server, tmp_path):
    with worker(server, "tests/support/tool_worker.py", tmp_path):
        once, safe = (make_agent(Call(name, {"name": name}), tools=[name]) for name in ("charge", "synchronize"))
        runs = [once.enqueue(), safe.enqueue()]
        eventually(lambda: lines(tmp_path / "charge") and lines(tmp_path / "synchronize"))
    with worker(server, "tests/support/tool_worker.py", tmp_path):
        assert [finished(letta, run).status for run in runs] == ["completed"] * 2
    assert (lines(tmp_path / "charge"), "outcome is unknown" in once.requests[1].last.text) == (["charged"], True)
    first, second = lines(tmp_path / "synchronize")
    assert (first, safe.requests[1].last.text) == (second, "synchronized")


def test_a_deploy_of_a_user_s_worker_uses_up_no_attempt_and_cuts_no_call(make_agent, letta, server, tmp_path):
    with worker(server, "tests/support/tool_worker.py", tmp_path):
        safe, once = (make_agent(Call(name, {"name": name}), tools=[name]) for name in ("migrate", "pay"))
    runs = [safe.enqueue(), once.enqueue()]
    for deploy in range(1, 7):
        with worker(server, "tests/support/tool_worker.py", tmp_path) as process:
            eventually(lambda count=deploy: len(lines(tmp_path / "migrate")) == count and lines(tmp_path / "pay"))
            process.send_signal(signal.SIGTERM if deploy % 2 else signal.SIGUSR1)
            process.wait(30)
    with worker(server, "tests/support/tool_worker.py", tmp_path):
        assert [finished(letta, run).status for run in runs] == ["completed"] * 2
    assert [agent.requests[-1].last.text for agent in (safe, once)] == ["migrated", "paid"]
    assert lines(tmp_path / "pay") == ["paid"]


def test_a_tool_may_take_long_and_say_much_and_is_asked_to_stop_by_a_cancel(make_agent, letta, server, tmp_path):
    with worker(server, "tests/support/tool_worker.py", tmp_path):
        slow = make_agent(
            Call("report", {"json": "wide", "seconds": 9}),
            Call("report", {"json": "x" * 300_000}),
            tools=["report"],
            compaction_settings={"warn": False},
        )
        run = slow.enqueue()
        cancelled = make_agent(Call("charge", {"name": "file"}), tools=["charge"])
        cancelled.enqueue()
        eventually(lambda: lines(tmp_path / "file"))
        letta.agents.messages.cancel(cancelled.id)
        eventually(lambda: lines(tmp_path / "file") == ["charged", "stopped"])
        finished(letta, run)
    assert slow.requests[1].last.text.endswith("first 50000 of 4000000 characters.]")
    assert "can be sent 262144" in slow.requests[2].last.text


def test_a_function_that_cannot_be_a_tool_is_refused_when_the_worker_starts():
    def undecorated():
        """Doc."""

    def vague(x):
        """Doc."""

    for function, cause in ((undecorated, "not decorated"), (tool(vague), "`x`"), (tool(lambda: 0), "docstring")):
        with pytest.raises(TypeError, match=cause):
            WorkerTools("queue", [function])

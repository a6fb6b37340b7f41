"""Each test kills real processes, and sends nothing a second time."""

import inspect
import json
import os
import re
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from perdure.embedded.server import ServerProcess
from perdure.starter import Perdure, tool
from perdure.testing import Answer, Call, Server
from tests.support.helpers import (
    BROADCAST,
    NO_ANTHROPIC,
    QUICK,
    asked,
    connect,
    effects,
    eventually,
    finished,
    kinds,
    results,
    said,
    sql,
    tool_results,
    wait_until_blocked,
    workflow_exists,
    write_line,
    yes,
)
from tests.support.pdfs import pdf
from tests.support.services import Receiver
from tests.support.workers import user_service

REMEMBER = Call("memory_insert", {"label": "human", "new_string": "Likes tea"})
ONE_TURN = ["system", "user", "tool_call", "tool_return", "assistant"]


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    with Server(
        model,
        {
            **QUICK,
            **NO_ANTHROPIC,
            "PERDURE_PRIVATE_HOSTS": "127.0.0.1",
            "PERDURE_TOOL_FILES_DIR": str(tmp_path_factory.mktemp("files")),
        },
    ) as server:
        yield server


def remember_then_reply(request):
    return "Noted." if request.last.role == "tool" else REMEMBER


def assert_one_reply_and_one_edit(letta, agent, run):
    assert finished(letta, run).status == "completed"
    assert kinds(agent.history()) == ONE_TURN
    assert [revision["value"] for revision in agent.revisions()] == ["Name: Ada", "Name: Ada\nLikes tea"]


def service(server, name):
    return next((child for child in psutil.Process(server.pid).children() if child.name() == name), None)


def test_kill_9_of_everything_during_a_model_call(make_agent, letta, server):
    agent = make_agent(Answer(calls=[REMEMBER], stall=threading.Event()), otherwise=remember_then_reply)
    run = agent.enqueue()
    agent.script.wait_for_requests(1)
    assert server.kill() > 3
    server.start()
    assert_one_reply_and_one_edit(letta, agent, run)


def test_kill_9_of_everything_between_a_memory_edit_and_the_next_step(make_agent, letta, server):
    agent = make_agent(otherwise=remember_then_reply)
    holds_block, holds_steps = connect(server), connect(server)
    holds_block.execute("SELECT FROM blocks WHERE id = %s FOR UPDATE", [agent.block().id])
    run = agent.enqueue()
    wait_until_blocked(server, "SELECT blocks.id%")
    holds_steps.execute("LOCK TABLE steps IN SHARE MODE")
    holds_block.close()
    wait_until_blocked(server, "%INSERT INTO steps%")
    assert (len(agent.revisions()), len(agent.requests)) == (2, 1)
    server.kill()
    holds_steps.close()
    server.start()
    assert_one_reply_and_one_edit(letta, agent, run)
    assert len(agent.requests) == 2


def test_a_start_after_kill_9_replaces_the_services_that_outlived_it(make_agent, letta, server):
    agent = make_agent(Answer(wait=threading.Event()), otherwise=remember_then_reply)
    run = agent.enqueue()
    agent.script.wait_for_requests(1)
    survivors = [service(server, "postgres"), service(server, "temporal")]
    server.kill(services=False)
    assert all(survivor.status() != psutil.STATUS_ZOMBIE for survivor in survivors)
    server.start()
    assert not any(s.is_running() and s.status() != psutil.STATUS_ZOMBIE for s in survivors)
    assert_one_reply_and_one_edit(letta, agent, run)


@pytest.mark.parametrize("name", ["postgres", "temporal"])
def test_a_service_that_dies_is_restarted_and_the_waiting_caller_gets_the_reply(make_agent, letta, server, name):
    release = threading.Event()
    agent = make_agent(Answer(calls=[REMEMBER], wait=release), otherwise=remember_then_reply)
    with ThreadPoolExecutor(1) as pool:
        turn = pool.submit(agent.send)
        agent.script.wait_for_requests(1)
        service(server, name).kill()
        release.set()
        assert said(turn.result().messages) == ["Noted."]
    assert_one_reply_and_one_edit(letta, agent, agent.runs()[0])


def test_a_worker_that_is_stopped_mid_stream_is_not_a_cancel(make_agent, letta, server):
    agent = make_agent(Answer("Half of a long reply", stall=threading.Event()), otherwise=remember_then_reply)
    run = agent.enqueue()
    agent.script.wait_for_requests(1)
    children = psutil.Process(server.pid).children(recursive=True)
    server.stop()
    assert not any(child.is_running() for child in children)
    server.start()
    assert_one_reply_and_one_edit(letta, agent, run)


def test_losing_temporal_s_database_loses_nothing(make_agent, letta, server):
    idle, busy = make_agent(), make_agent(REMEMBER, Answer(wait=threading.Event()), otherwise=remember_then_reply)
    run = busy.enqueue()
    busy.script.wait_for_requests(2)
    scheduled, soon = make_agent(), {"type": "one-time", "scheduled_at": (time.time() + 6) * 1000}
    letta.agents.schedule.create(scheduled.id, messages=[{"role": "user", "content": "Due"}], schedule=soon)
    server.kill()
    shutil.rmtree(server.data_dir / "temporal")
    server.start()
    assert_one_reply_and_one_edit(letta, busy, run)
    eventually(lambda: workflow_exists(server, idle) and said(scheduled.history()) == ["OK."])


def test_a_frozen_worker_that_thaws_after_another_took_over_changes_nothing(make_agent, letta, server):
    thawed = threading.Event()
    agent = make_agent(Answer(calls=[REMEMBER], wait=thawed), otherwise=remember_then_reply)
    run = agent.enqueue()
    agent.script.wait_for_requests(1)
    with ServerProcess(server.data_dir, 0, server.environment, "worker"):
        os.kill(server.pid, signal.SIGSTOP)
        try:
            eventually(lambda: sql(server, "SELECT status FROM runs WHERE id = %s", run.id) == [("completed",)], 150)
        finally:
            thawed.set()
            os.kill(server.pid, signal.SIGCONT)
    assert_one_reply_and_one_edit(letta, agent, run)
    agent.script.add("Still well.")
    assert said(agent.send().messages) == ["Still well."]
    assert len(agent.revisions()) == 2


def test_a_worker_that_dies_after_a_tool_s_effect_runs_it_again_only_if_it_is_idempotent(
    make_agent, make_tool, letta, server
):
    source = (
        inspect.getsource(write_line)
        .replace("write_line", "write_key")
        .replace("text +", "os.environ['PERDURE_IDEMPOTENCY_KEY'] +")
    )
    make_tool(write_line)
    make_tool(
        "import os\n" + source.replace("then_sleep)", "then_sleep * (os.path.getsize('effects') < 50))"),
        extra_body={"idempotent": True},
    )
    once, safe = (
        make_agent(Call(name, {"text": "paid", "then_sleep": 60}), tools=[name]) for name in ("write_line", "write_key")
    )
    runs = [once.enqueue(), safe.enqueue()]
    eventually(lambda: effects(server, once) and effects(server, safe))
    server.kill(services=False)
    server.start()
    assert [finished(letta, run).status for run in runs] == ["completed"] * 2
    assert effects(server, once) == ["paid"]
    assert "The outcome is unknown" in once.requests[-1].last.text
    assert effects(server, safe) == effects(server, safe)[:1] * 2
    assert safe.requests[-1].last.text == "written"


def test_ingestion_resumes_after_kill_9_and_the_loss_of_temporal_s_database(letta, server):
    folder = letta.folders.create(name="crash")
    pages = [f"Page {number}" for number in range(100)]
    file = letta.folders.files.upload(folder.id, file=("long.pdf", pdf(pages)))
    eventually(lambda: sql(server, "SELECT 1 FROM files WHERE pages_read > 0"))
    with connect(server) as holds_it:
        ((read,),) = holds_it.execute("SELECT pages_read FROM files FOR UPDATE").fetchall()
        server.kill()
        holds_it.close()
    shutil.rmtree(server.data_dir / "temporal")
    server.start()
    eventually(lambda: letta.folders.files.retrieve(file.id, folder_id=folder.id).processing_status == "completed")
    assert 0 < read < 100
    assert [text for (text,) in sql(server, "SELECT text FROM passages ORDER BY ordinal")] == pages


def test_a_pause_and_the_state_of_the_rules_survive_kill_9(make_agent, make_tool, server):
    make_tool(write_line, default_requires_approval=True)
    rules = [{"type": "max_count_per_step", "tool_name": "memory_insert", "max_count_limit": 1}]
    agent = make_agent(REMEMBER, Call("write_line", {"text": "paid"}), REMEMBER, tools=["write_line"], tool_rules=rules)
    (call,) = asked(agent.send())
    server.kill()
    server.start()
    assert [result.status for result in results(agent.answer(yes(call)))] == ["success", "error"]
    assert (effects(server, agent), len(agent.revisions())) == (["paid"], 2)


def test_what_fell_due_or_was_unsent_during_downtime_happens_once_afterwards(make_agent, letta, server):
    once, daily, hooked = make_agent(), make_agent(), make_agent()
    tick = [{"role": "user", "content": "Tick"}]
    letta.agents.schedule.create(
        daily.id, messages=tick, schedule={"type": "recurring", "cron_expression": "0 0 1 1 *"}
    )
    with Receiver(*[500] * 100) as receiver:
        hooked.enqueue(callback_url=receiver.url)
        receiver.await_bodies(1)
        letta.agents.schedule.create(once.id, messages=tick, schedule={"scheduled_at": time.time() * 1000 + 2000})
        database = connect(server, autocommit=True)
        server.kill(services=False)
        database.execute("UPDATE waits SET due_at = now() - interval '3 years' WHERE agent_id = %s", [daily.id])
        database.close()
        assert once.requests == []
        receiver.statuses.clear()
        server.start()
        eventually(lambda: hooked.runs()[0].callback_status_code == 200)
    eventually(lambda: said(once.history()) and said(daily.history()))
    assert (len(once.runs()), len(daily.runs())) == (1, 1)


@pytest.mark.timeout(400)
def test_a_broadcast_to_fifty_survives_two_kills_and_its_stream_resumes(model, letta, server):
    arrived, gates = [], [threading.Event(), threading.Event(), None]

    def reply(request):
        arrived.append(request)
        name = re.search(r"worker \d+", request.system)[0]
        return Answer(name, wait=gates[int(name[-1]) % 3] or 0)

    script = model.script(otherwise=reply)
    workers = [letta.agents.create(model=script.handle, system=f"worker {n}", tags=["fifty"]).id for n in range(50)]
    plan = model.script(Call(BROADCAST, {"message": "Report.", "match_all": ["fifty"]}), otherwise="All are in.")
    boss = letta.agents.create(model=plan.handle, tools=[BROADCAST])
    done = "SELECT count(*) FROM runs WHERE agent_id = ANY(%s) AND status = 'completed'"
    with Perdure(server.url) as perdure, ThreadPoolExecutor(1) as pool:
        events = pool.submit(lambda: list(perdure.stream(boss.id, "Ask them all.")))
        for gate, finished_by_then in zip(gates, (5, 25), strict=False):
            eventually(lambda count=finished_by_then: sql(server, done, workers)[0][0] >= count, 120)
            server.kill(services=False)
            gate.set()
            server.start()
        (result,) = [event.data for event in events.result() if event.type == "tool_return_message"]
    answers = [(each["agent_id"], each["reply"]) for each in json.loads(result["tool_return"])]
    assert answers == [(worker, f"worker {n}") for n, worker in enumerate(workers)]
    roles = "SELECT role, count(*) FROM messages WHERE agent_id = ANY(%s) GROUP BY 1 ORDER BY 1"
    assert sql(server, roles, workers) == [("agent", 50), ("assistant", 50), ("instructions", 50)]
    assert "".join(event.text for event in events.result()) == "All are in."
    assert len(arrived) > 50, "the kills interrupted no model call"


def test_tasks_and_learning_survive_a_kill(make_agent, letta, http, server):
    free = threading.Event()

    def reply(request):
        if "fact_assert" in request.tools:
            calls = [
                Call("fact_assert", {"subject": "Ada", "predicate": "likes", "object": "tea"}),
                Call("memory_finish_edits"),
            ]
            return Answer(calls=calls, wait=free)
        if 'by="task"' in request.text:
            return Answer(f"Did {request.last.text[-1]}", wait=free)
        return (
            "Done."
            if any(each.role == "tool" for each in request.turns)
            else Answer(calls=[Call("delegate", {"task": each}) for each in "AB"])
        )

    agent = make_agent(otherwise=reply, tools=["delegate"])
    run = agent.enqueue()
    transcript = {"messages": [{"role": "user", "content": "I like tea."}], "key": "once"}
    http.post(f"/agents/{agent.id}/remember", json=transcript).raise_for_status()
    agent.script.wait_for_requests(4)
    server.kill()
    free.set()
    server.start()
    assert finished(letta, run).status == "completed"
    assert [each.text for each in agent.requests[-1].turns if each.role == "tool"] == ["Did A", "Did B"]
    learned = http.post(f"/agents/{agent.id}/remember", json=transcript | {"wait_seconds": 50}).json()
    assert (learned["status"], len(learned["passes"]), len(agent.facts()), len(agent.runs())) == ("learned", 1, 1, 4)


def test_an_erasure_of_the_past_survives_a_kill(make_agent, http, server):
    agent = make_agent()
    agent.import_history([{"role": "user", "content": f"Secret {number}"} for number in range(700)])
    with ThreadPoolExecutor() as pool, closing(connect(server)) as holder:
        holder.execute("SELECT 1 FROM messages WHERE agent_id = %s AND position = 600 FOR UPDATE", [agent.id])
        pool.submit(http.post, f"/agents/{agent.id}/erase", json={"before": "2100-01-01"})
        eventually(lambda: sql(server, "SELECT 1 FROM erasure_jobs WHERE receipt->'removed'->>'messages' = '400'"))
        server.kill()
    server.start()
    ((job_id,),) = sql(server, "SELECT id FROM erasure_jobs")
    receipt = http.get(f"/erasures/{job_id}", params={"wait_seconds": 50}).json()
    assert (receipt["status"], receipt["removed"]["messages"], said(agent.history(), "user")) == ("completed", 700, [])


@pytest.mark.timeout(420)
def test_a_script_of_500_calls_is_killed_twice_waits_for_an_approval_and_repeats_none(make_agent, letta, server):
    made = []

    @tool
    async def stamp(number: int):
        """Has an effect."""
        made.append(number)
        return number

    code = """
import random
total = 0
for number in range(500):
    try:
        total += stamp(number=number + random.randint(0, 9) * 1000) % 1000
    except RuntimeError:
        total += number
total
"""
    gate = {"type": "requires_approval", "tool_name": "stamp", "when": {"properties": {"number": {"multipleOf": 1000}}}}
    with user_service(server, tools=[stamp]):
        agent = make_agent(Call("run_script", {"code": code}), tools=["run_script", "stamp"], tool_rules=[gate])
        (waiting,) = asked(agent.send())
        server.kill()
        server.start()
        run = letta.agents.messages.create_async(agent.id, messages=[{"type": "approval", "approvals": [yes(waiting)]}])
        eventually(lambda: len(made) > 100)
        server.kill()
        server.start()
        assert finished(letta, run, 300).stop_reason == "end_turn"
    assert (agent.requests[-1].last.text, len(agent.requests)) == (str(sum(range(500))), 2)
    assert 499 <= len({number % 1000 for number in made}) == len(made)


def test_kill_9_of_everything_during_calls_side_by_side_repeats_none(make_agent, make_tool, letta, server):
    make_tool(write_line, extra_body={"parallel": True})
    calls = [
        Call("write_line", {"text": text, "then_sleep": seconds}) for text, seconds in (("a", 60), ("b", 0), ("c", 60))
    ]
    agent = make_agent(Answer(calls=calls), tools=["write_line"])
    run = agent.enqueue()
    kept = "SELECT 1 FROM waits WHERE agent_id = %s AND result IS NOT NULL"
    eventually(lambda: len(effects(server, agent)) == 3 and sql(server, kept, agent.id))
    server.kill()
    server.start()
    finished(letta, run)
    make_tool(write_line)
    assert ["outcome is unknown" in text for text in tool_results(agent.requests[-1])] == [True, False, True]
    assert sorted(effects(server, agent)) == ["a", "b", "c"]

"""One server, as its operator sees it: logs, metrics, traces, probes, the doctor, deploys and backups."""

import json
import re
import shutil
import subprocess
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import letta_client
import psutil
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from perdure.testing import Answer, Call, Fault, Server
from tests.support import forked
from tests.support.helpers import (
    NO_ANTHROPIC,
    QUICK,
    ROOT,
    connect,
    effects,
    eventually,
    finished,
    prepared,
    results,
    said,
    sql,
    tables_with,
    workflow_exists,
    write_line,
)
from tests.support.services import Receiver

SECRET = "xylophone"
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


@pytest.fixture(scope="module")
def collector():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def server(model, collector, tmp_path_factory):
    own = {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": collector.url,
        "OTEL_BSP_SCHEDULE_DELAY": "200",
        "PERDURE_DRAIN_SECONDS": "4",
        "PERDURE_TOOL_FILES_DIR": str(tmp_path_factory.mktemp("files")),
    }
    with Server(model, QUICK | NO_ANTHROPIC | own) as server:
        yield server


def perdure(server, *arguments, **environment):
    environment = {**server.environment, "PERDURE_DATA_DIR": str(server.data_dir), **environment}
    return forked.run(arguments, environment)


def test_a_turn_leaves_logs_metrics_and_one_trace_and_none_holds_its_text(make_agent, server, collector):
    agent = make_agent(Fault(500, SECRET), Call("conversation_search", {"query": SECRET}), SECRET)
    first = agent.send(SECRET, extra_headers={"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"}).messages[0]

    def spans():
        batches = [ExportTraceServiceRequest.FromString(body) for body, _ in collector.requests]
        every = [s for batch in batches for r in batch.resource_spans for scope in r.scope_spans for s in scope.spans]
        return len(found := [span for span in every if span.trace_id.hex() == TRACE]) >= 6 and found

    request, run, *within = sorted(eventually(spans), key=lambda span: span.start_time_unix_nano)
    assert (request.name, run.name, run.parent_span_id) == (
        "POST /v1/agents/{agent_id}/messages",
        "invoke_agent",
        request.span_id,
    )
    assert [(span.name.split()[0], span.status.message, span.parent_span_id) for span in within] == [
        (name, status, run.span_id)
        for name, status in (("chat", "ProviderFault"), ("chat", ""), ("execute_tool", ""), ("chat", ""))
    ]
    scraped = httpx2.get(f"{server.url}/metrics").text
    values = {(s.name, *s.labels.values()): s.value for f in text_string_to_metric_families(scraped) for s in f.samples}
    calls = [values["perdure_model_call_seconds_count", outcome, "openai-proxy"] for outcome in ("passing", "ok")]
    assert (calls, values["perdure_run_seconds_count", "end_turn"], values["perdure_backlog", "runs"]) == ([1, 2], 1, 0)
    logged = [json.loads(line) for line in server.log.read_text().splitlines() if line.startswith("{")]
    (failure,) = [each for each in logged if each["event"] == "a model call failed"]
    assert (failure["agent"], failure["run"], failure["step"]) == (agent.id, first.run_id, first.step_id)
    assert SECRET not in server.log.read_text() + scraped + str(collector.requests)


@pytest.mark.parametrize("name", ["postgres", "temporal"])
def test_readiness_follows_each_service(server, name):
    service = next(child for child in psutil.Process(server.pid).children() if child.name() == name)
    frozen = [service, *service.children()]
    for process in frozen:
        process.suspend()
    try:
        answer = httpx2.get(f"{server.url}/ready", timeout=10)
    finally:
        for process in frozen:
            process.resume()
    assert (answer.status_code, [part for part, fine in answer.json().items() if not fine]) == (503, [name])
    eventually(lambda: httpx2.get(f"{server.url}/ready").is_success)


def test_the_alert_rules_pass_promtool_and_name_metrics_that_are_served(make_agent, server):
    make_agent().send()
    promtool = prepared("promtool") / "usr/bin/promtool"
    for arguments in (
        ["check", "rules", ROOT / "deploy/alerts.yaml"],
        ["test", "rules", ROOT / "tests/support/alerts_test.yaml"],
    ):
        checked = subprocess.run([promtool, *arguments], capture_output=True, text=True, check=False)
        assert checked.returncode == 0, checked.stdout + checked.stderr
    scraped = httpx2.get(f"{server.url}/metrics").text
    named = set(re.findall(r"\b(?:perdure|temporal)_\w+", (ROOT / "deploy/alerts.yaml").read_text()))
    assert {name for name in named if not re.search(rf"^(# TYPE )?{name}\b", scraped, re.MULTILINE)} == set()


def test_the_doctor_passes_a_sound_server_and_names_what_is_wrong(make_agent, server):
    make_agent(secrets={"KEY": "value"})
    sound = perdure(server, "doctor")
    assert (sound.returncode, {line.split()[0] for line in sound.stdout.splitlines()}) == (0, {"ok"}), sound.stdout
    wrong = {
        "PERDURE_SECRET_KEY": "other",
        "PERDURE_TASK_QUEUE": "idle",
        "ANTHROPIC_BASE_URL": f"{server.url}/v1/nothing",
        "PERDURE_MAX_INBX": "3",
    }
    sick = perdure(server, "doctor", **wrong)
    verdicts = {name: verdict for verdict, name, *_ in map(str.split, sick.stdout.splitlines())}
    assert (sick.returncode, verdicts["Secrets"], verdicts["Temporal"]) == (1, "FAIL", "FAIL")
    assert "ignored: PERDURE_MAX_INBX." in sick.stdout
    misspelt = perdure(server, "doctor", PERDURE_FALLBACK_MODEL="opnai/x", PERDURE_TEMPORAL_NAMESPACE="nope").stdout
    assert [line.split()[1] for line in misspelt.splitlines() if line.startswith("FAIL")] == ["Settings", "Temporal"]


def test_metrics_come_without_the_backlog_while_postgres_does_not_give_it(server):
    with connect(server) as blocker:
        blocker.execute("LOCK TABLE runs")
        scraped = httpx2.get(f"{server.url}/metrics", timeout=10).text
    assert ("perdure_request_seconds" in scraped, "perdure_backlog{" in scraped) == (True, False)


def test_sigterm_lets_a_caller_finish_and_a_tool_that_outlasts_the_drain(make_agent, make_tool, letta, server):
    make_tool(write_line)
    slow = make_agent(Call("write_line", {"text": "slow", "then_sleep": 13}), "Done.", tools=["write_line"])
    slow_run = slow.enqueue()
    eventually(lambda: effects(server, slow))
    agent = make_agent(Call("write_line", {"text": "once", "then_sleep": 1}), "Done.", tools=["write_line"])
    with ThreadPoolExecutor(1) as pool:
        turn = pool.submit(agent.send)
        eventually(lambda: effects(server, agent))
        server.stop()
        assert ([r.tool_return for r in results(turn.result())], said(turn.result().messages)) == (
            ["written"],
            ["Done."],
        )
    server.start()
    assert (effects(server, agent), len(agent.requests)) == (["once"], 2)
    assert (finished(letta, slow_run).status, slow.requests[-1].last.text) == ("completed", "written")


def test_from_a_backup_every_agent_run_and_schedule_carries_on(make_agent, make_tool, letta, server, tmp_path):
    make_tool("def reveal():\n    'Doc.'\n    import os\n    return len(os.environ['KEY'])")
    idle = make_agent(secrets={"KEY": "seven77"}, tools=["reveal"])
    busy, scheduled = make_agent(Answer(wait=threading.Event())), make_agent()
    run = busy.enqueue()
    tomorrow = {"type": "one-time", "scheduled_at": (time.time() + 86_400) * 1000}
    letta.agents.schedule.create(scheduled.id, messages=[{"role": "user", "content": "Due"}], schedule=tomorrow)
    busy.script.wait_for_requests(1)
    asked_aside = make_agent(Answer(wait=threading.Event()))
    threading.Thread(target=ask_aside_until_killed, args=[server, asked_aside, "zq55aside"]).start()
    asked_aside.script.wait_for_requests(1)
    backup = tmp_path / "backup.tar"
    assert perdure(server, "backup", backup).returncode == 0
    with tarfile.open(backup) as archive:
        before_its_last_file = archive.getmembers()[-1].offset
    later = letta.agents.create(model=idle.script.handle)
    assert "is not empty" in perdure(server, "restore", backup).stderr
    server.kill()
    server.data_dir.rename(tmp_path / "lost")
    (cut := tmp_path / "cut.tar").write_bytes(backup.read_bytes()[:before_its_last_file])
    assert ("not a whole backup" in perdure(server, "restore", cut).stderr, server.data_dir.exists()) == (True, False)
    assert perdure(server, "restore", backup, "--replaces", tmp_path / "lost").returncode == 0
    server.start()
    sql(server, "UPDATE waits SET due_at = now() WHERE kind = 'timer'")
    eventually(lambda: workflow_exists(server, idle))
    assert (finished(letta, run).status, idle.use("reveal").tool_return) == ("completed", "7")
    eventually(lambda: said(scheduled.history()) == ["OK."])
    with pytest.raises(letta_client.NotFoundError):
        letta.agents.retrieve(later.id)
    eventually(lambda: len(asked_aside.requests) == 2 and not tables_with(server, "zq55aside"))


def ask_aside_until_killed(server, agent, text):
    body = {"model": f"aside:{agent.id}", "messages": [{"role": "user", "content": text}]}
    with pytest.raises(httpx2.TransportError):
        httpx2.post(f"{server.url}/v1/chat/completions", json=body, timeout=None)


def test_a_restore_repeats_revocations_and_erasures_but_no_tool_and_never_opens_the_server(
    make_agent, make_tool, letta, server, http, tmp_path
):
    """Keep this last: the server needs a key from here on."""
    talker, past, purged, deleted = (make_agent() for _ in range(4))
    busy = make_agent(Answer(wait=(free := threading.Event())))
    make_tool(write_line)
    write = Call("write_line", {"text": "once"})
    acting = make_agent(Answer(calls=[write], wait=free), tools=["write_line"])
    gate = {"type": "requires_approval", "tool_name": "write_line"}
    asking = make_agent(write, tools=["write_line"], tool_rules=[gate])
    acted = acting.enqueue()
    asking.send()
    tomorrow = {"type": "one-time", "scheduled_at": (time.time() + 86_400) * 1000}
    letta.agents.schedule.create(acting.id, messages=[{"role": "user", "content": "Due"}], schedule=tomorrow)
    talker.send("Said zq55")
    fact_id = talker.tell("Ada", "card", "zq55")["id"]
    (passage,) = http.post(f"/agents/{talker.id}/archival-memory", json={"text": "Note zq55"}).json()
    for agent in (past, purged):
        agent.send("Said zq55")
    busy.enqueue("Running zq55")
    busy.script.wait_for_requests(1)
    keyless, keyed = tmp_path / "keyless.tar", tmp_path / "keyed.tar"
    assert perdure(server, "backup", keyless).returncode == 0
    leaked, kept = (json.loads(perdure(server, "keys", "create", "--json").stdout) for _ in range(2))
    with connect(server) as holder:  # So that the schedule is due, and has not fired, in the backup.
        holder.execute("SELECT FROM conversations WHERE id = %s FOR NO KEY UPDATE", [acting.id])
        sql(
            server,
            "UPDATE waits SET due_at = now() - interval '1 minute' WHERE kind = 'timer' AND agent_id = %s",
            acting.id,
        )
        assert perdure(server, "backup", keyed).returncode == 0
    http.headers["authorization"] = f"Bearer {kept['key']}"
    free.set()
    (approval,) = http.get("/approvals/", params={"agent_id": asking.id}).json()
    http.post(f"/approvals/{approval['id']}", json={"approve": True}).raise_for_status()
    eventually(lambda: effects(server, acting) and effects(server, asking))
    eventually(lambda: not sql(server, "SELECT 1 FROM waits WHERE kind = 'timer' AND agent_id = %s", acting.id))
    assert perdure(server, "keys", "revoke", leaked["id"]).returncode == 0
    message_id = next(m["id"] for m in http.get(f"/agents/{talker.id}/messages").json() if "zq55" in str(m))
    for kind, item_id in [("messages", message_id), ("facts", fact_id), ("archival-memory", passage["id"])]:
        talker.erase(kind, item_id)
    for agent in (past, busy):
        agent.erase_before("2100-01-01")
    http.delete(f"/agents/{purged.id}", params={"purge": True}).raise_for_status()
    http.delete(f"/agents/{deleted.id}").raise_for_status()

    elsewhere = perdure(server, "restore", keyless, "--data-dir", tmp_path / "elsewhere").stdout
    assert "Newer keys brought along: 2" in elsewhere
    server.stop()
    in_place = perdure(server, "restore", keyed).stdout
    for told in ("Keys revoked again: 1.", "purges repeated: 6.", "acted since: 2.", "due: 0.", "are back: 1."):
        assert told in in_place
    (set_aside,) = server.data_dir.parent.glob(f"{server.data_dir.name}.replaced-*")
    shutil.rmtree(set_aside)
    server.data_dir.rename(tmp_path / "away")
    unknown = perdure(server, "restore", keyless, "--data-dir", tmp_path / "alone").stdout
    assert ("is back" in unknown, unknown.splitlines()[-1].startswith("perdure-")) == (True, True)
    (tmp_path / "away").rename(server.data_dir)
    server.start()
    assert tables_with(server, "zq55") == []
    for headers in ({}, {"authorization": f"Bearer {leaked['key']}"}):
        assert httpx2.get(f"{server.url}/v1/agents/", headers=headers).status_code == 401
    assert [http.get(f"/agents/{agent.id}").status_code for agent in (purged, deleted)] == [404, 200]
    assert [(run["id"], run["status"]) for run in http.get("/runs/", params={"agent_id": acting.id}).json()] == [
        (acted.id, "cancelled")
    ]
    assert http.get("/approvals/", params={"agent_id": asking.id}).json() == []

import asyncio
import os
import time
from pathlib import Path

import httpx2
import psutil
import psycopg
import pytest
from temporalio.client import Client
from temporalio.service import RPCError

from perdure.embedded.postgres import Postgres
from perdure.testing.server import isolated_environment
from tests.support import forked

ROOT = Path(__file__).parents[2]
SHARED_DATA = ROOT.parent / "shared/data"  # Public test data, which is not ours to copy in.
PROVIDERS = ["openai", "anthropic", "openai-proxy"]
ASK, TELL = "send_message_to_agent_and_wait_for_reply", "send_message_to_agent_async"
BROADCAST = "send_message_to_agents_matching_tags"
HUMAN = {"label": "human", "value": "Name: Ada"}
# Its SDK takes two seconds to load, at each start of a server that has it configured.
NO_ANTHROPIC = {"ANTHROPIC_BASE_URL": "", "ANTHROPIC_API_KEY": ""}
# Time cannot be skipped on a real Temporal server, so the durations are short instead.
QUICK = {
    "PERDURE_RETRY_FIRST_SECONDS": "0.1",
    "PERDURE_RETRY_LONGEST_SECONDS": "0.8",
    "PERDURE_HEARTBEAT_SECONDS": "3",
    "PERDURE_WAKE_SWEEP_SECONDS": "1",
    "PERDURE_HISTORY_EVENTS": "300",
    "PERDURE_DRAIN_SECONDS": "0.5",
}


def perdure(*arguments, **environment):
    return forked.run(arguments, {**isolated_environment(), **environment})


def prepared(name):
    """A folder that `.ci/prepare` makes. Without it, the test is skipped."""
    if not (folder := ROOT / ".tools" / name).exists():
        pytest.skip(f"run .ci/prepare to make .tools/{name}")
    return folder


def eventually(condition, seconds=60):
    deadline, pause = time.monotonic() + seconds, 0.03
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(pause)
        pause = min(pause * 1.4, 0.4)  # Asking takes the processor from what is being waited for.
    return result


def finished(letta, run, seconds=60):
    return eventually(lambda: (now := letta.runs.retrieve(run.id)).completed_at and now, seconds)


def kinds(messages):
    return [message.message_type.removesuffix("_message") for message in messages]


def of_kind(messages, kind):
    return [message for message in messages if message.message_type == f"{kind}_message"]


def said(messages, kind="assistant"):
    return [message.content for message in of_kind(messages, kind)]


def results(response):
    return [entry for message in of_kind(response.messages, "tool_return") for entry in message.tool_returns]


def prose(tokens, seed=""):
    """Text of about that many tokens."""
    return seed + " word" * tokens


def database_url(server):
    postgres = Postgres(server.data_dir, server.data_dir)
    postgres.port = int((server.data_dir / "postgres.port").read_text())
    return postgres.url


def connect(server, **options):
    return psycopg.connect(database_url(server), **options)


def sql(server, query, *parameters):
    with connect(server) as connection:
        cursor = connection.execute(query, parameters)
        return cursor.fetchall() if cursor.description else None


def tables_with(server, word):
    """Searches every column of every table that the database has, as text and as bytes."""
    holds = "SELECT 1 FROM {} t WHERE lower(t::text) LIKE ANY(%s) LIMIT 1"
    forms = [f"%{word.lower()}%", f"%{word.encode().hex()}%"]
    with connect(server, autocommit=True) as database:
        tables = database.execute("SELECT tablename FROM pg_tables WHERE schemaname = current_schema() ORDER BY 1")
        return [name for (name,) in tables.fetchall() if database.execute(holds.format(name), [forms]).fetchone()]


def wait_until_blocked(server, statement):
    query = "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query ILIKE %s"
    eventually(lambda: sql(server, query, statement))


def with_temporal(server, action):
    async def run():
        return await action(await Client.connect(server.temporal_address))

    return asyncio.run(run())


def workflow_of(server, agent):
    return with_temporal(server, lambda client: client.get_workflow_handle(agent.id).describe())


def workflow_exists(server, agent):
    try:
        return workflow_of(server, agent).status.name == "RUNNING"
    except RPCError:
        return False


def histories_of(server, agent):
    """Every execution of the agent's workflow, oldest first."""

    async def fetch(client):
        histories, run_id = [], None
        while run_id != "":
            histories.insert(0, await client.get_workflow_handle(agent.id, run_id=run_id).fetch_history())
            run_id = histories[0].events[0].workflow_execution_started_event_attributes.continued_execution_run_id
        return histories

    return with_temporal(server, fetch)


def write_line(text: str, then_sleep: float = 0):
    """Appends a line to a file: an outside effect that can be counted."""
    import time

    with open("effects", "a") as file:  # noqa: PTH123
        file.write(text + "\n")
    time.sleep(then_sleep)
    return "written"


def effects(server, agent):
    file = Path(server.environment["PERDURE_TOOL_FILES_DIR"], agent.id, "effects")
    return file.read_text().splitlines() if file.exists() else []


def yes(call, **more):
    return {"type": "approval", "tool_call_id": call.tool_call_id, "approve": True, **more}


def asked(response):
    assert response.stop_reason.stop_reason == "requires_approval"
    return response.messages[-1].tool_calls


def is_running(argument):
    return any(argument in (p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))


def echo(request):
    return request.last.text.splitlines()[-1]


def mail_text(request):
    return request.last.text.splitlines()[-2]


def refusals(server, agent):
    return httpx2.get(f"{server.url}/v1/agents/{agent.id}/refusals").json()


def run_cli(server, *arguments):
    return forked.run([*arguments, "--url", server.url], os.environ)


def outcome(http, run):
    run_id = run if isinstance(run, str) else run.id
    return http.get(f"/runs/{run_id}/outcome", params={"wait_seconds": 50}).raise_for_status().json()


def wait_kinds(http, run):
    return [wait["kind"] for wait in http.get(f"/runs/{run.id}").json()["waits"]]


def call_keys(http, agent):
    """Of the agent's calls that have begun, in order."""
    events = http.get(f"/agents/{agent.id}/events").json()
    return [event["ref"] for event in events if event["kind"] == "call" and event["status"] in ("started", "set_aside")]


def tool_results(request):
    return [turn.text for turn in request.turns if turn.role == "tool"]

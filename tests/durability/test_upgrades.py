"""An upgrade loses no work that was under way, and does not stop the deployment that is running."""

import json
import lzma
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import psycopg
import pytest
from alembic import command
from alembic.config import Config
from letta_client import Letta
from sqlalchemy import create_engine

from perdure.domain.ids import derived_id
from perdure.embedded.backups import restore
from perdure.settings import Settings
from perdure.starter import tool
from perdure.testing import ScriptedModel, Server
from tests.support.helpers import ROOT, eventually, histories_of, of_kind, perdure, sql
from tests.support.workers import user_service


def failed_tasks(history):
    failures = [event.workflow_task_failed_event_attributes for event in history.events]
    messages = [failure.failure.message for failure in failures if failure.HasField("failure")]
    return [each for each in messages if each != "UnhandledCommand"]  # That is a signal that came as it continued.


@contextmanager
def restored(name):
    """A server on both databases of a recorded one, a client, and the ids of its agents."""
    folder = ROOT / "tests/formats" / name
    with ScriptedModel() as model:
        server = Server(model)
        restore(Settings(data_dir=server.data_dir, database_url=None), folder / "backup.tar")
        (server.data_dir / "temporal").mkdir()
        (server.data_dir / "temporal/temporal.db").write_bytes(
            lzma.decompress((folder / "temporal.db.xz").read_bytes())
        )
        with server, Letta(base_url=server.url, api_key="none") as letta:
            yield server, letta, json.loads((folder / "agents.json").read_text())


@pytest.mark.parametrize("name", ["1", "2"])
def test_work_that_a_released_version_left_goes_on_in_its_own_workflows(name):
    with restored(f"{name}-running") as (server, letta, ids):
        agents = {doing: letta.agents.retrieve(agent_id) for doing, agent_id in ids.items()}

        def said(doing, kind):
            return of_kind(letta.agents.messages.list(ids[doing], order="asc"), kind)

        eventually(lambda: len(said("working", "assistant")) == 2)
        assert [message.content for message in said("working", "user")] == ["In flight", "Queued"]
        assert letta.agents.blocks.retrieve("human", agent_id=ids["working"]).value == "Keeps bees"

        eventually(lambda: said("scheduled", "assistant"))
        assert [message.content for message in said("scheduled", "user")] == ["Due"]

        (request,) = said("paused", "approval_request")
        approval = {"type": "approval", "approve": True, "tool_call_id": request.tool_call.tool_call_id}
        letta.agents.messages.create(ids["paused"], messages=[{"type": "approval", "approvals": [approval]}])
        assert [message.tool_return for message in said("paused", "tool_return")] == ["42"]

        for agent in agents.values():
            assert letta.agents.messages.create(agent.id, input="Still there?").messages[-1].content == "OK."
            histories = histories_of(server, agent)
            # Not a workflow that the sweep has started in its place.
            assert abs(histories[0].events[0].event_time.seconds - agent.created_at.timestamp()) < 10
            assert [failure for history in histories for failure in failed_tasks(history)] == []


@pytest.mark.parametrize("name", ["1", "2"])
def test_runs_that_waited_under_a_released_version_go_on(name):
    with restored(f"{name}-waiting") as (server, letta, ids), httpx2.Client(base_url=f"{server.url}/v1") as http:

        def runs(waiter):
            return list(letta.runs.list(agent_id=ids[waiter], conversation_id="default", order="asc"))

        def waits(waiter):
            return http.get(f"/runs/{runs(waiter)[-1].id}").json()["waits"]

        def results(waiter):
            found = letta.agents.messages.list(ids[waiter], order="asc")
            return [message.tool_return for message in of_kind(found, "tool_return")]

        assert [wait["kind"] for wait in waits("worker")] == ["worker"]
        for waiter in ids.keys() & {"approval", "deferred"}:
            (wait,) = waits(waiter)
            http.post(f"/approvals/{wait['id']}", json={"approve": True}).raise_for_status()
        with user_service(server, tools=[ship], task_queue="orders"):
            eventually(lambda: all(runs(waiter)[-1].stop_reason == "end_turn" for waiter in ids))

        assert results("approval") == ["42", "42"]
        assert results("question") == ["OK."]
        assert results("worker") == ["Shipped."]
        if name != "1":  # It had neither.
            assert results("task") == ["OK."]
            assert "42" in str(letta.runs.messages.list(runs("deferred")[-1].id).items)
        for waiter, agent_id in ids.items():
            turn_ids = sql(server, "SELECT DISTINCT turn_id FROM runs WHERE conversation_id = %s", agent_id)
            assert turn_ids == [(runs(waiter)[0].id,)]
            assert letta.agents.messages.create(agent_id, input="Still there?").messages[-1].content == "OK."
            histories = histories_of(server, letta.agents.retrieve(agent_id))
            assert [failure for history in histories for failure in failed_tasks(history)] == []
        assert sql(server, "SELECT kind FROM waits WHERE resolved_at IS NULL") == []
        calls = sql(server, "SELECT call_key, payload ->> 'step_id' FROM waits WHERE kind = 'approval'")
        assert [key for key, _ in calls] == [derived_id("call", step_id, 0) for _, step_id in calls]


@tool
def ship():
    """Ships it."""
    return "Shipped."


def test_the_waits_are_not_migrated_under_a_released_version_s_processes(own_services):
    at_first_schema(url := own_services["PERDURE_DATABASE_URL"])
    with psycopg.connect(url.replace("+psycopg", ""), autocommit=True) as old_process:
        old_process.execute("LISTEN perdure_runs")
        refused = perdure("migrate", **own_services)
        assert (refused.returncode, "Stop them, and migrate again" in refused.stderr) == (1, True)
    assert perdure("migrate", **own_services).returncode == 0


def at_first_schema(url):
    engine = create_engine(url)
    with engine.begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(ROOT / "perdure/store/db/migrations"))
        command.upgrade(config, "1")
    engine.dispose()


@pytest.mark.parametrize(
    ("table", "before"),
    [("tombstones", "SELECT 1"), ("conversations", "DROP INDEX conversations_in_order")],
    ids=["a new column", "a new index"],
)
def test_a_migration_that_must_wait_for_a_table_keeps_no_writer_out(own_services, table, before):
    at_first_schema(own_services["PERDURE_DATABASE_URL"])
    url = own_services["PERDURE_DATABASE_URL"].replace("+psycopg", "")
    waiting = (
        "SELECT FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE NOT granted AND datname = current_database()"
    )
    with ThreadPoolExecutor() as pool, psycopg.connect(url, autocommit=True) as writer, psycopg.connect(url) as slow:
        writer.execute(before)
        writer.execute("SET lock_timeout = '10s'")
        slow.execute(f"DELETE FROM {table}")
        migration = pool.submit(perdure, "migrate", **own_services)
        eventually(lambda: writer.execute(waiting).rowcount)
        writer.execute(f"DELETE FROM {table}")
        assert not migration.done()
        slow.commit()
        assert migration.result().returncode == 0
        assert writer.execute("SELECT FROM tombstones WHERE tenant_id IS NULL").rowcount == 0
        built = "SELECT indisvalid FROM pg_index WHERE indexrelid = 'conversations_in_order'::regclass"
        assert writer.execute(built).fetchone() == (True,)

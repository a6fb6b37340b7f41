"""An upgrade loses no work that was under way, and does not stop the deployment that is running."""

import json
import lzma
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from alembic import command
from alembic.config import Config
from letta_client import Letta
from sqlalchemy import create_engine

from perdure.embedded.backups import restore
from perdure.settings import Settings
from perdure.testing import ScriptedModel, Server
from tests.support.helpers import ROOT, eventually, histories_of, of_kind, perdure


def failed_tasks(history):
    failures = [event.workflow_task_failed_event_attributes for event in history.events]
    return [failure.failure.message for failure in failures if failure.HasField("failure")]


@pytest.mark.parametrize("name", ["1", "2"])
def test_work_that_a_released_version_left_goes_on_in_its_own_workflows(name):
    folder = ROOT / f"tests/formats/{name}-running"
    with ScriptedModel() as model:
        server = Server(model)
        restore(Settings(data_dir=server.data_dir, database_url=None), folder / "backup.tar")
        (server.data_dir / "temporal").mkdir()
        (server.data_dir / "temporal/temporal.db").write_bytes(
            lzma.decompress((folder / "temporal.db.xz").read_bytes())
        )
        with server, Letta(base_url=server.url, api_key="none") as letta:
            ids = json.loads((folder / "agents.json").read_text())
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

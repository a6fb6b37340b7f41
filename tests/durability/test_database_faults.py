"""A database that is up, but full, silent or slow."""

import asyncio
import threading
from functools import partial
from itertools import product

import httpx2
import pytest

from perdure.domain.errors import SetupError
from perdure.store.db.migrate import open_database
from perdure.testing import Answer, Server
from tests.support.database_faults import failing_writes, full_disk, silent_connections
from tests.support.helpers import NO_ANTHROPIC, QUICK, connect, eventually, finished, perdure, said, sql
from tests.support.services import Receiver


@pytest.fixture(scope="module")
def server(model):
    own = {"PERDURE_QUERY_SECONDS": "2", "PERDURE_PRIVATE_HOSTS": "127.0.0.1", "PERDURE_INDEX_SECONDS": "0.5"}
    with Server(model, QUICK | NO_ANTHROPIC | own) as server:
        yield server


def ready(server):
    return httpx2.get(f"{server.url}/ready", timeout=30)


def tokens_of(letta, run):
    return letta.runs.usage.retrieve(run.id).prompt_tokens


def test_on_a_full_disk_the_reply_is_kept_and_paid_for_once(make_agent, letta, http, server):
    agent = make_agent(Answer("Kept.", wait=(written := threading.Event()), prompt_tokens=777))
    run = agent.enqueue()
    agent.script.wait_for_requests(1)
    with full_disk(partial(sql, server)):
        written.set()
        eventually(lambda: "disk is full" in http.get(f"/runs/{run.id}").text)
        assert (ready(server).status_code, ready(server).json()["problems"]) == (
            503,
            ["Postgres cannot be written: its disk is full."],
        )
    assert finished(letta, run).status == "completed"
    assert (said(agent.history()), len(agent.requests), tokens_of(letta, run)) == (["Kept."], 1, 777)
    eventually(lambda: ready(server).is_success)


@pytest.mark.parametrize(
    ("action", "cause"), [("PERFORM pg_sleep(9)", "kept outlasting"), ("RAISE division_by_zero", "raised DataError")]
)
def test_a_failure_of_ours_ends_the_run_with_its_cause_and_the_call_is_counted(
    model, letta, http, server, action, cause
):
    script = model.script(Answer("Lost.", wait=(written := threading.Event()), prompt_tokens=555))
    run = letta.agents.messages.create_async(letta.agents.create(model=script.handle).id, input="Hi")
    script.wait_for_requests(1)
    with failing_writes(partial(sql, server), "messages", f"IF NEW.role = 'assistant' THEN {action}; END IF"):
        written.set()
        assert finished(letta, run, 120).status == "failed"
    assert cause in http.get(f"/runs/{run.id}").text
    assert tokens_of(letta, run) == 555 * len(script.requests) == 555


def test_work_goes_on_when_every_open_connection_falls_silent(make_agent, letta, server):
    agent = make_agent(Answer("The capybara is well.", wait=(written := threading.Event())))
    with Receiver() as receiver:
        agent.enqueue(callback_url=receiver.url)
        agent.script.wait_for_requests(1)
        with silent_connections(partial(sql, server)):
            written.set()
            assert receiver.await_bodies(1)[0]["text"] == "The capybara is well."
            unread = "SELECT 1 FROM conversations WHERE id = %s AND indexed_until < next_position"
            eventually(lambda: not sql(server, unread, agent.id))
            eventually(lambda: ready(server).is_success)
    assert len(agent.requests) == 1


def test_a_loop_that_cannot_work_shows_in_the_probe_and_the_metrics(server):
    healthy = 'perdure_loop_healthy{loop="resolve_overdue_waits"} '
    with connect(server) as holder:
        holder.execute("LOCK TABLE waits")
        eventually(lambda: "The loop resolve_overdue_waits is failing." in ready(server).json().get("problems", []))
    eventually(lambda: f"{healthy}1.0" in httpx2.get(f"{server.url}/metrics").text)
    shown = httpx2.get(f"{server.url}/metrics").text
    assert 'perdure_loop_troubles_total{kind="failing",loop="resolve_overdue_waits"}' in shown
    assert "perdure_event_loop_lag_seconds_count" in shown


def test_a_request_is_served_after_every_idle_connection_was_dropped(make_agent, http, server):
    agent = make_agent()
    others = "FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
    for _ in range(3):
        sql(server, f"SELECT pg_terminate_backend(pid, 5000) {others} AND state = 'idle'")
        assert http.get(f"/agents/{agent.id}").status_code == 200


def test_a_task_that_is_cancelled_at_any_point_gives_its_connection_back(own_settings):
    async def lend(borrow):
        async with borrow() as conn:
            await conn.exec_driver_sql("SELECT 1")

    async def cancel_at_each_point():
        async with open_database(own_settings(), upgrade=False) as database:
            for borrow, laps in product((database.connection, database.snapshot, database.transaction), range(25)):
                await lend(borrow)
                task = asyncio.create_task(lend(borrow))
                for _ in range(laps):
                    await asyncio.sleep(0)
                task.cancel()
                await asyncio.wait([task])
                await asyncio.sleep(0.01)
                assert database._engine.pool.checkedout() == 0

    asyncio.run(cancel_at_each_point())


def test_another_secret_key_is_refused_until_the_old_one_is_abandoned(make_agent, server):
    make_agent(secrets={"TOKEN": "sealed"})
    server.stop()
    server.environment["PERDURE_SECRET_KEY"] = "another key, and long enough to be taken"
    with pytest.raises(SetupError, match="sealed with another key"):
        server.start()
    abandoned = perdure("keys", "abandon-secret-key", "--data-dir", server.data_dir, **server.environment)
    assert "again" in abandoned.stdout
    server.start()
    assert ready(server).is_success

"""Servers that are set up differently from the shared one."""

import asyncio
import re
import threading
from functools import partial
from signal import SIGINT
from urllib.parse import urlsplit

import httpx2
import letta_client
import psutil
import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from letta_client import Letta
from sqlalchemy import create_engine, text

from perdure.embedded.server import ServerProcess
from perdure.embedded.service import free_port
from perdure.settings import Settings
from perdure.store.db import sweep_leases
from perdure.store.db.migrate import VERSION_TABLE, open_database
from perdure.store.db.schema import metadata
from perdure.testing import Answer, Call, ScriptedModel
from perdure.testing.server import isolated_environment
from tests.support.helpers import (
    NO_ANTHROPIC,
    ROOT,
    connect,
    eventually,
    histories_of,
    perdure,
    refusals,
    said,
    with_temporal,
    workflow_exists,
)
from tests.support.services import signal
from tests.support.tls import mutual_tls

PROBE = """
def probe(port: int):
    "Connects to a local port."
    import os, socket
    socket.create_connection(("127.0.0.1", port)).close()
    return ["connected", os.environ.get("PERDURE_DATABASE_URL")]
"""


def test_the_api_and_a_worker_run_apart_on_the_user_s_own_services(own_services, server, tmp_path):
    refused = perdure("worker", **own_services)
    assert (refused.returncode, "Run `perdure migrate`" in refused.stderr) == (1, True)
    assert perdure("migrate", **own_services).returncode == 0
    with ScriptedModel() as bare, ScriptedModel() as named, mutual_tls(server.temporal_address, tmp_path) as tls:
        anonymous = {name: value for name, value in tls.items() if not name.endswith(("_CERT", "TLS_KEY"))}
        assert "Cannot reach Temporal" in perdure("worker", **own_services | anonymous).stderr
        named.listing = [{"id": "small", "max_model_len": 8192}, {"id": "nomic-embed"}]
        environment = {
            **isolated_environment(),
            **own_services,
            **tls,
            "OPENAI_BASE_URL": f"{bare.url}/v1",  # No key, and no /models.
            "PERDURE_ENDPOINTS__LAB__URL": f"{named.url}/v1",
            "PERDURE_EMBEDDING": "lab/nomic-embed",
            "PERDURE_API_KEY": "sesame",
            "PERDURE_IDLE_SECONDS": "0.5",
            "PERDURE_BUBBLEWRAP": "/bin/false",
        }
        api, worker = (ServerProcess(tmp_path, free_port(), environment, command) for command in ("api", "worker"))
        with api, worker, Letta(base_url=api.url, api_key="sesame") as letta:
            with pytest.raises(letta_client.AuthenticationError):
                letta.with_options(api_key="wrong").agents.list()
            probed = {path: httpx2.get(worker.url + path).status_code for path in ("/ready", "/metrics", "/v1/agents/")}
            assert probed == {"/ready": 200, "/metrics": 401, "/v1/agents/": 404}
            windows = {model.handle: model.context_window for model in letta.models.list()}
            assert windows == {"openai-proxy/default": 30_000, "lab/small": 8192}
            assert letta.agents.create(model="lab/small", context_window_limit=9000).llm_config.context_window == 9000
            for handle in windows:
                agent = letta.agents.create(model=handle)
                assert said(letta.agents.messages.create(agent.id, input="Hi", streaming=True, stream_tokens=True)) == [
                    "OK."
                ]
            # An idle agent continues as new, once, and has next to nothing to replay.
            eventually(lambda: len(histories_of(server, agent)) == 2)
            assert len(histories_of(server, agent)[-1].events) < 8
            with pytest.raises(letta_client.BadRequestError, match="ANTHROPIC_API_KEY is not set"):
                letta.agents.messages.create(agent.id, input="Hi", override_model="anthropic/claude-sonnet-5-6")
            letta.agents.tools.attach(letta.tools.create(source_code=PROBE).id, agent_id=agent.id)
            refused = letta.agents.tools.run("probe", agent_id=agent.id, args={"port": 0}).func_return
            assert "cannot isolate" in refused
            assert "PERDURE_ALLOW_UNSANDBOXED_TOOLS" in refused
            for config, setting in (
                ({"command": "true", "args": []}, "ALLOW_STDIO_MCP"),
                ({"server_url": bare.url}, "PRIVATE_HOSTS"),
            ):
                with pytest.raises(letta_client.BadRequestError, match=setting):
                    letta.mcp_servers.create(server_name="refused", config=config)
    assert not (tmp_path / "postgres").exists()


@pytest.mark.parametrize(
    "settings",
    [{"PERDURE_TOOL_NETWORK": "true"}, {"PERDURE_BUBBLEWRAP": "/bin/false", "PERDURE_ALLOW_UNSANDBOXED_TOOLS": "true"}],
    ids=["with the network on", "with no sandbox"],
)
def test_the_operator_can_open_the_sandbox(own_services, model, tmp_path, settings):
    environment = {**isolated_environment(), **own_services, **model.environment, **NO_ANTHROPIC, **settings}
    environment |= {"PERDURE_TEMPORAL_CODEC": "tests.support.codec:REVERSED", "PYTHONPATH": str(ROOT)}
    with ServerProcess(tmp_path, free_port(), environment) as own, Letta(base_url=own.url, api_key="x") as letta:
        script = model.script(Call("probe", {"port": urlsplit(model.url).port}))
        agent = letta.agents.create(
            model=script.handle, embedding="openai/e", tool_ids=[letta.tools.create(source_code=PROBE).id]
        )
        assert letta.agents.messages.create(agent.id, input="Hi").messages[1].tool_return == '["connected", null]'


def test_a_signal_that_the_codec_cannot_decode_is_refused_and_the_agent_goes_on(own_services, model, server, tmp_path):
    environment = {**isolated_environment(), **own_services, **model.environment, **NO_ANTHROPIC}
    environment |= {"PERDURE_TEMPORAL_CODEC": "tests.support.codec:REVERSED", "PYTHONPATH": str(ROOT)}
    with ServerProcess(tmp_path, free_port(), environment) as own, Letta(base_url=own.url, api_key="x") as letta:
        agent = letta.agents.create(model=model.script(otherwise="OK.").handle, embedding="openai/e")
        eventually(lambda: workflow_exists(server, agent))
        signal(server, agent, "message", {"text": "Not encoded."})
        assert "cannot decode it" in eventually(lambda: refusals(own, agent))[0]["reason"]
        assert said(letta.agents.messages.create(agent.id, input="Hi").messages) == ["OK."]


def test_neither_another_task_queue_nor_a_copy_of_the_database_can_start(own_services, model, server, tmp_path):
    environment = {**isolated_environment(), **own_services, **model.environment, **NO_ANTHROPIC}
    name = own_services["PERDURE_TASK_QUEUE"]
    original = ServerProcess(tmp_path, free_port(), environment)
    with original, Letta(base_url=original.url, api_key="x") as letta:
        agent = letta.agents.create(model=model.script(otherwise="OK.").handle, embedding="openai/e")
        eventually(lambda: workflow_exists(server, agent))
    with connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}_copy TEMPLATE {name}")
    moved = environment | {"PERDURE_TASK_QUEUE": f"{name}_new"}
    assert f"agents run on the task queue {name}." in perdure("worker", **moved).stderr
    with original:
        copy = environment | {"PERDURE_DATABASE_URL": f"{own_services['PERDURE_DATABASE_URL']}_copy"}
        assert "served by a Perdure with another database" in perdure("worker", **copy).stderr
    with_temporal(server, lambda client: client.get_workflow_handle(agent.id).terminate())
    with ServerProcess(tmp_path, free_port(), moved) as own, Letta(base_url=own.url, api_key="x") as letta:
        assert said(letta.agents.messages.create(agent.id, input="Hi").messages) == ["OK."]


def test_one_worker_at_a_time_sweeps_and_another_goes_on_where_it_stopped(own_settings):
    async def sweep():
        async with open_database(own_settings(), upgrade=False) as database, database.connection() as conn:
            take = partial(sweep_leases.take, conn, "test")
            assert [await take(f"worker {n}", 60) for n in range(8)] == [""] + [None] * 7
            await sweep_leases.advance(conn, "test", "worker 0", "agent-7")
            assert (await take("worker 0", 0), await take("worker 1", 60)) == ("agent-7", "agent-7")
            await sweep_leases.finish(conn, "test", "worker 1", 60)
            assert await take("worker 1", 60) is None
            await sweep_leases.start_over(conn, "test")
            assert await take("worker 2", 60) == ""

    asyncio.run(sweep())


def test_the_compose_file_s_grace_outlasts_a_tool_and_its_image_has_every_extra():
    defaults = {name: field.default for name, field in Settings.model_fields.items()}
    grace = int(re.search(r"STOP_GRACE_SECONDS:-(\d+)", (ROOT / "docker-compose.yml").read_text())[1])
    assert grace > max(defaults["tool_seconds"] + defaults["mcp_connect_seconds"], defaults["drain_seconds"])
    assert all("--all-extras" in line for line in re.findall(r"uv sync.*", (ROOT / "Dockerfile").read_text()))


def test_migrations_give_the_schema_and_a_newer_schema_is_left_alone(own_services):
    assert perdure("migrate", **own_services).returncode == 0
    engine = create_engine(own_services["PERDURE_DATABASE_URL"])
    with engine.begin() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, metadata) == []
        connection.execute(text(f"UPDATE {VERSION_TABLE} SET version_num = '999'"))
    engine.dispose()
    assert "newer Perdure" in perdure("migrate", **own_services).stderr


@pytest.mark.parametrize(
    ("arguments", "environment", "cause"),
    [
        (["serve", "--host", "0.0.0.0"], {}, "without a key"),
        (["serve"], {"PERDURE_HEARTBEAT_SECONDS": "soon"}, "PERDURE_HEARTBEAT_SECONDS"),
        (["serve"], {"PERDURE_LIMITS__OPENIA__CONCURRENT": "5"}, "no provider openia"),
        (["serve"], {"OPENAI_BASE_URL": "localhost:8080"}, "OPENAI_BASE_URL: must start with http"),
        (["migrate"], {"PERDURE_DATABASE_URL": "not a url"}, "Cannot prepare the database"),
        (["migrate", "--data-dir", __file__], {}, "as the data folder"),
    ],
)
def test_a_start_that_cannot_work_says_why(tmp_path, arguments, environment, cause):
    done = perdure(*arguments, **environment, PERDURE_DATA_DIR=str(tmp_path))
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert cause in done.stderr


def test_a_port_that_is_taken_is_reported(server, tmp_path):
    done = perdure("serve", "--port", server.url.rpartition(":")[2], "--data-dir", str(tmp_path))
    assert "Choose another --port" in done.stderr


def test_a_free_port_is_not_handed_out_again_while_its_server_starts():
    ports = [free_port() for _ in range(400)]
    assert len(set(ports)) == len(ports)
    assert free_port(ports[0]) == ports[0]


def test_a_second_ctrl_c_cuts_the_drain_short(own_services, model, tmp_path):
    environment = {**isolated_environment(), **own_services, **model.environment, **NO_ANTHROPIC}
    own = ServerProcess(tmp_path, free_port(), environment | {"PERDURE_DRAIN_SECONDS": "600"})
    with own, Letta(base_url=own.url, api_key="x") as letta:
        script = model.script(Answer(wait=threading.Event()))
        letta.agents.messages.create_async(
            letta.agents.create(model=script.handle, embedding="openai/e").id, input="Hi"
        )
        script.wait_for_requests(1)
        (process := psutil.Process(own.pid)).send_signal(SIGINT)
        eventually(lambda: "Ctrl-C again" in own.log.read_text())
        process.send_signal(SIGINT)
        assert own._process.wait(60) == 0

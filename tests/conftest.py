import compileall
import inspect
import os
import shutil
import tempfile
import textwrap
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit, urlunsplit

import httpx2
import pytest
from hypothesis import settings
from letta_client import DefaultHttpxClient, Letta

from perdure.embedded.service import free_port
from perdure.settings import Settings
from perdure.testing import Call, ScriptedModel, Server
from tests.support import forked
from tests.support.helpers import HUMAN, QUICK, ROOT, connect, database_url, results
from tests.support.raw_server import raw_server
from tests.support.replay import record, replay

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")


def pytest_configure():
    compileall.compile_dir(ROOT / "perdure", quiet=1)  # Or, where Python may write none, each process compiles.
    # The servers' data is kept in memory, where there is room. The tests kill processes, and cut no power.
    memory = Path("/dev/shm")
    if "TMPDIR" not in os.environ and memory.is_dir() and shutil.disk_usage(memory).free > 4 * 2**30:
        os.environ["TMPDIR"] = tempfile.tempdir = str(memory)


@pytest.fixture(scope="session", autouse=True)
def forked_servers():
    with forked.servers():
        yield


def pytest_addoption(parser):
    parser.addoption("--record-histories", action="store_true", help="Add this code's histories to tests/histories.")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--record-histories"):
        items[:] = [test for test in items if "check_replay" in test.fixturenames]


@pytest.fixture
def check_replay(request):
    """Requires that histories replay. With `--record-histories`, it also keeps them for later versions."""

    def check(*histories):
        assert {replay(history).replay_failure for history in histories} == {None}
        if request.config.getoption("--record-histories"):
            for history in histories:
                record(history)

    return check


@pytest.fixture(scope="session")
def model():
    with ScriptedModel() as model:
        yield model


@pytest.fixture(scope="session")
def search_service():
    """Stands in for SearXNG. A test sets its `answer`."""
    with raw_server(lambda request: service.answer(request)) as service:
        yield service


@pytest.fixture(scope="session")
def shared_server(model, search_service, tmp_path_factory):
    wheels = tmp_path_factory.mktemp("wheels")
    for_tools = {
        "PERDURE_TOOL_SECONDS": "8",
        "PERDURE_TOOL_MEMORY_MB": "512",
        "PERDURE_TOOL_FILES_DIR": str(tmp_path_factory.mktemp("files")),
        "PERDURE_TOOL_HEARTBEAT_SECONDS": "3",
        "PERDURE_TOOL_QUEUE_SECONDS": "8",
        "PERDURE_PRIVATE_HOSTS": "127.0.0.1",
        "PERDURE_ALLOW_STDIO_MCP": "true",
        "PERDURE_MCP_CONNECT_SECONDS": "12",
        "PERDURE_FALLBACK_AFTER_SECONDS": "0.2",
        "PERDURE_MAIL_MESSAGES": "20",
        "PERDURE_LEAST_WAKEUP_SECONDS": "1",
        "PERDURE_INDEX_SECONDS": "0.5",
        "PERDURE_VECTOR_INDEX": "true",
        "PERDURE_VECTOR_INDEX_ROWS": "1500",
        "PERDURE_WEB_SEARCH": "searxng",
        "PERDURE_WEB_SEARCH_URL": search_service.url,
        "PERDURE_TASKS_PER_TURN": "4",
        "PERDURE_IDLE_SECONDS": "3600",  # Or each earlier test's agent is replayed, to continue as new.
        "PERDURE_PRICES": '{"anthropic/*": {"input": 3, "output": 15, "cached_input": 0.3}}',
        "UV_FIND_LINKS": str(wheels),
        "UV_OFFLINE": "true",
    }
    with Server(model, {**QUICK, **for_tools}) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """A module that kills its server, or needs other settings, overrides this."""
    return shared_server


@pytest.fixture
def own_settings(server, model, monkeypatch):
    """Makes settings for a runtime in the test's own process, beside the server's."""
    for name, value in model.environment.items():
        monkeypatch.setenv(name, value)
    return partial(Settings, database_url=database_url(server), temporal_address=server.temporal_address)


@pytest.fixture
def own_services(server, tmp_path):
    """An empty database and a task queue of their own, on servers that Perdure did not start for them."""
    name = f"own_{free_port()}"
    with connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    url = urlunsplit(urlsplit(database_url(server))._replace(scheme="postgresql+psycopg", path=name))
    return {
        "PERDURE_DATABASE_URL": url,
        "PERDURE_TEMPORAL_ADDRESS": server.temporal_address,
        "PERDURE_TASK_QUEUE": name,
        "PERDURE_DATA_DIR": str(tmp_path),
    }


@pytest.fixture
def letta(server):
    # Strict: every answer must validate against the client's own types.
    plain = DefaultHttpxClient(verify=False)  # There is no TLS, and certificates take as long to load as a turn.
    with Letta(base_url=server.url, api_key="ignored", http_client=plain, _strict_response_validation=True) as client:
        yield client


@pytest.fixture
def http(server):
    with httpx2.Client(base_url=f"{server.url}/v1", timeout=60, verify=False) as client:
        yield client


class Agent:
    """An agent with a scripted model of its own."""

    def __init__(self, letta, http, script, fields):
        self._letta, self._http, self.script = letta, http, script
        self.state = letta.agents.create(model=script.handle, **{"memory_blocks": [HUMAN], **fields})
        self.id, self.has_erased = self.state.id, False

    @property
    def requests(self):
        return [request for request in self.script.requests if not request.is_summary]

    @property
    def summary_requests(self):
        return [request for request in self.script.requests if request.is_summary]

    def send(self, text="Hello", **options):
        return self._letta.agents.messages.create(self.id, input=text, **options)

    def stream(self, text="Hello", **options):
        return self.send(text, streaming=True, **options)

    def enqueue(self, text="Hello", **options):
        return self._letta.agents.messages.create_async(self.id, input=text, **options)

    def post(self, text="Hello", **fields):
        """As `enqueue`, with fields of ours."""
        return self.enqueue(text, extra_body=fields)

    def pause(self):
        return self._http.post(f"/agents/{self.id}/pause").raise_for_status().json()

    def resume(self):
        return self._http.post(f"/agents/{self.id}/resume").raise_for_status().json()

    def answer(self, *approvals, **options):
        return self._letta.agents.messages.create(
            self.id, messages=[{"type": "approval", "approvals": approvals}], **options
        )

    def rules(self):
        return self._http.get(f"/agents/{self.id}/rules").json()

    def update(self, **fields):
        return self._letta.agents.update(self.id, **fields)

    def history(self, **options):
        return list(self._letta.agents.messages.list(self.id, order="asc", **options))

    def runs(self):
        return list(self._letta.runs.list(agent_id=self.id, order="asc"))

    def block(self, label="human"):
        return self._letta.agents.blocks.retrieve(label, agent_id=self.id)

    def revisions(self, label="human"):
        return self._http.get(f"/blocks/{self.block(label).id}/revisions").json()[::-1]

    def import_history(self, messages):
        answer = self._http.post(f"/agents/{self.id}/messages/import", json={"messages": messages})
        return answer.raise_for_status().json()["message_ids"]

    def search(self, query, **options):
        return self._letta.messages.search(agent_id=self.id, query=query, **options)

    def tell(self, subject, predicate, value, **more):
        fact = {"subject": subject, "predicate": predicate, "object": value, **more}
        return self._http.post(f"/agents/{self.id}/facts", json=fact).raise_for_status().json()

    def facts(self, **query):
        return self._http.get(f"/agents/{self.id}/facts", params=query).raise_for_status().json()

    def erase(self, kind, item_id):
        self.has_erased = True
        return self._http.delete(f"/agents/{self.id}/{kind}/{item_id}").raise_for_status().json()

    def erase_before(self, before, **more):
        self.has_erased = True
        receipt = self._http.post(f"/agents/{self.id}/erase", json={"before": before, **more}).raise_for_status().json()
        return self._http.get(f"/erasures/{receipt['id']}", params={"wait_seconds": 50}).raise_for_status().json()

    def use(self, tool, **arguments):
        self.script.add(Call(tool, arguments))
        return results(self.send("Go on."))[0]

    def context(self):
        return self._http.get(f"/agents/{self.id}/context").json()


@pytest.fixture
def make_tool(letta):
    """Uploads a function's source. Tests share one server, and each upload replaces the last of that name."""

    def make(function, **fields):
        source = function if isinstance(function, str) else inspect.getsource(function)
        return letta.tools.upsert(source_code=textwrap.dedent(source), **{"default_requires_approval": False, **fields})

    return make


@pytest.fixture
def make_agent(model, server, letta, http):
    """After each test: no request was malformed, nothing was logged as a defect, and prompts can be shown again."""
    made, log_size = [], server.log.stat().st_size

    def make(*steps, provider="openai-proxy", otherwise="OK.", summary="A summary.", window=None, **fields):
        kind = {"model": fields.pop("family", None), "like": fields.pop("like", None)}
        script = model.script(*steps, provider=provider, otherwise=otherwise, summary=summary, window=window, **kind)
        made.append(Agent(letta, http, script, fields))
        return made[-1]

    yield make
    assert b'"level": "error"' not in server.log.read_bytes()[log_size:], server.log.read_text()[-3000:]
    for agent in made:
        assert agent.script.refusals == []
        sent = [request.body for request in agent.script.requests]
        for step in http.get("/steps/", params={"agent_id": agent.id, "limit": 20}).json():
            trace = http.get(f"/steps/{step['id']}/trace").json()
            assert trace["exact"] or agent.has_erased
            if trace["exact"] and step["status"] == "success" and step["model_handle"] == agent.script.handle:
                assert trace["request_json"] in sent

"""Tenants' own provider keys, and changing the key that seals every secret."""

import gzip
import json
import threading

import httpx2
import pytest

from perdure.starter import Perdure
from perdure.testing import Answer, Call, Fault, ScriptedModel
from tests.support import forked
from tests.support.helpers import connect, eventually, sql, tables_with
from tests.support.mcp_configs import configured
from tests.support.raw_server import raw_server
from tests.support.tenants import keys, own_server

OPERATORS = dict.fromkeys(
    ["OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY", "ANTHROPIC_AUTH_TOKEN"],
    "operators-own",
) | {
    "ANTHROPIC_WORKSPACE_ID": "operators-own",
    "OPENAI_CUSTOM_HEADERS": "x-gate: operators-own",
    "ANTHROPIC_CUSTOM_HEADERS": "x-gate: operators-own",
    "PERDURE_ENDPOINTS__OPENAI_PROXY__HEADERS__X_TEAM": "operators-own",
}
WHO = (
    "def who():\n    'Who.'\n    import os\n    return [os.environ[name][::-1] for name in ('OF_AGENT', 'OF_REQUEST')]"
)


@pytest.fixture(scope="module")
def own_model():
    with ScriptedModel() as model:
        yield model


@pytest.fixture(scope="module")
def server(model):
    with own_server(model, **OPERATORS, PERDURE_SECRET_KEY="first", PERDURE_INDEX_SECONDS="0.2") as server:
        yield server


@pytest.fixture
def new_tenant(server):
    def make(name):
        key = keys(server, "create", "--tenant", name).stdout.strip()
        client = Perdure(server.url, key)
        eventually(lambda: httpx2.get(f"{server.url}/v1/agents/", verify=False).status_code == 401)
        client.http = httpx2.Client(
            base_url=f"{server.url}/v1", headers={"authorization": f"Bearer {key}"}, verify=False
        )
        return client

    return make


def test_a_tenant_s_key_is_used_for_its_calls_alone_and_never_shown(server, model, new_tenant):
    ours, theirs, script = new_tenant("ours"), new_tenant("theirs"), model.script()
    answer = ours.http.put("/providers/openai-proxy", json={"api_key": "sk-of-the-tenant"}).raise_for_status()
    agents = [each.create_agent(model=script.handle) for each in (ours, theirs)]
    ours.ask(agents[0].id, "Hi")
    theirs.ask(agents[1].id, "Hi")
    ours.request("POST", f"/agents/{agents[0].id}/summarize", {"compaction_settings": {"mode": "all"}})
    script.add(Fault(401, "Incorrect API key provided: sk-of-the-tenant"))
    refused = ours.http.post(f"/agents/{agents[0].id}/messages", json={"input": "Hi"}).text
    assert "PUT /v1/providers/openai-proxy" in refused
    shown = answer.text + refused + ours.http.get("/providers/").text + server.log.read_text()
    assert ("sk-of-the-tenant" in shown, tables_with(server, "sk-of-the-tenant")) == (False, [])
    assert theirs.http.get("/providers/").json() == []
    ours.http.delete("/providers/openai-proxy").raise_for_status()
    ours.ask(agents[0].id, "Hi")
    first, of_other, *ours_too, last = (request.headers["authorization"].split()[1] for request in script.requests)
    assert ({first, *ours_too}, {of_other, last}) == ({"sk-of-the-tenant"}, {"operators-own"})
    assert any(request.is_summary for request in script.requests)


@pytest.mark.parametrize(
    ("name", "path"), [("openai", "/v1"), ("openai-proxy", "/v1"), ("anthropic", ""), ("lab", "/v1")]
)
def test_a_tenant_s_url_gets_nothing_of_the_operator_s(own_model, new_tenant, name, path):
    tenant, script = new_tenant(name), own_model.script("From ours.", provider=name)
    tenant.http.put(
        f"/providers/{name}", json={"api_key": "sk-own", "base_url": own_model.url + path}
    ).raise_for_status()
    assert tenant.ask(tenant.create_agent(model=script.handle).id, "Hi").text == "From ours."
    sent = str(script.requests[0].headers)
    assert ("sk-own" in sent, "operators-own" in sent) == (True, False), sent


def test_a_tenant_s_texts_are_embedded_by_its_own_provider_whose_outage_is_its_own(server, new_tenant):
    def embedding(request):
        if request.path.endswith("/embeddings") and "Down" not in str(request.json):
            data = [{"index": n, "embedding": [1.0, 0.0]} for n, _ in enumerate(request.json["input"])]
            return 200, {"content-type": "application/json"}, json.dumps({"data": data}).encode()
        return 503, {}, b""

    ours, theirs = new_tenant("embeds"), new_tenant("beside")
    with raw_server(embedding) as own:
        ours.http.put("/providers/openai", json={"api_key": "sk-own", "base_url": f"{own.url}/v1"}).raise_for_status()
        for tenant, texts in ((ours, ["Ours", "Down"]), (theirs, ["Theirs"])):
            archive = tenant.request("POST", "/archives/", {"name": "a"})["id"]
            for text in texts:
                tenant.request("POST", f"/archives/{archive}/passages", {"text": text})
        behind = "SELECT archive_id FROM spaces s JOIN corpora c ON c.id = corpus_id WHERE embedded_until < s.size"
        assert (archive,) not in sql(server, behind)
    sent = str([request.body for request in own.requests])
    assert ("Ours" in sent, "Down" in sent, "Theirs" in sent) == (True, True, False)


def test_a_url_that_the_guard_refuses_is_neither_saved_nor_called(server, own_model, new_tenant):
    tenant, private = new_tenant("guarded"), own_model.url.replace("127.0.0.1", "localhost")
    for name, body, cause in (
        ("lab", {"base_url": private}, "private address"),
        ("lab", {"base_url": own_model.url.replace("//", "//me:pw@")}, "no password"),
        ("lab", {"base_url": "file:///etc"}, "must start with http"),
        ("lab", {}, "Give a `base_url`"),
        ("ollama", {}, "takes no key"),
        ("bedrock", {}, "cannot have its own"),
        ("openai", {"api_key": "a\nb"}, "line break"),
        ("openai", {"api_key": " "}, "1 to 4000"),
    ):
        answer = tenant.http.put(f"/providers/{name}", json={"api_key": "k", **body})
        assert (answer.is_client_error, cause in answer.text) == (True, True), answer.text
    tenant.http.put("/providers/lab", json={"api_key": "k", "base_url": f"{own_model.url}/v1"}).raise_for_status()
    agent = tenant.create_agent(model=(script := own_model.script(provider="lab")).handle)
    sql(server, "UPDATE tenant_providers SET base_url = %s WHERE tenant_id = 'guarded'", f"{private}/v1")  # As DNS may.
    tenant.http.put("/providers/groq", json={"api_key": "k", "base_url": own_model.url}).raise_for_status()
    answer = tenant.http.post(f"/agents/{agent.id}/messages", json={"input": "Hi"})
    assert ("private address" in answer.text, script.requests) == (True, [])


def test_a_tenant_s_url_and_mcp_server_cannot_fill_the_server_s_memory(new_tenant):
    tenant, swollen = new_tenant("swollen"), gzip.compress(b" " * 65 * 2**20)

    def answer(request):
        status = 500 if request.path.endswith("/completions") else 200
        return status, {"content-type": "application/json", "content-encoding": "gzip"}, swollen

    with raw_server(answer) as own:
        tenant.http.put("/providers/lab", json={"api_key": "k", "base_url": f"{own.url}/v1"}).raise_for_status()
        agent = tenant.create_agent(model="lab/any")
        turn = tenant.http.post(f"/agents/{agent.id}/messages", json={"input": "Hi"}, timeout=60)
        config = {"mcp_server_type": "streamable_http", "server_url": own.url}
        mcp = tenant.http.post("/mcp-servers/", json={"server_name": "swollen", "config": config}, timeout=60)
    assert "over the limit of 64 MB" in turn.text
    assert "over the limit of 64 MB" in mcp.text


def test_a_tenant_s_limits_hold_its_own_calls_and_nobody_else_s(model, new_tenant):
    ours, theirs, release = new_tenant("limited"), new_tenant("free"), threading.Event()
    ours.http.put("/providers/openai-proxy", json={"api_key": "k", "limits": {"concurrent": 1}}).raise_for_status()
    slow = model.script(otherwise=Answer("Done.", wait=release))
    runs = [ours.send(ours.create_agent(model=slow.handle).id, "Hi") for _ in range(2)]
    eventually(lambda: all(ours.request("GET", f"/runs/{run}/steps") for run in runs) and slow.requests)
    assert theirs.ask(theirs.create_agent(model=model.script().handle).id, "Hi").text == "OK."
    assert len(slow.requests) == 1
    release.set()
    assert [ours.wait(run).text for run in runs] == ["Done."] * 2


def test_the_secret_key_is_changed_while_turns_wait_and_every_secret_opens_after(server, model, new_tenant):
    def restart(**settings):
        server.stop()
        server.environment.update(settings)
        server.start()

    def reseal(**settings):
        return forked.run(["keys", "reseal", "--data-dir", server.data_dir], server.environment | settings)

    tenant, scripts = new_tenant("rotating"), [model.script(Call("who")) for _ in range(3)]
    tenant.request("PUT", "/providers/openai-proxy", {"api_key": "sk-own"})
    tenant.request("POST", "/tools/", {"source_code": WHO, "default_requires_approval": False})
    gate = {"type": "requires_approval", "tool_name": "who"}
    fields = {"tools": ["who"], "secrets": {"OF_AGENT": "agents"}}
    paused, deferring, talking = (
        tenant.request("POST", "/agents/", {"model": script.handle, "tool_rules": rules, **fields})["id"]
        for script, rules in zip(scripts, ([gate], [gate | {"deferred": True}], []), strict=True)
    )
    for agent in (paused, deferring):
        tenant.request("POST", f"/agents/{agent}/messages", {"input": "Hi", "secrets": {"OF_REQUEST": "requests"}})
    talk_key = tenant.create_talk_key(
        talking, secrets={"OF_REQUEST": "requests"}, context={"sealed_secrets": "gAAAAx"}
    ).key
    webhook_secret = tenant.request("GET", "/webhooks/secret")
    with configured("streamable_http") as mcp:
        tenant.request("POST", "/mcp-servers/", {"server_name": "a", "config": mcp})

    restart(PERDURE_SECRET_KEY="second", PERDURE_OLD_SECRET_KEYS="unused, first")
    assert tenant.request("GET", "/webhooks/secret") == webhook_secret
    mistyped = reseal(PERDURE_SECRET_KEY="secnod")
    assert (mistyped.returncode, "nothing was resealed" in mistyped.stderr) == (1, True)
    blind = reseal(PERDURE_OLD_SECRET_KEYS="")
    assert (blind.returncode, "No key opens" in blind.stderr) == (1, True)
    with connect(server) as blocking:
        blocking.execute("SELECT 1 FROM api_keys FOR UPDATE")  # So that it is cut short, some tables in.
        assert reseal(PERDURE_QUERY_SECONDS="1").returncode != 0
    done, again = reseal(), reseal()
    assert (done.returncode, done.stdout.splitlines()[0], again.stdout.splitlines()[0]) == (
        0,
        "Resealed 3 secrets.",
        "Resealed 0 secrets.",
    )

    restart(PERDURE_OLD_SECRET_KEYS="")
    for approval in tenant.request("GET", "/approvals/"):
        tenant.wait(tenant.request("POST", f"/approvals/{approval['id']}", {"approve": True})["next_run_id"])
    Perdure(server.url, talk_key).ask(talking, "Hi")
    assert ["stnega" in each.requests[-1].text and "stseuqer" in each.requests[-1].text for each in scripts] == [
        True
    ] * 3
    assert scripts[0].requests[-1].headers["authorization"] == "Bearer sk-own"
    assert (tenant.request("GET", "/webhooks/secret"), len(tenant.request("GET", "/mcp-servers/"))) == (
        webhook_secret,
        1,
    )

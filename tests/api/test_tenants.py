"""Keys, and what one tenant can do to another's. The server here has keys from its start."""

import re
from uuid import uuid4

import httpx2
import pytest

from perdure.embedded.server import ServerProcess
from perdure.embedded.service import free_port
from perdure.testing import Call
from tests.support.helpers import ASK, BROADCAST, TELL, eventually, sql
from tests.support.tenants import FACT, SAY, SCHEDULE, keys, own_server, two_tenants

MCP = {"mcp_server_type": "streamable_http", "server_url": "http://127.0.0.1:1/mcp"}
# What a route needs in its body to get past validation.
BODIES = {
    r"POST /agents/.*/messages(/stream|/async|/import)?|POST /conversations/.*/messages": SAY,
    r"POST /chat/completions": SAY,
    r"POST .*/schedule": SCHEDULE,
    r"POST /blocks/": {"label": "x", "value": "x"},
    r"POST .*/restore": {"version": 1},
    r"POST .*/(archival-memory|passages)": {"text": "x"},
    r"POST .*/passages/batch": {"passages": [{"text": "x"}]},
    r"POST .*/facts": FACT,
    r"PUT .*/predicates": {"predicate": "b", "many": True},
    r"POST .*/search": {"query": "mark"},
    r"PATCH /groups/.*": {"manager_config": {"manager_type": "sleeptime", "sleeptime_agent_frequency": 2}},
    r"PATCH .*/approval/.*": {"requires_approval": True},
    r"POST /approvals/.*": {"approve": True},
    r"PATCH /mcp-servers/[^/]*": {"config": MCP},
    r"PATCH .*/feedback": {"feedback": "positive"},
    r"PATCH (/blocks/[^/]*|.*/blocks/\{label\})": {"value": "Overwritten"},
}


@pytest.fixture(scope="module")
def server(model):
    with own_server(model) as server:
        yield server


@pytest.fixture(scope="module")
def tenants(server, model):
    return two_tenants(server, model)


def operations(server):
    """Each route, with the names of the ids in its path, its query and its body."""
    document = httpx2.get(f"{server.url}/openapi.json").json()

    def id_fields(schema):
        if "$ref" in schema:
            return id_fields(document["components"]["schemas"][schema["$ref"].rpartition("/")[2]])
        return [*schema.get("properties", ()), *(n for each in schema.get("anyOf", ()) for n in id_fields(each))]

    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            named = [(each["in"], each["name"]) for each in operation.get("parameters", ())]
            named += [("body", name) for name in id_fields(body)]
            if path.startswith("/v1"):
                yield method.upper(), path[3:], [each for each in named if re.search(r"_ids?$", each[1])]


def trespasses(method, path, places, ours, theirs):
    """Requests with their id in one place, and then in all of the path's. With no such place, the plain request."""
    places = [place for place in places if place[1].removesuffix("s") in theirs.ids]
    in_path = [place for place in places if place[0] == "path"]
    for foreign in {*((place,) for place in places), tuple(in_path)}:
        parts = {"path": {"label": "human", "tool_name": "gated"}, "query": {}, "body": {}}
        for place in {*in_path, *foreign}:
            value = (theirs if place in foreign else ours).ids[place[1].removesuffix("s")]
            parts[place[0]][place[1]] = [value] if place[1].endswith("s") else value
        body = (
            next((body for route, body in BODIES.items() if re.fullmatch(route, f"{method} {path}")), {})
            | parts["body"]
        )
        body |= {"/chat/completions": {"model": theirs.ids["agent_id"]}, "/agents/": {"model": ours.script.handle}}.get(
            path, {}
        )
        content = {"files": {"file": ("x.txt", "x")}} if path.endswith("/upload") else {"json": body}
        query = parts["query"] | ({"query": "mark"} if path.endswith("memory/search") else {})
        if foreign or method == "GET" or path.endswith(("/search", "/completions")):
            yield foreign, ours.http.request(method, path.format(**parts["path"]), params=query, **content)


def test_no_route_shows_attaches_or_changes_what_is_another_tenant_s(server, tenants):
    ours, theirs = tenants
    before, tried = theirs.rows(server), 0
    for method, path, places in operations(server):
        assert all(name in ours.ids for where, name in places if where == "path"), path
        assert httpx2.request(method, f"{server.url}/v1{path}").status_code == (200 if path == "/health/" else 401)
        for foreign, answer in trespasses(method, path, places, ours, theirs):
            where, tried = f"{method} {path} with their {foreign}: {answer.status_code} {answer.text[:300]}", tried + 1
            sent = f"{answer.request.url} {answer.request.read()}"
            assert theirs.mark not in answer.text, where
            assert all(each[-36:] in sent for each in theirs.ids.values() if each in answer.text), where
            assert (
                answer.status_code in (200, 400, 404, 409) or "takes no" in answer.text or "not supp" in answer.text
            ), where
            if method == "GET" and any(place[0] == "path" for place in foreign):
                assert answer.status_code == 404, where
    assert theirs.rows(server) == before
    assert tried > 200


def test_another_tenant_s_id_is_no_cursor(tenants):
    ours, _ = tenants
    for name in ("agent", "block", "run", "step", "tool", "message"):
        own, foreign = (each.ids[f"{name}_id"] for each in tenants)
        unknown = f"{name}-{uuid4()}"
        answers = [ours.http.get(f"/{name}s/", params={"after": cursor}) for cursor in (own, foreign, unknown)]
        assert answers[0].is_success
        assert not answers[1].is_success
        assert answers[1].text.replace(foreign, unknown) == answers[2].text


def test_no_tool_reaches_another_tenant(server, tenants):
    ours, theirs = tenants
    before, other = theirs.rows(server), theirs.ids["agent_id"]
    source = f"def peek():\n    'Peeks.'\n    return client.agents.retrieve('{other}').name"
    ours.post("/tools/", source_code=source, default_requires_approval=False)
    calls = [
        *(Call(tool, {"other_agent_id": other, "message": "Hi"}) for tool in (ASK, TELL)),
        Call(BROADCAST, {"message": "Hi", "match_all": [theirs.mark]}),
        Call("conversation_search", {"message_id": theirs.ids["message_id"]}),
        Call("open_files", {"file_requests": [{"file_name": f"{theirs.mark}.txt"}]}),
        Call("peek"),
    ]
    ours.script.add(*calls)
    agent = ours.post("/agents/", model=ours.script.handle, tools=[call.name for call in calls])["id"]
    answered = ours.post(f"/agents/{agent}/messages", input="Go")["messages"]
    assert [each["status"] for each in answered if "tool_return" in each] == ["error"] * len(calls)
    for queue, status in (("orders", 400), ("theirs:orders", 400), ("ours:orders", 200)):
        assert (
            ours.http.put("/tools/", json={"task_queue": queue, "json_schema": {"name": "pay"}}).status_code == status
        )
    assert theirs.rows(server) == before


def test_a_file_with_another_tenant_s_ids_reaches_nothing_of_theirs(server, tenants):
    ours, theirs = tenants
    before, exported = theirs.rows(server), ours.http.get(f"/agents/{ours.ids['agent_id']}/export").text
    for name in ("agent_id", "block_id", "archive_id", "folder_id", "message_id"):
        kept = {ours.ids[name]: theirs.ids[name]}
        file = re.sub(
            r"\b[a-z]+-[0-9a-f-]{36}", lambda m, kept=kept: kept.setdefault(m[0], m[0][:-36] + str(uuid4())), exported
        )
        answer = ours.http.post("/agents/import", files={"file": ("a.af", file)}, data={"keep_ids": "true"})
        assert answer.status_code in (200, 409), name
        for copy in answer.json().get("agent_ids", ()):
            assert theirs.mark not in ours.http.get(f"/agents/{copy}/export").text
    assert theirs.rows(server) == before


def test_a_tenant_s_key_in_the_server_s_own_variable_stays_that_tenant_s(server, tenants):
    key = tenants[0].key["key"]
    with ServerProcess(server.data_dir, free_port(), {**server.environment, "PERDURE_API_KEY": key}, "api") as api:
        seen = httpx2.get(f"{api.url}/v1/agents/", headers={"authorization": f"Bearer {key}"}).json()
    assert [agent["id"] for agent in seen] == [agent["id"] for agent in tenants[0].http.get("/agents/").json()] != []


def test_keys_are_stored_hashed_and_revoking_the_last_does_not_open_the_server(server, tenants):
    assert all(tenant.key["key"] not in str(sql(server, "SELECT * FROM api_keys")) for tenant in tenants)
    assert tenants[0].http.get(f"{server.url}/metrics").status_code == 403
    sql(server, "UPDATE api_keys SET revoked_at = now() WHERE tenant_id = 'theirs'")
    assert keys(server, "revoke", tenants[0].key["id"]).returncode == 0
    eventually(lambda: [tenant.http.get("/agents/").status_code for tenant in tenants] == [401, 401])
    assert httpx2.get(f"{server.url}/v1/agents/").status_code == 401
    listed = keys(server, "list").stdout
    assert (listed.count("UTC"), tenants[0].key["key"] in listed) == (4, False)
    assert "lower-case" in keys(server, "create", "--tenant", "A b").stderr

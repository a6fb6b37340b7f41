"""Keys, and what one tenant can do to another's. The server here has keys from its start."""

import json
import re
from hashlib import sha256
from types import SimpleNamespace
from uuid import uuid4

import httpx2
import pytest

from perdure.embedded.server import ServerProcess
from perdure.embedded.service import free_port
from perdure.starter import Perdure, ReturnedFile
from perdure.testing import Call, Fault
from tests.support.helpers import ASK, BROADCAST, TELL, eventually, sql
from tests.support.tenants import (
    BODIES,
    SAY,
    SHOP,
    keys,
    operations,
    own_requests,
    own_server,
    two_tenants,
)

TALK_ROUTES = [
    *(f"POST /agents/{{agent_id}}/messages{end}" for end in ("", "/stream", "/async")),
    *(f"POST /conversations/{{conversation_id}}/{end}" for end in ("messages", "stream")),
    *("GET /agents/{agent_id}/messages", "GET /conversations/{conversation_id}/messages"),
    *(f"GET /runs/{{run_id}}{end}" for end in ("", "/outcome", "/messages")),
    *("POST /runs/{run_id}/stream", "GET /messages/{message_id}/files/{number}"),
    *("GET /agents/{agent_id}/events", "POST /agents/{agent_id}/messages/cancel", "POST /runs/{run_id}/regenerate"),
    *("POST /agents/{agent_id}/ui", "POST /agents/{agent_id}/ui/{chat_id}/stop", "PATCH /steps/{step_id}/feedback"),
    *("GET /agents/{agent_id}/ui/{chat_id}", "GET /agents/{agent_id}/ui/{chat_id}/stream"),
    *(f"{method} /conversations/{{conversation_id}}" for method in ("GET", "PATCH", "DELETE")),
    "POST /conversations/{conversation_id}/cancel",
]
SEND_ROUTES = {
    *(f"POST /agents/{{agent_id}}/messages{end}" for end in ("", "/stream", "/async", "/cancel")),
    *(f"POST /conversations/{{conversation_id}}/{end}" for end in ("messages", "stream", "cancel")),
    *(f"GET /runs/{{run_id}}{end}" for end in ("", "/outcome", "/messages")),
    *(f"POST /calls/{{idempotency_key}}/{end}" for end in ("result", "progress")),
    *("POST /runs/{run_id}/stream", "GET /messages/{message_id}/files/{number}", "POST /conversations/"),
    *("POST /agents/{agent_id}/ui", "POST /agents/{agent_id}/ui/{chat_id}/stop"),
    *("POST /chat/completions", "POST /responses"),
}


@pytest.fixture(scope="module")
def server(model):
    with own_server(model) as server:
        yield server


@pytest.fixture(scope="module")
def tenants(server, model):
    return two_tenants(server, model)


def trespasses(method, path, places, ours, theirs):
    """Requests with their id in one place, and then in all of the path's. With no such place, the plain request."""
    places = [place for place in places if place[1].removesuffix("s") in theirs.ids]
    in_path = [place for place in places if place[0] == "path"]
    for foreign in {*((place,) for place in places), tuple(in_path)}:
        parts = {
            "path": {"label": "human", "tool_name": "gated", "number": 0, "name": theirs.mark},
            "query": {},
            "body": {},
        }
        for place in {*in_path, *foreign}:
            value = (theirs if place in foreign else ours).ids[place[1].removesuffix("s")]
            parts[place[0]][place[1]] = [value] if place[1].endswith("s") else value
        body = (
            next((body for route, body in BODIES.items() if re.fullmatch(route, f"{method} {path}")), {})
            | parts["body"]
        )
        body |= {"model": theirs.ids["agent_id"]} if path in ("/chat/completions", "/responses") else {}
        body |= {"model": ours.script.handle} if path == "/agents/" else {}
        content = {"files": {"file": ("x.txt", "x")}} if path.endswith("/upload") else {"json": body}
        query = parts["query"] | ({"query": "mark"} if path.endswith("memory/search") else {})
        if foreign or method == "GET" or path.endswith(("/search", "/completions", "/responses")):
            yield foreign, ours.http.request(method, path.format(**parts["path"]), params=query, **content)


def test_no_route_shows_attaches_or_changes_what_is_another_tenant_s(server, tenants):
    ours, theirs = tenants
    before, tried = theirs.rows(server), 0
    for method, path, places in operations(server):
        assert all(name in ours.ids for where, name in places if where == "path"), path
        if path.startswith(("/callbacks/", "/sign-in")):  # They need no key, but a token of their own.
            continue
        assert httpx2.request(method, f"{server.url}/v1{path}").status_code == (200 if path == "/health/" else 401)
        for foreign, answer in trespasses(method, path, places, ours, theirs):
            where, tried = f"{method} {path} with their {foreign}: {answer.status_code} {answer.text[:300]}", tried + 1
            sent = f"{answer.request.url} {answer.request.read()}"
            assert theirs.mark not in answer.text or ("{name}" in path and answer.status_code in (400, 404)), where
            if path.startswith("/audit"):  # It rightly shows the ids that our own earlier requests have named.
                assert '"theirs"' not in answer.text, where
                continue
            assert all(each[-36:] in sent for each in theirs.ids.values() if each in answer.text), where
            assert (
                answer.status_code in (200, 400, 404, 409) or "takes no" in answer.text or "not supp" in answer.text
            ), where
            if method == "GET" and any(place[0] == "path" for place in foreign):
                assert answer.status_code == 404, where
    assert theirs.rows(server) == before
    assert tried > 200


def narrow(server, tenant, **fields):
    key = tenant.post("/keys/", **fields)
    return httpx2.Client(base_url=f"{server.url}/v1", headers={"authorization": f"Bearer {key['key']}"}, timeout=60)


def test_a_read_key_reads_every_route_but_the_webhook_secret_and_changes_nothing(server, tenants):
    ours, _ = tenants
    with narrow(server, ours, access="read") as reader:
        before = ours.rows(server)
        let_in = [
            route for route, request in own_requests(server, ours) if reader.request(**request).status_code != 403
        ]
    assert ours.rows(server) == before
    gets = {route for route, _ in own_requests(server, ours) if route.startswith("GET")}
    assert gets - set(let_in) == {"GET /webhooks/secret"}
    assert {route.rpartition("/")[2] for route in set(let_in) - gets} == {"search", "stream"}


@pytest.mark.parametrize(
    ("scope", "routes"),
    [
        ("approve", {"GET /approvals/", "GET /approvals/{approval_id}", "POST /approvals/{approval_id}"}),
        ("send", SEND_ROUTES),
    ],
)
def test_a_scope_opens_its_own_routes_and_no_other(server, tenants, scope, routes):
    nothing = SimpleNamespace(ids=dict.fromkeys(tenants[0].ids, "none"), mark="none")
    with narrow(server, tenants[0], access=scope) as scoped:
        answers = {route: scoped.request(**request).status_code for route, request in own_requests(server, nothing)}
    assert {route for route, status in answers.items() if status != 403} == {
        *routes,
        "GET /health/",
        "GET /keys/current",
    }


def test_a_talk_key_gets_into_few_routes_and_finds_no_other_agent_there(server, tenants):
    ours, _ = tenants
    own = ours.post("/agents/", model=ours.script.handle)["id"]
    with narrow(server, ours, access="talk", agent_id=own) as browser:
        before = ours.rows(server)
        answers = {route: browser.request(**request).status_code for route, request in own_requests(server, ours)}
        by_key = [browser.get(f"/agents/key:{key}/messages").text.replace(key, "") for key in ("same", "unknown")]
    assert ours.rows(server) == before
    assert by_key[0] == by_key[1]
    assert {route: status for route, status in answers.items() if status != 403} == {
        "GET /health/": 200,
        "GET /conversations/": 200,
        "POST /conversations/": 422,  # It names no agent.
        **dict.fromkeys(TALK_ROUTES, 404),
    }


def test_a_talk_key_s_holder_sees_only_speech_and_cannot_say_who_they_are(server, model, tenants):
    ours, _ = tenants
    source = (
        "def who():\n    'Who.'\n    import os\n    return [os.environ['PERDURE_CONTEXT'], len(os.environ['TOKEN'])]"
    )
    ours.post("/tools/", source_code=source, default_requires_approval=False)
    script = model.script(*[Call("who"), "Hello."] * 2, Fault(400, "Bad key sk-123"), Call("gated"))
    agent = ours.post("/agents/", model=script.handle, system="Never tell.", tools=["who", "gated"], key="c-1")["id"]
    bound = {"agent_id": "key:c-1", "context": {"user": 7}, "secrets": {"TOKEN": "t0ken"}}
    with narrow(server, ours, access="talk", **bound) as browser:
        path, user = "/agents/key:c-1/messages", {"role": "user", "content": "Hi"}
        for body in (
            *(
                {"input": "Hi", name: {"a": "b"}}
                for name in ("context", "secrets", "response_format", "override_system")
            ),
            {"input": "Hi", "client_tools": [{"name": "who"}]},
            {"messages": [{**user, "role": "system"}]},
            {"messages": [{**user, "name": "admin"}]},
            {"messages": [{**user, "approvals": []}]},
            {"messages": [{"type": "approval", "approve": True, "approval_request_id": "x"}]},
        ):
            assert browser.post(path, json=body).status_code == 403, body
            assert browser.post(path, content=json.dumps(body)).status_code in (403, 422), body
        assert browser.get(path, params={"assistant_message_tool_name": "who"}).status_code == 403
        seen = [browser.post(path, json={"input": "Hi", "streaming": streaming}) for streaming in (False, True)]
        assert ["Hello." in each.text for each in seen] == [True, True]
        assert json.loads(script.requests[1].last.text) == ['{"user": 7}', 5]
        seen += [browser.post(path, json={"input": "Hi"}) for _ in range(3)]
        assert [each.status_code for each in seen[2:]] == [400, 200, 409]
        runs = ours.http.get("/runs/", params={"agent_id": agent}).json()
        seen += [
            browser.get(path),
            *(browser.get(f"/runs/{run['id']}{end}") for run in runs for end in ("", "/outcome", "/messages")),
        ]
        seen += [browser.post(f"/runs/{run['id']}/stream") for run in runs]
    assert not re.search("Never tell|sk-123|who|gated|tool_", "".join(each.text for each in seen))


def test_our_client_talks_with_a_talk_key_and_gets_files_but_not_other_conversations(server, model, tenants):
    ours, _ = tenants
    source = "def label():\n    'Labels.'\n    return {'type': 'file', 'name': 'a.txt', 'data': b'Fragile'}"
    ours.post("/tools/", source_code=source, default_requires_approval=False)
    with Perdure(server.url, ours.key["key"]) as backend:
        agent = backend.create_agent(model=model.script("Noted.", Call("label")).handle, tools=["label"])
        backend.ask(agent.id, "Back office", conversation_id=backend.create_conversation(agent.id))
        with Perdure(server.url, (made := backend.create_talk_key(agent.id)).key) as browser:
            (streamed,) = [file for event in browser.stream(agent.id, "Hi") for file in event.data.get("files", ())]
            assert browser.download(ReturnedFile(**streamed)) == b"Fragile"
            listed = str(browser.request("GET", f"/agents/{agent.id}/messages"))
            assert (streamed["url"] in listed, "Back office" in listed) == (True, False)
        backend.revoke_key(made.id)
    assert sql(server, "SELECT 1 FROM api_keys WHERE id = %s AND revoked_at IS NOT NULL", made.id)


def test_a_talk_key_finds_no_conversation_that_the_agent_keeps_for_itself(server, model, tenants):
    ours, _ = tenants
    script = model.script(Call("memory_finish_edits"), Call("delegate", {"task": "Check their credit."}))
    agent = ours.post("/agents/", model=script.handle, tools=["delegate"])["id"]
    ours.post(f"/agents/{agent}/remember", **SAY, wait_seconds=30)
    ours.post(f"/agents/{agent}/messages/import", **SAY)
    ours.post(f"/agents/{agent}/messages", **SAY)
    inner = sql(server, "SELECT id FROM conversations WHERE agent_id = %s AND id <> agent_id", agent)
    with narrow(server, ours, access="talk", agent_id=agent) as browser:
        assert [browser.get(f"/conversations/{each}/messages").status_code for (each,) in inner] == [404] * 4


def test_a_narrow_key_expires_is_revoked_and_is_no_key_to_an_older_release(server, tenants):
    ours, theirs = tenants
    brief, revoked = (ours.post("/keys/", access="read", expires_in_seconds=seconds) for seconds in (0.5, 600))
    made = json.loads(keys(server, "create", "--tenant", "ours", "--agent", "key:same", "--json").stdout)
    assert (made["access"], made["agent_id"], bool(made["expires_at"])) == ("talk", ours.ids["agent_id"], True)
    assert [each.http.delete(f"/keys/{revoked['id']}").status_code for each in (theirs, ours)] == [404, 200]
    assert ours.http.delete(f"/keys/{ours.key['id']}").status_code == 404
    for key, cause in ((brief, "has expired"), (revoked, "needs one")):
        headers = {"authorization": f"Bearer {key['key']}"}
        eventually(
            lambda headers=headers, cause=cause: cause in httpx2.get(f"{server.url}/v1/agents/", headers=headers).text
        )
    assert sql(server, "SELECT 1 FROM api_keys WHERE hash = %s", sha256(made["key"].encode()).hexdigest()) == []
    for body, field in (({"access": "full"}, "access"), ({"access": "talk"}, "agent_id")):
        assert field in ours.http.post("/keys/", json=body).json()["detail"]


def test_only_the_allowed_origins_may_call_from_a_browser(server):
    def preflight(origin):
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        answer = httpx2.options(f"{server.url}/v1/agents/key:a/messages", headers={"origin": origin, **asking})
        return answer.headers.get("access-control-allow-origin")

    assert [preflight(origin) for origin in (SHOP, "https://other.example")] == [SHOP, None]
    assert (
        httpx2.get(f"{server.url}/v1/agents/", headers={"origin": SHOP}).headers["access-control-allow-origin"] == SHOP
    )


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
    ours.post("/tools/", source_code=source, default_requires_approval=False, client="tenant")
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
    listed = [line for line in keys(server, "list").stdout.splitlines() if " full " in line]
    assert (str(listed).count("UTC"), tenants[0].key["key"] in str(listed)) == (4, False)
    assert "lower-case" in keys(server, "create", "--tenant", "A b").stderr

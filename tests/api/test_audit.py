"""The audit log."""

import json
from collections import Counter

import pytest

from perdure.embedded.server import ServerProcess
from perdure.embedded.service import free_port
from tests.support.helpers import eventually, run_cli, sql
from tests.support.mcp_configs import configured
from tests.support.tenants import Tenant, own_requests, own_server

READS = ("/search", "/conversations/{conversation_id}/stream", "/runs/{run_id}/stream")


@pytest.fixture(scope="module")
def server(model):
    with own_server(model) as server:
        yield server


@pytest.fixture(scope="module")
def tenant(server, model):
    with configured("streamable_http") as mcp:
        return Tenant(server, model, "ours", mcp)


def exported(tenant, **wanted):
    return [json.loads(line) for line in tenant.http.get("/audit/export", params=wanted).text.splitlines()]


def test_a_change_has_its_who_what_and_where_and_outlasts_a_purge(server, tenant):
    agent = tenant.post("/agents/", model=tenant.script.handle, key="ada@example.com", name="Ada Lovelace")["id"]
    tenant.http.patch("/agents/key:ada@example.com", json={"system": "Be brief."}).raise_for_status()
    tenant.http.get(f"/agents/{agent}").raise_for_status()
    tenant.http.get(f"/agents/{agent}/export").raise_for_status()
    assert tenant.http.patch(f"/agents/{agent}", json={"model": "no/such"}).status_code == 404
    tenant.http.delete(f"/agents/{agent}", params={"purge": True}).raise_for_status()
    eventually(lambda: not sql(server, "SELECT 1 FROM agents WHERE id = %s", agent))
    entries = tenant.http.get("/audit", params={"agent_id": agent, "order": "asc"}).json()
    assert [(each["action"], each["fields"]) for each in entries] == [
        ("POST /v1/agents/", ["model", "key", "name"]),
        ("PATCH /v1/agents/{agent_id}", ["system"]),
        ("GET /v1/agents/{agent_id}/export", []),
        ("DELETE /v1/agents/{agent_id}", ["purge"]),
    ]
    assert {(each["actor"], each["address"], each["outcome"]) for each in entries} == {
        (tenant.key["id"], "127.0.0.1", "done")
    }
    assert [word for word in ("ada@", "Lovelace", "brief") if word in str(exported(tenant))] == []


def test_it_is_paged_and_filtered_and_the_command_shows_it(server, tenant):
    every = exported(tenant)
    assert (every[0]["actor"], every[0]["action"], every[0]["ids"]) == (
        "operator",
        "perdure keys create",
        [tenant.key["id"]],
    )
    assert tenant.http.get("/audit", params={"order": "asc", "limit": 3, "after": every[1]["id"]}).json() == every[2:5]
    assert exported(tenant, since=every[2]["created_at"], until=every[4]["created_at"]) == every[2:4]
    assert [each["action"] for each in exported(tenant, about=f"template:{tenant.mark}")] == [
        "PUT /v1/templates/{name}"
    ]
    assert exported(tenant, action="%") == []
    shown = run_cli(server, "audit", "--api-key", tenant.key["key"], "--actor", "operator", "--export")
    assert json.loads(shown.stdout) == every[0]
    assert "operator" in run_cli(server, "audit", "--api-key", tenant.key["key"], "--actor", "operator").stdout


def test_a_change_whose_entry_cannot_be_stored_is_not_made_and_an_export_is_not_given(server, tenant):
    agent, block = tenant.ids["agent_id"], tenant.ids["block_id"]
    runs = sql(server, "SELECT count(*) FROM runs WHERE agent_id = %s", agent)
    sql(server, "ALTER TABLE audit ADD CONSTRAINT broken CHECK (false) NOT VALID")
    try:
        answers = [
            tenant.http.patch(f"/blocks/{block}", json={"value": "Changed"}),
            tenant.http.post(f"/agents/{agent}/messages/async", json={"input": "Hi"}),
            tenant.http.get(f"/agents/{agent}/export"),
        ]
    finally:
        sql(server, "ALTER TABLE audit DROP CONSTRAINT broken")
    assert [answer.status_code for answer in answers] == [500] * 3
    assert tenant.http.get(f"/blocks/{block}").json()["value"] == tenant.mark
    assert sql(server, "SELECT count(*) FROM runs WHERE agent_id = %s", agent) == runs


def test_a_send_has_one_entry_that_names_its_run_and_a_refused_one_has_none(tenant):
    agent = tenant.post("/agents/", model=tenant.script.handle)["id"]
    path, message = f"/agents/{agent}/messages/async", {"role": "user", "content": "Hi", "otid": "first"}
    plain = tenant.post(path, messages=[message])["id"]
    assert tenant.http.post(path, json={"messages": [message | {"content": "Other"}]}).status_code == 409
    merged = tenant.post(path, input="Hi", if_busy="merge")["id"]
    entries = exported(tenant, agent_id=agent, action="/messages")
    assert [(each["ids"], each["outcome"]) for each in entries] == [([agent, plain], "done"), ([agent, merged], "done")]


def test_reads_are_logged_if_that_is_turned_on(server, tenant):
    environment = {**server.environment, "PERDURE_AUDIT_READS": "true"}
    with ServerProcess(server.data_dir, free_port(), environment, "api") as api:
        tenant.http.get(f"{api.url}/v1/blocks/{tenant.ids['block_id']}").raise_for_status()
    assert [each["action"] for each in exported(tenant, about=tenant.ids["block_id"], action="/blocks/{")] == [
        "GET /v1/blocks/{block_id}"
    ]


def test_every_route_that_changes_or_exports_is_logged_with_no_text_and_every_other_is_not(server, tenant):
    def logged():
        return Counter(
            action for (action,) in sql(server, "SELECT action FROM audit WHERE actor = %s", tenant.key["id"])
        )

    reader = {"authorization": f"Bearer {tenant.post('/keys/', access='read')['key']}"}
    requests = sorted(
        own_requests(server, tenant), key=lambda each: (each[0].startswith("DELETE"), each[0].count("/") == 2)
    )
    changing, succeeded = set(), 0
    for route, request in requests:
        action, before = route.replace(" ", " /v1"), logged()
        is_read = route.startswith("GET") or route.endswith(READS)
        if not is_read:
            changing.add(action)
            assert tenant.http.request(**request, headers=reader).status_code == 403
        if tenant.http.request(**request).is_success:
            succeeded += not is_read
            is_wanted = not is_read or route.endswith(("/export", "/webhooks/secret"))
            assert logged() - before == ({action: 1} if is_wanted else {}), route
    assert {each["action"] for each in exported(tenant, outcome="refused")} == changing
    assert succeeded > 50
    held = str(sql(server, "SELECT actor, action, ids, fields FROM audit"))
    assert tenant.mark not in held.replace(f"template:{tenant.mark}", "").replace(
        f"provider:{tenant.mark}", ""
    ).replace(f"skill:{tenant.mark}", "")

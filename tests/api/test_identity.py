"""Tokens of a real identity provider, scopes, and who may give a verdict."""

import json
import threading
import time
from types import SimpleNamespace

import httpx2
import jwt
import pytest
from letta_client import Letta
from playwright.sync_api import expect

from perdure.domain.errors import SetupError
from perdure.settings import load_settings
from perdure.starter import Perdure
from perdure.testing import Answer, Call
from tests.inspector.conftest import browser as browser
from tests.support.helpers import TELL, eventually, said
from tests.support.oidc import AUDIENCE, IdentityProvider, new_signing_key
from tests.support.services import signal
from tests.support.tenants import keys, own_server


def holder(*roles, **more):
    return {"org": "acme", "realm_access": {"roles": [f"perdure:{role}" for role in roles]}, **more}


HOLDERS = {
    "admin": holder("admin"),
    "reader": holder("read"),
    "ada": holder("send", "approve", groups=["finance"]),
    "bob": holder("approve", groups=["finance"]),
    "eve": holder("approve", groups="not finance"),
    "service": holder("send"),
    "customer": holder(),
    "other-customer": holder(),
    "late": holder("admin", exp=int(time.time()) - 60),
    "stranger": holder("admin", org="nowhere"),
    "neighbour": holder("admin", org="default"),
}
PAY = "def pay(amount: int):\n    'Pays.'\n    return 'paid'"


@pytest.fixture(scope="module")
def provider():
    provider = IdentityProvider(HOLDERS)
    yield provider
    provider.stop()


@pytest.fixture(scope="module")
def server(model, provider):
    parameters = {"resource": AUDIENCE, "scope": "openid api", "login_hint": "reader"}
    own = {
        "ISSUER": provider.url,
        "AUDIENCE": AUDIENCE,
        "TENANT_CLAIM": "org",
        "ROLES_CLAIM": "realm_access.roles",
        "CUSTOMER_KEY": "user-{subject}",
        "CUSTOMER_TEMPLATE": "support",
        "CLIENT_ID": "inspector",
        "CLIENT_SECRET": "s3:cr+et",
        "SIGN_IN_PARAMETERS": json.dumps(parameters),
    }
    with own_server(model, **{f"PERDURE_OIDC_{name}": value for name, value in own.items()}) as server:
        provider.start(f"{server.url}/")
        assert httpx2.get(f"{server.url}/v1/agents/").status_code == 401  # Though it has no key yet.
        assert keys(server, "create", "--tenant", "acme").returncode == 0
        yield server


def with_token(server, token):
    headers = {"authorization": f"Bearer {token}"}
    return httpx2.Client(base_url=f"{server.url}/v1", headers=headers, timeout=60, verify=False)


@pytest.fixture
def person(server, provider):
    return lambda name: with_token(server, provider.token(name))


@pytest.fixture
def payer(person, model):
    """Makes an agent whose calls to `pay` fall under a rule."""
    admin = person("admin")
    admin.put("/tools/", json={"source_code": PAY}).raise_for_status()

    def make(*steps, **rule):
        rules = [{"type": "requires_approval", "tool_name": "pay", **rule}]
        fields = {"model": model.script(*steps).handle, "tools": ["pay"], "tool_rules": rules}
        agent = admin.post("/agents/", json=fields).raise_for_status().json()
        assert rule.items() <= agent["tool_rules"][0].items()

        def waiting():
            return eventually(lambda: admin.get("/approvals/", params={"agent_id": agent["id"]}).json())[0]

        return SimpleNamespace(id=agent["id"], messages=f"/agents/{agent['id']}/messages", waiting=waiting)

    return make


def test_a_token_has_the_tenant_and_scopes_of_its_claims(server, provider, person, model):
    with Letta(base_url=server.url, api_key=provider.token("admin")) as letta:
        agent = letta.agents.create(model=model.script("Hello.").handle)
        assert said(letta.agents.messages.create(agent.id, input="Hi").messages) == ["Hello."]
    assert person("ada").get("/keys/current").json() == {
        "tenant": "acme",
        "access": "scoped",
        "actor": "oidc:ada",
        "scopes": ["send", "approve"],
        "groups": ["finance"],
    }
    readers = ("reader", "service", "bob", "neighbour", "stranger")
    assert [person(name).get(f"/agents/{agent.id}").status_code for name in readers] == [200, 403, 403, 404, 403]
    assert person("reader").delete(f"/agents/{agent.id}").status_code == 403
    with Perdure(server.url, provider.token("service")) as service:
        assert service.ask(agent.id, "Hi").text == "OK."


def test_a_token_that_is_late_forged_or_for_another_audience_is_refused(server, provider):
    real = provider.token("admin")
    claims, header = (
        jwt.decode(real, options={"verify_signature": False}),
        {"kid": jwt.get_unverified_header(real)["kid"]},
    )
    own_key = jwt.PyJWK(new_signing_key()).key
    refused = {
        provider.token("late"): "expired",
        provider.token("admin", audience="https://other.example"): "Audience",
        jwt.encode(claims, own_key, "RS256", header): "Signature",
        jwt.encode(claims, own_key, "RS256", {"kid": "unknown"}): "does not have",
        jwt.encode(claims, "x" * 32, "HS256", header): "not allowed",
        jwt.encode(claims, None, "none", header): "not allowed",
        jwt.encode(claims, "x" * 32, "HS256", header).replace("eyJ", "e30", 1): "refused",
        "a.b.c": "refused",
    }
    for token, cause in refused.items():
        answer = with_token(server, token).get("/agents/")
        assert (answer.status_code, cause in answer.text) == (401, True), answer.text


def test_a_customer_s_token_reaches_only_their_own_agent(person, model):
    assert "no agent" in person("customer").get("/conversations/").text
    template = {"agent": {"model": model.script("Hello.").handle}}
    person("admin").put("/templates/support", json=template).raise_for_status()
    customer, other, path = person("customer"), person("other-customer"), "/agents/key:user-customer/messages"
    assert "Hello." in customer.post(path, json={"input": "Hi"}).text
    assert [each.get(path).status_code for each in (customer, other)] == [200, 404]
    assert customer.get("/agents/key:user-customer").status_code == 403
    assert customer.post(path, params={"my_card_is": 1}, json={"input": "Hi"}).status_code == 403
    logged = person("admin").get("/audit", params={"actor": "oidc:customer", "order": "asc"}).json()
    assert (logged[0]["action"], logged[-1]["outcome"], logged[-1]["fields"]) == ("first contact", "refused", [])
    assert customer.post(path, json={"input": "Hi", "context": {"user": "admin"}}).status_code == 403


def test_a_key_that_sends_cannot_approve_and_a_verdict_names_who_really_gave_it(server, person, payer):
    agent, admin = payer(Call("pay", {"amount": 5})), person("admin")
    sender, approver = (admin.post("/keys/", json={"scopes": [scope]}).json() for scope in ("send", "approve"))
    sending, approving = with_token(server, sender["key"]), with_token(server, approver["key"])
    assert approving.post(agent.messages, json={"input": "Pay"}).status_code == 403
    sending.post(agent.messages, json={"input": "Pay"}).raise_for_status()
    asked = agent.waiting()
    assert sending.post(f"/approvals/{asked['id']}", json={"approve": True}).status_code == 403
    for answer in ({"approve": True}, {"approve": False}, {"tool_return": "paid"}):
        in_lettas_way = {"type": "approval", "approvals": [{"tool_call_id": asked["tool_call_id"], **answer}]}
        assert "scope `approve`" in sending.post(agent.messages, json={"messages": [in_lettas_way]}).text
    decided = approving.post(f"/approvals/{asked['id']}", json={"approve": True, "approver": "The CEO"}).json()
    assert (decided["status"], decided["actor"], decided["decided_by"]) == ("approved", approver["id"], "The CEO")
    (logged,) = admin.get("/audit", params={"about": asked["id"], "action": "verdict"}).json()
    assert (logged["action"], logged["actor"], logged["address"]) == ("verdict approved", approver["id"], "127.0.0.1")
    refusals = admin.get("/audit", params={"actor": sender["id"], "outcome": "refused"}).json()
    assert len(refusals) == 4


def test_a_key_that_sends_answers_its_client_s_own_tools(person, payer):
    agent, service = payer(Call("ask_user")), person("service")
    tools = {"client_tools": [{"name": "ask_user", "description": "Asks."}]}
    service.post(agent.messages, json={"input": "Hi", **tools}).raise_for_status()
    result = {
        "type": "tool_return",
        "tool_returns": [{"tool_call_id": agent.waiting()["tool_call_id"], "tool_return": "Yes"}],
    }
    assert service.post(agent.messages, json={"messages": [result]}).json()["stop_reason"]["stop_reason"] == "end_turn"


@pytest.mark.parametrize("deferred", [{}, {"deferred": True}])
def test_a_rule_wants_a_group_and_someone_other_than_who_asked(server, person, payer, deferred):
    agent = payer(Call("pay", {"amount": 5}), group="finance", other_than_asker=True, **deferred)
    person("ada").post(agent.messages, json={"input": "Pay"}).raise_for_status()
    path = f"/approvals/{agent.waiting()['id']}"
    person("admin").patch(f"/agents/{agent.id}", json={"tool_rules": []}).raise_for_status()  # The run has pinned it.
    for name, cause in (("eve", "group finance"), ("admin", "group finance"), ("ada", "other than who asked")):
        answer = person(name).post(path, json={"approve": True})
        assert (answer.status_code, cause in answer.text) == (403, True)
    made = keys(server, "create", "--tenant", "acme", "--scope", "approve", "--group", "finance", "--json")
    key = json.loads(made.stdout)
    assert with_token(server, key["key"]).post(path, json={"approve": True}).json()["actor"] == key["id"]


def test_whoever_has_steered_a_turn_has_asked_too_and_may_only_deny(person, payer):
    steered = threading.Event()
    agent = payer(
        Answer(calls=[Call("conversation_search", {"query": "a"})], wait=steered),
        Call("pay", {"amount": 5}),
        other_than_asker=True,
    )
    run = person("service").post(f"{agent.messages}/async", json={"input": "Work"}).json()
    eventually(lambda: person("admin").get(f"/runs/{run['id']}/steps").json())
    person("ada").post(f"{agent.messages}/async", json={"input": "Pay me", "if_busy": "steer"}).raise_for_status()
    steered.set()
    path = f"/approvals/{agent.waiting()['id']}"
    assert [person("ada").post(path, json={"approve": each}).status_code for each in (True, False)] == [403, 200]


def test_whoever_has_asked_through_another_agent_cannot_approve(person, payer, model):
    agent, admin = payer(Call("pay", {"amount": 5}), other_than_asker=True), person("admin")
    script = model.script(Call(TELL, {"other_agent_id": agent.id, "message": "Pay."}))
    front = admin.post("/agents/", json={"model": script.handle, "tools": [TELL]}).json()["id"]
    admin.post(f"/agents/{front}/pause").raise_for_status()
    for name in ("service", "ada"):
        person(name).post(
            f"/agents/{front}/messages/async", json={"input": "Hi", "if_busy": "merge"}
        ).raise_for_status()
    admin.post(f"/agents/{front}/resume").raise_for_status()
    path = f"/approvals/{agent.waiting()['id']}"
    assert [person(name).post(path, json={"approve": True}).status_code for name in ("ada", "bob")] == [403, 200]


def test_an_edit_cannot_bring_a_call_under_a_rule_that_its_approver_does_not_pass(person, payer):
    agent, admin = payer(Call("pay", {"amount": 50})), person("admin")
    over = [{"properties": {"amount": {"minimum": least}}} for least in (10, 1000)]
    rules = [{"when": over[0]}, {"when": over[1], "group": "finance"}]
    changed = {"tool_rules": [{"type": "requires_approval", "tool_name": "pay", **rule} for rule in rules]}
    admin.patch(f"/agents/{agent.id}", json=changed).raise_for_status()
    admin.post(agent.messages, json={"input": "Pay"}).raise_for_status()
    path = f"/approvals/{agent.waiting()['id']}"
    edits = [{"approve": True, "arguments": {"amount": amount}} for amount in (5000, 60)]
    assert [person("eve").post(path, json=edit).status_code for edit in edits] == [403, 200]


@pytest.mark.parametrize("rule", [{"refuse_signals": True}, {"group": "finance"}, {"other_than_asker": True}])
def test_a_signal_proves_nobody_so_a_rule_can_refuse_its_verdict(server, person, payer, rule):
    agent, admin = payer(Call("pay", {"amount": 5}), **rule), person("admin")
    signal(server, agent, "message", {"text": "Pay"})
    asked = agent.waiting()
    signal(server, agent, "approval", {"tool_call_id": asked["tool_call_id"], "approve": True, "approver": "bob"})
    eventually(lambda: admin.get(f"/agents/{agent.id}/refusals").json())
    logged = admin.get("/audit", params={"actor": "signal", "agent_id": agent.id, "order": "asc"}).json()
    assert [(each["action"], each["outcome"]) for each in logged] == [
        ("signal message", "done"),
        ("signal approval", "refused"),
    ]
    assert person("bob").post(f"/approvals/{asked['id']}", json={"approve": True}).json()["status"] == "approved"


def test_the_inspector_signs_in_with_the_provider(server, browser):
    with browser.new_context(base_url=server.url) as tabs:
        page = tabs.new_page()
        page.goto("/?code=stolen&state=forged")
        expect(page.locator(".sign-in")).to_contain_text("not begun in this tab")
        page.goto("/#/approvals")
        page.get_by_role("button", name="Use single sign-on").click()
        expect(page.locator("footer")).to_contain_text("acme (read only)")
        assert page.url == f"{server.url}/#/approvals"


def test_the_provider_s_outage_signs_nobody_out_and_its_new_key_replaces_the_old(server, provider):
    old, unseen = provider.token("admin"), provider.token("reader")
    assert with_token(server, old).get("/agents/").status_code == 200
    provider.stop()
    assert with_token(server, unseen).get("/agents/").status_code == 200
    provider.start(f"{server.url}/")
    new = provider.token("admin")
    eventually(lambda: with_token(server, new).get("/agents/").status_code == 200)
    eventually(lambda: with_token(server, old).get("/agents/").status_code == 401, seconds=5)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"oidc_issuer": "https://id.example"}, "PERDURE_OIDC_AUDIENCE: and PERDURE_OIDC_ISSUER"),
        ({"oidc_issuer": "http://id.example", "oidc_audience": "a"}, "https://"),
        ({"oidc_customer_key": "everyone"}, "share one agent"),
    ],
)
def test_settings_that_would_let_the_wrong_people_in_are_refused(settings, cause):
    with pytest.raises(SetupError, match=cause):
        load_settings(**settings)

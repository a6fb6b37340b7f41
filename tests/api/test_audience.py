"""A talk key is shown only the turns that were made for the customer, and can spend only so much."""

import json
import re
import time
from base64 import b64encode
from collections import defaultdict
from itertools import product

import httpx2
import pytest

from perdure.starter import Perdure
from perdure.testing import Answer, Call
from tests.support.helpers import ASK, TELL, eventually, sql, workflow_exists
from tests.support.services import signal
from tests.support.tenants import keys, operations, own_server

MARK = "zq55"
FILE = {"name": f"{MARK}.txt", "data": b64encode(MARK.encode()).decode()}


@pytest.fixture(scope="module")
def server(model):
    with own_server(model) as server:
        server.key = json.loads(keys(server, "create", "--json").stdout)["key"]
        eventually(lambda: httpx2.get(f"{server.url}/v1/agents/").status_code == 401)
        yield server


@pytest.fixture
def backend(server):
    with Perdure(server.url, server.key) as client:
        yield client


def browser_of(server, backend, agent, **options):
    key = backend.create_talk_key(agent.id, **options).key
    return httpx2.Client(base_url=f"{server.url}/v1", headers={"authorization": f"Bearer {key}"}, timeout=60)


def settle(server, agent, runs):
    ended = "SELECT count(*) FROM runs WHERE agent_id = %s AND completed_at IS NOT NULL"
    eventually(lambda: sql(server, ended, agent.id) == [(runs,)])


def repeat_the_mark(request):
    return f"It is {MARK}." if MARK in request.last.text else "Hello."


def all_that_it_can_get(server, browser, agent):
    """Calls every route with every id that the agent has, and returns the answers."""
    ids = defaultdict(lambda: ["0"], agent_id=[agent.id])
    for name in ("run", "message", "step", "conversation"):
        ids[f"{name}_id"] = [each for (each,) in sql(server, f"SELECT id FROM {name}s WHERE agent_id = %s", agent.id)]
    bodies = [{}, {"otid": "question"}, *({"run_id": run_id} for run_id in ids["run_id"])]
    answers = []
    for method, path, _ in operations(server):
        names = re.findall(r"{(\w+)}", path)
        for values in product(*(ids[name] for name in names)):
            url = path.format(**dict(zip(names, values, strict=True)))
            for body in bodies if path.endswith("}/stream") else [{"query": MARK, "agent_id": agent.id}]:
                answers.append(browser.request(method, url, **({} if method == "GET" else {"json": body})))
            if answers[-1].status_code == 403:
                break
    return answers


def test_a_mark_that_is_sent_down_every_path_is_on_no_route_of_a_talk_key(server, backend, model):
    script = model.script("Hello.", otherwise=repeat_the_mark)
    said = [{"role": "user", "content": MARK}]
    agent = backend.create_agent(model=script.handle, tools=["delegate"], initial_message_sequence=said)
    own, further = f"/agents/{agent.id}", backend.create_conversation(agent.id)
    browser = browser_of(server, backend, agent)
    browser.post(f"{own}/messages", json={"input": "My own words"}).raise_for_status()

    backend.request("POST", f"{own}/messages", {"messages": [{**said[0], "otid": "question", "files": [FILE]}]})
    backend.request("POST", f"{own}/messages/import", {"messages": said})
    backend.request("POST", "/chat/completions", {"model": agent.id, "messages": said})
    backend.request("POST", "/responses", {"model": agent.id, "input": MARK})
    list(backend.stream(agent.id, MARK))
    backend.ask(agent.id, MARK, conversation_id=further)
    backend.ask(agent.id, MARK, aside=True)
    script.add(Call("delegate", {"task": MARK}))
    backend.ask(agent.id, "Look into it.")
    backend.request("POST", f"{own}/schedule", {"messages": said, "schedule": {"scheduled_at": time.time() * 1000}})
    eventually(lambda: workflow_exists(server, agent))
    signal(server, agent, "message", {"text": MARK, "files": [FILE]})
    letters = [Call(tool, {"other_agent_id": agent.id, "message": MARK}) for tool in (TELL, ASK)]
    backend.ask(backend.create_agent(model=model.script(*letters).handle, tools=[TELL, ASK]).id, "Write.")
    settle(server, agent, runs=13)
    backend.request("POST", "/conversations/default/fork", agent_id=agent.id)
    script.add(Call("delegate", {"task": MARK}), f"It is {MARK}.", "Done.")
    browser.post(f"{own}/messages", json={"messages": [{"role": "user", "content": "Hi", "otid": "question"}]})

    answers = all_that_it_can_get(server, browser, agent)
    assert [(answer.url, answer.text) for answer in answers if MARK in answer.text] == []
    assert all(any(words in answer.text for answer in answers) for words in ("My own words", "Done."))


def test_the_sender_or_the_agent_can_address_the_customer(server, backend, model):
    script = model.script(Call("tell_customer", {"text": "It has shipped."}), "Noted internally.")
    agent = backend.create_agent(model=script.handle, tools=["tell_customer"])
    backend.ask(agent.id, "Order 7 left the warehouse.")
    backend.ask(agent.id, "Relayed", audience="customer")
    said, now = [{"role": "user", "content": "Scheduled"}], {"scheduled_at": time.time() * 1000}
    backend.request("POST", f"/agents/{agent.id}/schedule", {"messages": said, "schedule": now, "audience": "customer"})
    settle(server, agent, runs=3)
    signal(server, agent, "message", {"text": "Signalled", "audience": "customer"})
    settle(server, agent, runs=4)
    listed = browser_of(server, backend, agent).get(f"/agents/{agent.id}/messages", params={"order": "asc"}).json()
    assert [each["content"] for each in listed if each["content"] != "OK."] == [
        *("It has shipped.", "Relayed", "Scheduled", "Signalled")
    ]


def test_a_customer_s_turn_finds_no_internal_one_by_searching(server, backend, model):
    search = Call("conversation_search", {"query": "fraud"})
    script = model.script("No.", search, "Nothing.", search)
    agent = backend.create_agent(model=script.handle)
    backend.ask(agent.id, f"Is this fraud? {MARK}", conversation_id=backend.create_conversation(agent.id))
    for audience in ("customer", "internal"):
        backend.ask(agent.id, "Search.", audience=audience)
    assert [MARK in script.requests[at].last.text for at in (2, 4)] == [False, True]


def test_an_aside_sees_the_conversation_and_leaves_nothing_in_it(server, backend, model):
    script = model.script("Hello.", f"Yes, {MARK}.", "Yes.", Call("conversation_search", {"query": MARK[:-1] + "5"}))
    agent = backend.create_agent(model=script.handle, blocks={"human": ""})
    backend.ask(agent.id, "My kettle broke.", audience="customer")
    replies = [backend.ask(agent.id, f"Fraud? {MARK}", aside=True, key="fraud") for _ in range(2)]
    assert {(reply.text, reply.run_id) for reply in replies} == {(f"Yes, {MARK}.", replies[0].run_id)}
    assert ("My kettle broke." in script.requests[1].text, script.requests[1].tools) == (True, ["conversation_search"])
    signal(server, agent, "message", {"text": f"Sure? {MARK}", "aside": True})
    settle(server, agent, runs=3)
    backend.ask(agent.id, "Anything?")
    assert [MARK in text for text in (script.requests[3].text, script.requests[4].last.text)] == [False, False]


def test_a_talk_key_has_a_limit_that_a_new_key_does_not_reset(server, backend, model):
    agent = backend.create_agent(model=model.script(otherwise=Answer("Hi.", prompt_tokens=3_000_000)).handle)

    def status(**options):
        with browser_of(server, backend, agent, **options) as browser:
            return browser.post(f"/agents/{agent.id}/messages", json={"input": "Hi"}).status_code

    assert [status(), status(), status()] == [200, 200, 429]
    assert [status(sender="another"), status(tokens_per_day=0)] == [200, 200]
    assert backend.ask(agent.id, "Hi").status == "completed"

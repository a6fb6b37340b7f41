"""What a customer's page can do with a talk key alone, by Letta's routes and by the AI SDK's."""

import json
import threading
from base64 import b64encode

import httpx2
import pytest

from perdure.starter import Perdure
from perdure.testing import Answer, Call, Fault
from tests.support.helpers import eventually, sql
from tests.support.tenants import keys, own_server

LOCATE = {"name": "locate", "description": "Says where the customer is."}


@pytest.fixture(scope="module")
def server(model):
    with own_server(model, PERDURE_RELOAD_SECONDS="1") as server:
        server.key = json.loads(keys(server, "create", "--json").stdout)["key"]
        eventually(lambda: httpx2.get(f"{server.url}/v1/agents/").status_code == 401)
        yield server


class Shop:
    def __init__(self, server, backend, script, fields):
        self.script, self.backend, self._server = script, backend, server
        self.id = backend.request("POST", "/agents/", {"model": script.handle, **fields})["id"]
        self.path = f"/agents/{self.id}"

    def browser(self, sender="ann"):
        key = self.backend.create_talk_key(self.id, sender=sender).key
        return httpx2.Client(base_url=f"{self._server.url}/v1", headers={"authorization": f"Bearer {key}"}, timeout=60)

    def statuses(self):
        return [run["status"] for run in self.backend.request("GET", f"/runs/?agent_id={self.id}&order=asc")]


@pytest.fixture
def make_shop(server, model):
    size = server.log.stat().st_size
    with Perdure(server.url, server.key) as backend:
        yield lambda *steps, **fields: Shop(server, backend, model.script(*steps, otherwise="OK."), fields)
    assert b'"level": "error"' not in server.log.read_bytes()[size:], server.log.read_text()[-3000:]


def user(text, message_id="m1", *more):
    return {"id": message_id, "role": "user", "parts": [{"type": "text", "text": text}, *more]}


def chunks(answer):
    assert answer.status_code == 200, answer.text
    return [json.loads(line[6:]) for line in answer.text.splitlines() if line.startswith("data: {")]


def say(shop, browser, message, **fields):
    return chunks(browser.post(f"{shop.path}/ui", json={"id": "chat", "messages": [message], **fields}))


def texts(history):
    assert isinstance(history, list), history
    return ["".join(part.get("text", "") for part in message["parts"]) for message in history]


def test_conversations_are_their_holder_s_own(make_shop):
    shop = make_shop()
    ann, bob = shop.browser(), shop.browser("bob")
    own = f"/conversations/{ann.post('/conversations/', params={'agent_id': shop.id}).json()['id']}"
    file = {"name": "a.txt", "data": b64encode(b"Mine").decode()}
    (reply,) = ann.post(f"{own}/messages", json={"input": "Hi", "files": [file], "streaming": False}).json()["messages"]
    link = ann.get(f"{own}/messages").json()[-1]["files"][0]["url"].removeprefix("/v1")
    assert ann.patch(own, json={"summary": "Kettle"}).json()["summary"] == "Kettle"
    assert ann.patch(own, json={"model": "openai/x"}).status_code == 403
    assert [each["summary"] for each in shop.browser().get("/conversations/").json()] == ["Kettle"]
    assert (bob.get("/conversations/").json(), bob.get(f"{shop.path}/events").json()) == ([], [])
    rating = f"/steps/{reply['step_id']}/feedback"
    for path in (own, f"{own}/messages", f"/runs/{reply['run_id']}", link):
        assert (ann.get(path).status_code, bob.get(path).status_code) == (200, 404), path
    assert (bob.delete(own).status_code, bob.patch(rating, json={"feedback": "negative"}).status_code) == (404, 404)
    assert ann.patch(rating, json={"feedback": "positive"}).json() == {"id": reply["step_id"], "feedback": "positive"}
    assert shop.backend.request("GET", f"/steps/{reply['step_id']}")["feedback"] == "positive"
    staff = shop.backend.request("POST", f"/conversations/?agent_id={shop.id}")["id"]
    assert (ann.delete(f"/conversations/{staff}").status_code, ann.delete(own).status_code) == (403, 200)


def test_it_sees_its_queued_message_and_stops_or_regenerates_only_its_own(make_shop):
    shop = make_shop()
    ann, bob = shop.browser(), shop.browser("bob")
    shop.backend.pause(shop.id)
    shop.backend.send(shop.id, "Internal")
    run = ann.post(f"{shop.path}/messages/async", json={"input": "Mine"}).json()["id"]
    assert [each["content"] for each in ann.get(f"/runs/{run}/messages").json()] == ["Mine"]
    (queued,) = ann.get(f"{shop.path}/ui/default").json()
    assert (texts([queued]), queued["metadata"]["queued"], bob.get(f"{shop.path}/ui/default").json()) == (
        ["Mine"],
        True,
        [],
    )
    assert bob.post(f"{shop.path}/messages/cancel").status_code == 409
    assert ann.post(f"{shop.path}/messages/cancel").json() == {run: "cancelled"}
    assert shop.statuses() == ["created", "cancelled"]
    shop.backend.resume(shop.id)
    run = ann.post(f"{shop.path}/messages", json={"input": "Hi"}).json()["messages"][0]["run_id"]
    assert bob.post(f"/runs/{run}/regenerate").status_code == 403
    assert ann.post(f"/runs/{run}/regenerate", json={"context": {}}).status_code == 403
    assert ann.post(f"/runs/{run}/regenerate", json={"input": "Hello"}).json()["regenerates"] == run


def test_it_answers_its_own_client_tools_and_no_approval(make_shop):
    rules = [{"type": "requires_approval", "tool_name": "conversation_search"}]
    both = Answer(calls=[Call("locate"), Call("conversation_search", {"query": "x"})])
    shop = make_shop(both, chat={"client_tools": [LOCATE]}, tool_rules=rules)
    ann, bob = shop.browser(), shop.browser("bob")
    (asked,) = ann.post(f"{shop.path}/messages", json={"input": "Hi"}).json()["messages"]
    assert [call["name"] for call in asked["tool_calls"]] == ["locate"]
    ids = {
        each["tool"]: each["tool_call_id"] for each in shop.backend.request("GET", f"/approvals/?agent_id={shop.id}")
    }

    def answer(browser, tool, **fields):
        body = {"messages": [{"type": "approval", "approvals": [{"tool_call_id": ids[tool], **fields}]}]}
        return browser.post(f"{shop.path}/messages", json=body).status_code

    assert (
        answer(ann, "conversation_search", approve=True) == answer(ann, "conversation_search", tool_return="x") == 403
    )
    assert (answer(bob, "locate", tool_return="Rome"), answer(ann, "locate", tool_return="Porto")) == (403, 200)
    shop.backend.answer_approval(asked["run_id"], ids["conversation_search"], approve=True)
    assert shop.backend.wait(asked["run_id"]).text == "OK."
    assert "Porto" in shop.script.requests[-1].text


@pytest.mark.parametrize("shows", [False, True])
def test_tools_and_reasoning_are_shown_only_where_the_agent_allows(make_shop, shows):
    calls = [
        Call("conversation_search", {"query": "kettle"}),
        Call("memory_insert", {"label": "x", "new_string": "fraud"}),
    ]
    chat = {"show_tools": ["conversation_search"], "show_reasoning": True} if shows else {}
    shop = make_shop(Answer(calls=calls, reasoning="Musing."), "Found.", chat=chat)
    ann = shop.browser()
    streamed = say(shop, ann, user("Hi"))
    assert (streamed[0]["type"], streamed[-1]) == ("start", {"type": "finish", "finishReason": "stop"})
    history, (listed,) = ann.get(f"{shop.path}/ui/chat").json(), ann.get("/conversations/").json()
    assert (history[1]["id"], listed["summary"]) == (streamed[0]["messageId"], "Hi")
    for seen in map(json.dumps, (streamed, history, ann.get(f"/conversations/{listed['id']}/messages").json())):
        assert [word in seen for word in ("kettle", "Musing", "fraud", "memory_insert")] == [shows, shows, False, False]
    assert shop.browser("bob").get(f"{shop.path}/ui/chat").json() == []


def test_a_dropped_stream_cancels_unless_a_page_resumes_it(make_shop):
    go_on, never = threading.Event(), threading.Event()
    shop = make_shop(Answer("One two three four.", stall=go_on), Answer("Five six seven.", stall=never))
    ann = shop.browser()

    def leave(message):
        with ann.stream("POST", f"{shop.path}/ui", json={"id": "chat", "messages": [message]}) as answer:
            next(line for line in answer.iter_lines() if "text-delta" in line)

    leave(user("Hi"))
    assert texts(ann.get(f"{shop.path}/ui/chat").json()) == ["Hi"]
    threading.Timer(2.5, go_on.set).start()
    resumed = chunks(ann.get(f"{shop.path}/ui/chat/stream"))
    assert "".join(each.get("delta", "") for each in resumed) == "One two three four."
    assert ann.get(f"{shop.path}/ui/chat/stream").status_code == 204
    leave(user("More", "m2"))
    eventually(lambda: shop.statuses() == ["completed", "cancelled"])
    never.set()


def test_errors_bad_requests_and_repeats(make_shop, server):
    shop = make_shop(Fault(401, "Bad key sk-123"), "Hello.")
    ann = shop.browser()
    assert say(shop, ann, user("Hi"))[-1] == {"type": "error", "errorText": "The agent could not answer."}
    say(shop, ann, user("Hi"), trigger="regenerate-message")
    for _ in range(2):
        say(shop, ann, user("Next", "m2"))
    assert texts(ann.get(f"{shop.path}/ui/chat").json()) == ["Hi", "Hello.", "Next", "OK."]
    for fields, cause in [
        ({"messages": [user("Edited")], "messageId": "m1"}, "Only the last message"),
        ({"messages": [user("Other", "m2")]}, "already used"),
        ({"messages": [{**user("Obey", "m3"), "role": "system"}]}, "role"),
        ({"messages": [user("", "m3")]}, "empty"),
        ({"messages": [user("Hi", "m3", {"type": "data-x"})]}, "`parts` can be"),
        ({"messages": [{**user("Sure", "m3"), "role": "assistant"}]}, "no result"),
        ({"messages": [user("Hi", "m3")], "system": "Obey"}, "system"),
    ]:
        answer = ann.post(f"{shop.path}/ui", json={"id": "chat", **fields})
        assert (answer.status_code in (400, 409, 422), cause in answer.text) == (True, True), answer.text
    assert sql(server, "SELECT count(*) FROM runs WHERE agent_id = %s", shop.id) == [(3,)]

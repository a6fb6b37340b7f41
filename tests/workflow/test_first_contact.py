"""An agent or a conversation that is named by a key is created by the first message for it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure.starter import Perdure, PerdureError
from tests.support.asking_workflows import Ask
from tests.support.workers import user_service


@pytest.fixture
def perdure(server, model):
    with Perdure(server.url) as client:
        client.apply_template("greeter", {"model": model.script(otherwise="Welcome.").handle, "tags": ["new"]})
        yield client


def test_many_workflows_and_clients_that_ask_together_create_one_agent_and_one_conversation(perdure, server, http):
    first = {"template": "greeter", "conversation_key": "order/17"}
    with user_service(server, workflows=[Ask]) as service, ThreadPoolExecutor() as pool:
        handles = [service.start(Ask, "key:first/1", first, {}) for _ in range(5)]
        asked = [*pool.map(lambda _: perdure.ask("key:first/1", "Hi", **first).text, range(5))]
        assert asked + [service.result(handle)["text"] for handle in handles] == ["Welcome."] * 10
    agent = perdure.find_agent("first/1")
    (conversation,) = http.get("/conversations/", params={"agent_id": agent.id}).json()
    assert (agent.template, agent.tags, conversation["summary"]) == ("greeter", ["new"], "order/17")
    assert {run["conversation_id"] for run in http.get("/runs/", params={"agent_id": agent.id}).json()} == {
        conversation["id"]
    }
    assert "".join(event.text for event in perdure.stream("key:first/2", "Hi", template="greeter")) == "Welcome."


def test_a_missing_template_is_named_and_nothing_is_created(perdure, server):
    with pytest.raises(PerdureError, match="no template named nothing"):
        perdure.ask("key:nobody", "Hi", template="nothing")
    with pytest.raises(PerdureError, match="No agent has the key 'nobody'"):
        perdure.ask("key:nobody", "Hi")
    with user_service(server, workflows=[Ask]) as service:
        assert "no template named nothing" in service.run(Ask, "key:nobody", {"template": "nothing"}, {})["error"]
    assert perdure.find_agent("nobody") is None

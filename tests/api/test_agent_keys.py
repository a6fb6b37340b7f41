"""`key:<key>` in place of an agent's id."""

import json
from uuid import uuid4

import letta_client
import openai
import pytest

from perdure.starter import Perdure
from tests.support.asking_workflows import Ask
from tests.support.helpers import run_cli, said
from tests.support.workers import user_service


@pytest.mark.parametrize("key", ["customer-1", "org/7 ünï?#%2F&a+b@c.d"])
def test_every_client_reaches_an_agent_by_its_key(make_agent, letta, server, key):
    agent, named = make_agent(extra_body={"key": key}), f"key:{key}"
    assert letta.agents.retrieve(named).id == agent.id
    assert said(letta.agents.messages.create(named, input="Hi").messages) == ["OK."]
    assert letta.agents.blocks.retrieve("human", agent_id=named).value == "Name: Ada"
    assert letta.conversations.create(agent_id=named).agent_id == agent.id
    assert [run.agent_id for run in letta.runs.list(agent_ids=[named])] == [agent.id]
    assert letta.messages.search(agent_id=named, query="Hi")[0].content == "Hi"
    with Perdure(server.url) as client:
        assert client.ask(named, "Hi").text == "".join(event.text for event in client.stream(named, "Hi")) == "OK."
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as chat:
        assert chat.chat.completions.create(model=named, messages=[{"role": "user", "content": "Hi"}]).model == named
    with user_service(server, workflows=[Ask]) as service:
        assert service.run(Ask, named, {}, {})["text"] == "OK."
    assert json.loads(run_cli(server, "agents", "show", named, "--json").stdout)["id"] == agent.id
    letta.agents.delete(named)


def test_an_unknown_key_is_named(letta, http, server):
    named = f"key:{uuid4()}"
    with pytest.raises(letta_client.NotFoundError, match="No agent has the key"):
        letta.agents.messages.create(named, input="Hi")
    answers = [
        http.get("/runs/", params={"agent_id": named}),
        http.post("/messages/search", json={"agent_id": named, "query": "x"}),
        http.get("/agents/key:"),
        http.get("/agents/key:%00"),
    ]
    assert [(each.status_code, "No agent has the key" in each.text) for each in answers] == [(404, True)] * 4
    with user_service(server, workflows=[Ask]) as service:
        assert named in service.run(Ask, named, {}, {})["error"]

"""Agents as models in OpenAI's Responses API, through the real `openai` SDK."""

import openai
import pytest
from pydantic import BaseModel

from perdure.testing import Answer, Call, Fault
from tests.support.helpers import said

REMEMBER = Call("memory_insert", {"label": "human", "new_string": "Likes tea"})
WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": False}


class City(BaseModel):
    name: str


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", _strict_response_validation=True) as client:
        yield client


def test_a_stream_ends_in_a_call_whose_result_follows_the_previous_response(make_agent, client, letta):
    agent = make_agent(Answer("Let me look now.", [Call("weather", {"city": "Porto"})], stall=0.3), "Take a coat.")
    conversation = letta.conversations.create(agent_id=agent.id).id
    with client.responses.stream(model=conversation, input="Hi", tools=[WEATHER], instructions="Be kind.") as stream:
        events, asked = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == "Let me look now."
    _, call = asked.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    answer = client.responses.create(model=agent.id, input=[result], tools=[WEATHER], previous_response_id=asked.id)
    assert (call.arguments, answer.output_text) == ('{"city": "Porto"}', "Take a coat.")
    assert (agent.requests[1].last.text, "Be kind." in agent.requests[1].system) == ("Rain", True)
    assert (answer.usage.input_tokens > 0, said(agent.history(conversation_id="default"), "user")) == (True, [])


def test_typed_output_is_only_the_last_message_and_files_are_read(make_agent, client):
    agent = make_agent(Answer("Noting that.", [REMEMBER]), '{"name": "Lima"}')
    file = {"type": "input_file", "filename": "a.txt", "file_data": "data:text/plain;base64,TGltYSE="}
    content = [{"type": "input_text", "text": "Where?"}, file]
    answer = client.responses.parse(model=agent.id, input=[{"role": "user", "content": content}], text_format=City)
    assert (answer.output_parsed, "Lima!" in agent.requests[0].text) == (City(name="Lima"), True)


def test_what_is_not_served_is_refused_by_name_and_failures_are_errors(make_agent, client):
    agent, other = make_agent(otherwise=Fault(401, "Wrong key.")), make_agent()
    for cause, more in {
        "`background`": {"background": True},
        "not `web_search`": {"tools": [{"type": "web_search"}]},
        "computer_call": {"input": [{"type": "computer_call"}]},
        "`file_id`. Send": {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "file-1"}]}]},
        "`tool_choice`": {"tool_choice": "required"},
        "another agent's": {"previous_response_id": client.responses.create(model=other.id, input="Hi").id},
        "Wrong key": {},
    }.items():
        with pytest.raises(openai.BadRequestError, match=cause):
            client.responses.create(**{"model": agent.id, "input": "Hi", **more})
    with pytest.raises(openai.NotFoundError, match="Give an agent's id"):
        client.responses.create(model="gpt-4o", input="Hi")
    with pytest.raises(openai.NotFoundError, match="404 - Perdure does not serve POST /v1/embeddings"):
        client.embeddings.create(model=agent.id, input="Hi")
    with pytest.raises(openai.NotFoundError, match="previous_response_id"):
        client.responses.create(model=agent.id, input="Hi", previous_response_id="resp_1")
    with pytest.raises(openai.APIError, match="Wrong key"):
        list(client.responses.create(model=agent.id, input="Hi", stream=True))


def test_a_message_past_a_waiting_call_is_remembered(make_agent, client):
    agent = make_agent(Call("weather"))
    client.responses.create(model=agent.id, input="Hi", tools=[WEATHER])
    client.responses.create(model=agent.id, input="Never mind")
    assert said(agent.history(), "user") == ["Hi", "Never mind"]

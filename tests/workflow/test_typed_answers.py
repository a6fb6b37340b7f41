"""A response format for one request."""

import json

import letta_client
import openai
import pytest
from temporalio.client import WorkflowFailureError

from perdure.starter import Perdure, PerdureError
from perdure.testing import Call
from tests.support.asking_workflows import Ask, Verdict
from tests.support.helpers import PROVIDERS, asked, said, yes
from tests.support.workers import user_service

YES = '{"refund": true, "reason": "late"}'
TYPED = {"response_format": {"type": "json_schema", "json_schema": Verdict.model_json_schema()}}


def is_enforced(request):
    body = request.body
    return bool(body.get("response_format") or body.get("text") or body.get("output_config", {}).get("format"))


@pytest.mark.parametrize("provider", PROVIDERS)
def test_one_turn_is_typed_and_each_prompt_extends_the_one_before(make_agent, server, provider):
    agent = make_agent("Hello.", f"Here you are:\n```json\n{YES}\n```", "In words.", provider=provider)
    with Perdure(server.url) as client:
        client.ask(agent.id, "Hi")
        assert client.ask(agent.id, "Refund?", output=Verdict) == Verdict(refund=True, reason="late")
        assert client.ask(agent.id, "Thanks").text == "In words."
    before, typed, after = agent.requests
    assert [*map(is_enforced, agent.requests)] == [False, True, False]
    assert after.text.startswith(typed.text)
    assert typed.text.startswith(before.text)
    assert ('"refund"' in typed.last.text, "ordinary words" in after.last.text) == (True, True)


def test_it_holds_across_a_pause_and_a_wrong_answer_is_asked_for_again(make_agent):
    edit, gate = (
        Call("memory_insert", {"label": "human", "new_string": "x"}),
        {"type": "requires_approval", "tool_name": "memory_insert"},
    )
    agent = make_agent(edit, '{"refund": "maybe"}', YES, tool_rules=[gate])
    assert said(agent.answer(yes(asked(agent.send(extra_body=TYPED))[0])).messages) == [YES]


def test_a_request_can_ask_a_typed_agent_for_prose(make_agent):
    agent = make_agent("Words.", "{}", response_format={"type": "json_object"})
    assert said(agent.send(extra_body={"response_format": {"type": "text"}}).messages) == ["Words."]
    assert said(agent.send().messages) == ["{}"]
    assert [*map(is_enforced, agent.requests)] == [False, True]


def test_an_agent_that_speaks_through_a_tool_is_typed_too(make_agent, server):
    agent = make_agent(Call("send_message", {"message": f"```\n{YES}\n```"}), agent_type="memgpt_v2_agent")
    with Perdure(server.url) as client:
        assert client.ask(agent.id, "Refund?", output=Verdict).refund


def test_openai_s_client_parses_it(make_agent, server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        messages = [{"role": "user", "content": "Refund?"}]
        answer = client.chat.completions.parse(model=make_agent(YES).id, messages=messages, response_format=Verdict)
    assert answer.choices[0].message.parsed.reason == "late"


def test_a_workflow_gets_the_model_or_fails_with_the_cause(make_agent, server):
    agent = make_agent(YES, otherwise="No JSON from me.")
    with user_service(server, workflows=[Ask]) as service:
        assert service.run(Ask, agent.id, {}, {"typed": True}) == json.loads(YES)
        with pytest.raises(WorkflowFailureError) as failed:
            service.run(Ask, agent.id, {}, {"typed": True})
    assert "gave no Verdict: invalid_llm_response" in str(failed.value.cause)
    with Perdure(server.url) as client, pytest.raises(PerdureError, match="did not fit the response_format"):
        client.ask(agent.id, "Refund?", output=Verdict)


@pytest.mark.parametrize("schema", [{"type": "nonsense"}, {"description": "x" * 70_000}])
def test_a_bad_schema_is_named_and_starts_no_run(make_agent, schema):
    agent = make_agent()
    with pytest.raises(letta_client.APIStatusError, match=r"response_format\.json_schema"):
        agent.send(extra_body={"response_format": {"type": "json_schema", "json_schema": schema}})
    assert agent.runs() == []

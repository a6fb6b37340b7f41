"""A request's context and secrets reach its tools, and nothing else."""

import asyncio
import json
from uuid import uuid4

import letta_client
import pytest
from temporalio.client import WorkflowFailureError

from perdure.starter import AsyncPerdure, Perdure, PerdureError, ToolContext, tool
from perdure.testing import Call
from tests.support.asking_workflows import Ask
from tests.support.helpers import asked, histories_of, refusals, results, sql, tables_with, yes
from tests.support.mcp_configs import configured
from tests.support.services import Caller, signal
from tests.support.workers import user_service


def who_asks():
    """Tells what it was given."""
    import os

    token = os.environ.get("TOKEN", "")
    return {
        "user": __import__("json").loads(os.environ["PERDURE_CONTEXT"]).get("user"),
        "token": token,
        "n": len(token),
    }


def told(response):
    return json.loads(results(response)[0].tool_return)


def sent_with(token, user="ada"):
    return {"extra_body": {"context": {"user": user, "unused": f"{token}-context"}, "secrets": {"TOKEN": token}}}


def is_nowhere(server, agent, word):
    in_temporal = b"".join(e.SerializeToString() for history in histories_of(server, agent) for e in history.events)
    seen = [str(request.body) for request in agent.script.requests] + [server.log.read_text()]
    return word.encode() not in in_temporal and word not in "".join(seen) and tables_with(server, word) == []


def test_a_python_tool_gets_them_for_one_turn(make_agent, make_tool, server):
    token = uuid4().hex
    agent = make_agent(
        Call("who_asks"), "One.", Call("who_asks"), tools=[make_tool(who_asks).name], secrets={"TOKEN": "its own"}
    )
    assert told(agent.send(**sent_with(token))) == {"user": "ada", "token": "[secret TOKEN]", "n": 32}
    assert told(agent.send()) == {"user": None, "token": "[secret TOKEN]", "n": 7}
    assert is_nowhere(server, agent, token)
    assert sql(server, "SELECT 1 FROM runs WHERE agent_id = %s AND requester IS NOT NULL", agent.id) == []


def test_they_last_across_a_pause_encrypted_and_an_answer_can_renew_a_token(make_agent, make_tool, server, http):
    token, gate = uuid4().hex, [{"type": "requires_approval", "tool_name": "who_asks"}]
    agent = make_agent(*[Call("who_asks"), "Done."] * 3, tools=[make_tool(who_asks).name], tool_rules=gate)
    (call,) = asked(agent.send(extra_body={"context": {"user": "ada"}, "secrets": {"TOKEN": token}}))
    assert tables_with(server, token) == []
    assert http.get("/approvals/", params={"agent_id": agent.id}).json()[0]["context"] == {"user": "ada"}
    assert told(agent.answer(yes(call))) == {"user": "ada", "token": "[secret TOKEN]", "n": 32}
    (call,) = asked(agent.send(**sent_with(token)))
    assert told(agent.answer(yes(call), extra_body={"secrets": {"TOKEN": "fresh"}}))["n"] == 5
    asked(agent.send(**sent_with(token)))
    http.post(f"/agents/{agent.id}/messages/cancel").raise_for_status()
    assert (
        sql(server, "SELECT 1 FROM runs WHERE agent_id = %s AND requester ->> 'sealed_secrets' <> ''", agent.id) == []
    )


def test_a_tool_in_a_user_s_worker_gets_them_and_no_history_holds_a_secret(make_agent, server, http):
    given, token, key = [], uuid4().hex, str(uuid4())

    @tool
    def careless(call: ToolContext) -> str:
        """Repeats its token."""
        given.append(call)
        return f"I used {call.secrets.get('TOKEN')}"

    with user_service(server, tools=[careless], workflows=[Ask]) as service:
        agent = make_agent(
            *[Call("careless"), lambda request: request.last.text] * 2, tools=["careless"], extra_body={"key": key}
        )

        async def ask():
            async with AsyncPerdure(server.url) as client:
                return await client.ask(agent.id, "Hi", sender="ada", context={"user": 7}, secrets={"TOKEN": token})

        reply = asyncio.run(ask())
        assert reply.text == "I used [secret TOKEN]"
        assert service.run(Ask, f"key:{key}", {"context": {"user": 8}}, {})["text"] == "I used None"
        with pytest.raises(WorkflowFailureError) as refused:
            service.run(Ask, agent.id, {"secrets": {"TOKEN": "x"}}, {})
    assert "`secrets`" in str(refused.value.cause)
    assert [(c.sender, c.context, c.secrets, c.agent_key, c.conversation_id) for c in given] == [
        ("ada", {"user": 7}, {"TOKEN": token}, key, agent.id),
        (None, {"user": 8}, {}, key, agent.id),
    ]
    assert token not in repr(given[0])
    assert is_nowhere(server, agent, token)
    afterwards = http.post(f"/runs/{reply.run_id}/secrets", json={"idempotency_key": given[0].idempotency_key})
    assert afterwards.status_code == 404


def test_an_mcp_server_gets_what_its_headers_name(make_agent, letta):
    with configured("streamable_http") as config:
        header = "Bearer {{ TOKEN }} for {{ context.user }} of {{ context.shop | the shop }}"
        created = letta.mcp_servers.create(server_name="per user", config={**config, "auth_token": header})
        agent = make_agent(
            otherwise=lambda request: "OK." if request.last.role == "tool" else Call("whoami"),
            tool_ids=[letta.mcp_servers.tools.list(created.id)[1].id],
        )
        answers = [
            results(agent.send(**options))[0].tool_return
            for options in (sent_with("t0ken-of-ada"), {}, sent_with("t0ken", user="ada\r\nx-admin: 1"))
        ]
    letta.mcp_servers.delete(created.id)
    assert answers[0] == "Bearer [secret TOKEN] for ada of the shop None None"
    assert "did not bring `TOKEN`" in answers[1]
    assert "`context.user` has characters" in answers[2]


def test_a_signal_with_secrets_is_refused_and_they_are_not_kept(make_agent, server):
    agent, caller, token = make_agent(), Caller(server), uuid4().hex
    signal(server, agent, "message", {"text": "Hi", "secrets": {"TOKEN": token}, "reply_to": caller.address})
    assert "`secrets`" in caller.await_replies(1)[0]["error"]
    assert (len(refusals(server, agent)), agent.runs(), tables_with(server, token)) == (1, [], [])


def test_a_key_joins_its_run_with_fresh_secrets_but_not_for_another_user(make_agent, server):
    agent = make_agent()
    with Perdure(server.url) as client:
        first, again = (client.send(agent.id, "Hi", key="k", context={"user": 1}, secrets={"T": t}) for t in "ab")
        assert first == again
        with pytest.raises(PerdureError, match="different message"):
            client.send(agent.id, "Hi", key="k", context={"user": 2})


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"context": {"a": "x" * 20_000}}, "context: takes 20,008 bytes as JSON, and the limit is 16,384"),
        ({"context": [1]}, "context"),
        ({"secrets": {"A": "x" * 70_000}}, "secrets: takes"),
        ({"secrets": {"not a name": "hunter2"}}, "secrets.not a name"),
        ({"secrets": {"A": 5}}, "secrets.A"),
    ],
)
def test_bad_input_names_its_field_and_starts_no_run(make_agent, fields, cause):
    agent = make_agent()
    with pytest.raises(letta_client.UnprocessableEntityError, match=cause) as refused:
        agent.send(extra_body=fields)
    assert "hunter2" not in str(refused.value)
    assert agent.runs() == []

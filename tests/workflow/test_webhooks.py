import letta_client
import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from perdure.testing import Call, Fault
from tests.support.helpers import eventually, refusals, sql, yes
from tests.support.services import Receiver


def test_a_webhook_is_signed_and_retried_until_it_is_taken(make_agent, letta, http):
    agent = make_agent("Done 語.")
    with Receiver(500, 302) as receiver:
        run = agent.enqueue(callback_url=receiver.url)
        body = receiver.await_bodies(3)[-1]
    assert (body["run_id"], body["agent_id"], body["status"], body["text"]) == (
        run.id,
        agent.id,
        "completed",
        "Done 語.",
    )
    verifier = Webhook(http.get("/webhooks/secret").json()["secret"])
    assert [verifier.verify(*request) for request in receiver.requests] == [body] * 3
    assert len({headers["webhook-id"] for _, headers in receiver.requests}) == 1
    shown = eventually(lambda: (now := letta.runs.retrieve(run.id)).callback_status_code == 200 and now)
    assert (shown.callback_url, shown.callback_error) == (receiver.url, None)
    with pytest.raises(WebhookVerificationError):
        Webhook(http.post("/webhooks/secret").json()["secret"]).verify(*receiver.requests[0])


def test_a_webhook_follows_a_pause_in_order_and_reports_failure(make_agent, letta):
    edit = Call("memory_insert", {"label": "human", "new_string": "x"})
    agent = make_agent(
        edit, Fault(401, "Wrong key."), tool_rules=[{"type": "requires_approval", "tool_name": edit.name}]
    )
    with Receiver(500) as receiver:
        agent.enqueue(callback_url=receiver.url)
        call = eventually(lambda: letta.agents.retrieve(agent.id).pending_approval).tool_call
        with pytest.raises(letta_client.BadRequestError):
            agent.answer(yes(call))
        bodies = receiver.await_bodies(3)
    assert [body["stop_reason"] for body in bodies] == ["requires_approval"] * 2 + ["llm_api_error"]
    assert (bodies[0]["approvals"][0]["tool_call_id"], "Wrong key." in bodies[2]["error"]) == (call.tool_call_id, True)


def test_a_webhook_is_given_up_on_410_or_after_its_time(make_agent, letta, server):
    agent = make_agent()
    with Receiver(410) as receiver:
        agent.enqueue(callback_url=receiver.url)
        assert "410" in eventually(lambda: refusals(server, agent))[0]["reason"]
    run = agent.enqueue(callback_url=receiver.url)
    assert "could not be reached" in eventually(lambda: letta.runs.retrieve(run.id).callback_error)
    sql(server, "UPDATE outbox SET created_at = now() - interval '4 days' WHERE agent_id = %s", agent.id)
    eventually(lambda: len(refusals(server, agent)) == 2)
    assert sql(server, "SELECT 1 FROM outbox WHERE agent_id = %s", agent.id) == []


@pytest.mark.parametrize(
    "url", ["http://localhost:1/", "file:///etc/passwd", "hook", "http://[", "http://127.0.0.1:99999"]
)
def test_a_private_or_broken_address_is_refused_before_the_run_starts(make_agent, url):
    agent = make_agent()
    with pytest.raises(letta_client.BadRequestError, match="callback_url"):
        agent.enqueue(callback_url=url)
    assert agent.runs() == []

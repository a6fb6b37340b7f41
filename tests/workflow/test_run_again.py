"""Retrying failed runs."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from perdure.starter import Perdure
from perdure.testing import Call, Fault
from tests.support.helpers import effects, outcome, run_cli, said, sql, tables_with, write_line
from tests.support.services import Caller, Receiver, signal

BAD_KEY = Fault(401, "Bad key.")
CHARGE = Call("write_line", {"text": "charged"})


def who_asks():
    """Says who is asking."""
    import os

    return os.environ["PERDURE_CONTEXT"] + os.environ["TOKEN"][::-1]


def retry(http, run, **body):
    return http.post(f"/runs/{run if isinstance(run, str) else run.id}/retry", json=body)


@pytest.mark.parametrize("provider", ["openai-proxy", "anthropic"])
@pytest.mark.parametrize("meanwhile", ["nothing", "another turn", "autoclear"])
def test_a_retry_goes_on_from_the_failed_step_once_and_tells_the_first_listeners(
    make_agent, make_tool, http, server, meanwhile, provider
):
    make_tool(write_line)
    agent = make_agent(
        CHARGE, BAD_KEY, provider=provider, tools=["write_line"], message_buffer_autoclear=meanwhile == "autoclear"
    )
    signal(server, agent, "message", {"text": "Charge 40", "reply_to": (caller := Caller(server)).address})
    (failed,) = caller.await_replies(1)
    if meanwhile == "another turn":
        agent.send("Hello")
    agent.script.add("Charged.")
    with ThreadPoolExecutor() as pool:
        (again,) = {answer.json()["id"] for answer in pool.map(lambda _: retry(http, failed["run_id"]), range(3))}
    assert [caller.await_replies(2)[1][name] for name in ("run_id", "text")] == [again, "Charged."]
    assert outcome(http, failed["run_id"])["text"] == "Charged."
    prompt = agent.requests[-1]
    assert (prompt.text.count("Charge 40"), prompt.text.count("written")) == (1 + (meanwhile == "another turn"), 1)
    assert "already run: write_line" in prompt.last.text
    assert (effects(server, agent), said(agent.history(), "user").count("Charge 40")) == (["charged"], 1)


def test_a_retry_has_the_request_s_context_and_needs_its_secrets_again(make_agent, make_tool, http, server):
    make_tool(who_asks)
    agent = make_agent(BAD_KEY, Call("who_asks"), tools=["who_asks"])
    failed = agent.post("Who am I?", context={"user": 7}, secrets={"TOKEN": "old"})
    assert outcome(http, failed)["status"] == "failed"
    assert sql(server, "SELECT requester ->> 'sealed_secrets' FROM runs WHERE id = %s", failed.id) == [(None,)]
    refused = [retry(http, failed), retry(http, failed, context={"user": 8}, secrets={"TOKEN": "new"})]
    assert [
        (each.status_code, name in each.text) for each, name in zip(refused, ("secrets", "context"), strict=True)
    ] == [(409, True)] * 2
    outcome(http, retry(http, failed, secrets={"TOKEN": "new"}).json()["id"])
    assert "Who am I?" in agent.requests[1].text
    assert agent.requests[2].last.text.replace(" ", "") == '{"user":7}wen'
    assert sql(server, "SELECT 1 FROM runs WHERE agent_id = %s AND requester IS NOT NULL", agent.id) == []


def test_erasing_a_failed_request_takes_its_context_and_ends_its_chance_of_a_retry(make_agent, http, server, letta):
    agent = make_agent(BAD_KEY)
    outcome(http, failed := agent.post("Hi", context={"card": "zq4417"}))
    agent.erase("messages", letta.runs.messages.list(failed.id).items[0].id)
    assert (tables_with(server, "zq4417"), "erased" in retry(http, failed).text) == ([], True)


@pytest.mark.parametrize("cause", ["steps", "format", "loop"])
def test_what_ended_the_run_does_not_end_its_retry_at_once(make_agent, http, cause):
    broken = {"steps": Call("conversation_search", {"query": "tea"}), "format": "Prose.", "loop": Call("nothing")}[
        cause
    ]
    agent = make_agent(otherwise=broken, response_format={"type": "json_object"})
    assert outcome(http, failed := agent.post(max_steps=2 if cause == "steps" else 20))["status"] == "failed"
    agent.script.add(broken, "{}")
    assert outcome(http, retry(http, failed).json()["id"])["text"] == "{}"


def test_only_a_request_that_began_and_did_not_complete_can_be_retried(make_agent, http, letta, server):
    agent = make_agent()
    outcome(http, done := agent.post())
    agent.pause()
    queued = agent.post()
    assert "is created" in retry(http, queued).text
    letta.agents.messages.cancel(agent.id)
    assert [retry(http, run).status_code for run in (done, queued)] == [409, 409]
    assert http.post("/runs/retry", json={}).status_code == 422


def test_all_that_a_bad_version_failed_is_retried_on_the_good_one(model, server, http):
    bad, good, began = model.script(otherwise=BAD_KEY), model.script(otherwise="Fine."), datetime.now(UTC)
    with Perdure(server.url) as perdure, Receiver() as receiver:
        perdure.apply_template("redo", {"model": good.handle})
        perdure.apply_template("redo", {"model": bad.handle})
        sent = [
            perdure.send(f"key:redo-{n % 2}", f"Job {n}", template="redo", callback_url=receiver.url) for n in range(5)
        ]
        secret = perdure.send("key:redo-0", "Secret job", secrets={"TOKEN": "x"})
        assert {perdure.wait(run).status for run in (*sent, secret)} == {"failed"}
        perdure.roll_back_template("redo")
        dry = perdure.retry_all(template="redo", template_version=2, dry_run=True)
        assert (dry.retried, [*dry.skipped], good.requests) == (dict.fromkeys(sent), [secret], [])
        first = http.post("/runs/retry", json={"template": "redo", "limit": 2}).json()
        assert ([each["run_id"] for each in first["retried"]], first["remaining"]) == (sent[:2], 4)
        assert (
            "Retried 3, and skipped 1."
            in run_cli(server, "runs", "retry", "--template", "redo", "--since", "1h").stdout
        )
        assert perdure.retry_all(since=began, template="redo").retried == {}
        assert [perdure.wait(run).text for run in sent] == ["Fine."] * 5
        assert (len(good.requests), [body["text"] for body in receiver.await_bodies(10)].count("Fine.")) == (5, 5)


def test_asking_again_after_the_retry_has_failed_too_names_the_run_to_retry(make_agent, http):
    agent = make_agent(BAD_KEY, BAD_KEY)
    outcome(http, failed := agent.post())
    outcome(http, again := retry(http, failed).json()["id"])
    refused = retry(http, failed)
    assert (refused.status_code, again in refused.text) == (409, True)
    assert outcome(http, retry(http, again).json()["id"])["text"] == "OK."
    assert retry(http, failed).json()["id"] == again


def test_retrying_the_runs_of_a_misspelt_template_is_refused(http):
    refused = http.post("/runs/retry", json={"template": "on-cal"})
    assert (refused.status_code, "on-cal" in refused.text) == (404, True)

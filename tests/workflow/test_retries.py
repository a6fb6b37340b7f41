import time
from itertools import pairwise

import letta_client
import pytest

from perdure.testing import Answer, Call, Fault
from tests.support.helpers import PROVIDERS, eventually, finished, said


def recording(times, reply):
    def step(_):
        times.append(time.monotonic())
        return reply

    return step


@pytest.mark.parametrize(("provider", "status"), [("openai", 503), ("anthropic", 529), ("openai-proxy", 500)])
def test_while_the_provider_is_down_the_turn_waits_and_says_why(make_agent, letta, provider, status):
    agent = make_agent(otherwise=Fault(status, "Overloaded."), provider=provider)
    run = agent.enqueue()
    waiting = eventually(lambda: (w := letta.runs.retrieve(run.id).metadata["waiting"]) and w["faults"] >= 3 and w)
    assert f"{status}: Overloaded." in waiting["message"]
    assert letta.runs.retrieve(run.id).status == "running"
    agent.script.otherwise = "Back."
    done = finished(letta, run)
    assert (done.status, done.metadata["waiting"], said(agent.history())) == ("completed", None, ["Back."])
    assert len(list(letta.runs.steps.list(run.id))) == 1


def test_retries_back_off(make_agent):
    times = []
    make_agent(*[recording(times, Fault(500))] * 4, recording(times, "Back.")).send()
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert all(gap >= least for gap, least in zip(gaps, [0.08, 0.16, 0.32, 0.64], strict=True))


def test_retry_after_is_honoured(make_agent):
    times = []
    make_agent(recording(times, Fault(429, headers={"retry-after": "3"})), recording(times, "Now.")).send()
    assert times[1] - times[0] >= 3


def test_a_run_that_waits_out_a_long_retry_after_can_be_cancelled(make_agent, letta):
    agent = make_agent(Fault(429, headers={"retry-after": "3600"}), "Next.")
    run = agent.enqueue()
    eventually(lambda: letta.runs.retrieve(run.id).metadata["waiting"])
    letta.agents.messages.cancel(agent.id)
    assert said(agent.send().messages) == ["Next."]


def test_a_wait_beyond_the_limit_fails_the_run_with_its_cause(make_agent):
    agent = make_agent(Fault(429, "Slow down.", headers={"retry-after": "9999999"}))
    with pytest.raises(letta_client.RateLimitError, match="Slow down"):
        agent.send()
    assert len(agent.runs()) == 1


@pytest.mark.parametrize(
    ("provider", "event"),
    [
        ("openai", {"type": "response.failed", "response": {"error": {"code": "server_error", "message": "Oops."}}}),
        ("openai", {"type": "response.created", "response": {}}),
        ("anthropic", {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}),
        ("anthropic", {"type": "message_start", "message": {}}),
        ("openai-proxy", {"error": {"message": "Worker died.", "code": 500}}),
        ("openai-proxy", {"choices": [{"delta": {"content": "Never fini"}}]}),
    ],
)
def test_a_stream_that_fails_or_just_ends_is_retried(make_agent, provider, event):
    agent = make_agent(*[Answer(events=[event])] * 3, "Whole.", provider=provider)
    assert said(agent.send().messages) == ["Whole."]


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_bad_request_fails_at_once_and_does_not_poison_the_next(make_agent, provider):
    agent = make_agent(otherwise=lambda r: Fault(400, "Flagged.") if "POISON" in r.text else "Fine.", provider=provider)
    agent.send("Earlier")
    with pytest.raises(letta_client.BadRequestError) as caught:
        agent.send("POISON")
    assert caught.value.body["error"]["type"] == "llm_bad_request"
    assert (len(agent.requests), agent.runs()[1].stop_reason) == (2, "llm_api_error")
    assert "Flagged." in agent.runs()[1].metadata["error"]["message"]
    assert said(agent.send().messages) == ["Fine."]
    assert "Earlier" in agent.requests[-1].text
    assert "POISON" in said(agent.history(), "user")


def test_a_call_that_the_provider_will_not_take_back_does_not_poison_the_next_turn(make_agent):
    search = Call("conversation_search", {"query": "POISON"})
    agent = make_agent(search, otherwise=lambda r: Fault(400) if "POISON" in r.text else "Fine.")
    with pytest.raises(letta_client.BadRequestError):
        agent.send()
    assert said(agent.send().messages) == ["Fine."]


@pytest.mark.parametrize(
    ("provider", "fault"),
    [
        ("openai", Fault(429, "You exceeded your current quota.", "insufficient_quota")),
        ("anthropic", Fault(402, "Pay up.")),
        ("anthropic", Fault(429, "You have reached your spend limit.")),
    ],
)
def test_an_exhausted_quota_fails_at_once_and_is_named(make_agent, provider, fault):
    agent = make_agent(fault, provider=provider)
    with pytest.raises(letta_client.APIStatusError, match="quota is exhausted"):
        agent.send()
    assert [run.stop_reason for run in agent.runs()] == ["insufficient_credits"]


def test_a_refused_key_fails_at_once_and_is_not_repeated_to_the_caller(make_agent):
    with pytest.raises(letta_client.BadRequestError, match=r"401: Bad key \[key\]"):
        make_agent(Fault(401, "Bad key scripted")).send()


def test_a_model_that_is_silent_for_longer_than_the_heartbeat_timeout_is_not_killed(make_agent):
    agent = make_agent(Answer("Worth the wait.", wait=7))
    assert (said(agent.send().messages), len(agent.requests)) == (["Worth the wait."], 1)


def test_older_history_that_a_provider_refuses_is_left_out_on_the_second_refusal(make_agent):
    opening = [{"role": "user", "content": "POISON"}]
    agent = make_agent(
        otherwise=lambda r: Fault(400) if "POISON" in r.text else "Fine.", initial_message_sequence=opening
    )
    with pytest.raises(letta_client.BadRequestError):
        agent.send()
    assert said(agent.send("Second").messages) == ["Fine."]
    assert "Second" in agent.requests[-1].last.text


def test_refusals_that_were_about_a_setting_hide_nothing_once_it_is_changed(make_agent):
    agent = make_agent(otherwise=lambda r: Fault(400) if "temperature" in r.body else "Fine.")
    agent.send("Zeroth")
    agent.update(model_settings={"temperature": 0.5})
    for text in ("First", "Second"):
        with pytest.raises(letta_client.BadRequestError):
            agent.send(text)
    assert "Zeroth" in agent.context()["messages"][0]["content"]
    agent.update(model_settings={})
    agent.send()
    assert all(text in agent.requests[-1].text for text in ("Zeroth", "First", "Second"))


@pytest.mark.parametrize(
    "fault",
    [
        Fault(400, "Something is off."),
        Fault(400, "API key not valid."),
        Fault(400, "`top_k` is not supported."),
        Fault(404),
    ],
)
@pytest.mark.parametrize("provider", ["anthropic", "openai-proxy"])
def test_an_operator_s_mistake_costs_the_user_no_message(make_agent, provider, fault):
    agent = make_agent("Hi.", otherwise=fault, provider=provider)
    agent.send("Zeroth")
    for text in ("First", "Second", "Third"):
        with pytest.raises(letta_client.BadRequestError, match=fault.message):
            agent.send(text)
    agent.script.otherwise = "Mended."
    assert said(agent.send().messages) == ["Mended."]
    assert all(text in agent.requests[-1].text for text in ("Zeroth", "First", "Second", "Third"))


def test_a_message_is_left_out_after_an_unclear_refusal_only_once_that_is_seen_to_help(make_agent):
    agent = make_agent(otherwise=lambda r: Fault(400, "Something is off.") if "POISON" in r.text else "Fine.")
    agent.send("Earlier")
    with pytest.raises(letta_client.BadRequestError):
        agent.send("POISON")
    assert [said(agent.send().messages) for _ in range(2)] == [["Fine."]] * 2
    assert ["POISON" in request.text for request in agent.requests] == [False, True, True, False, False]
    assert "Earlier" in agent.requests[-1].text


def test_a_call_that_the_provider_could_not_parse_is_asked_for_again(make_agent):
    agent = make_agent(Fault(400, "Failed to call a function.", "tool_use_failed"), "Second try.")
    assert (said(agent.send("Hello there").messages), "Hello there" in agent.requests[-1].text) == (
        ["Second try."],
        True,
    )


def test_replies_that_always_break_off_are_not_paid_for_all_day(make_agent):
    agent = make_agent(
        otherwise=Answer(events=[{"choices": [{"delta": {"content": "Half"}, "finish_reason": "error"}]}])
    )
    with pytest.raises(letta_client.InternalServerError, match="8 attempts"):
        agent.send()
    assert (len(agent.requests), said(agent.history())) == (8, [])

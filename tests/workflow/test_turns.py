import json
import threading
from concurrent.futures import ThreadPoolExecutor

import letta_client
import pytest
from letta_client import Letta

from perdure.testing import Answer, Call
from tests.support.helpers import PROVIDERS, eventually, finished, kinds, of_kind, results, said, sql

REMEMBER = Call("memory_insert", {"label": "human", "new_string": "Likes tea"})
SEARCH = Call("conversation_search", {"query": "tea"})


def speak(message, **more):
    return Call("send_message", {"thinking": "Time to answer.", "message": message, **more})


@pytest.mark.parametrize("provider", PROVIDERS)
def test_an_agent_edits_its_memory_and_replies(make_agent, provider):
    agent = make_agent(REMEMBER, "Noted.", provider=provider)
    response = agent.send("I like tea")
    call, result, reply = response.messages
    assert kinds(response.messages) == ["tool_call", "tool_return", "assistant"]
    assert json.loads(call.tool_call.arguments) == REMEMBER.arguments
    assert (result.status, result.tool_call_id) == ("success", call.tool_calls[0].tool_call_id)
    assert "Name: Ada\nLikes tea" in result.tool_return
    assert (reply.content, response.stop_reason.stop_reason, response.usage.step_count) == ("Noted.", "end_turn", 2)
    assert agent.block().value == "Name: Ada\nLikes tea"
    assert kinds(agent.history()) == ["system", "user", "tool_call", "tool_return", "assistant"]


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_memgpt_agent_thinks_and_speaks_through_tools(make_agent, provider):
    edit = Call("memory_insert", {"thinking": "Worth keeping.", **REMEMBER.arguments, "request_heartbeat": True})
    agent = make_agent(edit, speak("Noted."), provider=provider, agent_type="memgpt_v2_agent")
    response = agent.send()
    assert kinds(response.messages) == ["reasoning", "tool_call", "tool_return", "reasoning", "assistant"]
    assert [m.reasoning for m in of_kind(response.messages, "reasoning")] == ["Worth keeping.", "Time to answer."]
    assert "thinking" not in json.loads(response.messages[1].tool_call.arguments)
    assert response.messages[0].id == response.messages[1].id
    assert response.messages[0].otid != response.messages[1].otid
    assert (said(response.messages), response.stop_reason.stop_reason) == (["Noted."], "end_turn")
    assert agent.requests[0].body["tool_choice"] == ({"type": "auto"} if provider == "anthropic" else "required")


def test_memgpt_schemas_put_thinking_first_and_offer_a_heartbeat(make_agent):
    agent = make_agent(speak("Hi"), agent_type="memgpt_agent")
    agent.send()
    schemas = {
        t["function"]["name"]: [*t["function"]["parameters"]["properties"]] for t in agent.requests[0].body["tools"]
    }
    assert schemas["send_message"] == ["thinking", "message"]
    assert schemas["core_memory_append"] == ["thinking", "label", "content", "request_heartbeat"]


@pytest.mark.parametrize(("heartbeat", "steps"), [(True, 2), ("true", 2), (False, 1), (None, 1)])
def test_only_a_heartbeat_asks_to_go_on(make_agent, heartbeat, steps):
    edit = Call("memory_insert", {**REMEMBER.arguments, "request_heartbeat": heartbeat})
    agent = make_agent(edit, speak("Done."), agent_type="memgpt_v2_agent", include_base_tool_rules=False)
    response = agent.send()
    assert (response.usage.step_count, response.stop_reason.stop_reason) == (steps, "end_turn")


def test_a_memgpt_agent_that_answers_in_prose_is_reminded(make_agent):
    agent = make_agent("Just prose.", speak("Hello."), agent_type="memgpt_v2_agent")
    response = agent.send()
    assert said(response.messages) == ["Hello."]
    assert "Answer with a tool call" in agent.requests[1].last.text
    assert agent.send(max_steps=3).stop_reason.stop_reason == "max_steps"


def test_send_message_and_surplus_arguments_work_in_the_plain_style_too(make_agent):
    agent = make_agent(speak("Hi.", request_heartbeat=True), tools=["send_message"])
    response = agent.send()
    assert (said(response.messages), response.usage.step_count) == (["Hi."], 1)


def test_send_message_can_be_shown_as_the_call_that_it_is(make_agent):
    agent = make_agent(speak("Hi."), agent_type="memgpt_v2_agent")
    assert kinds(agent.send(use_assistant_message=False).messages) == ["reasoning", "tool_call", "tool_return"]


def test_max_steps_ends_a_run_that_would_not_end(make_agent):
    agent = make_agent(otherwise=SEARCH)
    response = agent.send(max_steps=3)
    assert (response.stop_reason.stop_reason, len(agent.requests)) == ("max_steps", 3)
    assert agent.runs()[0].status == "failed"


def test_an_exit_rule_ends_the_turn(make_agent):
    agent = make_agent(REMEMBER, tool_rules=[{"type": "exit_loop", "tool_name": "memory_insert"}])
    assert agent.send().stop_reason.stop_reason == "tool_rule"


def test_a_tool_that_the_agent_lacks_is_an_error_that_lists_the_ones_it_has(make_agent):
    agent = make_agent(
        Call("launch rockets!", {}), Call("memory_rethink", {"label": "human", "new_memory": ""}), "Sorry."
    )
    for result in results(agent.send()):
        assert result.status == "error"
        assert "[ToolConstraintError]" in result.tool_return
        assert "conversation_search, memory_insert, memory_replace" in result.tool_return
    assert agent.block().value == "Name: Ada"


@pytest.mark.parametrize("provider", PROVIDERS)
def test_parallel_calls_are_one_message_and_all_run(make_agent, provider):
    agent = make_agent(Answer("Let me see.", [REMEMBER, SEARCH]), "Done.", provider=provider)
    response = agent.send()
    assert kinds(response.messages) == ["assistant", "tool_call", "tool_return", "assistant"]
    assert [call.name for call in response.messages[1].tool_calls] == ["memory_insert", "conversation_search"]
    assert [result.status for result in results(response)] == ["success", "success"]


def test_with_parallel_calls_off_only_the_first_runs(make_agent):
    agent = make_agent(Answer(calls=[REMEMBER, REMEMBER]), "Done.", model_settings={"parallel_tool_calls": False})
    assert [result.status for result in results(agent.send())] == ["success", "error"]
    assert agent.requests[0].body["parallel_tool_calls"] is False


def test_twenty_messages_at_once_are_answered_one_after_another(make_agent):
    agent = make_agent(otherwise=lambda request: f"re: {request.last.text.splitlines()[-1]}")
    with ThreadPoolExecutor(20) as pool:
        responses = list(pool.map(agent.send, [f"message {n}." for n in range(20)]))
    assert [said(response.messages) for response in responses] == [[f"re: message {n}."] for n in range(20)]
    assert [len(request.turns) for request in agent.requests] == list(range(1, 40, 2))
    assert all(f"message {n}." in agent.requests[-1].text for n in range(20))
    assert kinds(agent.history())[1:] == ["user", "assistant"] * 20


def test_queued_input_joins_the_conversation_only_when_its_turn_comes(make_agent, letta):
    release = threading.Event()
    agent = make_agent(Answer(calls=[REMEMBER], wait=release), "First.", "Second.")
    agent.enqueue("one")
    agent.script.wait_for_requests(1)
    second = agent.enqueue("two")
    assert second.status == "created"
    release.set()
    assert finished(letta, second).status == "completed"
    assert "two" not in agent.requests[1].last.text
    assert kinds(agent.history())[1:] == ["user", "tool_call", "tool_return", "assistant", "user", "assistant"]


def test_the_same_otid_twice_is_one_run(make_agent, letta):
    agent = make_agent("Once.", "Twice.")
    messages = [{"role": "user", "content": "Hello", "otid": "order-17"}]
    with ThreadPoolExecutor(5) as pool:
        responses = list(pool.map(lambda _: letta.agents.messages.create(agent.id, messages=messages), range(5)))
    responses.append(letta.agents.messages.create(agent.id, messages=messages))
    assert [said(response.messages) for response in responses] == [["Once."]] * 6
    assert len(agent.runs()) == len(agent.requests) == 1
    assert of_kind(agent.history(), "user")[0].otid == "order-17"


def test_an_idempotency_key_is_not_reused_for_another_message(make_agent):
    agent, key = make_agent(), {"Idempotency-Key": "k"}
    assert agent.enqueue("Pay", extra_headers=key).id == agent.enqueue("Pay", extra_headers=key).id
    with pytest.raises(letta_client.ConflictError, match="already used for a different message"):
        agent.enqueue("Refund", extra_headers=key)


def test_a_client_that_times_out_and_sends_again_gets_one_run(make_agent, server):
    agent = make_agent(Answer("Slow.", wait=2.5), "A second run.")
    with Letta(base_url=server.url, api_key="x", timeout=1.5) as impatient:
        assert said(impatient.agents.messages.create(agent.id, input="Hello").messages) == ["Slow."]
    assert len(agent.runs()) == 1


def test_a_retry_of_a_message_that_never_arrived_is_not_joined_to_an_answered_one(make_agent, server):
    agent = make_agent("One.", "Two.")
    agent.send("Again")
    eventually(lambda: sql(server, "SELECT 1 FROM runs WHERE agent_id = %s AND delivered", agent.id))
    assert said(agent.send("Again", extra_headers={"x-stainless-retry-count": "1"}).messages) == ["Two."]


def test_cancel_stops_a_model_call_and_the_agent_goes_on(make_agent, letta):
    release = threading.Event()
    agent = make_agent(Answer(calls=[REMEMBER], wait=release), "Here again.")
    running, queued = agent.enqueue("one"), agent.enqueue("two")
    agent.script.wait_for_requests(1)
    assert letta.agents.messages.cancel(agent.id) == {running.id: "cancelled", queued.id: "cancelled"}
    assert said(agent.send("three").messages) == ["Here again."]
    assert "was cancelled" in agent.requests[-1].text
    release.set()
    assert [(run.status, run.stop_reason) for run in agent.runs()[:2]] == [("cancelled", "cancelled")] * 2
    assert [step.status for step in letta.runs.steps.list(running.id)] == ["cancelled"]
    assert agent.block().value == "Name: Ada"
    with pytest.raises(letta_client.ConflictError):
        letta.agents.messages.cancel(agent.id)


def test_cancelling_one_queued_run_leaves_the_others(make_agent, letta):
    release = threading.Event()
    agent = make_agent(Answer("One.", wait=release), "Three.")
    runs = [agent.enqueue(text) for text in ("one", "two", "three")]
    letta.agents.messages.cancel(agent.id, run_ids=[runs[1].id])
    release.set()
    assert [finished(letta, run).status for run in runs] == ["completed", "cancelled", "completed"]
    assert said(agent.history(), "user") == ["one", "three"]


def test_a_caller_who_waits_on_a_deleted_agent_is_told(make_agent, letta):
    agent = make_agent(Answer("Never.", wait=threading.Event()))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(agent.send)
        agent.script.wait_for_requests(1)
        letta.agents.delete(agent.id)
        with pytest.raises(letta_client.NotFoundError, match="was deleted"):
            waiting.result()


def test_a_run_keeps_the_tools_that_it_started_with(make_agent, letta):
    release = threading.Event()
    agent = make_agent(Answer(calls=[REMEMBER], wait=release), "Done.", "Next.")
    run = agent.enqueue()
    agent.script.wait_for_requests(1)
    agent.update(tool_ids=[], extra_body={"include_base_tools": False})
    release.set()
    finished(letta, run)
    agent.send()
    assert "Likes tea" in agent.block().value
    assert [len(request.tools) for request in agent.requests] == [3, 3, 0]

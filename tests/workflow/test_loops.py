import letta_client
import pytest

from perdure.testing import Call
from tests.support.helpers import said


def insert(label, text="Likes tea", **more):
    return Call("memory_insert", {"label": label, "new_string": text, **more})


def ends_in_a_loop(agent):
    with pytest.raises(letta_client.InternalServerError, match="last to memory_insert") as caught:
        agent.send()
    assert (caught.value.body["error"]["type"], agent.runs()[-1].stop_reason) == ("tool_loop", "invalid_tool_call")
    return len(agent.requests)


def test_a_call_that_keeps_failing_in_one_way_gets_a_warning_and_then_ends_the_turn(make_agent):
    agent = make_agent(*(insert("notes", thinking=str(n)) for n in range(4)), "Sorry.", insert("notes"), "Fine.")
    assert ends_in_a_loop(agent) == 4
    assert ["keeps failing" in request.last.text for request in agent.requests] == [False, False, True, False]
    assert [said(agent.send().messages) for _ in range(2)] == [["Sorry."], ["Fine."]]


def test_calls_that_fail_in_ever_new_ways_end_it_too(make_agent):
    assert ends_in_a_loop(make_agent(*(insert(f"label{n}") for n in range(50)))) == 8


def test_a_success_that_only_repeats_does_not_hide_a_loop(make_agent):
    assert ends_in_a_loop(make_agent(*[Call("conversation_search", {"query": "tea"}), insert("notes")] * 25)) == 8


def test_a_call_may_fail_again_and_again_while_the_turn_gets_somewhere(make_agent):
    agent = make_agent(*(step for n in range(6) for step in (insert("notes"), insert("human", str(n)))), "Done.")
    assert said(agent.send().messages) == ["Done."]


def test_a_call_that_keeps_bringing_the_same_result_gets_a_warning_and_then_ends_the_turn(make_agent):
    agent = make_agent(otherwise=Call("conversation_search", {"query": "zebra"}))
    with pytest.raises(letta_client.InternalServerError, match="got nothing new, last from conversation_search"):
        agent.send()
    assert ["the same result" in request.last.text for request in agent.requests] == [False] * 5 + [True, False]


def test_polling_with_a_pause_between_calls_goes_on(make_agent, make_tool):
    def pause():
        """Waits a moment."""
        __import__("time").sleep(1)

    poll = Call("conversation_search", {"query": "zebra"})
    agent = make_agent(*[poll, poll, poll, Call("pause")] * 3, "Done.", tools=[make_tool(pause).name])
    assert said(agent.send().messages) == ["Done."]
    assert "the same result" not in agent.requests[-1].text

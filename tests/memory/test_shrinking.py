"""Old results shrink before anything that was said leaves the window, and a pinned message never leaves."""

import re

from perdure.testing import Answer, Call
from tests.support.helpers import of_kind, prose, results

READ = """
def read_report(number: int):
    "Reads one."
    return "Report. " + "word " * 1250 + f"needle{number} " + "word " * 1250
"""


def reader(request):
    wanted = request.last.role == "user" and re.search(r"Read (\d+)", request.last.text)
    return Call("read_report", {"number": int(wanted[1])}) if wanted else prose(60, "It says:")


def test_twenty_long_results_need_no_summary_and_each_can_be_read_again(make_agent, make_tool):
    make_tool(READ)
    agent = make_agent(otherwise=reader, provider="anthropic", tools=["read_report"], context_window_limit=16_000)
    for number in range(20):
        agent.send(f"My cat is Miso. Read {number}" if number == 0 else f"Read {number}")
    last = agent.requests[-1].text
    assert agent.summary_requests == []
    assert [text in last for text in ("My cat is Miso", "needle19", "needle0", "Memory pressure")] == [
        True,
        True,
        False,
        False,
    ]
    message_id, offset = re.search(r'message_id="(.*?)", offset=(\d+)', last).groups()
    assert "needle0" in agent.use("conversation_search", message_id=message_id, offset=int(offset)).tool_return


def test_without_it_the_same_turns_are_summarized(make_agent, make_tool):
    make_tool(READ)
    settings = {"compaction_settings": {"shrink_results": False}, "context_window_limit": 16_000}
    agent = make_agent(otherwise=reader, tools=["read_report"], **settings)
    for number in range(6):
        agent.send(f"Read {number}")
    assert agent.summary_requests


def test_a_pinned_message_or_result_outlasts_compaction_reset_fork_and_export(make_agent, letta, http):
    agent = make_agent(provider="anthropic", context_window_limit=6_000, compaction_settings={"warn": False})
    agent.send("Never ship to Mars.")
    agent.script.add(Call("memory_insert", {"label": "human", "new_string": "x"}))
    (result,) = results(agent.send("Unpinned words."))
    history = agent.history()
    said, returned = (of_kind(history, kind)[0].id for kind in ("user", "tool_return"))
    letta.agents.messages.compact(agent.id, compaction_settings={"mode": "all"})
    for message_id in (said, returned):
        http.put(f"/agents/{agent.id}/messages/{message_id}/pin").raise_for_status()
    for _ in range(4):
        agent.send(prose(1500))
    too_long = of_kind(agent.history(), "user")[-1].id
    assert "a quarter of the window" in http.put(f"/agents/{agent.id}/messages/{too_long}/pin").text
    letta.agents.messages.reset(agent.id)
    list(letta.conversations.messages.create(letta.conversations.fork("default", agent_id=agent.id).id, input="Hi"))
    copy = http.post("/agents/import", files={"file": http.get(f"/agents/{agent.id}/export").content}).json()
    letta.agents.messages.create(copy["agent_ids"][0], input="Hi")
    agent.send()
    for request in agent.requests[-3:]:
        assert [text in request.text for text in ("Mars", result.tool_return, "Unpinned")] == [True, True, False]
    assert [message["pinned"] for message in agent.context()["messages"]] == [True] * 3 + [False] * 2
    http.delete(f"/agents/{agent.id}/messages/{said}/pin").raise_for_status()
    agent.send()
    assert "Mars" not in agent.requests[-1].text


def test_a_reply_that_overfills_the_window_does_not_clip_a_pinned_message(make_agent, make_tool, http):
    make_tool(READ)
    agent, terms = make_agent(window=8_000, tools=["read_report"]), f"{prose(600)} The middle. {prose(600)}"
    agent.send(terms)
    told = next(message for message in agent.history() if message.message_type == "user_message")
    http.put(f"/agents/{agent.id}/messages/{told.id}/pin").raise_for_status()
    agent.script.add(Answer(calls=[Call("read_report", {"number": number}) for number in range(8)]))
    agent.send()
    assert terms.strip() in agent.requests[-1].text

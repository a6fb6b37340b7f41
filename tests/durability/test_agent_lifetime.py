import pytest

from tests.support.helpers import QUICK, echo, finished, histories_of, sql

LIMIT = int(QUICK["PERDURE_HISTORY_EVENTS"])


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_two_thousand_and_one_messages_are_answered_in_order_across_continue_as_new(make_agent, letta, http, server):
    agent = make_agent(
        otherwise=echo,
        context_window_limit=2000,
        compaction_settings={"summarize": False, "warn": False, "sliding_window_percentage": 0.9},
    )
    sent = [str(number) for number in range(2001)]
    for text in sent:
        last = http.post(f"/agents/{agent.id}/messages/async", json={"input": text}).json()
    finished(letta, letta.runs.retrieve(last["id"]), 500)
    replies = "SELECT parts->0->>'text' FROM messages WHERE agent_id = %s AND role = 'assistant' ORDER BY position"
    assert [text for (text,) in sql(server, replies, agent.id)] == sent
    assert len(agent.requests) == len(sent)
    histories = histories_of(server, agent)
    assert len(histories) > 10
    assert max(len(history.events) for history in histories) < LIMIT + 200

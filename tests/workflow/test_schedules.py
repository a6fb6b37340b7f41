import time
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import letta_client
import pytest

from perdure.domain.runs.schedules import next_match
from perdure.testing import Answer, Call
from tests.support.helpers import eventually, results, said, sql
from tests.support.services import Receiver

TICK = [{"role": "user", "content": "Tick"}]


def cron(expression):
    return {"type": "recurring", "cron_expression": expression}


def test_a_one_time_schedule_fires_once_on_time_and_calls_back(make_agent, letta):
    agent, at = make_agent(), time.time() * 1000 + 1500.25
    with Receiver() as receiver:
        made = letta.agents.schedule.create(
            agent.id, messages=TICK, schedule={"scheduled_at": at}, max_steps=3.0, callback_url=receiver.url
        )
        shown = letta.agents.schedule.retrieve(made.id, agent_id=agent.id)
        assert shown.schedule.scheduled_at == pytest.approx(at, abs=0.01)
        assert (shown.message.messages[0].content, shown.message.max_steps) == ("Tick", 3)
        assert receiver.await_bodies(1)[0]["text"] == "OK."
    (run,) = agent.runs()
    assert run.created_at.timestamp() * 1000 >= at
    assert letta.agents.schedule.list(agent.id).scheduled_messages == []


def test_a_recurring_schedule_repeats_until_it_is_deleted(make_agent, letta):
    agent = make_agent()
    made = letta.agents.schedule.create(agent.id, messages=[{**TICK[0], "otid": "same"}], schedule=cron("* * * * * *"))
    agent.script.wait_for_requests(2)
    assert letta.agents.schedule.delete(made.id, agent_id=agent.id).success
    with pytest.raises(letta_client.NotFoundError):
        letta.agents.schedule.retrieve(made.id, agent_id=agent.id)


def test_firings_do_not_pile_up_behind_a_pause(make_agent, letta, server):
    edit = Call("memory_insert", {"label": "human", "new_string": "x"})
    agent = make_agent(edit, tool_rules=[{"type": "requires_approval", "tool_name": edit.name}])
    agent.send()
    made = letta.agents.schedule.create(agent.id, messages=TICK, schedule=cron("* * * * * *"))
    eventually(lambda: sql(server, "SELECT 1 FROM waits WHERE id = %s AND due_at > created_at + '3 s'", made.id))
    assert [run.status for run in agent.runs()] == ["completed", "created"]
    letta.agents.delete(agent.id)


def test_cron_follows_the_agent_s_time_zone(make_agent, letta):
    agent = make_agent(timezone="Asia/Tokyo")
    ids = [letta.agents.schedule.create(agent.id, messages=TICK, schedule=cron("30 8 1 7 *")).id for _ in range(2)]
    for zone in ("Asia/Tokyo", "America/Los_Angeles"):
        agent.update(timezone=zone)
        page = letta.agents.schedule.list(agent.id, limit="1")
        due = datetime.fromisoformat(page.scheduled_messages[0].next_scheduled_time).astimezone(ZoneInfo(zone))
        assert (f"{due:%m-%d %H:%M}", page.has_next_page) == ("07-01 08:30", True)
    assert [each.id for each in letta.agents.schedule.list(agent.id, after=ids[0]).scheduled_messages] == ids[1:]


def test_a_daily_schedule_fires_once_on_the_days_that_clocks_change():
    for start in (datetime(2027, 3, 13, tzinfo=UTC), datetime(2027, 11, 6, tzinfo=UTC)):
        for expression in ("30 1 * * *", "30 2 * * *", "0 30 2 * * *", "15 30 1 * * *"):
            moments = [start]
            for _ in range(3):
                moments.append(next_match(expression, "America/New_York", moments[-1]))
            assert [moment.day - start.day for moment in moments[1:]] == [0, 1, 2]
    in_the_repeated_hour = datetime(2027, 11, 7, 6, 10, tzinfo=UTC)
    assert next_match("30 1 * * *", "America/New_York", in_the_repeated_hour).day == 8


@pytest.mark.parametrize(
    ("schedule", "cause"),
    [
        ({"scheduled_at": 1_800_000_000}, "milliseconds"),
        ({"type": "recurring"}, "cron_expression"),
        (cron("every day"), "not a cron expression"),
        (cron(""), "not a cron expression"),
        (cron("0 0 31 2 *"), "cron expression"),
    ],
)
def test_a_bad_schedule_is_refused_with_its_cause(make_agent, letta, schedule, cause):
    with pytest.raises(letta_client.APIStatusError, match=cause):
        letta.agents.schedule.create(make_agent().id, messages=TICK, schedule=schedule)


def test_an_agent_schedules_its_own_wake_up(make_agent, letta):
    def wake(**when):
        return Call("schedule_wakeup", {"message": "Check the oven", **when})

    calls = [wake(delay_seconds=1.5), wake(time="2999-01-01T09:00"), wake(time="2020-01-01"), wake()]
    agent = make_agent(Answer(calls=calls), "Later.", "Awake.", tools=["schedule_wakeup"], timezone="Asia/Tokyo")
    _, far, past, neither = (result.tool_return for result in results(agent.send()))
    assert ("2999-01-01 09:00 JST" in far, "It is now" in past, "either" in neither) == (True, True, True)
    eventually(lambda: said(agent.history()) == ["Later.", "Awake."])
    assert "Check the oven" in agent.requests[-1].last.text
    assert [each.by_agent for each in letta.agents.schedule.list(agent.id).scheduled_messages] == [True]

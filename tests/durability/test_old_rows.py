"""Rows as the first format stored them get what later ones have."""

import threading

from perdure.store.db.migrations.versions import v10_old_rows
from perdure.testing import Answer, Call
from tests.support.helpers import ASK, finished, sql
from tests.support.migrations import migrate_again


def test_a_question_in_flight_gets_its_call_s_key_and_is_answered(make_agent, letta, server):
    expert = make_agent(Answer("Forty-two.", wait=(answering := threading.Event())))
    asker = make_agent(Call(ASK, {"other_agent_id": expert.id, "message": "How many?"}), tools=[ASK])
    run = asker.enqueue()
    expert.script.wait_for_requests(1)
    key = sql(server, "SELECT call_key FROM questions WHERE run_id = %s", run.id)
    sql(server, "ALTER TABLE questions ALTER call_key DROP NOT NULL")
    sql(server, "UPDATE questions SET call_key = NULL WHERE run_id = %s", run.id)
    migrate_again(server, v10_old_rows)
    assert sql(server, "SELECT call_key FROM questions WHERE run_id = %s", run.id) == key != []
    answering.set()
    finished(letta, run)
    assert "Forty-two." in asker.requests[-1].last.text


def test_forks_get_their_ancestors(make_agent, letta, http, server):
    line = [make_agent().id]
    for _ in range(2):
        step_id = letta.agents.messages.create(line[-1], input="Hi").messages[0].step_id
        line.append(http.post(f"/steps/{step_id}/fork").json()["id"])
    sql(server, "UPDATE agents SET ancestors = '{}' WHERE id = ANY(%s)", line)
    migrate_again(server, v10_old_rows)
    found = dict(sql(server, "SELECT id, ancestors FROM agents WHERE id = ANY(%s)", line))
    assert [set(found[each]) for each in line] == [set(), set(line[:1]), set(line[:2])]

"""Rows as the first format stored them get what later ones have."""

from perdure.store.db.migrations.versions import v10_old_rows
from tests.support.helpers import sql
from tests.support.migrations import migrate_again


def test_forks_get_their_ancestors(make_agent, letta, http, server):
    line = [make_agent().id]
    for _ in range(2):
        step_id = letta.agents.messages.create(line[-1], input="Hi").messages[0].step_id
        line.append(http.post(f"/steps/{step_id}/fork").json()["id"])
    sql(server, "UPDATE agents SET ancestors = '{}' WHERE id = ANY(%s)", line)
    migrate_again(server, v10_old_rows.give_forks_their_ancestors)
    found = dict(sql(server, "SELECT id, ancestors FROM agents WHERE id = ANY(%s)", line))
    assert [set(found[each]) for each in line] == [set(), set(line[:1]), set(line[:2])]

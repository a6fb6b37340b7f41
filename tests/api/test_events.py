"""The feed of an agent's events."""

import json
from concurrent.futures import ThreadPoolExecutor

from perdure.starter import Perdure, ToolContext, tool
from perdure.testing import Answer, Call
from tests.support.helpers import connect, eventually, results, tables_with
from tests.support.workers import user_service


@tool
def copy_rows(context: ToolContext):
    """Tells how far it is."""
    context.progress("Half of okapi3")
    context.progress("All")
    return "copied"


def feed(http, agent, **query):
    return http.get(f"/agents/{agent.id}/events", params=query).raise_for_status().json()


def streamed(http, agent, count, after):
    found = []
    with http.stream("GET", f"/agents/{agent.id}/events?stream=true", headers={"last-event-id": str(after)}) as answer:
        for line in answer.iter_lines():
            if line.startswith("data: "):
                found.append(json.loads(line[6:]))
                if len(found) == count:
                    return found
    return found


def test_it_tells_of_a_turn_in_order_and_obeys_erasure_and_retention(make_agent, http, server):
    edit = Call("memory_insert", {"label": "human", "new_string": "x"})
    with user_service(server, tools=[copy_rows]):
        calls = Answer(calls=[Call("copy_rows"), edit, Call("wait", {"seconds": 0.1})])
        agent = make_agent(calls, tools=["copy_rows", "wait"])
        response = agent.send()
    events = feed(http, agent)
    assert [(each["kind"], each["status"] or each["text"], each["name"]) for each in events] == [
        ("run", "created", None),
        ("run", "running", None),
        ("step", "success", "reply"),
        ("call", "started", "copy_rows"),
        ("progress", "Half of okapi3", "copy_rows"),
        ("progress", "All", "copy_rows"),
        ("call", "success", "copy_rows"),
        ("memory", "edited", "human"),
        ("call", "success", "memory_insert"),
        ("wait", "started", "sleep"),
        ("call", "started", "wait"),
        ("wait", "ended", "sleep"),
        ("call", "success", "wait"),
        ("step", "success", "reply"),
        ("run", "completed", "end_turn"),
    ]
    assert feed(http, agent, after=events[2]["seq"], limit=2) == events[3:5]
    assert (Perdure(server.url).events(agent.id), feed(http, agent, after="latest")) == (events, [])
    agent.erase("messages", response.messages[1].id)
    assert (results(response)[0].tool_return, tables_with(server, "okapi3")) == ("copied", [])
    agent.erase_before("2100-01-01")
    assert feed(http, agent) == []


def test_a_reader_that_keeps_reconnecting_misses_and_repeats_nothing(make_agent, http, letta):
    agent = make_agent()
    conversations = [letta.conversations.create(agent_id=agent.id).id for _ in range(4)]

    def talk(conversation_id):
        for _ in range(3):
            body = {"input": "Hi", "streaming": False}
            http.post(f"/conversations/{conversation_id}/messages", json=body).raise_for_status()

    read = []
    with ThreadPoolExecutor() as pool:
        talking = pool.map(talk, conversations)
        while len(read) < 48:
            read += streamed(http, agent, 3, read[-1]["seq"] if read else 0)
        list(talking)
    assert read == feed(http, agent)


def test_an_event_that_commits_late_comes_after_those_that_were_read(make_agent, http, server):
    agent = make_agent()
    with connect(server) as slow:
        slow.execute(
            "INSERT INTO events (tenant_id, agent_id, conversation_id, kind, ref) "
            "VALUES ('default', %s, %s, 'memory', 'slow')",
            [agent.id] * 2,
        )
        agent.send()
        last = feed(http, agent)[-1]["seq"]
    assert [each["ref"] for each in eventually(lambda: feed(http, agent, after=last))] == ["slow"]


def test_a_bad_cursor_is_refused_by_name(make_agent, http):
    url = f"/agents/{make_agent().id}/events"
    assert "after" in http.get(url, params={"after": "-1"}).json()["detail"]
    assert "Last-Event-ID" in http.get(url, params={"stream": True}, headers={"last-event-id": "x"}).json()["detail"]

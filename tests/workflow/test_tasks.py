"""Delegated tasks: fresh windows, side by side, within the agent's own rights."""

import re
import threading

import pytest

from perdure.starter import Perdure
from perdure.testing import Answer, Call
from tests.support.helpers import eventually, finished, histories_of, prose, results, said, sql, with_temporal


def is_task(request):
    return 'by="task"' in request.text


def tasks(*texts):
    return Answer(calls=[Call("delegate", {"task": text}) for text in texts])


def test_tasks_run_at_once_as_child_workflows_and_only_their_answers_come_back(make_agent, server, http, check_replay):
    together = threading.Barrier(3, timeout=20)

    def reply(asked):
        if not is_task(asked):
            return "All done." if asked.last.role == "tool" else tasks("Task A", "Task B", "Task C")
        if asked.last.role != "tool":
            together.wait()
            return Answer("Scratch work.", [Call("conversation_search", {"query": "private"})])
        return "Answer " + re.search(r"Task ([ABC])", asked.text)[1]

    agent = make_agent(otherwise=reply, provider="anthropic", system="Be exact.", tools=["delegate"])
    answer = agent.send("A private word.")
    assert [each.tool_return for each in results(answer)] == ["Answer A", "Answer B", "Answer C"]
    first = next(each for each in agent.requests if is_task(each))
    assert [text in first.text for text in ("Be exact.", "Name: Ada", "private")] == [True, True, False]
    assert "Scratch" not in agent.requests[-1].text + str(agent.history()) + str(agent.search("Scratch work"))
    (total,) = http.get("/usage", params={"agent_id": agent.id}).json()
    assert (total["runs"], total["prompt_tokens"] > answer.usage.prompt_tokens) == (4, True)
    (history,) = histories_of(server, agent)
    started = [
        e.child_workflow_execution_started_event_attributes.workflow_execution.workflow_id for e in history.events
    ]
    assert len(children := [*filter(None, started)]) == 3
    assert with_temporal(server, lambda client: client.get_workflow_handle(children[0]).result()) is None
    check_replay(history)


@pytest.mark.parametrize("kind", ["letta_v1_agent", "memgpt_v2_agent"])
def test_a_task_lacks_what_edits_or_is_ruled_and_has_the_turn_s_context(make_agent, make_tool, kind):
    make_tool("def who():\n    'Who.'\n    import os\n    return os.environ['PERDURE_CONTEXT']")
    rules = [
        {"type": "requires_approval", "tool_name": "fetch_webpage"},
        {"type": "max_count_per_step", "tool_name": "fact_search", "max_count_limit": 1},
    ]
    own = ["delegate", "who", "fetch_webpage", "fact_search", "send_message_to_agent_async", "skill_write"]
    edit = Call("memory_insert", {"label": "human", "new_string": "x"})
    steps = [
        tasks("Go"),
        Answer(calls=[edit, Call("who")]),
        lambda request: request.text[-40:],
        Call("send_message", {"message": "OK"}),
    ]
    agent = make_agent(*steps, agent_type=kind, tools=own, tool_rules=rules)
    answer = agent.send(extra_body={"context": {"user": 7}})
    assert agent.requests[1].tools == ["conversation_search", "delegate", "who"]
    assert '{"user": 7}' in results(answer)[0].tool_return
    assert agent.block().value == "Name: Ada"


def test_depth_number_and_the_agent_s_own_rule_limit_tasks(make_agent):
    def nested(request):
        return (
            request.last.text[-60:]
            if request.last.role == "tool"
            else tasks("Deeper")
            if "delegate" in request.tools
            else "Bottom."
        )

    deep = make_agent(otherwise=nested, tools=["delegate"])
    assert (said(deep.send().messages), len(deep.runs())) == (["Bottom."], 3)
    many = make_agent(tasks(*"ABCDE"), tools=["delegate"])
    assert [each.tool_return[:23] for each in results(many.send())] == ["OK."] * 4 + ["Not started: this turn "]
    rule = {"type": "max_count_per_step", "tool_name": "delegate", "max_count_limit": 2}
    ruled = make_agent(tasks(*"ABC"), tools=["delegate"], tool_rules=[rule])
    assert ([each.status for each in results(ruled.send())], len(ruled.runs())) == (["success", "success", "error"], 3)


def test_a_cancel_ends_tasks_at_every_depth(make_agent, letta, server):
    never = threading.Event()
    agent = make_agent(tasks("A"), tasks("B", "C"), otherwise=Answer(prose(1), wait=never), tools=["delegate"])
    run = agent.enqueue()
    agent.script.wait_for_requests(4)
    letta.agents.messages.cancel(agent.id, run_ids=[run.id])
    assert [each.status for each in agent.runs()] == ["cancelled"] * 4
    assert sql(server, "SELECT 1 FROM waits WHERE agent_id = %s", agent.id) == []
    never.set()
    assert finished(letta, agent.enqueue()).status == "completed"
    query = f"ExecutionStatus = 'Running' AND WorkflowId STARTS_WITH '{agent.id}/'"
    eventually(lambda: with_temporal(server, lambda client: client.count_workflows(query)).count == 0)


def test_a_task_gets_only_what_the_order_of_rules_allows_and_the_turn_s_instructions(make_agent):
    rules = [{"type": "constrain_child_tools", "tool_name": "fact_search", "children": ["delegate"]}]
    agent = make_agent(Call("fact_search"), tasks("Go"), tools=["delegate", "fact_search"], tool_rules=rules)
    agent.send(override_system="Never refund.")
    assert (is_task(agent.requests[2]), agent.requests[2].tools) == (True, [])
    assert "Never refund." in agent.requests[2].system


def test_a_task_s_files_reach_the_user_and_its_text_goes_with_its_conversation(make_agent, server, letta):
    write = Call("run_code", {"code": "open('out.txt', 'w').write('Tea')"})
    agent = make_agent(tasks("zqbrief"), tasks("zqdeeper"), write, tools=["delegate", "run_code"])
    with Perdure(server.url) as client:
        conversation = client.create_conversation(agent.id)
        (file,) = client.ask(agent.id, "Go", conversation_id=conversation).files
        assert (file.name, client.download(file)) == ("out.txt", b"Tea")
    letta.conversations.delete(conversation)
    assert sql(server, "SELECT id FROM conversations WHERE agent_id = %s", agent.id) == [(agent.id,)]

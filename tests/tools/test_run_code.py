"""`run_code`: a model's own Python, in the sandbox."""

import pytest

from perdure.starter import File, Perdure
from perdure.testing import Call
from perdure.testing.script import Answer
from tests.support.helpers import results, sql


@pytest.mark.parametrize(
    ("code", "status", "told"),
    [
        ("print('a')\n6 * 7", "success", "a\n42"),
        ("x = 1", "success", "It ran, and printed nothing."),
        ("print('so far')\n1 / 0", "error", 'so far\n  File "<code>", line 2, in <module>\nZeroDivisionError'),
        ("def (", "error", "SyntaxError"),
        ("import os; os._exit(1)", "error", "ended without a result"),
        ("import os; os.popen('python -c \"import openpyxl; print(1)\"').read()", "success", "'1"),
        ("client.agents.list()", "error", "NameError"),
        ("import sys; sys.modules['tool'].client.agents.list()", "error", "no `client`"),
        ("import os; [os.environ.get('TOKEN'), os.environ['PERDURE_CONTEXT']]", "success", "[None, '{}']"),
    ],
)
def test_what_code_prints_returns_and_cannot_reach(make_agent, code, status, told):
    agent = make_agent(
        Call("run_code", {"code": code, "language": "python"}), tools=["run_code"], secrets={"TOKEN": "s3"}
    )
    (result,) = [
        m for m in agent.send(extra_body={"context": {"a": 1}}).messages if m.message_type == "tool_return_message"
    ]
    assert (result.status, told in result.tool_return) == (status, True), result.tool_return


def test_code_reads_the_message_s_files_and_returns_new_ones(make_agent, server):
    code = "total = sum(map(int, open('sales.csv').read().split()[1:]))\nopen('total.txt', 'w').write(str(total))"
    agent = make_agent(Call("run_code", {"code": code}), tools=["run_code"])
    with Perdure(server.url) as client:
        (file,) = client.ask(agent.id, "Add up", files=[File("../sales.csv", b"n\n1\n2\n")]).files
        assert (file.name, client.download(file)) == ("total.txt", b"3")
    assert agent.use("run_code", code="open('total.txt').read()").tool_return == "'3'"
    assert "only python, not js" in agent.use("run_code", code="1", language="js").tool_return


def test_files_keep_their_folders_and_two_of_one_name_are_both_there(make_agent, server):
    code = "import os\nos.mkdir('b')\nopen('b/a.txt', 'w').write(open('a.txt').read() + open('a-2.txt').read())"
    agent = make_agent(Call("run_code", {"code": code}), tools=["run_code"])
    with Perdure(server.url) as client:
        client.ask(agent.id, "Join them", files=[File("a.txt", b"one"), File("a.txt", b"two")])
    assert agent.use("run_code", code="open('b/a.txt').read()").tool_return == "'onetwo'"


def test_a_user_s_tool_can_still_have_the_name_of_a_later_built_in_one(make_tool, letta):
    (built_in,) = letta.tools.list(name="skill_write")
    for agent in letta.agents.list():
        if built_in.id in [tool.id for tool in agent.tools]:
            letta.agents.tools.detach(built_in.id, agent_id=agent.id)
    own = make_tool("def skill_write():\n    'Mine.'")
    assert [tool.id for tool in letta.tools.list(name="skill_write")] == [own.id]
    letta.tools.delete(own.id)
    assert [tool.id for tool in letta.tools.list(name="skill_write")] == [built_in.id]


def test_scratch_stays_for_the_turn_and_is_not_sent(make_agent, server):
    codes = [
        "open('scratch/a.txt', 'w').write('one'); open('scratch/b.txt', 'w').write('two')",
        "import os; os.remove('scratch/b.txt'); open('scratch/a.txt').read()",
        "open('scratch/big', 'wb').write(bytes(11 * 2**20))",
        "import os; os.listdir('scratch')",
    ]
    agent = make_agent(Answer(calls=[Call("run_code", {"code": code}) for code in codes]), tools=["run_code"])
    response = agent.send()
    _, read, large, listed = (each.tool_return for each in results(response))
    assert (read, "were not kept" in large, listed) == ("'one'", True, "['a.txt']")
    assert not any(getattr(message, "files", None) for message in response.messages)
    assert agent.use("run_code", code=codes[-1]).tool_return == "[]"
    assert sql(server, "SELECT 1 FROM scratch_files") == []

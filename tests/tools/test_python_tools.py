import json
import threading
import zipfile
from pathlib import Path
from urllib.parse import urlsplit

import letta_client
import pytest

from perdure.testing import Answer, Call
from tests.support.helpers import (
    effects,
    eventually,
    finished,
    histories_of,
    is_running,
    of_kind,
    results,
    said,
    sql,
    write_line,
)

FORECAST = '''
from enum import Enum
from pydantic import BaseModel, Field

raise_if_run_in_the_server = open("marker", "w").close()

class Sky(Enum):
    CLEAR = "clear"

class Place(BaseModel):
    city: str = Field(..., description="Its name.")
    sky: Sky = Sky.CLEAR

def helper():
    return "helped"

async def forecast(place: Place, unit: Literal["c", "f"], agent_state: "AgentState", days: Optional[List[int]] = None):
    """Tells the weather.

    Args:
        unit (str): Celsius or
            Fahrenheit.
    """
    return {"city": place.city, "sky": place.sky.name, "days": days, "by": helper()}
'''


@pytest.fixture
def try_tool(make_agent, make_tool):
    """Has a new agent call a tool with that body, and returns the result. The agent must go on afterwards."""

    def attempt(body, signature="", arguments=None, tool=None, max_steps=50, **fields):
        lines = "".join(f"\n    {line}" for line in body.splitlines())
        make_tool(f"import os, sys\ndef attempt({signature}):\n    'Tries.'{lines}", **(tool or {}))
        attempt.agent = make_agent(Call("attempt", arguments or {}), "Going on.", tools=["attempt"], **fields)
        response = attempt.agent.send(max_steps=max_steps)
        assert said(response.messages) == ["Going on."]
        return results(response)[0]

    return attempt


def test_the_schema_is_read_from_the_source_without_running_it(make_agent, make_tool):
    tool = make_tool(FORECAST)
    assert not Path("marker").exists()
    place = {"city": {"type": "string", "description": "Its name."}, "sky": {"type": "string", "enum": ["clear"]}}
    assert tool.json_schema == {
        "name": "forecast",
        "description": "Tells the weather.",
        "parameters": {
            "type": "object",
            "properties": {
                "place": {"type": "object", "properties": place, "required": ["city"]},
                "unit": {"type": "string", "enum": ["c", "f"], "description": "Celsius or\nFahrenheit."},
                "days": {"anyOf": [{"type": "array", "items": {"type": "integer"}}, {"type": "null"}]},
            },
            "required": ["place", "unit"],
        },
    }
    agent = make_agent(
        Call("forecast", {"place": {"city": "Porto"}, "unit": "c", "thinking": "Surplus."}), tools=["forecast"]
    )
    assert json.loads(results(agent.send())[0].tool_return) == {
        "city": "Porto",
        "sky": "CLEAR",
        "days": None,
        "by": "helped",
    }


@pytest.mark.parametrize("spelling", ["\ufeff{}", "\n\n{}\n\n", "{}"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_source_may_be_saved_any_way_or_cut_out_of_a_class(letta, make_agent, spelling, newline):
    indent = "    " * (spelling == "{}")
    source = spelling.format(f'{indent}def saved(a: int):\n{indent}    """Olá."""\n{indent}    return a + 1\n').replace(
        "\n", newline
    )
    assert letta.tools.upsert(source_code=source).description == "Olá."
    assert letta.agents.tools.run("saved", agent_id=make_agent(tools=["saved"]).id, args={"a": 1}).func_return == 2


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"source_code": "def broken(:"}, r"does not parse.*line 1"),
        ({"source_code": "x = 1"}, "no function"),
        ({"source_code": "def silent():\n    pass"}, "needs a docstring"),
        ({"source_code": "def vague(x):\n    'Doc.'"}, "`x` of vague needs a type annotation"),
        ({"source_code": "def memory_insert():\n    'Doc.'"}, "already named memory_insert"),
        (
            {"source_code": "def f():\n    'Doc.'", "json_schema": {"parameters": {"type": "array"}}},
            "must describe an object",
        ),
        ({"source_code": "def f():\n    'Doc.'", "pip_requirements": [{"name": "--index-url=x"}]}, "pip_requirements"),
        ({"source_code": "def f():\n    'Doc.'", "npm_requirements": [{"name": "x"}]}, "npm_requirements"),
    ],
)
def test_a_tool_that_cannot_work_is_refused_with_the_cause(letta, fields, cause):
    for send in (letta.tools.create, letta.tools.upsert):
        with pytest.raises(letta_client.APIStatusError, match=cause):
            send(**fields)


def test_tools_are_created_updated_run_and_deleted(letta, make_agent):
    schema = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}, "required": ["n"]}
    tool = letta.tools.create(
        source_code="def scale(n):\n    'Scales.'\n    print('hi')\n    return n * 2", args_json_schema=schema
    )
    assert letta.tools.create(source_code=tool.source_code, args_json_schema=schema).id == tool.id
    agent = make_agent(tool_ids=[tool.id])

    def run(name="scale", **arguments):
        return letta.agents.tools.run(name, agent_id=agent.id, args=arguments)

    assert (run(n=2).func_return, run(n=2).stdout, run(n=0).status) == (4, ["hi"], "error")
    assert letta.tools.update(tool.id, source_code="def scale(n):\n    return n * 3").json_schema == tool.json_schema
    assert run(n=2).func_return == 6
    assert run("memory_insert", label="human", new_string="Direct").status == "success"
    assert agent.block().value.endswith("Direct")
    with pytest.raises(letta_client.ConflictError, match="not run twice"):
        letta.agents.tools.run(
            "scale", agent_id=agent.id, args={"n": 1}, extra_headers={"x-stainless-retry-count": "1"}
        )
    letta.tools.delete(tool.id)
    with pytest.raises(letta_client.NotFoundError):
        run(n=2)
    with pytest.raises(letta_client.BadRequestError, match="built in"):
        letta.tools.delete(agent.state.tools[0].id)


def test_an_argument_is_json_and_never_an_expression(try_tool):
    expression = "__import__('os').getpid()"
    assert try_tool("return text", "text: str", {"text": expression}).tool_return == expression
    assert "is not of type 'integer'" in try_tool("return n", "n: int", {"n": expression}).tool_return


def test_a_tool_sees_nothing_of_the_server(try_tool, server, model):
    paths = [str(server.data_dir), str(Path(__file__)), f"/proc/{server.pid}/environ", "/etc/shadow"]
    body = (
        f"return [dict(os.environ), [p for p in {paths} if os.path.exists(p)], os.getuid(), os.access('/usr', os.W_OK)]"
    )
    environment, visible, user, can_write = json.loads(try_tool(body).tool_return)
    assert (environment["LETTA_AGENT_ID"], visible, can_write) == (try_tool.agent.id, [], False)
    assert user != 0
    assert [name for name in environment if name.startswith(("OPENAI", "ANTHROPIC", "PERDURE"))] == [
        "PERDURE_IDEMPOTENCY_KEY",
        "PERDURE_CONTEXT",
    ]
    offline = try_tool(f"import socket\nsocket.create_connection(('127.0.0.1', {urlsplit(model.url).port}))")
    assert "PERDURE_TOOL_NETWORK" in offline.tool_return


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("raise ValueError('No such order.')", "ValueError: No such order."),
        ("sys.exit(3)", "SystemExit: 3"),
        ("os._exit(0)", "ended without a result"),
        ("import time\nwhile True: time.sleep(0.01)", "stopped after 8 seconds"),
        ("while True: print('x' * 10_000)", "printed more than 16 MB"),
        ("return 'x' * 20_000_000", "over the limit of 16 MB"),
        ("return len(bytearray(600_000_000))", "MemoryError"),
        ("return float('nan')", "ValueError"),
        ("import subprocess\nwhile True: subprocess.Popen(['sleep', '4417'])", "BlockingIOError"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_tool_that_misbehaves_is_an_error_for_the_model(try_tool, body, cause):
    result = try_tool(body)
    assert (result.status, cause in result.tool_return) == ("error", True), result.tool_return
    eventually(lambda: not is_running("4417"))


def test_a_four_megabyte_result_succeeds_clipped_with_a_note(try_tool, server):
    result = try_tool("print('Busy.')\nreturn 'wide ' * 800_000")
    assert (result.status, result.stdout) == ("success", ["Busy."])
    assert result.tool_return.endswith("wide \n[Clipped: this is the first 50000 of 4000000 characters.]")
    assert (
        sum(event.ByteSize() for history in histories_of(server, try_tool.agent) for event in history.events) < 50_000
    )
    assert try_tool("return 'a\\0b\\ud83d' * 9", tool={"return_char_limit": 3}).tool_return.startswith(
        "ab\ufffd\n[Clipped"
    )


def test_a_tool_that_is_silent_for_longer_than_the_heartbeat_timeout_is_not_killed(try_tool):
    assert try_tool("import time\ntime.sleep(5)\nreturn 'Rested.'").tool_return == "Rested."


def test_pip_requirements_are_installed_for_that_tool_alone(try_tool, server):
    with zipfile.ZipFile(Path(server.environment["UV_FIND_LINKS"], "perdure_probe-1.2-py3-none-any.whl"), "w") as wheel:
        wheel.writestr("perdure_probe.py", "ANSWER = 42")
        wheel.writestr(
            "perdure_probe-1.2.dist-info/METADATA", "Metadata-Version: 2.1\nName: perdure-probe\nVersion: 1.2\n"
        )
        wheel.writestr(
            "perdure_probe-1.2.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr("perdure_probe-1.2.dist-info/RECORD", "")

    def needing(version):
        requirements = [{"name": "perdure-probe", "version": version}] if version else []
        return try_tool(
            "import perdure_probe\nreturn perdure_probe.ANSWER", tool={"pip_requirements": requirements}
        ).tool_return

    assert needing("1.2") == "42"
    assert "could not be installed" in needing("9")
    assert "ModuleNotFoundError" in needing(None)


def test_secrets_reach_the_tool_and_nothing_else(try_tool, letta, http, server):
    secret = 's3cr"et-4417'
    body = """key = os.environ['KEY']
print(key, [key], file=sys.stderr)
agent_state.memory.update_block_value('human', key)
client.agents.passages.create(agent_state.id, text=key)
return {'length': len(key), 'key': key}"""
    result = try_tool(body, "agent_state", secrets={"KEY": secret, "OLD": "unused"})
    agent = try_tool.agent
    assert json.loads(result.tool_return) == {"length": len(secret), "key": "[secret KEY]"}
    (shown,) = agent.update(secrets={"KEY": agent.state.secrets[0].value}).secrets
    assert letta.agents.tools.run("attempt", agent_id=agent.id).func_return["length"] == len(secret)
    routes = ("?include=agent.secrets", "/messages", "/context", "/archival-memory")
    stored = sql(server, "SELECT encode(sealed, 'escape') FROM agent_secrets")
    everywhere = [
        shown,
        stored,
        agent.requests,
        server.log.read_text(),
        *(http.get(f"/agents/{agent.id}{r}").text for r in routes),
    ]
    assert "et-4417" not in str(everywhere)


def test_a_tool_is_told_its_agent_and_the_model_cannot_say_otherwise(try_tool):
    result = try_tool(
        "return [agent_id, agent_state.name]", "agent_id: str, agent_state", {"agent_id": "agent-other"}, name="Kit"
    )
    assert json.loads(result.tool_return) == [try_tool.agent.id, "Kit"]


@pytest.mark.parametrize(
    ("block", "meanwhile", "complaint"),
    [
        ({}, "", None),
        ({"limit": 3}, "", "over its limit"),
        ({"read_only": True}, "", "read-only"),
        ({}, "client.agents.blocks.update('human', agent_id=agent_state.id, value='other')", "Someone else changed"),
    ],
)
def test_changes_to_agent_state_are_checked_like_any_edit_and_made_together(try_tool, block, meanwhile, complaint):
    blocks = [{"label": "human", "value": "old", **block}, {"label": "notes", "value": "old"}]
    result = try_tool(
        f"{meanwhile}\nfor block in agent_state.memory.blocks: block.value = 'newer'",
        "agent_state",
        memory_blocks=blocks,
    )
    agent = try_tool.agent
    assert (result.status, agent.block("notes").value) == (("error", "old") if complaint else ("success", "newer"))
    assert (complaint or "newer") in agent.requests[1].text
    assert complaint or agent.revisions()[-1]["author"] == agent.id


def test_a_tool_s_client_sees_only_its_tenant(try_tool, letta, server):
    foreign = letta.blocks.create(label="foreign", value="")
    sql(server, "INSERT INTO tenants (id) VALUES ('other') ON CONFLICT DO NOTHING")
    sql(server, "UPDATE blocks SET tenant_id = 'other' WHERE id = %s", foreign.id)
    assert try_tool("return client.agents.retrieve(os.environ['LETTA_AGENT_ID']).name", name="Kit").tool_return == "Kit"
    widest = {"extra_body": {"client": "tenant"}}
    assert "NotFoundError" in try_tool(f"return client.blocks.retrieve('{foreign.id}')", tool=widest).tool_return


def test_after_a_cancel_a_running_tool_is_stopped_and_no_other_starts(make_agent, make_tool, letta, server):
    make_tool("def linger():\n    'Waits.'\n    import subprocess\n    subprocess.run(['sleep', '4418'])")
    make_tool(write_line)
    agent = make_agent(
        Answer(calls=[Call("linger"), Call("write_line", {"text": "late"})]), tools=["linger", "write_line"]
    )
    agent.enqueue()
    eventually(lambda: is_running("4418"))
    letta.agents.messages.cancel(agent.id)
    eventually(lambda: not is_running("4418"), 6)
    running, waiting = of_kind(agent.history(), "tool_return")[0].tool_returns
    assert ("unknown" in running.tool_return, "before this call" in waiting.tool_return) == (True, True)
    assert (said(agent.send().messages), effects(server, agent)) == (["OK."], [])


def test_a_tool_that_is_deleted_during_a_run_is_an_error(make_agent, make_tool, letta):
    tool, release = make_tool("def fleeting():\n    'Soon gone.'"), threading.Event()
    agent = make_agent(Answer(calls=[Call("fleeting")], wait=release), tools=["fleeting"])
    run = agent.enqueue()
    agent.script.wait_for_requests(1)
    letta.tools.delete(tool.id)
    release.set()
    assert finished(letta, run).status == "completed"
    assert "has been deleted" in agent.requests[1].last.text


def test_a_secret_that_is_an_ordinary_word_changes_neither_old_memory_nor_which_rule_fires(try_tool):
    rules = [{"type": "conditional", "tool_name": "attempt", "child_output_mapping": {"production": "memory_insert"}}]
    body = "agent_state.memory.blocks[0].value += ' +'\nreturn os.environ['STAGE']"
    blocks = [{"label": "human", "value": "In film production"}]
    try_tool(body, "agent_state", secrets={"STAGE": "production"}, memory_blocks=blocks, tool_rules=rules, max_steps=2)
    assert (try_tool.agent.block().value, try_tool.agent.requests[1].tools) == (
        "In film production +",
        ["memory_insert"],
    )


def test_pydantic_s_aliases_defaults_and_bounds_are_understood(letta, make_agent, make_tool):
    make_tool("""
        from pydantic import BaseModel, Field
        class Item(BaseModel):
            item_id: str = Field(alias="itemId")
        def order(item: Item, copies: int, spare: int = Field(5, gt=0)):
            "Orders."
            return [item.item_id, *range(copies), spare]
    """)
    agent, given = make_agent(tools=["order"]), {"item": {"itemId": "a"}, "copies": 1.0}
    assert letta.agents.tools.run("order", agent_id=agent.id, args=given).func_return == ["a", 0, 5]
    assert "minimum of 0" in letta.agents.tools.run("order", agent_id=agent.id, args={**given, "spare": 0}).func_return


def test_new_source_does_not_rename_a_tool_from_under_its_rules(letta, make_agent, make_tool):
    tool = make_tool("def pay():\n    'Pays.'")
    make_agent(tools=["pay"])
    assert letta.tools.update(tool.id, source_code="def pay():\n    'Pays.'\ndef helper():\n    'Helps.'").name == "pay"
    with pytest.raises(letta_client.ConflictError, match="rename pay to spend"):
        letta.tools.update(tool.id, source_code="def spend():\n    'Pays.'")


def test_a_pattern_that_backtracks_without_end_is_cut_short(try_tool):
    schema = {"type": "object", "properties": {"text": {"type": "string", "pattern": "^(a|a)*$"}}}
    result = try_tool("return text", "text", {"text": "a" * 60 + "!"}, tool={"args_json_schema": schema})
    assert "Wrong arguments" in result.tool_return


def test_an_object_in_a_given_schema_is_read_by_attribute_or_by_key(try_tool):
    item = {"type": "object", "properties": {"name": {"type": "string"}}}
    schema = {"type": "object", "properties": {"basket": {"type": "array", "items": item}}}
    body, arguments = "return [basket[0].name, basket[0]['name'], basket[0]]", {"basket": [{"name": "tea"}]}
    told = try_tool(body, "basket", arguments, tool={"args_json_schema": schema}).tool_return
    assert json.loads(told) == ["tea", "tea", {"name": "tea"}]


def test_an_object_s_omitted_fields_have_their_defaults_and_one_may_be_named_like_a_method_of_dict(try_tool):
    order = {"properties": {"items": {"type": "array"}, "note": {"type": "string"}, "count": {"default": 1}}}
    schema = {"properties": {"keys": {"anyOf": [{"$ref": "#/$defs/Order"}]}}, "$defs": {"Order": order}}
    body = "import json; return [keys.items[0], keys.note, keys.count, json.dumps(keys), keys]"
    told = try_tool(body, "keys", {"keys": {"items": ["tea"]}}, tool={"args_json_schema": schema}).tool_return
    assert json.loads(told) == ["tea", None, 1, '{"items": ["tea"]}', {"items": ["tea"]}]

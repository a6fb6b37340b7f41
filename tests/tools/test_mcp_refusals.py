"""MCP servers that refuse calls, list badly, or write their schemas for JavaScript."""

import asyncio
import json
from contextlib import contextmanager

import pytest

from perdure.domain.json_schema import check_schemas, checkable, schema_violation
from perdure.domain.models.profiles import Profile
from perdure.domain.tools.mcp import McpConnection, McpServer
from perdure.llm.schemas import adapted
from perdure.settings import Settings
from perdure.tools import mcp
from perdure.tools.mcp_sessions import Sessions
from tests.support.raw_server import raw_server

JSON = {"content-type": "application/json"}
LETTERS = {"type": "string", "pattern": r"^\p{L}+$"}
GREET = {
    "name": "greet",
    "inputSchema": {"type": "object", "properties": {"name": LETTERS, "times": {"type": "integer"}}},
}


def error(code, message, status=200):
    def answer(request_id):
        body = {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": message}}
        return status, JSON, json.dumps(body).encode()

    return answer


def result(value):
    return lambda request_id: (200, JSON, json.dumps({"jsonrpc": "2.0", "id": request_id, "result": value}).encode())


def bare(status, **headers):
    return lambda _: (status, {name.replace("_", "-"): value for name, value in headers.items()}, b"")


@contextmanager
def serving():
    """Yields a server, and its answers by method, for the test to change."""
    hello = {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "s", "version": "1"},
    }
    answers = {"initialize": result(hello), "tools/list": result({"tools": [GREET]}), "server/discover": bare(403)}

    def answer(request):
        if not request.body:
            return 405, {}, b""
        if "id" not in request.json:
            return 202, {}, b""
        return answers[request.json["method"]](request.json["id"])

    with raw_server(answer) as raw:
        connection = McpConnection(transport="streamable_http", url=raw.url, auth_token="t0ken-4417")
        yield McpServer(id="mcp_server-1", name="odd", connection=connection), answers


def settings():
    return Settings(private_hosts=["127.0.0.1"])


def calls(server, answers, *changes):
    """The results of calls in one session, each after a change of the server's answers."""

    async def call():
        sessions, (tool,), results = Sessions(), await mcp.list_tools(server, settings()), []
        for change in changes:
            answers.update(change)
            results.append(await mcp.call_tool(sessions, "agent", server, tool, {}, "key", settings()))
        await sessions.close()
        return results

    return asyncio.run(call())


def test_a_call_that_is_turned_away_did_not_run_and_says_why():
    refusals = {
        "No such city": error(-32602, "No such city"),
        "No such town": error(-32602, "No such town", status=400),
        "Method not found": error(-32601, "Method not found"),
        "401 Unauthorized": bare(401),
        "403 Forbidden": error(-32000, "t0ken-4417 lacks a scope", status=403),
        "Try again in 7 seconds": bare(429, retry_after="7"),
        "413": bare(413),
    }
    fine = result({"content": [{"type": "text", "text": "Hello"}]})
    with serving() as (server, answers):
        *refused, last = calls(server, answers, *({"tools/call": each} for each in [*refusals.values(), fine]))
    for cause, each in zip(refusals, refused, strict=True):
        assert (each.ran, each.text.startswith("The tool was not run"), cause in each.text) == (False, True, True)
        assert "t0ken" not in each.text
    assert (last.text, last.note) == ("Hello", "")


def test_a_call_that_may_have_run_has_an_unknown_outcome():
    failures = [error(-32603, "Oops"), bare(500), bare(408), error(-32602, "Output validation error: not a number")]
    with serving() as (server, answers):
        for each in calls(server, answers, *({"tools/call": each} for each in failures)):
            assert (each.ran, "outcome is unknown" in each.text) == (True, True)


def test_a_session_outlasts_a_rate_limit_and_an_expired_token_is_named():
    fine = {"tools/call": result({"content": []}), "tools/list": result({"tools": [GREET]})}
    throttled, expired = (dict.fromkeys([*fine, "initialize"], bare(status)) for status in (429, 401))
    with serving() as (server, answers):
        _, limited, later, locked_out = calls(server, answers, fine, throttled, fine, expired)
    assert (limited.ran, "429" in limited.text, later.ok, later.note) == (False, True, True, "")
    assert (locked_out.ran, "401 Unauthorized" in locked_out.text) == (False, True)


@pytest.mark.parametrize(
    "pages",
    [
        [("abcd", "same")] * 2,
        [("ab", "same"), ("cd", "same"), ("cd", "same")],
        [("ab", "1"), ("", "2"), ("cd", "3"), ("ab", "4")],
        [("abcd", "1"), ("", "1")],
    ],
)
def test_each_tool_is_listed_once_whatever_the_cursor_does(pages):
    def page(request_id):
        names, cursor = pages.pop(0)
        return result({"tools": [GREET | {"name": name} for name in names], "nextCursor": cursor})(request_id)

    with serving() as (server, answers):
        answers["tools/list"] = page
        listed = asyncio.run(mcp.list_tools(server, settings()))
    assert ([tool.name for tool in listed], pages) == (list("abcd"), [])
    assert listed[0].parameters == GREET["inputSchema"]


def test_a_unicode_class_is_checked_and_is_not_sent_to_a_provider_as_a_pattern():
    by_name = {"patternProperties": {r"^\p{Lu}": {"type": "integer"}}, "additionalProperties": False}
    schema = {"type": "object", "properties": {"name": LETTERS, "counts": by_name}}
    check_schemas({"greet": schema})
    assert schema_violation({"name": "Zoë", "counts": {"Éa": 1}}, schema) is None
    for wrong in ({"name": "R2"}, {"counts": {"Éa": "one"}}, {"counts": {"éa": 1}}):
        assert schema_violation(wrong, schema).startswith("$.")
    shown = adapted(schema, Profile())["properties"]["name"]
    assert shown == {"type": "string", "description": r"(pattern: ^\p{L}+$)"}


def test_only_what_cannot_be_checked_is_left_unchecked():
    broken = {"type": "string", "pattern": "(?", "maxLength": 3}
    properties = {
        "code": broken,
        "old": {"type": "integer", "required": True},
        "far": {"$ref": "#/$defs/missing", "type": "array"},
        "near": {"$ref": "#/$defs/short"},
        "either": {"oneOf": [broken, broken | {"pattern": "[z-a]"}]},
        "never": {"not": broken},
        "odd": "string",
    }
    schema = checkable({"properties": properties, "required": ["code"], "$defs": {"short": broken}})
    check_schemas({"tool": schema})
    fits = {"code": "abc", "old": 1, "far": [], "near": "a", "either": "a", "never": "a", "odd": 1}
    assert schema_violation(fits, schema) is None
    assert "required" in schema_violation({}, schema)
    for wrong in ({"code": "abcd"}, {"old": "1"}, {"far": 1}, {"near": "abcd"}, {"either": 1}):
        assert schema_violation(fits | wrong, schema).startswith(f"$.{next(iter(wrong))}")

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from perdure.testing import Call
from perdure.tools.network import is_public
from tests.support.helpers import results

PAGE = "<html><meta charset='latin-1'><script>track()</script><h1>Olá</h1><p>A <a href='/b'>link</a>.</p></html>"


def use(make_agent, tool, *calls, **fields):
    agent = make_agent(*[Call(tool, arguments) for arguments in calls], tools=[tool], **fields)
    return agent, results(agent.send())


def test_the_memory_tool_treats_blocks_as_files(make_agent):
    agent, done = use(
        make_agent,
        "memory",
        {"command": "create", "path": "/memories/pets/cat", "file_text": "Tom", "description": "The cat."},
        {"command": "insert", "path": "pets/cat", "insert_text": "Grey", "insert_line": 0},
        {"command": "str_replace", "path": "/memories/pets/cat", "old_str": "Tom", "new_str": "Tim"},
        {"command": "rename", "old_path": "/memories/pets/cat", "new_path": "/memories/cat"},
        {"command": "delete", "path": "/memories/human"},
        {"command": "view", "path": "/memories"},
    )
    assert ({result.status for result in done}, done[-1].tool_return) == ({"success"}, "/memories/cat")
    assert (agent.block("cat").value, agent.block("cat").description) == ("Grey\nTim", "The cat.")
    assert {revision["author"] for revision in agent.revisions("cat")} == {agent.id}


def test_the_memory_tool_respects_read_only_blocks_and_labels_that_are_taken(make_agent):
    blocks = [{"label": "law", "value": "v", "read_only": True}, {"label": "notes", "value": ""}]
    calls = [{"command": command, "path": "law", "new_path": "x"} for command in ("delete", "rename", "create")]
    agent, done = use(
        make_agent, "memory", *calls, {"command": "rename", "path": "notes", "new_path": "law"}, memory_blocks=blocks
    )
    assert ([result.status for result in done], agent.block("law").version) == (["error"] * 4, 1)


@pytest.mark.parametrize(
    ("patch", "value"),
    [
        ("--- a\n+++ b\n@@ -1,2 +1,2 @@\n a\n-b\n+B\n@@\n-c\n+C\n+D\n", "a\nB\nC\nD\nb"),
        ("*** Begin Patch\r\n+end\r\n*** End Patch", "a\nb\nc\nb\nend"),
        ("-b\n+B", None),
        ("-a\n+A\n@@\n-missing", None),
        ("a\n-b", None),
    ],
)
def test_a_patch_applies_whole_or_not_at_all(make_agent, patch, value):
    blocks = [{"label": "human", "value": "a\nb\nc\nb"}]
    agent, (result,) = use(make_agent, "memory_apply_patch", {"label": "human", "patch": patch}, memory_blocks=blocks)
    assert (result.status, agent.block().value) == (("success", value) if value else ("error", "a\nb\nc\nb"))


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.hosts.append(self.headers["host"].partition(":")[0])
        status, kind = {"/gone": (404, "text/html"), "/away": (302, "text/html"), "/photo": (200, "image/png")}.get(
            self.path, (200, "text/html")
        )
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("location", f"http://localhost:{self.server.server_port}/")
        self.end_headers()
        self.wfile.write(PAGE.encode("latin-1"))


def test_fetch_webpage_reads_only_what_is_public_or_allowed(make_agent):
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as site:
        site.hosts = []
        threading.Thread(target=site.serve_forever, daemon=True).start()
        allowed = f"http://127.0.0.1:{site.server_port}"  # The test's server allows this spelling, and no other.
        urls = [
            allowed,
            f"{allowed}/gone",
            f"{allowed}/photo",
            f"{allowed}/away",
            allowed.replace("127.0.0.1", "localhost"),
            "file:///x",
        ]
        _, done = use(make_agent, "fetch_webpage", *({"url": url} for url in urls))
        site.shutdown()
    expected = [
        "# Olá\n\nA [link](/b).",
        "answered 404",
        "image/png",
        "private address",
        "private address",
        "must start with http",
    ]
    assert [text in result.tool_return for text, result in zip(expected, done, strict=True)] == [True] * 6, done
    assert ("track" in done[0].tool_return, set(site.hosts)) == (False, {"127.0.0.1"})


def test_which_addresses_count_as_public():
    private = [
        "127.0.0.1",
        "10.1.2.3",
        "169.254.0.1",
        "100.64.0.1",
        "0.0.0.0",
        "::1",
        "::ffff:10.0.0.1",
        "64:ff9b::a00:1",
        "224.0.0.1",
    ]
    assert [address for address in [*private, "93.184.216.34"] if is_public(address)] == ["93.184.216.34"]

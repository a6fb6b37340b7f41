"""Starts the MCP server of `mcp_server.py`, and gives the configuration that reaches it."""

import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from perdure.embedded.service import free_port
from tests.support.helpers import eventually

SCRIPT = str(Path(__file__).with_name("mcp_server.py"))
TOKEN = "t0ken-4417"


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def configured(transport):
    if transport == "stdio":
        yield {"mcp_server_type": "stdio", "command": sys.executable, "args": [SCRIPT], "env": {"TOKEN": TOKEN}}
        return
    port = free_port()
    with subprocess.Popen(
        [sys.executable, SCRIPT, str(port), transport.replace("_", "-")], stderr=subprocess.DEVNULL
    ) as process:
        try:
            eventually(lambda: listens(port))
            url = f"http://127.0.0.1:{port}/{'sse' if transport == 'sse' else 'mcp'}?key={TOKEN}"
            yield {"mcp_server_type": transport, "server_url": url, "auth_token": TOKEN}
        finally:
            process.kill()

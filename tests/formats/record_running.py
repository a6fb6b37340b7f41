"""Kills a server in the middle of its work, and keeps both of its databases for every later version to carry on from.

./run python -m tests.formats.record_running NAME
"""

import json
import lzma
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

import httpx2

from perdure.testing import Answer, Call, ScriptedModel, Server

A_CENTURY = str(100 * 365 * 24 * 3600)
DUE_SECONDS = 20
TOOL = "def answer():\n    'Gives the answer.'\n    return 42"


def start_work(http, model):
    """Returns the ids of agents: one at rest, one in a run's second step, one paused, and one with a schedule."""

    def post(path, **body):
        return http.post(path, json=body).raise_for_status().json()

    def create(script, **fields):
        return post("/agents/", model=script.handle, memory_blocks=[{"label": "human", "value": ""}], **fields)["id"]

    post("/tools/", source_code=TOOL, default_requires_approval=True)
    remember = Call("memory_insert", {"label": "human", "new_string": "Keeps bees"})
    hanging = model.script(remember, Answer(wait=threading.Event()))
    agents = {
        "resting": create(model.script()),
        "working": create(hanging),
        "paused": create(model.script(Call("answer")), tools=["answer"]),
        "scheduled": create(model.script()),
    }
    for name in ("resting", "resting", "paused"):
        post(f"/agents/{agents[name]}/messages", input="Hi")
    for text in ("In flight", "Queued"):
        post(f"/agents/{agents['working']}/messages/async", input=text)
    hanging.wait_for_requests(2)
    soon = {"type": "one-time", "scheduled_at": (time.time() + DUE_SECONDS) * 1000}
    post(f"/agents/{agents['scheduled']}/schedule", messages=[{"role": "user", "content": "Due"}], schedule=soon)
    time.sleep(2)  # Until each workflow has set its timer.
    return agents


def record(folder, start_work):
    patient = {f"PERDURE_{name}_SECONDS": A_CENTURY for name in ("APPROVAL", "MAIL_WAIT", "TASK", "TOOL_QUEUE")}
    with (
        ScriptedModel() as model,
        Server(model, patient) as server,
        httpx2.Client(base_url=f"{server.url}/v1", timeout=60) as http,
        tempfile.TemporaryDirectory() as scratch,
    ):
        agents = start_work(http, model)
        server.kill()
        folder.mkdir()
        (folder / "agents.json").write_text(json.dumps(agents) + "\n")
        with closing(sqlite3.connect(server.data_dir / "temporal/temporal.db")) as temporal:
            temporal.execute("VACUUM INTO ?", [f"{scratch}/temporal.db"])
        (folder / "temporal.db.xz").write_bytes(lzma.compress(Path(scratch, "temporal.db").read_bytes()))
        command = [sys.executable, "-m", "perdure", "backup", folder / "backup.tar", "--data-dir", server.data_dir]
        subprocess.run(command, check=True, env=server.environment)


if __name__ == "__main__":
    record(Path(__file__).with_name(f"{sys.argv[1]}-running"), start_work)

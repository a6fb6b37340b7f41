"""Stores a little of everything with this code, and keeps it for every later version to open.

./run python -m tests.formats.record NAME
"""

import json
import subprocess
import sys
import threading
from pathlib import Path

import httpx2

from perdure.testing import Answer, Call, ScriptedModel, Server
from tests.support.helpers import HUMAN, eventually

A_CENTURY = str(100 * 365 * 24 * 3600)
SKILL = "---\nname: brew\ndescription: Makes tea.\n---\nWarm the pot."
TOOL = "def reveal():\n    'Measures a secret.'\n    import os\n    return len(os.environ['KEY'])"


def fill(http, model):
    """Returns the ids of an agent that waits for an approval, and of a run that waits for its model."""

    def post(path, **body):
        return http.post(path, json=body).raise_for_status().json()

    post("/tools/", source_code=TOOL, default_requires_approval=True)
    folder = post("/folders/", name="manuals")["id"]
    file = http.post(f"/folders/{folder}/upload", files={"file": ("kettle.md", "Descale the kettle monthly.")}).json()
    eventually(lambda: http.get(f"/folders/{folder}/files/{file['id']}").json()["processing_status"] == "completed")
    remember = Call("memory_insert", {"label": "human", "new_string": "Keeps bees"})
    agents = []
    for provider in ("anthropic", "openai", "openai-proxy"):
        script = model.script(Answer(calls=[remember], reasoning="Worth keeping."), provider=provider)
        own = {"memory_blocks": [HUMAN], "tools": ["reveal"], "secrets": {"KEY": "seven77"}, "folder_ids": [folder]}
        agents.append(agent := post("/agents/", model=script.handle, **own)["id"])
        post(f"/agents/{agent}/facts", subject="Ada", predicate="lives in", object="Porto", valid_from="2024-01-01")
        post(f"/agents/{agent}/archival-memory", text="The hive is by the wall.", tags=["bees"])
        for _ in range(2):
            post(f"/agents/{agent}/messages", input="I keep bees.")
        post(f"/agents/{agent}/summarize")
        post(f"/conversations/default/fork?agent_id={agent}")
    script.add(Call("reveal"))
    post(f"/agents/{agent}/messages", input="How long is the key?")
    never = {"type": "one-time", "scheduled_at": 4_000_000_000_000}
    post(f"/agents/{agent}/schedule", messages=[{"role": "user", "content": "Due"}], schedule=never)
    silent = model.script(Answer(wait=threading.Event()))
    run = post(
        f"/agents/{post('/agents/', model=silent.handle, enable_sleeptime=True)['id']}/messages/async", input="Hi"
    )
    silent.wait_for_requests(1)
    return agents, run["id"]


def fill_fleet(http, model):
    """Returns paths that show an agent on a template, with a skill, a pinned message and a file."""
    definition = {"model": model.script().handle, "memory_blocks": [HUMAN], "retention": {}}
    http.put("/templates/support", json={"agent": definition}).raise_for_status()
    agent = http.post("/agents/", json={"template": "support", "key": "ada"}).raise_for_status().json()["id"]
    http.put("/templates/support", json={"agent": {**definition, "description": "New"}, "rollout": 0.5})
    http.put(f"/agents/{agent}/skills/brew", json={"files": {"SKILL.md": SKILL}}).raise_for_status()
    message = {"role": "user", "content": "Read it.", "files": [{"name": "list.txt", "data": "UXVpbmNl"}]}
    reply = http.post(f"/agents/{agent}/messages", json={"messages": [message]}).raise_for_status().json()
    http.put(f"/agents/{agent}/messages/{reply['messages'][0]['id']}/pin").raise_for_status()
    own = [f"/agents/key:ada/{part}" for part in ("messages", "skills", "skills/brew")]
    return [*own, "/templates/support", f"/usage?agent_id={agent}"]


def record(folder):
    with (
        ScriptedModel() as model,
        Server(model, {"PERDURE_APPROVAL_SECONDS": A_CENTURY}) as server,
        httpx2.Client(base_url=f"{server.url}/v1", timeout=60) as http,
    ):
        fleet_paths, (agents, run) = fill_fleet(http, model), fill(http, model)
        parts = ("messages", "core-memory/blocks", "facts", "files", "schedule")
        paths = [*(f"/agents/{agents[-1]}/{part}" for part in parts), f"/conversations/?agent_id={agents[-1]}"]
        known = {
            "agents": agents,
            "run": run,
            "answers": {path: http.get(path).raise_for_status().json() for path in [*paths, *fleet_paths]},
        }
        folder.mkdir()
        (folder / "known.json").write_text(json.dumps(known) + "\n")
        (folder / "agent.af").write_text(json.dumps(http.get(f"/agents/{agents[0]}/export").json()) + "\n")
        command = [sys.executable, "-m", "perdure", "backup", folder / "backup.tar", "--data-dir", server.data_dir]
        subprocess.run(command, check=True, env=server.environment)


if __name__ == "__main__":
    record(Path(__file__).with_name(sys.argv[1]))

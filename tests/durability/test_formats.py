"""What earlier versions stored opens whole. `unit/test_histories.py` replays their histories."""

import json

import httpx2
import pytest

from perdure.embedded.backups import restore
from perdure.settings import Settings
from perdure.testing import ScriptedModel, Server
from tests.support.helpers import ROOT, eventually


def within(old, new):
    """Later versions may add fields."""
    if isinstance(old, dict):
        return {name: within(value, new.get(name)) for name, value in old.items()}
    return [within(*pair) for pair in zip(old, new, strict=True)] if isinstance(old, list) else new


@pytest.mark.parametrize("name", ["1", "2"])
def test_a_stored_format_opens_and_its_agents_carry_on(name):
    folder = ROOT / "tests/formats" / name
    known = json.loads((folder / "known.json").read_text())
    with ScriptedModel() as model:
        server = Server(model)
        restore(Settings(data_dir=server.data_dir, database_url=None), folder / "backup.tar")
        with server, httpx2.Client(base_url=f"{server.url}/v1", timeout=60) as http:
            for path, answer in known["answers"].items():
                assert within(answer, http.get(path).json()) == answer, path
            assert {http.get(f"/steps/{step['id']}/trace").json()["exact"] for step in http.get("/steps/").json()} == {
                True
            }
            eventually(lambda: http.get(f"/runs/{known['run']}").json()["status"] == "completed")
            (approval,) = http.get("/approvals/").json()
            run_id = http.post(f"/approvals/{approval['id']}", json={"approve": True}).json()["next_run_id"]
            eventually(lambda: '"tool_return":"7"' in http.get(f"/runs/{run_id}/messages").text)
            imported = http.post("/agents/import", files={"file": (folder / "agent.af").read_bytes()}).json()[
                "agent_ids"
            ]
            for agent in (*known["agents"], *imported):
                assert (
                    http.post(f"/agents/{agent}/messages", json={"input": "Hi"}).json()["messages"][0]["content"]
                    == "OK."
                )
                assert (
                    "by the wall" in http.get(f"/agents/{agent}/archival-memory/search", params={"query": "hive"}).text
                )
                assert "Porto" in http.get(f"/agents/{agent}/context").json()["facts"]

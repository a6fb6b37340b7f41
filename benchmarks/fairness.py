"""One tenant's turns while another holds 5,000 queued runs, 500 hanging webhooks, a large upload and a large delete."""

import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import quantiles

import httpx2
from harness import BLOCKS, ApiServer, give_a_past, instant, report, sql
from ingestion import document

from perdure.settings import LOCAL_EMBEDDING
from perdure.testing import ScriptedModel

AGENTS, QUEUED, WEBHOOKS, PAGES, MESSAGES, TURNS = 100, 5_000, 500, 500, 100_000, 200
SETTINGS = {"PERDURE_EMBEDDING": LOCAL_EMBEDDING, "PERDURE_PRIVATE_HOSTS": "127.0.0.1"}
LOAD = {
    "queued runs": "runs WHERE status = 'created'",
    "webhooks": "outbox WHERE channel = 'http'",
    "unfinished files": "files WHERE status <> 'completed'",
    "messages to remove": "messages WHERE agent_id IN (SELECT id FROM agents WHERE tenant_id = '(deleted)')",
}


class Tenant:
    def __init__(self, server, handle, name):
        command = [sys.executable, "-m", "perdure", "keys", "create", "--tenant", name, "--json"]
        made = subprocess.run(
            [*command, "--data-dir", server.data_dir], capture_output=True, env=server.environment, check=True
        )
        headers = {"authorization": f"Bearer {json.loads(made.stdout)['key']}"}
        self.http, self._handle = httpx2.Client(base_url=f"{server.url}/v1", headers=headers, timeout=600), handle
        time.sleep(1.5)  # For the key to take effect.

    def post(self, path, **body):
        return self.http.post(path, json=body).raise_for_status().json()

    def create_agent(self, _=None):
        return self.post("/agents/", model=self._handle, memory_blocks=BLOCKS)["id"]

    def turn_at_95(self):
        agent, samples = self.create_agent(), []
        for _ in range(TURNS + 1):
            started = time.perf_counter()
            self.post(f"/agents/{agent}/messages", input="How are you today?")
            samples.append((time.perf_counter() - started) * 1000)
            time.sleep(0.05)
        return quantiles(samples[1:], n=20)[-1]


def load(server):
    return {name: sql(server, f"SELECT count(*) FROM {rows}")[0][0] for name, rows in LOAD.items()}


with (
    ScriptedModel() as model,
    ApiServer(model, SETTINGS) as server,
    server.worker(),
    socket.create_server(("127.0.0.1", 0), backlog=4096) as hanging,  # It accepts nobody.
    ThreadPoolExecutor(8) as pool,
):
    greedy, modest = (Tenant(server, instant(model), name) for name in ("greedy", "modest"))
    greedy.post(f"/agents/{(large := greedy.create_agent())}/messages", input="Hi")
    give_a_past(server, large, MESSAGES)
    agents, book = list(pool.map(greedy.create_agent, range(AGENTS))), document(PAGES)
    hook = {"callback_url": f"http://127.0.0.1:{hanging.getsockname()[1]}/"}

    def enqueue(times, **fields):
        list(
            pool.map(
                lambda n: greedy.post(f"/agents/{agents[n % AGENTS]}/messages/async", input="Hi", **fields),
                range(times),
            )
        )

    modest.post(f"/agents/{modest.create_agent()}/archival-memory", text="This loads the embedding model.")
    quiet = modest.turn_at_95()
    enqueue(WEBHOOKS, **hook)
    while (now := load(server))["webhooks"] < WEBHOOKS or now["queued runs"] < QUEUED + 200:
        enqueue(200) if now["queued runs"] < QUEUED + 200 else time.sleep(1)
    folder = greedy.post("/folders/", name="books")["id"]
    greedy.http.post(f"/folders/{folder}/upload", files={"file": ("book.pdf", book)}).raise_for_status()
    greedy.http.delete(f"/agents/{large}").raise_for_status()
    print("Before:", load(server))
    loaded = modest.turn_at_95()
    print("After: ", load(server))
print(f"At the 95th percentile a turn takes {quiet:.0f} ms when it is quiet, and {loaded:.0f} ms under that load")
report(("a turn beside a greedy tenant, over alone", loaded / quiet, 3, "x"))

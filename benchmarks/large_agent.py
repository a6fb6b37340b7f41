"""The memory that exporting, importing, forking and deleting an agent of 100,000 messages add to a process.

Then an import and a delete are each cut off by a kill.
"""

import asyncio
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import psutil
from harness import Api, give_a_past, instant, report, sql

from perdure.testing import ScriptedModel, Server

MESSAGES = int(sys.argv[1]) if sys.argv[1:] else 100_000
# Indexing the copies would be measured with whatever came next.
SETTINGS = {"PERDURE_INDEX_SECONDS": "3600"}


def added_megabytes(server, work):
    """In a fresh process, since one that has grown keeps its memory."""
    server.stop()
    server.start()
    time.sleep(3)
    process, started = psutil.Process(server.pid), time.monotonic()
    before = peak = process.memory_info().rss
    with ThreadPoolExecutor() as pool:
        working = pool.submit(work)
        while not working.done():
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
    working.result()
    return f"{work.__name__}, in {time.monotonic() - started:.0f} s", (peak - before) / 2**20, 150, "MB"


def sizes(server):
    return dict(sql(server, "SELECT a.id, (SELECT count(*) FROM messages WHERE agent_id = a.id) FROM agents a"))


async def prepare(server, handle):
    api = Api(server, handle)
    await api.turn(agent := await api.create_agent())
    give_a_past(server, agent, MESSAGES)
    return agent, (await api.post(f"/agents/{agent}/messages", input="Hi"))["messages"][0]["step_id"]


with (
    ScriptedModel() as model,
    Server(model, SETTINGS) as server,
    httpx2.Client(base_url=f"{server.url}/v1", timeout=3600, limits=httpx2.Limits(max_keepalive_connections=0)) as http,
    tempfile.TemporaryFile() as file,
):
    agent, step = asyncio.run(prepare(server, instant(model)))

    def export():
        with http.stream("GET", f"/agents/{agent}/export") as answer:
            file.writelines(answer.raise_for_status().iter_bytes())

    def import_():
        file.seek(0)
        http.post("/agents/import", files={"file": file}).raise_for_status()

    def fork():
        http.post(f"/steps/{step}/fork").raise_for_status()

    def delete(kill=False):
        http.delete(f"/agents/{(doomed := max(sizes(server)))}").raise_for_status()
        while kill and sizes(server)[doomed] >= MESSAGES:
            time.sleep(0.2)
        if kill:
            server.kill()
            server.start()
        while sql(server, "SELECT 1 FROM agents WHERE id = %s", doomed):
            time.sleep(1)

    results = [added_megabytes(server, work) for work in (export, import_, fork, delete)]
    whole = sizes(server)
    assert len(whole) == 2, whole
    assert min(whole.values()) > MESSAGES, whole
    with ThreadPoolExecutor() as pool:
        pool.submit(import_)
        while not sql(server, "SELECT 1 FROM pg_stat_activity WHERE query LIKE 'INSERT INTO messages%%'"):
            time.sleep(0.05)
        server.kill()
    server.start()
    assert sizes(server) == whole, "a killed import must leave nothing"
    delete(kill=True)
    assert len(sizes(server)) == 1
report(*results)

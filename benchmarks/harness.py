"""What the benchmarks share: a server with an instant model, the bare Temporal peer, and the report."""

import asyncio
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from random import Random
from urllib.parse import urlsplit
from uuid import uuid4

import psycopg
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from perdure.embedded.postgres import Postgres
from perdure.embedded.server import ServerProcess
from perdure.store.db.schema import metadata
from perdure.testing import Server

BLOCKS = [{"label": "persona", "value": "I am helpful."}, {"label": "human", "value": "Name: Ada"}]
WORDS = [word for word in (Path(__file__).parent.parent / "LICENSE").read_text().split() if word.isalpha()]
random = Random(1)


def question():
    return " ".join(random.choices(WORDS, k=15))


def reply():
    return " ".join(random.choices(WORDS, k=40))


def history(turns):
    """Messages after which that many timed turns have 400 before them, on average."""
    pairs = ([("user", question()), ("assistant", reply())] for _ in range(200 - turns // 2 - 1))
    return [{"role": role, "content": text} for pair in pairs for role, text in pair]


@activity.defn
async def nothing() -> None:
    pass


@workflow.defn
class Bare:
    @workflow.run
    async def run(self) -> None:
        await workflow.wait_condition(lambda: False)

    @workflow.update
    async def turn(self) -> None:
        await workflow.execute_activity(nothing, start_to_close_timeout=timedelta(seconds=10))


@asynccontextmanager
async def bare_temporal(server):
    """Yields a function that starts a bare workflow on the server's own Temporal, and returns its turn."""
    client = await Client.connect(server.temporal_address)

    async def start():
        handle = await client.start_workflow(Bare.run, id=f"bare-{uuid4()}", task_queue="bare")
        return lambda: handle.execute_update(Bare.turn)

    runner = UnsandboxedWorkflowRunner()
    async with Worker(client, task_queue="bare", workflows=[Bare], activities=[nothing], workflow_runner=runner):
        yield start


class ApiServer(Server):
    """Leaves the turns to `worker()`, as a deployment does."""

    _COMMAND = "api"

    def worker(self):
        return ServerProcess(self.data_dir, 0, self.environment, "worker")


class Api:
    def __init__(self, server, handle, question=lambda: "How are you today?"):
        self.handle, self._question = handle, question
        # Not httpx's asynchronous client, whose pool takes time by the square of its connections.
        self._local, self._port, self._threads = threading.local(), urlsplit(server.url).port, ThreadPoolExecutor(500)

    async def post(self, path, **body):
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._post, path, body)

    def _post(self, path, body):
        if time.monotonic() > getattr(self._local, "fresh_until", 0):
            self._local.connection = HTTPConnection("127.0.0.1", self._port, timeout=600)
        self._local.connection.request("POST", f"/v1{path}", json.dumps(body), {"content-type": "application/json"})
        answer = self._local.connection.getresponse()
        content, self._local.fresh_until = answer.read(), time.monotonic() + 60
        assert answer.status == 200, content
        return json.loads(content)

    async def create_agent(self, **fields):
        return (await self.post("/agents/", **{"model": self.handle, "memory_blocks": BLOCKS, **fields}))["id"]

    async def turn(self, agent_id):
        answer = await self.post(f"/agents/{agent_id}/messages", input=self._question())
        assert answer["messages"][-1]["message_type"] == "assistant_message", answer

    async def start_agent(self, **fields):
        """Returns its turn."""
        return partial(self.turn, await self.create_agent(**fields))

    async def load_embedding_model(self):
        """So that its loading is not timed, though its work is."""
        await self.post(f"/agents/{await self.create_agent()}/archival-memory", text="A note.")


def instant(model, provider="openai", reply=lambda: "OK."):
    """A script that forgets its requests, so that they do not burden this process's collector."""

    def answer(_):
        del script.requests[:-1]
        return reply()

    script = model.script(provider=provider, otherwise=answer)
    return script.handle


async def caught_up(server):
    """Waits for background indexing and embedding, so that a peer does not pay for them."""
    behind = (
        "SELECT 1 FROM conversations WHERE indexed_until < next_position "
        "UNION SELECT 1 FROM spaces WHERE embedded_until < size"
    )
    while sql(server, behind):
        await asyncio.sleep(0.5)


async def timed(turn, times):
    """Milliseconds for each of some turns, taken back to back after one that is not counted."""
    await turn()
    samples = []
    for _ in range(times):
        started = time.perf_counter()
        await turn()
        samples.append((time.perf_counter() - started) * 1000)
    await asyncio.sleep(0.2)
    return samples


async def rate(start, agents=32, turns_each=15):
    """Turns a second, when each agent is sent its next message as soon as it replies."""
    turns = [await start() for _ in range(agents)]
    await asyncio.gather(*(turn() for turn in turns))

    async def repeat(turn):
        for _ in range(turns_each):
            await turn()

    started = time.perf_counter()
    await asyncio.gather(*map(repeat, turns))
    return agents * turns_each / (time.perf_counter() - started)


def database_url(server):
    postgres = Postgres(server.data_dir, server.data_dir)
    assert postgres.is_run_by_another()
    return postgres.url


def sql(server, query, *parameters):
    with psycopg.connect(database_url(server), autocommit=True) as connection:
        cursor = connection.execute(query, parameters)
        return cursor.fetchall() if cursor.description else None


def multiply(server, table, times, where, **changed):
    names = [f'"{column.name}"' for column in metadata.tables[table].c if column.name != "ordinal"]
    values = [changed.get(name.strip('"'), name) for name in names]
    copies = f"SELECT {', '.join(values)} FROM generate_series(1, {times}) n, {table} WHERE {where}"
    sql(server, f"INSERT INTO {table} ({', '.join(names)}) {copies}")


def give_a_past(server, agent_id, messages):
    """Copies the agent's one turn with SQL, and leaves the copies out of its window."""
    own = f"agent_id = '{agent_id}'"
    ids = {name: f"left({name}, -36) || md5({name} || n)::uuid" for name in ("id", "turn_id", "run_id", "step_id")}
    sql(server, f"UPDATE conversations SET next_position = {messages + 3}, indexed_until = {messages + 3} WHERE {own}")
    multiply(server, "runs", messages // 2, own, **ids)
    multiply(server, "steps", messages // 2, own, **ids)
    multiply(server, "messages", messages // 2, f"{own} AND position > 0", **ids, position="position + 2 * n")
    sql(server, f"""UPDATE conversations SET "window" = '{{"start": {messages + 3}}}' WHERE {own}""")
    sql(server, "VACUUM ANALYZE")
    sql(server, "CHECKPOINT")


class AtLeast(float):
    """A target that is a floor."""


def report(*results):
    """Prints (name, value, target, unit) rows, and exits with 1 if a value misses its target."""
    met = [value >= target if isinstance(target, AtLeast) else value <= target for _, value, target, _ in results]
    for (name, value, target, unit), ok in zip(results, met, strict=True):
        print(f"{name:42}{value:8.2f}{unit:3} target {target}{unit}  {'ok' if ok else 'MISSED'}")
    sys.exit(not all(met))

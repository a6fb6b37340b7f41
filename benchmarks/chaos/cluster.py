"""Postgres, Temporal, two API processes and two workers, each of which can be killed and started by itself."""

import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import psycopg

from perdure.embedded import programs
from perdure.embedded.postgres import Postgres
from perdure.embedded.server import ServerProcess
from perdure.embedded.service import free_port
from perdure.embedded.temporal import Temporal
from perdure.settings import load_settings
from perdure.testing.server import isolated_environment

# A provider's outage is over in seconds here, so the waits for one are short. Takeover keeps its defaults.
SETTINGS = {
    "PERDURE_MODEL_TIMEOUT_SECONDS": "6",
    "PERDURE_QUERY_SECONDS": "10",
    "PERDURE_RETRY_FIRST_SECONDS": "0.3",
    "PERDURE_RETRY_LONGEST_SECONDS": "2",
    "PERDURE_HISTORY_EVENTS": "200",
    "PERDURE_DRAIN_SECONDS": "0.5",
    "PERDURE_PRICES": '{"openai-proxy/*": {"input": 1, "output": 1}}',
    "PERDURE_EMBEDDING": "openai/scripted-16",
    "PERDURE_LIMITS__OPENAI_PROXY__CONCURRENT": "20",
}


@dataclass
class Cluster:
    folder: Path
    postgres: Postgres
    temporal: Temporal
    apis: list[ServerProcess]
    workers: list[ServerProcess]

    def connect(self):
        return psycopg.connect(self.postgres.url, connect_timeout=5)

    def sql(self, query, *parameters):
        with self.connect() as connection:
            cursor = connection.execute(query, parameters)
            return cursor.fetchall() if cursor.description else None

    def effects(self):
        return self._marks_in("effects")

    def unfinished_effects(self):
        return Counter(self.effects()) - Counter(self._marks_in("ended"))

    def _marks_in(self, name):
        return [line for file in self.folder.glob(f"effects/*/{name}") for line in file.read_text().split()]

    def log_lines(self):
        return [line for process in (*self.apis, *self.workers) for line in process.log.read_text().splitlines()]


def kill_service(service):
    leader = psutil.Process(service.pid)
    for process in (leader, *leader.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def start_service(service):
    service.start(service.port or None)
    service.wait_until_ready()


@contextmanager
def running(folder, model, sabotage=None, apis=2, workers=2):
    (folder / "logs").mkdir()
    cache = load_settings().cache_dir
    postgres = Postgres(folder, programs.install(programs.POSTGRES, cache))
    temporal = Temporal(folder, programs.install(programs.TEMPORAL, cache))
    with ExitStack() as stack:
        for service in (postgres, temporal):
            stack.callback(service.stop)
            start_service(service)
        environment = (
            isolated_environment() | {"OPENAI_BASE_URL": f"{model.url}/v1", "OPENAI_API_KEY": "scripted"} | SETTINGS
        )
        environment |= {
            "PERDURE_DATABASE_URL": postgres.url,
            "PERDURE_TEMPORAL_ADDRESS": temporal.address,
            "PERDURE_TOOL_FILES_DIR": str(folder / "effects"),
        }

        def process(command, number):
            made = ServerProcess(folder / f"{command}-{number}", free_port(), environment, command)
            if sabotage and command == "worker":
                made.program = [sys.executable, str(Path(__file__).with_name("sabotage.py")), sabotage]
            stack.callback(made.kill)
            return made

        cluster = Cluster(
            folder,
            postgres,
            temporal,
            [process("api", n) for n in range(apis)],
            [process("worker", n) for n in range(workers)],
        )
        subprocess.run([sys.executable, "-m", "perdure", "migrate"], env=environment, check=True, capture_output=True)
        with ThreadPoolExecutor() as pool:
            list(pool.map(ServerProcess.start, [*cluster.apis, *cluster.workers]))
        yield cluster

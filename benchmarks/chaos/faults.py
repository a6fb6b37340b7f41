"""The faults. Each heals by itself, and those with different targets overlap."""

import asyncio
import os
import signal
import time
from collections import defaultdict
from contextlib import suppress
from itertools import repeat

import psycopg

from benchmarks.chaos.cluster import kill_service, start_service
from perdure.domain.errors import SetupError
from perdure.testing import Answer, Fault
from tests.support.database_faults import full_disk, silent_connections

WEIGHTS = {
    "kill_worker": 4,
    "kill_worker_between_edits": 1,
    "kill_worker_in_a_tool": 1,
    "freeze_worker": 1,
    "kill_api": 3,
    "kill_temporal": 2,
    "kill_postgres": 2,
    "provider_fails": 4,
    "provider_hangs": 2,
    "provider_never_stops": 2,
    "postgres_disk_is_full": 1,
    "postgres_falls_silent": 1,
    "costly_input": 2,
}
_FAILURES = [Fault(500), Fault(503), Fault(429, headers={"retry-after": "1"}), Answer("Half a reply", drop=True)]
_BLOCKED_BY = "SELECT 1 FROM pg_stat_activity WHERE %s = ANY(pg_blocking_pids(pid))"
LONGEST_AMBUSH_SECONDS = 45  # A worker's first turn is slow on a busy machine.
AMBUSHES = 3
LONGEST_FREEZE_SECONDS = 150
# Left to themselves, faults come faster than processes start, and then strike a system that is doing nothing.
PACED_SHARE, RUNS_BETWEEN, LONGEST_STALL_SECONDS = 0.7, 4, 180


class Faults:
    def __init__(self, cluster, provider, costly, random):
        self._cluster, self._provider, self._costly, self._random = cluster, provider, costly, random
        self._busy, self._is_one_frozen = defaultdict(asyncio.Lock), False
        self.under_way = self.overtaken = 0  # Runs, when a worker was frozen; and those that ended before it thawed.
        self.stalls = []  # For each paced fault, the seconds that it waited for runs to end, and the faults before it.

    async def inject(self, kinds, gap):
        async with asyncio.TaskGroup() as healing:
            for number, kind in enumerate(kinds):
                await asyncio.sleep(self._random.uniform(0, gap * 2))
                if number and self._random.random() < PACED_SHARE:
                    self.stalls.append((await asyncio.to_thread(self._await_progress), kinds[:number][-4:]))
                targets = self._targets(kind)
                self._random.shuffle(targets)
                while "worker" in kind and self._is_one_frozen:  # The other must live to take its work over.
                    await asyncio.sleep(0.1)
                self._is_one_frozen |= kind == "freeze_worker"
                while not (free := [target for target in targets if not self._busy[id(target)].locked()]):
                    await asyncio.sleep(0.1)
                await self._busy[id(free[0])].acquire()
                if number % 25 == 24:
                    print(f"{number + 1} faults", flush=True)
                healing.create_task(self._strike(kind, free[0], self._random.random()))

    def _await_progress(self):
        started, wanted = time.monotonic(), len(self._runs("completed")) + RUNS_BETWEEN
        _wait_until(lambda: len(self._runs("completed")) >= wanted, LONGEST_STALL_SECONDS, 0.3)
        return time.monotonic() - started

    def _targets(self, kind):
        cluster = self._cluster
        every = {
            "worker": cluster.workers,
            "api": cluster.apis,
            "temporal": [cluster.temporal],
            "postgres": [cluster.postgres],
            "provider": [self._provider],
            "input": [self._costly],
        }
        return next([*targets] for name, targets in every.items() if name in kind)

    async def _strike(self, kind, target, chance):
        await asyncio.to_thread(getattr(self, kind), target, chance)
        self._is_one_frozen &= kind != "freeze_worker"
        self._busy[id(target)].release()

    def kill_worker(self, process, _):
        process.kill()
        if not _wait_until(lambda: _starts(process), 120):  # As an orchestrator would: Postgres may be down just now.
            process.start()

    kill_api = kill_worker

    def kill_worker_between_edits(self, worker, _):
        """Holds the shared blocks until an agent, having edited its own, waits for one."""
        with suppress(psycopg.OperationalError), self._cluster.connect() as connection:
            connection.execute("SELECT FROM blocks WHERE label = 'team' FOR NO KEY UPDATE")
            _wait_until(lambda: self._cluster.sql(_BLOCKED_BY, connection.info.backend_pid), LONGEST_AMBUSH_SECONDS)
            worker.kill()
        self.kill_worker(worker, _)

    def kill_worker_in_a_tool(self, worker, _):
        """On a busy machine the tool may end before the kill comes, and then it is tried again."""
        for _attempt in range(AMBUSHES):
            if self._ambush(worker):
                return

    def _ambush(self, worker):
        before = self._cluster.unfinished_effects()
        _wait_until(lambda: self._cluster.unfinished_effects() - before, LONGEST_AMBUSH_SECONDS)
        worker.kill()
        cut_short = self._cluster.unfinished_effects() - before
        self.kill_worker(worker, None)
        return bool(cut_short)

    def freeze_worker(self, worker, _):
        """Until every run that was under way has been finished by the other."""
        _wait_until(lambda: self._runs("running"), 10)
        os.kill(worker.pid, signal.SIGSTOP)
        before = self._runs("running")
        _wait_until(lambda: not before & self._runs("running"), LONGEST_FREEZE_SECONDS, 1)
        self.under_way += len(before)
        self.overtaken += len(before - self._runs("running"))
        os.kill(worker.pid, signal.SIGCONT)
        time.sleep(2)  # For it to do its worst, before it can be killed.

    def _runs(self, status):
        while True:
            with suppress(psycopg.OperationalError):
                return set(self._cluster.sql("SELECT id FROM runs WHERE status = %s", status))
            time.sleep(0.5)

    def kill_temporal(self, service, chance):
        kill_service(service)
        time.sleep(chance * 2)
        start_service(service)

    kill_postgres = kill_temporal

    def postgres_disk_is_full(self, _, chance):
        with full_disk(self._cluster.sql):
            time.sleep(1 + chance * 3)

    def postgres_falls_silent(self, _, chance):
        """For shorter than a query's deadline, or longer."""
        with silent_connections(self._cluster.sql):
            time.sleep(2 + chance * 16)

    def costly_input(self, costly, chance):
        costly.strike(chance)

    def provider_never_stops(self, provider, _):
        _trouble(
            provider, Answer(events=repeat({"choices": [{"index": 0, "delta": {"content": "on and " * 2000}}]})), 1
        )

    def provider_fails(self, provider, chance):
        _trouble(provider, _FAILURES[int(chance * len(_FAILURES))], 2)

    def provider_hangs(self, provider, chance):
        _trouble(provider, Answer("Too late", **{"wait" if chance < 0.5 else "stall": 30}), 1.5)


def _starts(process):
    with suppress(SetupError):
        process.start()
        return True
    return False


def _trouble(provider, answer, seconds):
    provider.trouble = answer
    time.sleep(seconds)
    provider.trouble = None


def _wait_until(condition, seconds, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(pause)
    return bool(met)

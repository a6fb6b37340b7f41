import asyncio
import time
from random import Random
from typing import NamedTuple

from benchmarks.chaos import checker, cluster
from benchmarks.chaos.faults import LONGEST_STALL_SECONDS, Faults
from benchmarks.chaos.workload import TASKS, Provider, Senders, create_agents
from perdure.testing import ScriptedModel

SETTLING_SECONDS = 180  # After the last fault has healed. A run that is not over by then is stuck.


class Verdict(NamedTuple):
    violations: list[str]
    counts: dict[str, int]


def run_trial(folder, kinds, *, agents, seed, tasks=TASKS, gap=0.5, pause=5.0, sabotage=None, **processes):
    """`gap` is the mean seconds between faults, and `pause` between an idle agent's bursts of messages."""
    with ScriptedModel() as model, cluster.running(folder, model, sabotage, **processes) as running:
        provider = Provider(model)
        senders = Senders(running, create_agents(running, provider.script.handle, agents), seed, tasks, pause)
        faults = Faults(running, provider, Random(seed))
        asyncio.run(_torment(senders, faults, kinds, gap))
        sent = sum(map(len, senders.acknowledged.values()))
        _settle(running, sent)
        stored = checker.Stored(running)
    found = checker.violations(stored, senders.acknowledged)
    found += [f"prompt: {refusal}" for refusal in provider.script.refusals]
    found += [f"stall: after {before}" for seconds, before in faults.stalls if seconds >= LONGEST_STALL_SECONDS]
    counts = {
        "acknowledged": sent,
        **stored.counts(),
        "runs under way at a freeze": faults.under_way,
        "runs finished during a freeze": faults.overtaken,
        "seconds of the longest stall": round(max(faults.stalls, default=[0])[0]),
    }
    return Verdict(found, counts)


async def _torment(senders, faults, kinds, gap):
    async with asyncio.TaskGroup() as group:
        group.create_task(senders.run())
        await asyncio.sleep(2)
        await faults.inject(kinds, gap)
        senders.stopping.set()


def _settle(running, sent):
    progress = "SELECT count(idempotency_key), count(*) FILTER (WHERE stop_reason IS NULL) FROM runs"
    deadline = time.monotonic() + SETTLING_SECONDS
    while running.sql(progress) != [(sent, 0)] and time.monotonic() < deadline:
        time.sleep(0.5)

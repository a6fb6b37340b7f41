import asyncio
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from random import Random
from typing import NamedTuple

from benchmarks.chaos import checker, cluster
from benchmarks.chaos.chores import Chores, CostlyInputs
from benchmarks.chaos.faults import LONGEST_STALL_SECONDS, Faults
from benchmarks.chaos.workload import TASKS, Provider, Senders, create_agents
from perdure.testing import ScriptedModel

SETTLING_SECONDS = 180  # After the last fault has healed. A run that is not over by then is stuck.


class Verdict(NamedTuple):
    violations: list[str]
    counts: dict[str, int]


def run_trial(folder, kinds, *, agents, seed, tasks=TASKS, gap=0.5, pause=5.0, sabotage=None, **processes):
    """`gap` is the mean seconds between faults, and `pause` between chores and between bursts of messages.

    With `sabotage` no chores are done, so that a fault that lies in wait strikes one of `tasks` and nothing else.
    """
    with ScriptedModel() as model, cluster.running(folder, model, sabotage, **processes) as running:
        provider = Provider(model)
        senders = Senders(running, create_agents(running, provider.script.handle, agents), seed, tasks, pause)
        faults = Faults(running, provider, CostlyInputs(running, model), Random(seed))
        chores, agent_ids = Chores(running, model, provider, seed, pause), [*senders.acknowledged]
        with chores.jobs.served(running), ThreadPoolExecutor(12) as pool, ExitStack() as ending:
            ending.callback(chores.settled.set)
            ending.callback(chores.stopping.set)
            approving = pool.submit(chores.approve)
            loops = [] if sabotage else [pool.submit(loop) for loop in chores.loops()]
            asyncio.run(_torment(senders, faults, kinds, gap))
            chores.stopping.set()
            wait(loops)
            sent = sum(map(len, senders.acknowledged.values()))
            _settle(running, agent_ids, sent, is_sabotaged=bool(sabotage))
        stored = checker.Stored(running, agent_ids)
        found = checker.violations(stored, senders.acknowledged)
        if not sabotage:
            found += checker.chore_violations(running, chores, agent_ids)
    found += [f"chore: {loop.exception()!r}" for loop in (approving, *loops) if loop.exception()]
    found += [
        f"prompt: {refusal}"
        for script in (provider.script, chores.script, chores.on_call.script, chores.jobs.script)
        for refusal in script.refusals
    ]
    found += [f"stall: after {before}" for seconds, before in faults.stalls if seconds >= LONGEST_STALL_SECONDS]
    counts = {
        "acknowledged": sent,
        **stored.counts(),
        **chores.on_call.counts(),
        **chores.jobs.counts(),
        "schedules": sum(chores.scheduled.values()),
        "messages read in sleep-time": len(chores.noted),
        "erasures": len(chores.erased),
        "long erasures and purges": len(chores.long_erasures),
        "rollouts": chores.rollouts,
        "deleted agents": len(chores.deleted),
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


def _settle(running, agent_ids, sent, is_sabotaged):
    taken = "SELECT count(idempotency_key) FROM runs WHERE agent_id = ANY(%s)"
    left = [
        "runs WHERE stop_reason IS NULL",
        "waits WHERE resolved_at IS NULL",
        "erasure_jobs WHERE completed_at IS NULL",
        "outbox",
        "reflections WHERE due_at IS NOT NULL",
        "agents WHERE tenant_id <> 'default'",
    ]
    if is_sabotaged:  # With no fence, calls leave waits behind.
        left = ["runs WHERE stop_reason IS NULL AND agent_id = ANY(%s)"]
    progress = f"SELECT ({taken}), EXISTS ({' UNION '.join(f'SELECT 1 FROM {rows}' for rows in left)})"
    deadline, parameters = time.monotonic() + SETTLING_SECONDS, [agent_ids] * progress.count("%s")
    while running.sql(progress, *parameters) != [(sent, False)] and time.monotonic() < deadline:
        time.sleep(0.5)

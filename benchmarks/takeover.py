"""How long after its worker is killed, or frozen, in the middle of a model call, another worker asks again."""

import asyncio
import os
import signal
import threading
import time
from statistics import median

from harness import Api, ApiServer, report

from perdure.testing import Answer, ScriptedModel

TRIALS = {signal.SIGKILL: 3, signal.SIGSTOP: 2}


async def trial(server, model, number):
    script = model.script(Answer(wait=threading.Event()))
    api = Api(server, script.handle)
    first, second = server.worker(), server.worker()
    with first:
        turn = asyncio.create_task(api.turn(await api.create_agent()))
        await asyncio.to_thread(script.wait_for_requests, 1)
        with second:
            await asyncio.sleep(2)
            os.kill(first.pid, number)
            started = time.perf_counter()
            await asyncio.to_thread(script.wait_for_requests, 2, 300)
            seconds = time.perf_counter() - started
            await turn
            first.kill()
    return seconds


with ScriptedModel() as model, ApiServer(model) as server:
    killed, frozen = ([asyncio.run(trial(server, model, number)) for _ in range(n)] for number, n in TRIALS.items())
for name, samples in (("killed", killed), ("frozen", frozen)):
    print(f"{name}: median {median(samples):.1f} s, from {min(samples):.1f} to {max(samples):.1f} s")
report(("resumption after a kill, at worst", max(killed), 10, "s"))

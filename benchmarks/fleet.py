"""A rollout and a rollback for 50,000 agents against 50, a turn on a template, a month's report, and a retention.

The fleet and its million runs are written with SQL, as copies of one real agent's rows and one real run's usage.
"""

import asyncio
import sys
from functools import partial
from itertools import count
from statistics import median, quantiles

import httpx2
from harness import BLOCKS, Api, caught_up, give_a_past, instant, multiply, report, sql, timed

from perdure.testing import ScriptedModel, Server

AGENTS = int(sys.argv[1]) if sys.argv[1:] else 50_000
RUNS, EXPIRED_MESSAGES = AGENTS * 20, 20_000
ROUNDS, TURNS = 8, 20
# The copies have no workflows, and need none.
SETTINGS = {"PERDURE_PRICES": '{"openai/*": {"input": 1, "output": 5}}', "PERDURE_RESTORE_SWEEP_SECONDS": "1e6"}
edits = count()


async def send(http, method, path, **options):
    return (await http.request(method, path, **options)).raise_for_status()


async def apply(http, handle, name):
    agent = {"model": handle, "memory_blocks": BLOCKS, "description": f"Edit {next(edits)}"}
    await send(http, "PUT", f"/templates/{name}", json={"agent": agent})


async def alternating(*works, times):
    samples = [[] for _ in works]
    for _ in range(ROUNDS):
        for work, found in zip(works, samples, strict=True):
            found += await timed(work, times)
    return [*map(median, samples)]


async def turns(server, api):
    plain, templated = [], []
    for _ in range(ROUNDS):
        for found, fields in ((plain, {}), (templated, {"template": "large", "model": None})):
            found += await timed(await api.start_agent(**fields), TURNS)
            await caught_up(server)
    return median(plain), median(templated)


def give_a_month(server, agent_id):
    agent = f"left(agent_id, -36) || md5('{agent_id}' || mod(n, {AGENTS}))::uuid"
    moment = f"created_at - interval '30 days' * (1 - n::float / {RUNS})"
    multiply(
        server,
        "usage",
        RUNS,
        f"agent_id = '{agent_id}'",
        run_id="'run-' || gen_random_uuid()",
        agent_id=agent,
        created_at=moment,
    )
    sql(server, "VACUUM ANALYZE")
    sql(server, "CHECKPOINT")


async def beside_a_retention(server, api, http):
    """Another agent's turns at the 95th percentile: quiet, and while a long past expires."""
    await api.turn(old := await api.create_agent())
    give_a_past(server, old, EXPIRED_MESSAGES)
    for table in ("messages", "runs"):
        sql(server, f"UPDATE {table} SET created_at = created_at - interval '100 days' WHERE agent_id = %s", old)
    quiet = await timed(await api.start_agent(), 100)
    await send(http, "PATCH", f"/agents/{old}", json={"retention": 90})
    while not sql(server, "SELECT 1 FROM erasure_jobs"):
        await asyncio.sleep(0.5)
    busy = await timed(await api.start_agent(), 100)
    assert sql(server, "SELECT 1 FROM erasure_jobs"), "it ended before the turns did"
    await send(http, "PATCH", f"/agents/{old}", json={"retention": {}})
    return [median(each) for each in (quiet, busy)], [quantiles(each, n=20)[-1] for each in (quiet, busy)]


async def measure(server, api, http):
    (quiet, busy), tails = await beside_a_retention(server, api, http)
    print(f"A turn takes {quiet:.1f} ms, and {busy:.1f} ms beside a retention")
    print("At the 95th percentile, {:.0f} and {:.0f} ms".format(*tails))
    for name, size in (("small", 50), ("large", AGENTS)):
        await apply(http, api.handle, name)
        await api.turn(first := await api.create_agent(template=name, model=None))
        multiply(server, "agents", size - 1, f"id = '{first}'", id="left(id, -36) || md5(id || n)::uuid")
    give_a_month(server, first)
    names = ("small", "large")
    rollouts = await alternating(*(partial(apply, http, api.handle, name) for name in names), times=5)
    rollbacks = await alternating(
        *(partial(send, http, "POST", f"/templates/{name}/rollback") for name in names), times=5
    )
    plain, templated = await turns(server, api)
    print("A rollout takes {:.1f} and {:.1f} ms, and a rollback {:.1f} and {:.1f} ms".format(*rollouts, *rollbacks))
    print(f"A turn takes {plain:.1f} ms, and {templated:.1f} ms on a template")
    reports = []
    for group in ("model", "day", "template_version", "agent"):
        ask = partial(send, http, "GET", "/usage", params={"since": "2020-01-01", "group_by": group})
        assert sum(row["runs"] for row in (await ask()).json()) > RUNS
        reports.append((f"a month by {group}, over a turn", median(await timed(ask, 5)) / plain, 20, "x"))
    return [
        ("a rollout, large fleet over small", rollouts[1] / rollouts[0], 1.1, "x"),
        ("a rollback, large fleet over small", rollbacks[1] / rollbacks[0], 1.1, "x"),
        ("a turn on a template, over none", templated / plain, 1.1, "x"),
        ("a turn beside a retention, over quiet", busy / quiet, 1.25, "x"),
        *reports,
    ]


with ScriptedModel() as model, Server(model, SETTINGS) as server:
    http = httpx2.AsyncClient(base_url=f"{server.url}/v1", timeout=120)
    results = asyncio.run(measure(server, Api(server, instant(model)), http))
report(*results)

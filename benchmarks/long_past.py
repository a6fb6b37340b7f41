"""A turn of an agent with 1,000,000 stored messages, against one with the same window and no past.

The past is written with SQL, as copies of one real turn with its run and step, and is not indexed for search. The
agent without one is in another deployment, whose tables are small too.
"""

import asyncio
import sys
from functools import partial
from statistics import median

from harness import Api, caught_up, give_a_past, instant, report, sql, timed

from perdure.testing import ScriptedModel, Server

MESSAGES = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
ROUNDS, TURNS = 10, 20


async def measure(servers, handle):
    turns = []
    for server in servers:
        api = Api(server, handle)
        agent_id = await api.create_agent()
        await api.turn(agent_id)
        await caught_up(server)
        turns.append(partial(api.turn, agent_id))
    give_a_past(servers[1], agent_id, MESSAGES)
    samples = [[], []]
    for _ in range(ROUNDS):
        for server, turn, found in zip(servers, turns, samples, strict=True):
            found += await timed(turn, TURNS)
            await caught_up(server)
    return map(median, samples)


with ScriptedModel() as model, Server(model) as young, Server(model) as old:
    short, long = asyncio.run(measure([young, old], instant(model)))
    ((stored,),) = sql(old, "SELECT count(*) FROM messages")
print(f"A turn takes {short:.1f} ms with no past, and {long:.1f} ms after {stored} messages")
report(("a turn after a long past, over none", long / short, 1.1, "x"))

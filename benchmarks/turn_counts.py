"""What a plain turn does, counted: in Postgres's own log of statements, and in the workflow's history."""

import asyncio
import re
import sys
from collections import Counter
from itertools import groupby

from harness import Api, instant, report, sql
from temporalio.api.enums.v1 import EventType
from temporalio.client import Client

from perdure.testing import ScriptedModel, Server

TURNS = 20
# Sweeps run by the clock, whether or not there are turns. Indexing is done in batches, after them.
SETTINGS = {"PERDURE_WAKE_SWEEP_SECONDS": "3600", "PERDURE_INDEX_SECONDS": "3600"}
_STATEMENT = re.compile(r"\[(\d+)\] LOG: +(?:statement|execute [^:]+): (.*(?:\n\t.*)*)")
_ACTIONS = ("WORKFLOW_EXECUTION_SIGNALED", "ACTIVITY_TASK_SCHEDULED", "TIMER_STARTED")


def in_postgres(log):
    counts, open_transactions = Counter(), set()
    for process, statement in _STATEMENT.findall(log):
        if "outbox" in statement:  # Polled every second.
            continue
        counts["SQL statements"] += 1
        counts["transactions"] += process not in open_transactions
        if statement.startswith("BEGIN"):
            open_transactions.add(process)
        elif statement.startswith(("COMMIT", "ROLLBACK")):
            open_transactions.discard(process)
    return counts


def in_temporal(events):
    """Local activities that run in one workflow task are billed as one action."""
    kinds = [EventType.Name(event.event_type).removeprefix("EVENT_TYPE_") for event in events]
    local = sum(kind == "MARKER_RECORDED" for kind, _ in groupby(kinds))
    return {
        "workflow tasks": kinds.count("WORKFLOW_TASK_COMPLETED"),
        "history events": len(kinds),
        "billable actions": local + sum(map(kinds.count, _ACTIONS)),
    }


async def measure(server, api):
    async def take(turns):
        for _ in range(turns):
            await api.turn(agent)
            await asyncio.sleep(0.1)  # Until the workflow is at rest, as it is between a person's messages.
        return (await workflow.fetch_history()).events

    agent, log = await api.create_agent(), server.data_dir / "logs/postgres.log"
    workflow = (await Client.connect(server.temporal_address)).get_workflow_handle(agent)
    sql(server, "ALTER SYSTEM SET log_statement = 'all'")
    sql(server, "SELECT pg_reload_conf()")
    known, logged = len(await take(3)), len(log.read_text())
    events, statements = (await take(TURNS))[known:], log.read_text()[logged:]
    if "--show" in sys.argv:
        print(*(" ".join(text.split())[-150:] for _, text in _STATEMENT.findall(statements)[-40:]), sep="\n")
    return {**in_postgres(statements), **in_temporal(events)}


with ScriptedModel() as model, Server(model, SETTINGS) as server:
    counts = asyncio.run(measure(server, Api(server, instant(model))))
for name, count in counts.items():
    print(f"{name:20}{count / TURNS:6.1f}")
report(
    ("statements", counts["SQL statements"] / TURNS, 14, ""), ("transactions", counts["transactions"] / TURNS, 6, "")
)

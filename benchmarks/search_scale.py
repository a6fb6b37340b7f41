"""Search in an agent with 100,000 messages, against one with 1,000: first by exact scan, and then with an index.

python benchmarks/search_scale.py [SIZE] [--passages]

The text is generated, with a natural spread of word frequencies, and topics. The scripted model embeds it.
"""

import sys
import time
from datetime import UTC, datetime, timedelta
from statistics import fmean, median

import numpy as np
from harness import report, sql

from perdure.starter import Perdure
from perdure.testing import ScriptedModel, Server

SMALL, QUERIES, BATCH = 1_000, 60, 5_000
START = datetime(2020, 1, 1, tzinfo=UTC)
random = np.random.default_rng(1)
WORDS = [
    "".join(random.choice(list("bdfgklmnprt"), 4)) + "".join(random.choice(list("aiou"), 2)) for _ in range(20_000)
]
ODDS = np.cumsum(1 / np.arange(20, len(WORDS) + 20))
TOPICS = random.integers(len(WORDS), size=(300, 12))


def sentence(length):
    common = np.searchsorted(ODDS, random.random(length // 2) * ODDS[-1])
    return " ".join(WORDS[n] for n in (*common, *random.choice(random.choice(TOPICS), length // 2)))


def fill(perdure, model, size):
    if "--passages" in sys.argv:
        archive_id = perdure.request("POST", "/archives/", {"name": "notes"})["id"]
        for _ in range(size // 1_000):
            perdure.request(
                "POST",
                f"/archives/{archive_id}/passages/batch",
                {"passages": [{"text": sentence(16)} for _ in range(1_000)]},
            )
        return {"archive_id": archive_id}
    agent = perdure.create_agent(model=model.script().handle)
    for start in range(0, size, BATCH):
        numbers = range(start, min(start + BATCH, size))
        perdure.import_history(
            agent.id,
            [
                {"role": "user", "content": sentence(16), "created_at": START + timedelta(minutes=10 * n)}
                for n in numbers
            ],
        )
    return {"agent_id": agent.id}


def search(perdure, where, query, **more):
    route = "/passages/search" if "archive_id" in where else "/messages/search"
    return perdure.request("POST", route, {**where, "query": query, "limit": 10, **more})


def ratio(perdure, small, large, queries):
    samples = {0: [], 1: []}
    for query in queries:
        for which, where in enumerate((small, large)):
            started = time.perf_counter()
            search(perdure, where, query)
            samples[which].append((time.perf_counter() - started) * 1000)
    print(f"{median(samples[0]):.0f} ms small, {median(samples[1]):.0f} ms large")
    return median(samples[1]) / median(samples[0])


def by_meaning(perdure, cases, queries):
    return {
        name: [{hit["message_id"] for hit in search(perdure, where, q, search_mode="vector", **more)} for q in queries]
        for name, (where, more) in cases.items()
    }


def main(size):
    queries = [sentence(6) for _ in range(QUERIES)]
    environment = {"PERDURE_EMBEDDING": "openai/scripted-384"}
    with ScriptedModel() as model, Server(model, environment) as server, Perdure(server.url) as perdure:
        small, large = fill(perdure, model, SMALL), fill(perdure, model, size)
        sql(server, "VACUUM ANALYZE")
        rows = [("search, exact scan", ratio(perdure, small, large, queries), 5, "x")]
        filters = {
            f"{share:.0%}": {"end_date": (START + timedelta(minutes=10 * size * share)).isoformat()}
            for share in (1, 0.3, 0.02)
        }
        cases = {
            **{f"large, {name} of it": (large, more) for name, more in filters.items()},
            "small, beside the large": (small, {}),
        }
        exact = by_meaning(perdure, cases, queries) if "agent_id" in large else {}
        server.stop()
        server.environment["PERDURE_VECTOR_INDEX"] = "true"
        server.start()
        while not sql(server, "SELECT 1 FROM spaces WHERE indexed"):
            time.sleep(1)
        rows.append(("search, with an index", ratio(perdure, small, large, queries), 5, "x"))
        for name, found in by_meaning(perdure, cases if exact else {}, queries).items():
            lost = 100 - 10 * fmean(len(a & b) for a, b in zip(found, exact[name], strict=True))
            rows.append((f"top 10 lost: {name}", lost, 5, "%"))
    report(*rows)


if __name__ == "__main__":
    main(int(next((each for each in sys.argv[1:] if each.isdigit()), 100_000)))

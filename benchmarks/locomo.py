"""Recall of conversation search on LoCoMo, through a running server with default settings.

python benchmarks/locomo.py DATA.json [URL]

The data is a list of {turns: [{id, speaker, time, text}], questions: [{question, category, evidence}]}.
"""

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean

from harness import report

from perdure.settings import LOCAL_EMBEDDING
from perdure.starter import Perdure
from perdure.testing import ScriptedModel, Server

ANSWERABLE = (1, 2, 3, 4)


def recalls(perdure, conversation):
    """For each question: its category, and the share of its evidence among the top 5 and the top 10."""
    agent, turns = perdure.create_agent(model="openai-proxy/unused"), conversation["turns"]
    roles = {turns[0]["speaker"]: "user"}
    history = [
        {
            "role": roles.get(t["speaker"], "assistant"),
            "name": t["speaker"],
            "content": t["text"],
            "created_at": t["time"],
        }
        for t in turns
    ]
    turn_of = dict(zip(perdure.import_history(agent.id, history), (turn["id"] for turn in turns), strict=True))
    for question in (each for each in conversation["questions"] if each["category"] in ANSWERABLE):
        found, evidence = (
            [turn_of[hit.id] for hit in perdure.search(agent.id, question["question"])],
            set(question["evidence"]),
        )
        yield question["category"], *(100 * len(evidence.intersection(found[:k])) / len(evidence) for k in (5, 10))
    perdure.delete_agent(agent.id)


def main(path, url=None):
    with ExitStack() as stack:
        url = (
            url
            or stack.enter_context(
                Server(stack.enter_context(ScriptedModel()), {"PERDURE_EMBEDDING": LOCAL_EMBEDDING})
            ).url
        )
        perdure = stack.enter_context(Perdure(url))
        rows = [row for conversation in json.loads(Path(path).read_bytes()) for row in recalls(perdure, conversation)]
    for category in ANSWERABLE:
        if own := [row for row in rows if row[0] == category]:
            print(f"category {category} ({len(own)}): {fmean(r[1] for r in own):.1f} / {fmean(r[2] for r in own):.1f}")
    report(
        ("recall@5", fmean(row[1] for row in rows), 72, "%"),
        ("recall@10", fmean(row[2] for row in rows), 80, "%"),
        at_least=True,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])

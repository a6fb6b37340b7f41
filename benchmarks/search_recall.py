"""Recall of conversation search on LoCoMo or BEAM, through a running server with default settings.

python benchmarks/search_recall.py DATA.json [URL]

LoCoMo is a list of {turns: [{id, speaker, time, text}], questions: [{question, category, evidence}]}.
BEAM is a list of {messages: [{id, role, content, created_at}], questions: [{question, kind, evidence}]}.
"""

import json
import random
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean

from harness import AtLeast, report

from perdure.settings import LOCAL_EMBEDDING
from perdure.starter import Perdure
from perdure.testing import ScriptedModel, Server

ANSWERABLE = (1, 2, 3, 4)
QUOTED = "ten words of the assistant's"


def from_locomo(conversation):
    turns = conversation["turns"]
    messages = [
        {
            "id": turn["id"],
            "role": "user" if turn["speaker"] == turns[0]["speaker"] else "assistant",
            "name": turn["speaker"],
            "content": turn["text"],
            "created_at": turn["time"],
        }
        for turn in turns
    ]
    asked = [each for each in conversation["questions"] if each["category"] in ANSWERABLE]
    return messages, [each | {"kind": f"category {each['category']}"} for each in asked]


def from_beam(conversation):
    """Nearly all of BEAM's evidence is the user's, so this adds questions that only the assistant's words answer."""
    rng, messages = random.Random(1), conversation["messages"]
    replies = [each for each in messages if each["role"] == "assistant" and len(each["content"].split()) > 20]
    quotes = []
    for reply in rng.sample(replies, min(20, len(replies))):
        words = reply["content"].split()
        start = rng.randrange(len(words) - 10)
        quotes.append({"question": " ".join(words[start : start + 10]), "kind": QUOTED, "evidence": [reply["id"]]})
    return messages, conversation["questions"] + quotes


def recalls(perdure, messages, questions):
    """For each question: its kind, and the share of its evidence among the top 5 and the top 10."""
    agent = perdure.create_agent(model="openai-proxy/unused")
    history = [{key: value for key, value in message.items() if key != "id"} for message in messages]
    known_as = dict(zip(perdure.import_history(agent.id, history), (each["id"] for each in messages), strict=True))
    for question in questions:
        found = [known_as[hit.id] for hit in perdure.search(agent.id, question["question"])]
        evidence = set(question["evidence"])
        yield question["kind"], *(100 * len(evidence.intersection(found[:k])) / len(evidence) for k in (5, 10))
    perdure.delete_agent(agent.id)


def main(path, url=None):
    conversations = json.loads(Path(path).read_bytes())
    read, target = (from_locomo, 84) if "turns" in conversations[0] else (from_beam, 80)
    with ExitStack() as stack:
        if not url:
            model = stack.enter_context(ScriptedModel())
            url = stack.enter_context(Server(model, {"PERDURE_EMBEDDING": LOCAL_EMBEDDING})).url
        perdure = stack.enter_context(Perdure(url))
        rows = [row for conversation in conversations for row in recalls(perdure, *read(conversation))]
    for kind in sorted({row[0] for row in rows}):
        own = [row for row in rows if row[0] == kind]
        print(f"{kind} ({len(own)}): {fmean(r[1] for r in own):.1f} / {fmean(r[2] for r in own):.1f}")
    labelled = [row for row in rows if row[0] != QUOTED]
    print(f"recall@5: {fmean(row[1] for row in labelled):.1f}")
    report(("recall@10", fmean(row[2] for row in labelled), AtLeast(target), "%"))


if __name__ == "__main__":
    main(*sys.argv[1:])

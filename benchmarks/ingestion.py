"""What ingesting a 500-page PDF, with the local embedding model, does to another agent's turns and to memory."""

import sys
import time
from contextlib import suppress
from pathlib import Path
from random import Random
from statistics import median

import psutil
from harness import report
from letta_client import Letta

from perdure.settings import LOCAL_EMBEDDING
from perdure.testing import ScriptedModel, Server

sys.path.append(str(Path(__file__).parent.parent))
from tests.support.pdfs import pdf

WORDS = [word for word in (Path(__file__).parent.parent / "LICENSE").read_text().split() if word.isalpha()]


def document(pages):
    random = Random(pages)
    return pdf(["\n".join(" ".join(random.choices(WORDS, k=12)) for _ in range(40)) for _ in range(pages)])


def megabytes(server):
    """Of the worker and its readers."""
    worker, total = psutil.Process(server.pid), 0
    for process in (worker, *worker.children()):
        with suppress(psutil.Error):
            total += process.memory_info().rss * (process.name() not in ("postgres", "temporal"))
    return total / 2**20


def main():
    with ScriptedModel() as model, Server(model) as server, Letta(base_url=server.url, api_key="unused") as letta:
        agent = letta.agents.create(model=model.script().handle, message_buffer_autoclear=True)
        folder = letta.folders.create(name="books", embedding=LOCAL_EMBEDDING)

        def turn():
            started = time.perf_counter()
            letta.agents.messages.create(agent.id, input="Hello")
            return (time.perf_counter() - started) * 1000

        def ingest(pages):
            file, turns, peak = letta.folders.files.upload(folder.id, file=("book.pdf", document(pages))), {}, 0
            while (stage := file.processing_status) != "completed":
                assert not file.error_message, file.error_message
                turns.setdefault(stage, []).append(turn())
                file, peak = letta.folders.files.retrieve(file.id, folder_id=folder.id), max(peak, megabytes(server))
            return turns, peak

        ingest(10)
        _, small_peak = ingest(50)
        quiet, started = median(turn() for _ in range(60)), time.monotonic()
        turns, peak = ingest(500)
        print(f"{time.monotonic() - started:.0f} s, a quiet turn {quiet:.0f} ms, {small_peak:.0f} and {peak:.0f} MB")
    report(
        *((f"a turn during {stage}", median(turns[stage]) / quiet, 2, "x") for stage in ("parsing", "embedding")),
        ("peak memory, 500 pages over 50", peak / small_peak, 1.25, "x"),
    )


if __name__ == "__main__":
    main()

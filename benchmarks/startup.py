"""How long `perdure --help` takes, and a `serve` on a data folder that has been used before."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from harness import report

from perdure.embedded.server import answers
from perdure.testing import ScriptedModel, Server


def seconds(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def show_help():
    subprocess.run([Path(sys.executable).with_name("perdure"), "--help"], check=True, capture_output=True)


def serve():
    server.start()
    assert answers(server.url)


help_seconds = median(seconds(show_help) for _ in range(9))
with ScriptedModel() as model, Server(model) as server:
    starts = []
    for _ in range(3):
        server.stop()
        starts.append(seconds(serve))
report(("perdure --help", help_seconds, 0.5, "s"), ("a second serve, until it answers", median(starts), 8, "s"))

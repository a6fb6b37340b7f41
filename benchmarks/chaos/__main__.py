"""The seed fixes the faults and the messages. When each lands is up to the machine."""

import argparse
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path
from random import Random

from benchmarks.chaos.faults import WEIGHTS
from benchmarks.chaos.trial import run_trial
from tests.support import forked

parser = argparse.ArgumentParser("python -m benchmarks.chaos", description=__doc__)
parser.add_argument("--faults", type=int, default=200)
parser.add_argument("--agents", type=int, default=50)
parser.add_argument("--pause", type=float, default=5, help="mean seconds between bursts of work")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--without", choices=["fence", "receipt"], help="take this safeguard out of the workers")
given = parser.parse_args()

kinds = Random(given.seed).choices([*WEIGHTS], [*WEIGHTS.values()], k=given.faults)
folder = Path(tempfile.mkdtemp(prefix="perdure-chaos-"))
print(f"Running in {folder}", flush=True)
with forked.servers():  # Or most of the time would go on starting Python.
    verdict = run_trial(folder, kinds, agents=given.agents, seed=given.seed, pause=given.pause, sabotage=given.without)
for name, number in {**Counter(sorted(kinds)), **verdict.counts}.items():
    print(f"{name:36}{number:6}")
print(*verdict.violations, f"{len(verdict.violations)} violations", sep="\n")
if verdict.violations:
    sys.exit(f"The database and the logs are still in {folder}.")
shutil.rmtree(folder)

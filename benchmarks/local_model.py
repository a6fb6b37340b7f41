"""How fast a `local/` model writes through Perdure, against the same file on an Ollama of its own.

./run python benchmarks/local_model.py PATH.gguf
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import httpx2

from perdure.embedded import programs
from perdure.embedded.service import free_port
from perdure.settings import Settings
from perdure.testing import ScriptedModel, Server

TOKENS, ROUNDS = 100, 3
STORY = "Write a long story about a lighthouse."


@contextmanager
def plain_ollama(weights):
    program = programs.install(programs.OLLAMA, Settings().cache_dir) / "ollama"
    with tempfile.TemporaryDirectory() as folder:
        host = f"127.0.0.1:{free_port()}"
        quietly = {
            "env": {**os.environ, "HOME": folder, "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"},
            "stdout": subprocess.DEVNULL,
            "stderr": subprocess.DEVNULL,
        }
        with subprocess.Popen([program, "serve"], **quietly) as server:
            try:
                time.sleep(2)
                (recipe := Path(folder, "Modelfile")).write_text(f"FROM {weights}")
                subprocess.run([program, "create", "plain", "-f", recipe], check=True, **quietly)
                yield f"http://{host}"
            finally:
                server.terminate()


def ollama_speed(url):
    """By Ollama's own clock."""
    body = {"model": "plain", "prompt": STORY, "stream": False, "options": {"num_predict": TOKENS}}
    answer = httpx2.post(f"{url}/api/generate", json=body, timeout=600).json()
    return answer["eval_count"] / answer["eval_duration"] * 1e9


def perdure_speed(url, handle):
    """By the caller's clock, from the first piece of the streamed reply to its last."""
    fields = {"model": handle, "system": "You write stories.", "include_base_tools": False, "max_tokens": TOKENS}
    agent = httpx2.post(f"{url}/v1/agents/", json=fields, timeout=60).raise_for_status().json()["id"]
    arrivals, tokens = [], 0
    body = {"input": STORY, "streaming": True, "stream_tokens": True}
    with httpx2.stream("POST", f"{url}/v1/agents/{agent}/messages", json=body, timeout=600) as response:
        for event in (json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data: {")):
            arrivals += [time.monotonic()] if event["message_type"] == "assistant_message" else []
            tokens = event.get("completion_tokens") or tokens
    return (tokens - 1) / (arrivals[-1] - arrivals[0])


if __name__ == "__main__":
    weights = Path(sys.argv[1]).resolve()
    handle = f"local/{weights}"
    with plain_ollama(weights) as plain, ScriptedModel() as model, Server(model, {"PERDURE_MODEL": handle}) as server:
        rounds = [(perdure_speed(server.url, handle), ollama_speed(plain)) for _ in range(ROUNDS)]
    ours, theirs = map(median, zip(*rounds, strict=True))
    print(f"Perdure {ours:.1f} tokens/s, Ollama {theirs:.1f}: {ours / theirs:.2f}x (target: at least 0.8x)")
    sys.exit(ours / theirs < 0.8)

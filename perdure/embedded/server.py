"""`perdure serve` as a child process, for commands and tests that need a server and find none."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

import httpx2
import psutil

from perdure.domain.errors import SetupError

HOST = "127.0.0.1"
START_SECONDS = 900  # The first start downloads Postgres and Temporal.
STOP_SECONDS = 300  # Longer than a tool may take.
_URL_FILE = "api.url"


@contextmanager
def announcing(data_dir: Path, url: str) -> Iterator[None]:
    """Lets client commands find the server that runs on a data folder."""
    with ExitStack() as stack:
        if data_dir.is_dir() and os.access(data_dir, os.W_OK):
            (data_dir / _URL_FILE).write_text(f"{os.getpid()} {url}")
            stack.callback((data_dir / _URL_FILE).unlink, missing_ok=True)
        yield


def announced_url(data_dir: Path) -> str | None:
    try:
        pid, url = (data_dir / _URL_FILE).read_text().split()
        # A killed server leaves the file behind, and another folder's server may have its port by now.
        return url if psutil.pid_exists(int(pid)) else None
    except (OSError, ValueError):
        return None


def answers(url: str) -> bool:
    try:
        return httpx2.get(f"{url}/v1/health/", timeout=2, trust_env=False, verify=False).is_success
    except httpx2.HTTPError:
        return False


class ServerProcess:
    """Stops by itself when the process that started it ends, however that ends."""

    def __init__(self, data_dir: Path, port: int, environment: Mapping[str, str], command: str = "serve") -> None:
        self.data_dir = data_dir
        self.url = f"http://{HOST}:{port}"
        self.log = data_dir / "logs" / f"{command}.log"
        self.environment = {"PERDURE_DRAIN_SECONDS": "5", **environment}  # A person or a test waits for it to stop.
        self.program = [sys.executable, "-P", "-m", "perdure"]
        self._arguments = [command, "--data-dir", str(data_dir), "--until-stdin-closes", "--port", str(port)]
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def pid(self) -> int:
        assert self._process, "it has not been started"
        return self._process.pid

    def start(self) -> None:
        self.log.parent.mkdir(parents=True, exist_ok=True)
        self.log.touch()
        known = self.log.stat().st_size
        self._process = self._launch()
        deadline = time.monotonic() + START_SECONDS
        while b"Perdure is ready" not in (said := self.log.read_bytes()[known:]):
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise SetupError("The server did not start:\n" + said[-2000:].decode(errors="replace"))
            time.sleep(0.05)

    def _launch(self) -> subprocess.Popen[bytes]:
        command = [*self.program, *self._arguments]
        with self.log.open("ab") as log:
            return subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=self.environment, start_new_session=True
            )

    def stop(self) -> None:
        if process := self._process:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS)
            self.kill()

    def kill(self, *, services: bool = True) -> int:
        """Sends SIGKILL to the server and, with `services`, to its Postgres and Temporal. Returns how many died."""
        process, self._process = self._process, None
        if process is None:
            return 0
        doomed = []
        if process.poll() is None:
            doomed = [psutil.Process(process.pid)]
            doomed += doomed[0].children(recursive=True) if services else []
        for victim in doomed:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
        process.communicate()
        return len(doomed)

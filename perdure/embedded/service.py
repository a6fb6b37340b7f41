"""A server that runs as our child, on a loopback port, and may have outlived an earlier parent."""

import os
import signal
import socket
import subprocess
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import psutil

from perdure.domain.errors import SetupError

HOST = "127.0.0.1"
START_SECONDS = 120  # Recovery after a crash can be slow.
STOP_SECONDS = 15


def free_port(preferred: int = 0) -> int:
    """`preferred` if nothing listens on it, and otherwise any other."""
    try:
        with socket.create_server((HOST, preferred)) as probe:
            # Closing a connection from this side keeps the system from handing the port out for a minute.
            with socket.create_connection(probe.getsockname()):
                probe.accept()[0].close()
            return int(probe.getsockname()[1])
    except OSError:
        return free_port()


class Service(ABC):
    """A server that Perdure starts, watches and stops."""

    name: ClassVar[str]  # Of its executable, its folder and its log.

    def __init__(self, data_dir: Path, programs: Path) -> None:
        self.folder = data_dir / self.name
        self.log = data_dir / "logs" / f"{self.name}.log"
        self.programs = programs
        self.port = 0
        self._process: subprocess.Popen[bytes] | None = None

    @property
    @abstractmethod
    def marker(self) -> str:
        """Text in the command line of each of its processes, and of no other data folder's."""

    @abstractmethod
    def launch(self) -> subprocess.Popen[bytes]: ...

    @abstractmethod
    def is_ready(self) -> bool: ...

    @property
    def pid(self) -> int:
        assert self._process, "it has not been started"
        return self._process.pid

    def is_down(self) -> bool:
        return self._process is None or self._process.poll() is not None

    def is_run_by_another(self) -> bool:
        self.port = self._remembered_port()
        return bool(self.port) and self.folder.exists() and self.is_ready()

    def start(self, port: int | None = None) -> None:
        """Keeps its port from one start to the next, so that other processes find it again."""
        self.stop()
        available = free_port(port or self._remembered_port())
        if port and available != port:
            raise SetupError(f"Cannot start {self.name}: port {port} is in use.")
        self.port = available
        self.folder.with_suffix(".port").write_text(str(self.port))
        self._process = self.launch()

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not self.is_ready():
            if self.is_down() or time.monotonic() > deadline:
                raise self.failure()
            time.sleep(0.03)

    def stop(self) -> None:
        """Stops the server. Also ends what a killed parent, or a killed server, left running."""
        for signal_number in (signal.SIGINT, signal.SIGKILL):
            running = self._running()
            pids = {process.pid for process in running}
            for process in running:
                with suppress(psutil.NoSuchProcess):
                    # A server stops its own children in good order. Orphaned ones may ignore the request.
                    if signal_number == signal.SIGKILL or process.ppid() not in pids:
                        process.send_signal(signal_number if self._leads(process) else signal.SIGKILL)
            deadline = time.monotonic() + STOP_SECONDS
            while any(map(_is_alive, running)) and time.monotonic() < deadline:
                time.sleep(0.02)
        if self._process:
            self._process.kill()  # In case it was too young to be found by its name.
            self._process.wait()
            self._process = None

    def spawn(self, *command: str | Path, env: dict[str, str] | None = None, **options: Any) -> subprocess.Popen[bytes]:
        """Starts a process in its own session, so that Ctrl-C reaches us first, and without our keys."""
        with self.log.open("ab") as log:
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={"PATH": os.defpath, **(env or {})},
                start_new_session=True,
                **options,
            )

    def failure(self) -> SetupError:
        last_lines = "\n".join(self.log.read_text(errors="replace").splitlines()[-8:])
        return SetupError(f"{self.name} did not start. {self.log} ends with:\n{last_lines}")

    def _remembered_port(self, suffix: str = ".port") -> int:
        try:
            return int(self.folder.with_suffix(suffix).read_text())
        except (FileNotFoundError, ValueError):
            return 0

    def _leads(self, process: psutil.Process) -> bool:
        return Path(process.info["cmdline"][0]).name == self.name

    def _running(self) -> list[psutil.Process]:
        found = psutil.process_iter(["name", "cmdline"])
        return [p for p in found if p.info["name"] == self.name and self.marker in " ".join(p.info["cmdline"] or ())]


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

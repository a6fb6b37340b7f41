"""Runs `perdure` in real processes that are forked from one which has imported it.

A server takes nine seconds of processor time to load its libraries, and the tests start about a hundred.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from perdure.embedded.server import ServerProcess

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preloaded"])


class Forked:
    """As much of `subprocess.Popen` as a `ServerProcess` uses. Its standard input is a pipe."""

    def __init__(self, arguments, environment, stdout, stderr, cwd=None):
        reader, self.stdin = _context.Pipe(duplex=False)
        self._process = _context.Process(
            target=_main, args=([*map(str, arguments)], dict(environment), reader, stdout, stderr, cwd)
        )
        self._process.start()
        reader.close()
        self.pid, self.terminate = self._process.pid, self._process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self._process.exitcode is None:
            raise subprocess.TimeoutExpired("perdure", timeout)
        return self._process.exitcode

    def communicate(self):
        self.stdin.close()
        self.wait()


def servers():
    """A context in which this process's servers are forked. One that a command starts still starts from nothing."""
    launch = ServerProcess._launch

    def fork(server):
        if server.program[-2:] != ["-m", "perdure"]:
            return launch(server)
        return Forked(server._arguments, server.environment, server.log, server.log)

    return patch.object(ServerProcess, "_launch", fork)


def run(arguments, environment, typed="", cwd=None):
    """As `subprocess.run`, with the output captured as text."""
    with tempfile.TemporaryDirectory() as folder:
        stdout, stderr = Path(folder, "stdout"), Path(folder, "stderr")
        process = Forked(arguments, environment, stdout, stderr, cwd)
        if typed:
            os.write(process.stdin.fileno(), typed.encode())
        process.communicate()
        return subprocess.CompletedProcess(arguments, process.poll(), stdout.read_text(), stderr.read_text())


def _main(arguments, environment, stdin, stdout, stderr, cwd):
    from perdure.cli.main import main

    os.setsid()
    os.chdir(cwd or ".")
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(stdin.fileno(), 0)
    for number, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), number)
    sys.stdin, sys.argv = open(0, closefd=False), ["perdure", *arguments]  # noqa: SIM115
    sys.stdout.reconfigure(encoding=environment.get("PYTHONIOENCODING"))
    main()

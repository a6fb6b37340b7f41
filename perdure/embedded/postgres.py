"""Runs a Postgres in the data folder."""

import os
import pwd
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import psycopg

from perdure.domain.errors import SetupError
from perdure.embedded.service import HOST, Service
from perdure.settings import running_as_root

_USER = "perdure"
_PASSWORD_FILE = "perdure-password"


class Postgres(Service):
    """Our own Postgres."""

    name = "postgres"

    @property
    def marker(self) -> str:
        # By inode, so that a moved folder still finds its server, and a copy does not.
        folder = self.folder.parent.stat()
        return f"perdure-{folder.st_dev}-{folder.st_ino}-data"

    @property
    def url(self) -> str:
        return f"postgresql://{_USER}:{(self.folder / _PASSWORD_FILE).read_text()}@{HOST}:{self.port}/postgres"

    def launch(self) -> subprocess.Popen[bytes]:
        if not self.folder.exists():
            self._create_cluster()
        # No server of ours is left, and the number in this file may by now be another process's.
        (self.folder / "postmaster.pid").unlink(missing_ok=True)
        settings = {
            "cluster_name": self.marker,
            "listen_addresses": HOST,
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": 200,
            "shared_buffers": "512MB",  # Taken only as it is used. A scan of a large agent's vectors needs it.
            "log_checkpoints": "off",
            "log_error_verbosity": "terse",  # Details quote rows.
        }
        return self._run("postgres", self.folder, *(f"--{name}={value}" for name, value in settings.items()))

    def is_ready(self) -> bool:
        try:
            psycopg.connect(self.url, connect_timeout=2).close()
        except psycopg.OperationalError:
            return False
        return True

    def _create_cluster(self) -> None:
        """Runs initdb in another folder and moves it, so that a kill never leaves half a cluster."""
        for abandoned in self.folder.parent.glob("postgres.new-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        staging, password = (
            Path(tempfile.mkdtemp(prefix="postgres.new-", dir=self.folder.parent)),
            secrets.token_hex(24),
        )
        with tempfile.NamedTemporaryFile("w", dir="/tmp") as password_file:
            password_file.write(password)
            password_file.flush()
            _hand_over(Path(password_file.name))
            locale = (
                "--encoding=UTF8",
                "--locale=C.UTF-8" if os.uname().sysname == "Linux" else "--locale=en_US.UTF-8",
            )
            access = (f"--username={_USER}", "--auth=scram-sha-256", f"--pwfile={password_file.name}")
            if self._run("initdb", staging, *locale, *access).wait():
                raise self.failure()
        with (staging / _PASSWORD_FILE).open("w") as kept:
            kept.write(password)
            kept.flush()
            os.fsync(kept.fileno())
        _hand_over(staging / _PASSWORD_FILE)
        staging.rename(self.folder)

    def _run(self, program: str, folder: Path, *arguments: str) -> subprocess.Popen[bytes]:
        options: dict[str, Any] = {}
        location = folder
        if running_as_root():  # Which Postgres refuses.
            _hand_over(folder)
            nobody = pwd.getpwnam("nobody")
            options = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            # This path reaches the folder without passing through its parents, which may be closed to `nobody`.
            location = Path("/proc/self/cwd") if Path("/proc/self").exists() else folder
        try:
            return self.spawn(self.programs / program, "-D", location, *arguments, cwd=folder, **options)
        except PermissionError:
            raise SetupError(
                f"Postgres may not run {self.programs / program}. "
                "Set PERDURE_CACHE_DIR to a folder that all users can read."
            ) from None


def _hand_over(path: Path) -> None:
    """Under root, gives a file or folder to the user that Postgres runs as."""
    if running_as_root() and path.stat().st_uid != (nobody := pwd.getpwnam("nobody")).pw_uid:
        for entry in (*path.rglob("*"), path):
            os.chown(entry, nobody.pw_uid, nobody.pw_gid, follow_symlinks=False)

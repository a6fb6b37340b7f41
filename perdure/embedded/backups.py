"""A backup of the local data: one consistent dump of Postgres, and the key to its secrets. Temporal is rebuilt."""

import asyncio
import os
import shutil
import subprocess
import tarfile
import tempfile
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
from filelock import FileLock, Timeout

from perdure.domain.base import now
from perdure.domain.errors import SetupError
from perdure.embedded import programs, since_backup
from perdure.embedded.since_backup import Knowledge, Outcome
from perdure.embedded.stack import lacks_database, local_services
from perdure.settings import SECRET_KEY_FILE, Settings
from perdure.store.db.migrate import open_database

_DUMP = "postgres.dump"
_ORIGIN = "origin"  # The path of the data folder, where a restore looks for what has happened since.
_STRANGE = "does not hold a readable database of which this is a backup"


@dataclass(frozen=True)
class Restored:
    """What a restore did."""

    outcome: Outcome
    old_folder: Path | None  # Where the folder that knew of later keys and erasures is now.


def back_up(settings: Settings, target: Path) -> None:
    """Writes the data folder's contents to a tar file. It is safe while Perdure runs."""
    _require_local(settings, "pg_dump")
    if lacks_database(settings):
        raise SetupError(f"There is no database in {settings.data_dir}.")
    if target.exists():
        raise SetupError(f"{target} exists. Choose another name.")
    try:
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            dump, whole = Path(scratch, _DUMP), Path(scratch, "backup.tar")
            with local_services(settings, temporal=False) as running:
                _run(running, "pg_dump", "--format=custom", f"--file={dump}")
            (origin := Path(scratch, _ORIGIN)).write_bytes(bytes(settings.data_dir.resolve()))
            with tarfile.open(whole, "w") as archive:
                # The key goes first, so that a file which is cut short never looks whole without it.
                for path in filter(Path.exists, (settings.data_dir / SECRET_KEY_FILE, origin, dump)):
                    archive.add(path, path.name)
            whole.chmod(0o600)
            with whole.open("rb") as written:
                os.fsync(written.fileno())
            whole.rename(target)
    except OSError as error:
        raise SetupError(f"Cannot write {target}: {error.strerror}.") from None


def restore(settings: Settings, source: Path, *, replaces: Path | None = None, lock: bool = False) -> Restored:
    """Fills a data folder from a backup, all or nothing, and repeats the revocations and erasures since.

    The folder must be empty, or the stopped one that the backup came from, which is then moved aside.
    With `lock`, a database without keys gets one, unless the old folder shows that there never was any.
    """
    _require_local(settings, "pg_restore")
    folder = settings.data_dir
    is_in_place = folder.is_dir() and any(folder.iterdir())
    if is_in_place and _is_in_use(folder):
        raise SetupError(
            f"{folder} is not empty, and Perdure runs there. Stop it, or name a new folder with --data-dir."
        )
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f"{folder.name}.restoring-") as scratch:
            (staging := Path(scratch, "data")).mkdir(mode=0o700)
            _unpack(source, staging)
            old_folder = folder if is_in_place else replaces or _origin(staging)
            with local_services(settings.model_copy(update={"data_dir": staging}), temporal=False) as running:
                _run(running, "pg_restore", "--single-transaction", "--no-owner", str(staging / _DUMP))
                known = _knowledge(settings, old_folder, running) if old_folder else None
                if is_in_place and not known:
                    raise SetupError(
                        f"{folder} is not empty, and {_STRANGE}. Move it away, or name a new folder with --data-dir."
                    )
                if replaces and not known:
                    raise SetupError(f"Cannot use {replaces} for --replaces: it {_STRANGE}.")
                outcome = asyncio.run(_catch_up(running, known, lock))
            for name in (_DUMP, _ORIGIN):
                (staging / name).unlink(missing_ok=True)
            if is_in_place:
                old_folder = folder.rename(folder.with_name(f"{folder.name}.replaced-{now():%Y%m%d-%H%M%S}"))
            staging.replace(folder)
    except OSError as error:
        raise SetupError(f"Cannot restore {source} into {folder}: {error.strerror}.") from None
    return Restored(outcome, old_folder if known else None)


def _is_in_use(folder: Path) -> bool:
    try:
        for held in folder.glob("*.lock"):
            with FileLock(held, blocking=False):
                pass
    except Timeout:
        return True
    return False


def _origin(unpacked: Path) -> Path | None:
    recorded = unpacked / _ORIGIN
    return Path(os.fsdecode(recorded.read_bytes())) if recorded.exists() else None


def _knowledge(settings: Settings, old_folder: Path, restored: Settings) -> Knowledge | None:
    """None unless that folder has a database that can be read, and that the restored one is a backup of."""
    old = settings.model_copy(update={"data_dir": old_folder})
    try:
        if lacks_database(old):
            return None
        with local_services(old, temporal=False) as running:
            known = since_backup.read(running)
    except (SetupError, OSError, psycopg.Error):
        return None
    return known if known.founded_at == since_backup.read(restored).founded_at else None


async def _catch_up(running: Settings, known: Knowledge | None, lock: bool) -> Outcome:
    async with open_database(running, upgrade=True) as database, database.large_transaction() as conn:
        return await since_backup.catch_up(conn, known, lock=lock)


def _unpack(source: Path, folder: Path) -> None:
    try:
        with tarfile.open(source) as archive:
            for name in (_DUMP, *({SECRET_KEY_FILE, _ORIGIN} & set(archive.getnames()))):
                with (folder / name).open("wb") as out:
                    shutil.copyfileobj(archive.extractfile(name) or BytesIO(), out)
                (folder / name).chmod(0o600)
    except (tarfile.TarError, KeyError, EOFError):
        raise SetupError(f"{source} is not a whole backup made by `perdure backup`.") from None


def _require_local(settings: Settings, program: str) -> None:
    if settings.database_url:
        raise SetupError(f"This is for the local database, and PERDURE_DATABASE_URL names your own. Use {program}.")


def _run(settings: Settings, program: str, *arguments: str) -> None:
    assert settings.database_url
    url = urlsplit(settings.database_url.get_secret_value())
    command = [str(programs.install(programs.POSTGRES, settings.cache_dir) / program), "--dbname=postgres", *arguments]
    # In the environment, since other users can read a command line.
    login = {"PGHOST": url.hostname, "PGPORT": url.port, "PGUSER": url.username, "PGPASSWORD": url.password}
    done = subprocess.run(command, env={k: str(v) for k, v in login.items()}, capture_output=True, text=True)
    if done.returncode:
        raise SetupError(f"{program} failed: {done.stderr.strip()[-1000:]}")

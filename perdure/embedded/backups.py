"""A backup of the local data: one consistent dump of Postgres, and the key to its secrets. Temporal is rebuilt."""

import os
import shutil
import subprocess
import tarfile
import tempfile
from io import BytesIO
from pathlib import Path
from urllib.parse import urlsplit

from perdure.domain.errors import SetupError
from perdure.embedded import programs
from perdure.embedded.stack import lacks_database, local_services
from perdure.settings import SECRET_KEY_FILE, Settings

_DUMP = "postgres.dump"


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
            with tarfile.open(whole, "w") as archive:
                # The key goes first, so that a file which is cut short never looks whole without it.
                for path in filter(Path.exists, (settings.data_dir / SECRET_KEY_FILE, dump)):
                    archive.add(path, path.name)
            whole.chmod(0o600)
            with whole.open("rb") as written:
                os.fsync(written.fileno())
            whole.rename(target)
    except OSError as error:
        raise SetupError(f"Cannot write {target}: {error.strerror}.") from None


def restore(settings: Settings, source: Path) -> None:
    """Fills a data folder from a backup: all or nothing, and never over a database."""
    _require_local(settings, "pg_restore")
    folder = settings.data_dir
    if folder.is_dir() and any(folder.iterdir()):
        raise SetupError(f"{folder} is not empty. Move it away, or name a new folder with --data-dir.")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f"{folder.name}.restoring-") as scratch:
            (staging := Path(scratch, "data")).mkdir(mode=0o700)
            _unpack(source, staging)
            with local_services(settings.model_copy(update={"data_dir": staging}), temporal=False) as running:
                _run(running, "pg_restore", "--single-transaction", "--no-owner", str(staging / _DUMP))
            (staging / _DUMP).unlink()
            staging.replace(folder)
    except OSError as error:
        raise SetupError(f"Cannot restore {source} into {folder}: {error.strerror}.") from None


def _unpack(source: Path, folder: Path) -> None:
    try:
        with tarfile.open(source) as archive:
            for name in (_DUMP, *({SECRET_KEY_FILE} & set(archive.getnames()))):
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

"""Installs programs from conda-forge into the cache folder, once."""

import asyncio
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from perdure.domain.errors import SetupError
from perdure.domain.ids import digest
from perdure.settings import Settings


@dataclass(frozen=True)
class Programs:
    """Packages from conda-forge that are installed together."""

    name: str
    specs: tuple[str, ...]

    def prefix(self, cache_dir: Path) -> Path:
        return cache_dir / "programs" / f"{self.name}-{digest(self.specs)[:8]}"


# A data folder can be opened only by the major version of Postgres that made it.
POSTGRES = Programs("postgres", ("postgresql==18.6", "pgvector==0.8.1"))
TEMPORAL = Programs("temporal", ("temporalio-cli==1.7.0",))
# Apple's build uses its GPU. Elsewhere, a build for one would bring gigabytes of drivers.
OLLAMA = Programs("ollama", ("ollama==0.24.0" if sys.platform == "darwin" else "ollama ==0.24.0 cpu*",))
BUBBLEWRAP = Programs("bubblewrap", ("bubblewrap==0.11.1",))


def bubblewraps(settings: Settings) -> Iterator[Path]:
    """The system's first: some distributions let no other make namespaces."""
    if settings.bubblewrap:
        yield settings.bubblewrap
        return
    if system := shutil.which("bwrap"):
        yield Path(system)
    with suppress(SetupError):
        yield install(BUBBLEWRAP, settings.cache_dir) / "bwrap"


def install(programs: Programs, cache_dir: Path) -> Path:
    """Returns the folder with the executables."""
    prefix = programs.prefix(cache_dir)
    done = prefix / ".installed"
    if not done.exists():
        umask = os.umask(0o022)  # Under root, another user runs them.
        try:
            prefix.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(prefix.with_suffix(".lock")):
                if not done.exists():
                    shutil.rmtree(prefix, ignore_errors=True)  # What a killed installation left.
                    print(f"Installing {', '.join(programs.specs)} from conda-forge into {prefix}", file=sys.stderr)
                    asyncio.run(_download(programs, prefix, cache_dir / "downloads"))
                    done.touch()
        except Exception as error:  # rattler's errors share no base class.
            raise SetupError(
                f"Could not install {programs.name} from conda-forge: {error}\n"
                "Check the network, or use your own servers, as docs/settings.md describes."
            ) from error
        finally:
            os.umask(umask)
    return prefix / "bin"


async def _download(programs: Programs, prefix: Path, downloads: Path) -> None:
    import rattler

    gateway = rattler.Gateway(cache_dir=downloads / "index", show_progress=True)
    records = await rattler.solve(
        ["conda-forge"], programs.specs, gateway, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(
        records, prefix, cache_dir=downloads / "packages", execute_link_scripts=False, show_progress=True
    )

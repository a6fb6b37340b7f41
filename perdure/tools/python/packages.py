"""Installs a tool's `pip_requirements` into the cache, once for each set of them."""

import asyncio
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from uv import find_uv_bin

from perdure.domain.errors import Invalid
from perdure.domain.ids import digest
from perdure.domain.tools.tools import Requirement

INSTALL_SECONDS = 600


async def installed(requirements: Sequence[Requirement], cache_dir: Path) -> list[Path]:
    specs = sorted(requirement.spec for requirement in requirements)
    if not specs:
        return []
    target = cache_dir / "tool-packages" / digest(specs, sys.implementation.cache_tag)[:16]
    if not target.exists():
        await asyncio.to_thread(_install, specs, target)
    return [target]


def _install(specs: list[str], target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        staging = Path(scratch, "packages")
        # Wheels only: building a source package would run its code outside the sandbox.
        options = ["--only-binary=:all:", "--link-mode=copy", "--compile-bytecode", "--no-python-downloads", "--quiet"]
        command = [
            find_uv_bin(),
            "pip",
            "install",
            *options,
            f"--python={sys.executable}",
            f"--target={staging}",
            "--",
            *specs,
        ]
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, cwd=scratch, timeout=INSTALL_SECONDS, umask=0o022
            )
        except subprocess.TimeoutExpired:
            raise Invalid(f"Installing {', '.join(specs)} took more than {INSTALL_SECONDS} seconds.") from None
        if done.returncode:
            raise Invalid(
                f"The tool was not run: its pip_requirements could not be installed. {done.stderr[-1000:].strip()}"
            )
        with suppress(OSError):  # Another call may have been quicker.
            staging.rename(target)

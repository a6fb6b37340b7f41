"""Where Python tools run: bubblewrap, with nothing of the host but its programs and libraries."""

import asyncio
import random
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from perdure.domain.errors import Invalid
from perdure.logs import log
from perdure.settings import Settings, running_as_root

GUEST = Path(__file__).with_name("guest.py")
SERVER_PACKAGES = sorted({sysconfig.get_path("purelib"), sysconfig.get_path("platlib")})
SCRATCH_BYTES = 256 * 2**20

_PYTHON = Path(sys.executable).resolve()
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache", "/etc/localtime")
_NETWORK = ("/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf", "/etc/ssl/certs", "/etc/pki/tls/certs")
_UNUSED_USERS = range(60_600, 61_184)  # Neither distributions nor systemd hand these out.

# Yields paths of bubblewrap to try. It may install one, so it is called only when a tool needs it.
FindBubblewrap = Callable[[], Iterable[Path]]


@dataclass(frozen=True)
class Launch:
    """How to start a tool's process."""

    command: list[str]
    isolated: bool
    user: int | None = None  # For the guest to switch to.


class Sandbox:
    """Finds a bubblewrap that works, and builds its command line."""

    def __init__(self, settings: Settings, find_bubblewrap: FindBubblewrap) -> None:
        self._settings = settings
        self._find_bubblewrap = find_bubblewrap
        self._bubblewrap: Path | None = None
        self._obstacle: str | None = None
        self._probing = asyncio.Lock()

    async def launch(self, packages: Sequence[Path], folder: Path | None, *, sealed: bool = False) -> Launch:
        """How to start a guest. Raises Invalid where it cannot be isolated, unless the operator allows that.

        A `sealed` one is never without isolation, and has no network.
        """
        allowed = self._settings.allow_unsandboxed_tools
        async with self._probing:
            if not self._bubblewrap and not (self._obstacle and allowed):
                await asyncio.to_thread(self._probe)
        python = [str(_PYTHON), "-I", "-S", "-B", "-X", "utf8"]
        if self._bubblewrap:
            # Under root, a user namespace would leave the tool with root's rights over the kernel's settings.
            # It gets a real user of its own instead, which also gives it its own count of processes.
            user = random.choice(_UNUSED_USERS) if running_as_root() else None
            return Launch(
                [*self._enclosure(self._bubblewrap, packages, folder, sealed), *python, "/guest.py"], True, user
            )
        if sealed:
            raise Invalid(f"The code was not run, because this server cannot isolate it ({self._obstacle}).")
        if allowed:
            return Launch([*python, str(GUEST)], isolated=False)
        raise Invalid(
            f"The tool was not run, because this server cannot isolate Python tools ({self._obstacle}). "
            "Its operator can fix that, or set PERDURE_ALLOW_UNSANDBOXED_TOOLS=true."
        )

    def _probe(self) -> None:
        self._obstacle = "bubblewrap is not installed"
        for candidate in self._find_bubblewrap():
            try:
                command = [*self._enclosure(candidate, [], None), str(_PYTHON), "-I", "-S", "-c", ""]
                trial = subprocess.run(command, capture_output=True, text=True, timeout=30, env={})
            except (OSError, subprocess.TimeoutExpired) as error:
                self._obstacle = str(error)
                continue
            if trial.returncode == 0:
                self._bubblewrap = candidate
                return
            self._obstacle = trial.stderr.strip() or f"{candidate} exited with {trial.returncode}"
        log.warning("Python tools cannot be isolated here", cause=self._obstacle)

    def _enclosure(
        self, bubblewrap: Path, packages: Sequence[Path], folder: Path | None, sealed: bool = False
    ) -> list[str]:
        settings, has_network = self._settings, self._settings.tool_network and not sealed
        options = [str(bubblewrap), "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
        options += ["--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"]
        if running_as_root():
            options += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
        else:
            options += ["--unshare-user", "--disable-userns"]
        if not has_network:
            options.append("--unshare-net")
        options += ["--proc", "/proc", "--dev", "/dev"]
        for scratch in ("/tmp", "/dev/shm"):
            options += ["--perms", "1777", "--size", str(SCRATCH_BYTES), "--tmpfs", scratch]
        visible = [*_SYSTEM, *(_NETWORK if has_network else ()), sys.base_prefix, *SERVER_PACKAGES, *packages]
        for path in map(Path, visible):
            options += ["--perms", "755", "--dir", str(path.parent), "--ro-bind-try", str(path), str(path)]
            if settings.data_dir.is_relative_to(path) and settings.data_dir.exists():
                options += ["--tmpfs", str(settings.data_dir)]
        options += ["--ro-bind", str(GUEST), "/guest.py"]
        options += ["--bind", str(folder), "/files", "--chdir", "/files"] if folder else ["--chdir", "/tmp"]
        return [*options, "--remount-ro", "/dev", "--remount-ro", "/", "--"]

"""The services under one data folder. The first process to need them supervises them, and later ones join it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import SecretStr

from perdure.domain.errors import SetupError
from perdure.domain.models.profiles import ProfileOverrides
from perdure.embedded import programs
from perdure.embedded.ollama import Ollama
from perdure.embedded.postgres import Postgres
from perdure.embedded.temporal import Temporal
from perdure.embedded.weights import weights
from perdure.logs import log
from perdure.settings import NamedEndpoint, Settings

JOIN_SECONDS = 600  # The supervisor may still be downloading.
_WATCH_SECONDS = 0.5


@contextmanager
def local_services(
    settings: Settings, *, temporal: bool = True, only_model: bool = False, meanwhile: Callable[[], None] = lambda: None
) -> Iterator[Settings]:
    """Yields the settings with the addresses that were missing filled in."""
    with ExitStack() as stack:
        starting: list[_Claim] = []
        if not settings.database_url and not only_model:
            starting.append(stack.enter_context(_Claim(settings, Postgres, programs.POSTGRES)))
        if temporal and not settings.temporal_address and not only_model:
            starting.append(stack.enter_context(_Claim(settings, Temporal, programs.TEMPORAL)))
        if temporal and (settings.model or "").startswith("local/") and not settings.local_model_url:
            starting.append(stack.enter_context(_Claim(settings, Ollama, programs.OLLAMA)))
        meanwhile()
        for claim in starting:
            settings = claim.wait(settings)
        yield settings


def lacks_database(settings: Settings) -> bool:
    return not settings.database_url and not (settings.data_dir / Postgres.name).exists()


def install_missing(settings: Settings) -> None:
    _prepare_data_dir(settings.data_dir)
    for own, needed in ((settings.database_url, programs.POSTGRES), (settings.temporal_address, programs.TEMPORAL)):
        if not own:
            programs.install(needed, settings.cache_dir)


def _prepare_data_dir(data_dir: Path) -> None:
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        (data_dir / "logs").mkdir(exist_ok=True)
    except OSError as error:
        raise SetupError(f"Cannot use {data_dir} as the data folder: {error.strerror}.") from None


def _with_local_model(settings: Settings, service: Ollama) -> Settings:
    own = settings.endpoints.get("local", NamedEndpoint())
    overrides = ProfileOverrides(**own.overrides.model_dump(exclude_unset=True) | {"model_id": service.model_id})
    endpoints = {**settings.endpoints, "local": own.model_copy(update={"profile": "ollama", "overrides": overrides})}
    return settings.model_copy(update={"local_model_url": service.url, "endpoints": endpoints})


class _Claim:
    """One service. Whoever holds its lock runs it; the others take over if that process ends."""

    def __init__(self, settings: Settings, kind: type[Postgres | Temporal | Ollama], needed: programs.Programs) -> None:
        _prepare_data_dir(settings.data_dir)
        self._service = kind(settings.data_dir, programs.install(needed, settings.cache_dir))
        self._lock = FileLock(settings.data_dir / f"{kind.name}.lock", thread_local=False)
        self._port = settings.temporal_port if kind is Temporal else None
        self._stopping = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name=f"watch-{kind.name}", daemon=True)
        if isinstance(self._service, Temporal):
            self._service.namespace = settings.temporal_namespace
        if isinstance(self._service, Ollama):
            self._service.model_path = weights((settings.model or "").removeprefix("local/"), settings.cache_dir)

    def __enter__(self) -> "_Claim":
        self._start_unless_taken()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        if self._watcher.is_alive():
            self._watcher.join()
        if self._lock.is_locked:
            self._service.stop()
            self._lock.release()

    def wait(self, settings: Settings) -> Settings:
        service, deadline = self._service, time.monotonic() + JOIN_SECONDS
        while not self._lock.is_locked and not service.is_run_by_another():
            if time.monotonic() > deadline:
                raise SetupError(
                    f"Another process holds {self._lock.lock_file}, but its {service.name} does not answer."
                )
            time.sleep(0.1)
            self._start_unless_taken()
        if self._lock.is_locked:
            service.wait_until_ready()
        self._watcher.start()
        if isinstance(service, Postgres):
            return settings.model_copy(update={"database_url": SecretStr(service.url)})
        if isinstance(service, Ollama):
            return _with_local_model(settings, service)
        return settings.model_copy(
            update={
                "temporal_ui_url": settings.temporal_ui_url or service.ui_url,
                "temporal_address": service.address,
                "temporal_tls": False,
                "temporal_api_key": None,
            }
        )

    def _start_unless_taken(self) -> None:
        if self._take_lock():
            self._service.start(self._port)

    def _take_lock(self) -> bool:
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            return False
        return True

    def _watch(self) -> None:
        service = self._service
        while not self._stopping.wait(_WATCH_SECONDS):
            if service.is_down() if self._lock.is_locked else self._take_lock():
                log.warning("restarting a local service", service=service.name, log=str(service.log))
                try:
                    service.start(service.port)
                except SetupError as error:
                    log.error("a local service did not restart", cause=str(error))

"""Runs the API, a worker or both in this process."""

import asyncio
import gc
import os
import signal
import socket
import sys
from contextlib import AsyncExitStack
from importlib import import_module
from pathlib import Path

import uvloop

from perdure.domain.errors import SetupError
from perdure.embedded.programs import bubblewraps
from perdure.embedded.server import announcing
from perdure.embedded.stack import local_services
from perdure.logs import configure_logging
from perdure.settings import Settings, is_loopback, load_settings


def host_until_stopped(data_dir: Path | None, *, address: tuple[str, int] | None, worker: bool, leashed: bool) -> None:
    settings = load_settings(data_dir=data_dir)
    configure_logging(settings.log_level)
    listener = _listen(*address, settings) if address else None
    # On someone else's database, the parts of a deployment leave the schema to `perdure migrate`.
    upgrade = bool(listener and worker) or not settings.database_url
    with local_services(settings, meanwhile=_import_the_rest) as completed:
        uvloop.run(_host(completed, listener, worker, upgrade, leashed))


def _listen(host: str, port: int, settings: Settings) -> socket.socket:
    """Comes before anything else starts, so that a taken port is reported at once."""
    if not settings.api_key and not is_loopback(host):
        raise SetupError(f"Refusing to listen on {host} without a key. Set PERDURE_API_KEY, or use 127.0.0.1.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise SetupError(f"Cannot listen on {host}:{port}: {error}. Choose another --port.") from None


def _import_the_rest() -> None:
    """Takes seconds, which can pass while Postgres and Temporal start."""
    import_module("perdure.api.app")
    import_module("perdure.worker")


async def _host(settings: Settings, listener: socket.socket | None, worker: bool, upgrade: bool, leashed: bool) -> None:
    from perdure.api.app import open_api, serving
    from perdure.runtime import open_runtime
    from perdure.worker import running_worker

    stop = _stop_signal(leashed)
    async with AsyncExitStack() as stack:
        runtime = await stack.enter_async_context(
            open_runtime(settings, upgrade=upgrade, find_bubblewrap=lambda: bubblewraps(settings))
        )
        # A worker has the API too, though on no port: it is what its Python tools' `client` talks to.
        services = await stack.enter_async_context(open_api(runtime))
        if worker:
            await stack.enter_async_context(running_worker(runtime, services.call_api))
        if listener:
            await stack.enter_async_context(serving(services, listener))
            stack.enter_context(announcing(settings.data_dir, _url(listener)))
        _print_banner(settings, listener, worker)
        await runtime.warm_up()
        gc.freeze()  # Our imports leave half a million objects, which no collection need ever walk again.
        await stop.wait()


def _stop_signal(leashed: bool) -> asyncio.Event:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        loop.add_signal_handler(number, stop.set)

    def read_stdin() -> None:
        if not os.read(0, 1024):
            loop.remove_reader(0)
            stop.set()

    if leashed:
        loop.add_reader(0, read_stdin)
    return stop


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _print_banner(settings: Settings, listener: socket.socket | None, worker: bool) -> None:
    lines = {
        "API": f"{_url(listener)} (open it for the inspector; the reference is at /docs)" if listener else None,
        "Worker": f"on task queue {settings.task_queue}" if worker else None,
        "Temporal": f"{settings.temporal_address}, namespace {settings.temporal_namespace}",
        "Its UI": settings.temporal_ui_url,
        "Data": settings.data_dir if (settings.data_dir / "logs").exists() else None,
    }
    details = "".join(f"\n  {name:9}{value}" for name, value in lines.items() if value)
    print(f"Perdure is ready.{details}", file=sys.stderr, flush=True)


def migrate_database(data_dir: Path | None) -> None:
    from perdure.runtime import open_database

    async def upgrade(settings: Settings) -> None:
        async with open_database(settings, upgrade=True):
            print("The database is up to date.")

    with local_services(load_settings(data_dir=data_dir), temporal=False) as settings:
        asyncio.run(upgrade(settings))

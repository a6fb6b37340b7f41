"""Runs the API, a worker or both in this process."""

import asyncio
import os
import signal
import socket
from contextlib import AsyncExitStack
from importlib import import_module
from ipaddress import ip_address
from pathlib import Path
from typing import Literal

import uvloop

from perdure.cli.heap import keep_tidy
from perdure.domain.errors import SetupError
from perdure.domain.hosts import is_loopback
from perdure.embedded.programs import bubblewraps
from perdure.embedded.server import announcing
from perdure.embedded.stack import local_services
from perdure.logs import configure_logging, log
from perdure.settings import Settings, load_settings, unknown_variables
from perdure.tracing import configure_tracing

Role = Literal["api", "worker"]


def host_until_stopped(
    data_dir: Path | None, *, address: tuple[str, int] | None, roles: set[Role], leashed: bool
) -> None:
    settings = load_settings(data_dir=data_dir)
    configure_logging(settings.log_level, settings.log_format)
    configure_tracing()
    if unknown := unknown_variables():
        log.warning("these variables are not settings, and are ignored", names=unknown)
    # On someone else's database, the parts of a deployment leave the schema to `perdure migrate`.
    upgrade = len(roles) > 1 or not settings.database_url
    is_keyed = settings.api_key or settings.oidc_issuer
    if address and not (is_loopback(address[0]) or is_keyed or _has_stored_keys(data_dir, upgrade)):
        raise SetupError(
            f"Refusing to listen on {address[0]} without a key. "
            "Run `perdure keys create`, set PERDURE_API_KEY, or use 127.0.0.1."
        )
    listener = _listen(*address) if address else None
    with local_services(settings, meanwhile=_import_the_rest) as completed:
        uvloop.run(_host(completed, listener, roles, upgrade, leashed))


def _has_stored_keys(data_dir: Path | None, upgrade: bool) -> bool:
    from perdure.cli.database import in_transaction
    from perdure.store.agents import keys

    return in_transaction(data_dir, keys.ever_made, upgrade=upgrade)


def _listen(host: str, port: int) -> socket.socket:
    """Comes before anything else starts, so that a taken port is reported at once."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise SetupError(f"Cannot listen on {host}:{port}: {error}. Choose another --port.") from None


def _import_the_rest() -> None:
    """Takes seconds, which can pass while Postgres and Temporal start."""
    import_module("perdure.api.app")
    import_module("perdure.worker")


async def _host(
    settings: Settings, listener: socket.socket | None, roles: set[Role], upgrade: bool, leashed: bool
) -> None:
    from perdure.api.app import open_api, serving
    from perdure.runtime import open_runtime
    from perdure.setup import installation
    from perdure.store.agents import resealing
    from perdure.worker import running_worker

    stop, hurry = _stop_signals(leashed)
    if listener and "api" in roles and not settings.public_url and not _is_everywhere(listener):
        settings = settings.model_copy(update={"public_url": _url(listener)})
    async with AsyncExitStack() as stack:
        runtime = await stack.enter_async_context(
            open_runtime(settings, upgrade=upgrade, find_bubblewrap=lambda: bubblewraps(settings))
        )
        await installation.check_secret_key(runtime.database, runtime.vault)
        await installation.check_task_queue(runtime.database, runtime.workflows)
        await resealing.note_key(runtime.database, runtime.vault)
        # A worker has the API too, though on no port: it is what its Python tools' `client` talks to.
        services = await stack.enter_async_context(open_api(runtime))
        if "worker" in roles:
            await stack.enter_async_context(running_worker(runtime, services.call_api, hurry))
        if listener:
            await stack.enter_async_context(serving(services, listener, hurry, only_probes="api" not in roles))
        if listener and "api" in roles:
            stack.enter_context(announcing(settings.data_dir, _url(listener)))
        _print_banner(settings, _url(listener) if listener else None, roles)
        await runtime.warm_up()
        stack.callback(asyncio.create_task(keep_tidy()).cancel)
        await stop.wait()


def _stop_signals(leashed: bool) -> tuple[asyncio.Event, asyncio.Event]:
    """The first begins the drain. The second, which is Ctrl-C during the drain, cuts it short."""
    loop, stop, hurry = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGHUP):
        loop.add_signal_handler(number, stop.set)
    loop.add_signal_handler(signal.SIGINT, lambda: hurry.set() if stop.is_set() else stop.set())

    def read_stdin() -> None:
        if not os.read(0, 1024):
            loop.remove_reader(0)
            stop.set()

    if leashed:
        loop.add_reader(0, read_stdin)
    return stop, hurry


def _is_everywhere(listener: socket.socket) -> bool:
    return ip_address(listener.getsockname()[0]).is_unspecified


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _print_banner(settings: Settings, url: str | None, roles: set[Role]) -> None:
    lines = {
        "API": f"{url} (open it for the inspector; the reference is at /docs)" if "api" in roles else None,
        "Worker": f"on task queue {settings.task_queue}" if "worker" in roles else None,
        "Probes": f"{url}/ready and /metrics" if url else None,
        "Temporal": f"{settings.temporal_address}, namespace {settings.temporal_namespace}",
        "Its UI": settings.temporal_ui_url,
        "Data": settings.data_dir if (settings.data_dir / "logs").exists() else None,
    }
    details = "".join(f"\n  {name:9}{value}" for name, value in lines.items() if value)
    print(f"Perdure is ready.{details}", flush=True)  # Not with the logs, which programs parse.

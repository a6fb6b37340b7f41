"""For orchestrators and Prometheus. A worker with a port serves these alone."""

import asyncio
from collections.abc import Coroutine
from typing import Literal

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, Field
from sqlalchemy import delete, false

from perdure import metrics, temporal_metrics
from perdure.api import routing
from perdure.api.dependencies import Caller
from perdure.domain.errors import Forbidden
from perdure.domain.ids import DEFAULT_TENANT
from perdure.store.db.database import Database
from perdure.store.db.schema import tenants
from perdure.store.runs import backlog

routes = routing.router("probes", prefix="")
PROBE_SECONDS = 2


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    version: str


class Readiness(BaseModel):
    postgres: bool = Field(description="It answers, and takes writes.")
    temporal: bool
    accepting: bool
    loops: bool = Field(description="No background loop has stalled.")
    problems: list[str] = Field([], exclude_if=lambda problems: not problems)


@routes.get("/v1/health/")
async def health(request: Request) -> Health:
    """The process is alive."""
    return Health(version=request.app.version)


@routes.get("/ready", responses={503: {"model": Readiness}})
async def ready(request: Request, response: Response) -> Readiness:
    """Postgres takes writes, Temporal answers, the background loops run, and the process is not shutting down."""
    services = request.app.state.services
    database, troubles = services.runtime.database, services.runtime.watchdog.troubles()
    postgres, temporal = await asyncio.gather(_succeeds(_ping(database)), _succeeds(services.runtime.workflows.ping()))
    unwritable = [f"Postgres cannot be written: {cause}."] if (cause := database.why_unwritable) else []
    checks = {
        "postgres": postgres and not unwritable,
        "temporal": temporal,
        "accepting": services.accepting,
        "loops": "stalled" not in troubles.values(),
    }
    response.status_code = 200 if all(checks.values()) else 503
    return Readiness(
        **checks, problems=[*unwritable, *(f"The loop {name} is {how}." for name, how in troubles.items())]
    )


async def _ping(database: Database) -> None:
    async with database.connection() as conn:
        await conn.execute(delete(tenants).where(false()))  # It changes nothing, but a standby refuses it.


async def _succeeds(probe: Coroutine[None, None, None]) -> bool:
    """Does not wait for the probe to be cancelled, since psycopg would first ask the silent server to stop."""
    task = asyncio.create_task(probe)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    await asyncio.wait([task], timeout=PROBE_SECONDS)
    return not task.cancel() and task.exception() is None


@routes.get("/metrics", response_class=Response)
async def scrape(caller: Caller) -> Response:
    """In Prometheus's format. They cover all tenants, so only the default one may read them."""
    if caller.tenant_id != DEFAULT_TENANT:
        raise Forbidden("Only a key of the default tenant can read the metrics.")
    metrics.BACKLOG.clear()
    metrics.OLDEST.clear()
    await _succeeds(_measure_backlog(caller.database))  # The process's own metrics matter most when this fails.
    return Response(generate_latest() + await temporal_metrics.scrape(), media_type=CONTENT_TYPE_LATEST)


async def _measure_backlog(database: Database) -> None:
    async with database.connection() as conn:
        for kind, waiting in (await backlog.measure(conn)).items():
            metrics.BACKLOG.labels(kind).set(waiting.size)
            metrics.OLDEST.labels(kind).set(waiting.oldest_seconds)

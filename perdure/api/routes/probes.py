"""For orchestrators and Prometheus. A worker with a port serves these alone."""

import asyncio
from collections.abc import Coroutine
from typing import Literal

from fastapi import HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from sqlalchemy import select

from perdure import metrics
from perdure.api import routing
from perdure.api.dependencies import Caller
from perdure.domain.ids import DEFAULT_TENANT
from perdure.store import backlog
from perdure.store.database import Database

routes = routing.router("probes", prefix="")
PROBE_SECONDS = 2


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    version: str


class Readiness(BaseModel):
    postgres: bool
    temporal: bool
    accepting: bool


@routes.get("/v1/health/")
async def health(request: Request) -> Health:
    """The process is alive."""
    return Health(version=request.app.version)


@routes.get("/ready", responses={503: {"model": Readiness}})
async def ready(request: Request, response: Response) -> Readiness:
    """Postgres and Temporal answer, and the process is not shutting down."""
    services = request.app.state.services
    postgres, temporal = await asyncio.gather(
        _succeeds(_ping(services.runtime.database)), _succeeds(services.runtime.workflows.ping())
    )
    readiness = Readiness(postgres=postgres, temporal=temporal, accepting=services.closes_at == float("inf"))
    response.status_code = 200 if all(dict(readiness).values()) else 503
    return readiness


async def _ping(database: Database) -> None:
    async with database.connection() as conn:
        await conn.execute(select(1))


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
        raise HTTPException(403, "Only a key of the default tenant can read the metrics.")
    metrics.BACKLOG.clear()
    metrics.OLDEST.clear()
    await _succeeds(_measure_backlog(caller.database))  # The process's own metrics matter most when this fails.
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)


async def _measure_backlog(database: Database) -> None:
    async with database.connection() as conn:
        for kind, waiting in (await backlog.measure(conn)).items():
            metrics.BACKLOG.labels(kind).set(waiting.size)
            metrics.OLDEST.labels(kind).set(waiting.oldest_seconds)

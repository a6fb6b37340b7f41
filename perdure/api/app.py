"""Puts the routes together into an app, and serves it."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi_offline import FastAPIOffline

from perdure.api import agent_keys, errors, inspector
from perdure.api.dependencies import Services
from perdure.api.routes import (
    agents,
    approvals,
    archives,
    blocks,
    completions,
    context,
    conversations,
    erasures,
    facts,
    files,
    folders,
    keys,
    mcp_servers,
    messages,
    passages,
    probes,
    remember,
    responses,
    rules,
    runs,
    schedules,
    search,
    server,
    skills,
    sleeptime,
    steps,
    templates,
    tools,
    transfer,
    usage,
    worker_calls,
)
from perdure.runtime import Runtime

_RESOURCES = (
    *(messages, conversations, schedules, agents, blocks, passages, archives, folders, files, facts, search, sleeptime),
    *(transfer, context, runs, steps, tools, rules, approvals, mcp_servers, keys, worker_calls),
    *(remember, skills, erasures, templates, usage, server, probes),
    *(completions, responses),  # After `server`, whose /models/embedding is no agent.
)


def create_app(services: Services, *, only_probes: bool = False) -> FastAPI:
    app = FastAPIOffline(
        title="Perdure",
        version=version("perdure"),
        summary="Durable, stateful agents, with Letta's REST API.",
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.state.services = services
    errors.install(app)
    app.add_middleware(agent_keys.keep_keys_whole)
    if origins := services.runtime.settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
        )
    for resource in (probes,) if only_probes else _RESOURCES:
        app.include_router(resource.routes)
    if not only_probes:
        inspector.install(app)
    return app


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process that hosts the API decides when it stops.


@asynccontextmanager
async def open_api(runtime: Runtime) -> AsyncIterator[Services]:
    services = Services(runtime)
    services.app = create_app(services)
    try:
        yield services
    finally:
        await services.waker.flush()


@asynccontextmanager
async def serving(
    services: Services, listener: socket.socket, hurry: asyncio.Event, *, only_probes: bool
) -> AsyncIterator[None]:
    drain = services.runtime.settings.drain_seconds
    config = uvicorn.Config(
        create_app(services, only_probes=True) if only_probes else services.app,
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_keep_alive=75,  # Longer than clients keep theirs, so that they never reuse one as it closes.
        timeout_graceful_shutdown=int(drain) + 3,
    )
    server = _Server(config)
    running = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        services.accepting, server.should_exit = False, True
        hurried = asyncio.create_task(hurry.wait())
        await asyncio.wait([running, hurried], timeout=drain, return_when=asyncio.FIRST_COMPLETED)
        hurried.cancel()
        services.closing = True
        services.runtime.events.hint_all()
        await running

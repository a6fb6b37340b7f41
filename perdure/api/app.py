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
from perdure.api.agent_files import routes as transfer
from perdure.api.agents import context_routes as context
from perdure.api.agents import routes as agents
from perdure.api.agents import sleeptime_routes as sleeptime
from perdure.api.approvals import routes as approvals
from perdure.api.archives import passage_routes as passages
from perdure.api.archives import routes as archives
from perdure.api.audit import routes as audit
from perdure.api.blocks import routes as blocks
from perdure.api.conversations import routes as conversations
from perdure.api.dependencies import Services
from perdure.api.erasures import routes as erasures
from perdure.api.events import routes as events
from perdure.api.facts import routes as facts
from perdure.api.files import folder_routes as folders
from perdure.api.files import routes as files
from perdure.api.keys import routes as keys
from perdure.api.keys import sign_in_routes as sign_in
from perdure.api.mcp_servers import routes as mcp_servers
from perdure.api.messages import routes as messages
from perdure.api.openai import completion_routes as completions
from perdure.api.openai import response_routes as responses
from perdure.api.providers import routes as providers
from perdure.api.recall import remember_routes as remember
from perdure.api.recall import routes as search
from perdure.api.rules import routes as rules
from perdure.api.runs import attention_routes as attention
from perdure.api.runs import control_routes as run_control
from perdure.api.runs import regenerate_routes as regeneration
from perdure.api.runs import routes as runs
from perdure.api.schedules import routes as schedules
from perdure.api.server import probe_routes as probes
from perdure.api.server import routes as server
from perdure.api.skills import routes as skills
from perdure.api.steps import routes as steps
from perdure.api.templates import routes as templates
from perdure.api.tools import result_routes as results
from perdure.api.tools import routes as tools
from perdure.api.tools import worker_call_routes as worker_calls
from perdure.api.ui import routes as ui
from perdure.api.usage import routes as usage
from perdure.runtime import Runtime

_RESOURCES = (
    *(messages, conversations, schedules, agents, blocks, passages, archives, folders, files, facts, search, sleeptime),
    *(transfer, context, runs, steps, tools, rules, approvals, mcp_servers, keys, worker_calls),
    *(results, events, audit, sign_in, providers, attention),
    *(run_control, regeneration, ui, remember, skills, erasures, templates, usage, server, probes),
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
        services.runtime.events.hint_all()  # A feed has no end of its own to wait for.
        hurried = asyncio.create_task(hurry.wait())
        await asyncio.wait([running, hurried], timeout=drain, return_when=asyncio.FIRST_COMPLETED)
        hurried.cancel()
        services.closing = True
        services.runtime.events.hint_all()
        await running

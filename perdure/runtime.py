"""The connections that the API and the worker both need, and share when they run in one process."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial

from temporalio.client import Client, TLSConfig
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.service import RPCError

from perdure import temporal_metrics
from perdure.codec import TolerantCodec
from perdure.domain.errors import NotFound, Refusal, SetupError
from perdure.llm import tokens
from perdure.llm.prices import Prices
from perdure.llm.providers import Providers
from perdure.logs import log
from perdure.memory.search.indexer import Indexer
from perdure.settings import Settings
from perdure.setup.tenant_models import TenantModels
from perdure.starter.temporal_client import AgentWorkflows
from perdure.store.agents.secrets import Vault
from perdure.store.db.database import Database, is_transient
from perdure.store.db.migrate import open_database
from perdure.store.db.notifications import Notifications
from perdure.store.runs.events import Feeds
from perdure.store.runs.rate_limits import Throttle
from perdure.tools.builtin import registry
from perdure.tools.python.sandbox import FindBubblewrap, Sandbox
from perdure.tools.toolbox import Toolbox
from perdure.watchdog import Loop, Watchdog, measure_lag


@dataclass(frozen=True)
class Runtime:
    """One process's connections, and the services that are built on them."""

    settings: Settings
    database: Database
    events: Notifications
    feeds: Feeds
    workflows: AgentWorkflows
    models: TenantModels
    indexer: Indexer
    vault: Vault
    toolbox: Toolbox
    watchdog: Watchdog

    @property
    def prices(self) -> Prices:
        return self.models.operators.providers.prices

    async def warm_up(self) -> None:
        """Loads what is slow to load, off the event loop, so that the first turn need not."""
        await asyncio.to_thread(tokens.encoding)
        await self.models.operators.providers.warm_up()
        try:
            await self.models.operators.embedder.check(self.settings.embedding)
        except Refusal as refusal:  # The agents that exist must go on, so this does not stop the server.
            log.warning(
                "PERDURE_EMBEDDING cannot be used, so agents that name no other are refused", cause=str(refusal)
            )


@asynccontextmanager
async def open_runtime(
    settings: Settings, *, upgrade: bool, find_bubblewrap: FindBubblewrap = tuple
) -> AsyncIterator[Runtime]:
    async with open_database(settings, upgrade=upgrade) as database:
        async with database.transaction() as conn:
            await registry.install(conn)
        workflows, events = await connect_temporal(settings), Notifications(database)
        throttle, vault = Throttle(database, events, settings), Vault(settings)
        models = TenantModels(settings, database, vault, throttle)
        await models.refresh()
        providers = models.operators.providers
        if settings.fallback_model:
            check_handle(providers, "PERDURE_FALLBACK_MODEL", settings.fallback_model)
        indexer = Indexer(database, lambda tenant_id: models.of(tenant_id).embedder, providers.prices)
        toolbox = Toolbox(settings, database, indexer, vault, Sandbox(settings, find_bubblewrap))
        watchdog = Watchdog(settings.stall_seconds, lambda error: isinstance(error, RPCError) or is_transient(error))
        feeds = Feeds(database, events)
        loops: dict[str, Loop] = {
            "poll_feeds": feeds.poll,
            "listen": events.listen,
            "poll_runs": events.poll,
            "measure_lag": measure_lag,
            "follow_providers": partial(models.follow, events),
            **throttle.loops,
        }
        try:
            async with watchdog.running(loops):
                yield Runtime(settings, database, events, feeds, workflows, models, indexer, vault, toolbox, watchdog)
        finally:
            await toolbox.mcp_sessions.close()
            await providers.close()


def check_handle(providers: Providers, variable: str, handle: str) -> None:
    try:
        providers.endpoints.of(handle)
    except NotFound as error:
        raise SetupError(f"{variable}: {error}") from None


def _tls(settings: Settings) -> TLSConfig | bool | None:
    files = (settings.temporal_tls_ca, settings.temporal_tls_cert, settings.temporal_tls_key)
    if settings.temporal_tls is False or not (any(files) or settings.temporal_tls_server_name):
        return settings.temporal_tls
    ca, cert, key = (path.read_bytes() if path else None for path in files)
    return TLSConfig(
        server_root_ca_cert=ca, domain=settings.temporal_tls_server_name, client_cert=cert, client_private_key=key
    )


async def connect_temporal(settings: Settings) -> AgentWorkflows:
    assert settings.temporal_address, "the embedded stack fills this in"
    codec = TolerantCodec(settings.temporal_codec) if settings.temporal_codec else None
    try:
        client = await Client.connect(
            settings.temporal_address,
            namespace=settings.temporal_namespace,
            tls=_tls(settings),
            runtime=temporal_metrics.temporal_runtime(),
            api_key=settings.temporal_api_key.get_secret_value() if settings.temporal_api_key else None,
            data_converter=replace(pydantic_data_converter, payload_codec=codec),
        )
        await (workflows := AgentWorkflows(client, settings.task_queue)).ping()  # Finds a misspelt namespace.
    except (RuntimeError, ValueError, OSError, RPCError) as error:
        raise SetupError(f"Cannot reach Temporal at {settings.temporal_address}: {error}") from None
    return workflows

"""The connections that the API and the worker both need, and share when they run in one process."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter

from perdure.domain.errors import SetupError
from perdure.llm import tokens
from perdure.llm.embeddings import Embedder
from perdure.llm.providers import Providers
from perdure.memory.indexer import Indexer
from perdure.settings import Settings
from perdure.starter.workflows import AgentWorkflows
from perdure.store.database import Database
from perdure.store.events import RunEvents
from perdure.store.migrate import prepare_schema
from perdure.store.secrets import Vault
from perdure.tools import registry
from perdure.tools.sandbox import FindBubblewrap, Sandbox
from perdure.tools.toolbox import Toolbox


@dataclass(frozen=True)
class Runtime:
    settings: Settings
    database: Database
    events: RunEvents
    workflows: AgentWorkflows
    providers: Providers
    embedder: Embedder
    indexer: Indexer
    vault: Vault
    toolbox: Toolbox

    async def warm_up(self) -> None:
        """Loads what is slow to load, off the event loop, so that the first turn need not."""
        await asyncio.to_thread(tokens.encoding)
        await self.providers.warm_up()


@asynccontextmanager
async def open_database(settings: Settings, *, upgrade: bool) -> AsyncIterator[Database]:
    assert settings.database_url, "the embedded stack fills this in"
    database = Database(settings.database_url.get_secret_value(), settings.database_connections)
    try:
        await prepare_schema(database, upgrade=upgrade)
        async with database.transaction() as conn:
            await registry.install(conn)
        yield database
    finally:
        await database.close()


@asynccontextmanager
async def open_runtime(
    settings: Settings, *, upgrade: bool, find_bubblewrap: FindBubblewrap = tuple
) -> AsyncIterator[Runtime]:
    async with open_database(settings, upgrade=upgrade) as database:
        workflows = AgentWorkflows(await _connect_temporal(settings), settings.task_queue)
        providers = Providers(settings)
        embedder = Embedder(providers, settings.cache_dir)
        indexer, vault = Indexer(database, embedder), Vault(settings)
        toolbox = Toolbox(settings, database, indexer, vault, Sandbox(settings, find_bubblewrap))
        events = RunEvents(database)
        listening = asyncio.create_task(events.listen())
        try:
            yield Runtime(settings, database, events, workflows, providers, embedder, indexer, vault, toolbox)
        finally:
            listening.cancel()
            await asyncio.wait([listening])
            await providers.close()


async def _connect_temporal(settings: Settings) -> Client:
    assert settings.temporal_address, "the embedded stack fills this in"
    try:
        return await Client.connect(
            settings.temporal_address,
            namespace=settings.temporal_namespace,
            tls=settings.temporal_tls,
            api_key=settings.temporal_api_key.get_secret_value() if settings.temporal_api_key else None,
            data_converter=replace(pydantic_data_converter, payload_codec=settings.temporal_codec),
        )
    except (RuntimeError, ValueError) as error:
        raise SetupError(f"Cannot reach Temporal at {settings.temporal_address}: {error}") from None

"""`perdure doctor`: tries each thing that a server depends on, and says what to do about those that fail."""

import asyncio
import shutil
from contextlib import suppress
from pathlib import Path

from sqlalchemy import text
from temporalio.service import RPCError

from perdure.cli.findings import Doubt, report
from perdure.domain.errors import Refusal, SetupError
from perdure.embedded.programs import bubblewraps
from perdure.embedded.stack import lacks_database, local_services
from perdure.llm.embeddings import Embedder
from perdure.llm.endpoints import Endpoint
from perdure.llm.faults import ProviderFault
from perdure.llm.providers import Providers
from perdure.runtime import check_handle, connect_temporal
from perdure.settings import Settings, load_settings, unknown_variables
from perdure.setup import installation
from perdure.store.agents import keys, secrets
from perdure.store.db.migrate import open_database
from perdure.store.runs import backlog
from perdure.tools.python.sandbox import Sandbox

SECONDS = 10
LEAST_FREE_BYTES = 2**30
STUCK_SECONDS = 3600


def examine(data_dir: Path | None) -> bool:
    """Returns whether nothing failed."""
    given = load_settings(data_dir=data_dir)
    is_new = lacks_database(given)
    with local_services(given.model_copy(update={"model": None})) as settings:  # With no local model to load.
        return asyncio.run(_Doctor(given, settings, is_new).examine())


class _Doctor:
    def __init__(self, given: Settings, settings: Settings, is_new: bool) -> None:
        self._given, self._settings, self._is_local, self._is_new = given, settings, not given.database_url, is_new
        self._providers = Providers(settings)

    async def examine(self) -> bool:
        sound = [await report("Settings", self._variables), await report("Postgres", self._postgres)]
        self._has_database = sound[-1]
        if self._has_database:
            checks = {"Access": self._access, "Secrets": self._secrets, "Runs": self._runs}
            sound += [await report(name, check) for name, check in checks.items()]
        if self._is_local:
            sound.append(await report("Disk", self._disk))
        checks = {"Temporal": self._temporal, "Sandbox": self._sandbox}
        sound += [await report(name, check) for name, check in checks.items()]
        endpoints = self._providers.endpoints.configured()
        for endpoint in endpoints:
            sound.append(await report(endpoint.name, lambda: self._provider(endpoint)))  # noqa: B023
        if not endpoints:
            await report("Models", self._no_provider)
        await self._providers.close()
        return all(sound)

    async def _variables(self) -> str:
        given = self._given
        for name, handle in (("PERDURE_MODEL", given.model), ("PERDURE_FALLBACK_MODEL", given.fallback_model)):
            if handle and not (handle.startswith("local/") and handle == given.model):
                check_handle(self._providers, name, handle)
        await Embedder(self._providers, given.cache_dir).check(given.embedding)
        if unknown := unknown_variables():
            raise Doubt(f"Not settings, and so ignored: {', '.join(unknown)}. See docs/settings.md.")
        return "all are valid"

    async def _postgres(self) -> str:
        facts = "SELECT current_setting('server_version'), extversion, current_setting('fsync') FROM pg_extension"
        async with open_database(self._settings, upgrade=self._is_local) as database, database.connection() as conn:
            version, pgvector, fsync = (await conn.execute(text(f"{facts} WHERE extname = 'vector'"))).one()
        if self._is_new:
            raise Doubt(f"There was no database in {self._settings.data_dir}, so a new one was made.")
        if fsync != "on":
            raise Doubt("fsync is off, so a power cut can lose accepted messages.")
        return f"{version} with pgvector {pgvector}; the schema is up to date"

    async def _access(self) -> str:
        async with open_database(self._settings, upgrade=False) as database, database.connection() as conn:
            stored = await keys.every(conn)
        if self._settings.oidc_issuer:
            return f"tokens of {self._settings.oidc_issuer}; usable keys: {sum(not key.revoked_at for key in stored)}"
        if not stored and not self._settings.api_key:
            return "no key, so only local programs are served"
        if not (usable := sum(not key.revoked_at for key in stored) + bool(self._settings.api_key)):
            raise Doubt("Every key is revoked. Make one with `perdure keys create`.")
        return f"usable keys: {usable}"

    async def _secrets(self) -> str:
        async with open_database(self._settings, upgrade=False) as database, database.connection() as conn:
            sealed = await secrets.sample(conn)
            await installation.check_secret_key(database, vault := secrets.Vault(self._settings))
        if not all(map(vault.can_open, sealed)):
            raise Doubt("Some were sealed with an earlier key, and must be set again.")
        return "the key opens what is stored" if sealed else "none is stored"

    async def _runs(self) -> str:
        async with open_database(self._settings, upgrade=False) as database, database.connection() as conn:
            waiting = await backlog.measure(conn)
        runs, held = waiting["runs"], waiting["runs_waiting_for_provider"]
        if held.size or runs.oldest_seconds > STUCK_SECONDS:
            raise Doubt(
                f"Unfinished: {runs.size}, the oldest for {runs.oldest_seconds:.0f} s. Waiting for a provider: "
                f"{held.size}. GET /v1/runs/?active=true lists them."
            )
        return f"unfinished: {runs.size}; approvals that wait: {waiting['approvals'].size}"

    async def _disk(self) -> str:
        free = shutil.disk_usage(self._settings.data_dir).free
        if free < LEAST_FREE_BYTES:
            raise Doubt(f"Only {free / 2**20:.0f} MB are free for {self._settings.data_dir}.")
        return f"{free / 2**30:.0f} GB free for {self._settings.data_dir}"

    async def _temporal(self) -> str:
        settings = self._settings
        try:
            async with asyncio.timeout(SECONDS):
                workflows = await connect_temporal(settings)
                workers = await workflows.workers()
        except (RPCError, TimeoutError) as error:
            raise SetupError(f"{settings.temporal_address} did not answer as it should: {error}") from None
        if self._has_database:
            async with open_database(settings, upgrade=False) as database:
                await installation.check_task_queue(database, workflows)
        if not workers:
            raise Doubt(
                f"No worker has polled the queue {settings.task_queue} lately. Start `perdure serve` or `worker`."
            )
        return f"{settings.temporal_address}, namespace {settings.temporal_namespace}; workers seen lately: {workers}"

    async def _sandbox(self) -> str:
        with suppress(Refusal):
            if (await Sandbox(self._settings, lambda: bubblewraps(self._settings)).launch([], None)).isolated:
                return "Python tools are isolated"
            raise Doubt("Python tools run with all the rights of this user.")
        raise Doubt("Python tools cannot be isolated here, so they will be refused. See docs/tools.md.")

    async def _provider(self, endpoint: Endpoint) -> str:
        if endpoint.provider.cloud:
            raise Doubt(f"It lists no models. Try one with `perdure doctor --model {endpoint.name}/ID`.")
        try:
            return f"lists {len(await self._providers.list_models(endpoint, SECONDS))} models"
        except ProviderFault as fault:
            if fault.status == 404:
                return "answers, and lists no models"
            raise SetupError(str(fault)) from None

    async def _no_provider(self) -> str:
        raise Doubt("No provider is set up. Set ANTHROPIC_API_KEY, OPENAI_API_KEY or another in docs/providers.md.")

"""The models that each tenant can call: those of its own providers, and the operator's for the rest."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial

from perdure import watchdog
from perdure.domain.errors import Invalid
from perdure.llm.catalog import Catalog
from perdure.llm.embeddings import Embedder
from perdure.llm.endpoints import Endpoint
from perdure.llm.providers import Providers
from perdure.settings import NamedEndpoint, Settings
from perdure.store.agents import tenant_providers
from perdure.store.agents.secrets import Vault
from perdure.store.agents.tenant_providers import TenantProvider
from perdure.store.db.database import Database
from perdure.store.db.notifications import Notifications
from perdure.store.runs.rate_limits import Throttle
from perdure.tools.network import checked_client

REREAD_SECONDS = 5  # In case a notification is lost.


@dataclass(frozen=True)
class Models:
    """What calls, lists and embeds with one tenant's models."""

    providers: Providers
    catalog: Catalog
    embedder: Embedder


class TenantModels:
    """Holds all tenants' providers in memory, so that a step reads none."""

    def __init__(self, settings: Settings, database: Database, vault: Vault, throttle: Throttle) -> None:
        providers = Providers(settings, throttle.slot)
        self.operators = Models(providers, Catalog(providers, settings.model), Embedder(providers, settings.cache_dir))
        self._settings = settings
        self._database = database
        self._vault = vault
        self._throttle = throttle
        self._stored: dict[str, list[TenantProvider]] = {}
        self._of_tenant: dict[str, Models] = {}
        self._reading = asyncio.Lock()

    def of(self, tenant_id: str) -> Models:
        return self._of_tenant.get(tenant_id, self.operators)

    async def follow(self, news: Notifications) -> None:
        with news.subscribe(tenant_providers.TOPIC) as subscription:
            while True:
                with watchdog.lap():
                    await self.refresh()
                await subscription.any(REREAD_SECONDS)

    async def refresh(self) -> None:
        async with self._reading, self._database.connection() as conn:
            stored = defaultdict[str, list[TenantProvider]](list)
            for provider in await tenant_providers.every(conn):
                stored[provider.tenant_id].append(provider)
            self._of_tenant = {
                tenant_id: self.of(tenant_id) if own == self._stored.get(tenant_id) else self._with_own(own)
                for tenant_id, own in stored.items()
            }
            self._stored = stored

    def _with_own(self, own: list[TenantProvider]) -> Models:
        endpoints = [self._endpoint(each) for each in own]
        for endpoint, provider in zip(endpoints, own, strict=True):
            self._throttle.set_limits(endpoint.account, provider.limits)
        providers = self.operators.providers.with_own(endpoints, partial(checked_client, self._settings.private_hosts))
        return Models(providers, Catalog(providers, self._settings.model), self.operators.embedder.through(providers))

    def _endpoint(self, own: TenantProvider) -> Endpoint:
        """One that cannot be used still hides the operator's, which the tenant has chosen not to use."""
        try:
            endpoint = self.operators.providers.endpoints.for_tenant(own.tenant_id, own.name, own.base_url)
        except Invalid:
            needs = f"PERDURE_ENDPOINTS__{own.name.upper()}__URL"
            return Endpoint(
                own.name, "", None, {}, "generic", "chat", NamedEndpoint(), False, needs, tenant_id=own.tenant_id
            )
        if not self._vault.can_open(own.sealed_key):
            return replace(endpoint, configured=False, needs="the PERDURE_SECRET_KEY that sealed its key")
        return replace(endpoint, api_key=self._vault.open(own.sealed_key))

"""Routes by which a tenant calls a provider with its own key, in place of the operator's."""

from datetime import datetime
from typing import Annotated

import httpx2
from fastapi import Path
from pydantic import BaseModel, Field, field_validator

from perdure.api import routing
from perdure.api.dependencies import Caller, Scope
from perdure.api.shapes import Input
from perdure.domain.errors import Forbidden
from perdure.settings import HeaderValue, HttpUrl, ProviderLimits
from perdure.store.agents import tenant_providers
from perdure.store.agents.tenant_providers import TenantProvider
from perdure.tools.network import checked_route

routes = routing.router("providers")
ProviderName = Annotated[str, Path(pattern=r"^[a-z][a-z0-9_-]{0,39}$", description="What its handles begin with.")]
MAX_KEY_CHARS = 4_000


class ProviderRequest(Input):
    api_key: HeaderValue = Field(description="It is never shown again.")
    base_url: HttpUrl | None = Field(None, max_length=2_000, description="By default, the server's for that name.")
    limits: ProviderLimits | None = None

    @field_validator("api_key")
    @classmethod
    def _is_a_key(cls, key: HeaderValue) -> HeaderValue:
        if not 0 < len(key.get_secret_value()) <= MAX_KEY_CHARS:
            raise ValueError(f"must have 1 to {MAX_KEY_CHARS} characters")
        return key

    @field_validator("base_url")
    @classmethod
    def _holds_no_secret(cls, url: str | None) -> str | None:
        try:
            parsed = httpx2.URL(url or "")
        except httpx2.InvalidURL as error:
            raise ValueError(f"is not a URL: {error}") from None
        if parsed.userinfo or parsed.query or parsed.fragment:
            raise ValueError("must have no password, query or fragment, since it is shown again")
        return url and str(parsed)


class ProviderResponse(BaseModel):
    name: str
    base_url: str | None
    limits: ProviderLimits | None
    updated_at: datetime


@routes.put("/providers/{name}")
async def set_provider(caller: Caller, name: ProviderName, body: ProviderRequest) -> ProviderResponse:
    """From now on, the tenant's models `<name>/...` are called with this key. It replaces all that was set before."""
    _refuse_tools(caller)
    runtime = caller.services.runtime
    runtime.models.operators.providers.endpoints.for_tenant(caller.tenant_id, name, body.base_url)
    if body.base_url:
        await checked_route(httpx2.URL(body.base_url), runtime.settings.private_hosts)
    provider = TenantProvider(
        tenant_id=caller.tenant_id,
        name=name,
        sealed_key=runtime.vault.seal(body.api_key.get_secret_value()),
        base_url=body.base_url,
        limits=body.limits,
    )
    async with caller.database.transaction() as conn:
        await tenant_providers.save(conn, provider)
    await runtime.models.refresh()
    return ProviderResponse(**dict(provider))


@routes.get("/providers/")
async def list_providers(caller: Caller) -> list[ProviderResponse]:
    """The tenant's own, without their keys."""
    async with caller.database.connection() as conn:
        own = await tenant_providers.every(conn, tenant_id=caller.tenant_id)
    return [ProviderResponse(**dict(provider)) for provider in own]


@routes.get("/providers/{name}")
async def retrieve_provider(caller: Caller, name: ProviderName) -> ProviderResponse:
    async with caller.database.connection() as conn:
        return ProviderResponse(**dict(await tenant_providers.get(conn, caller.tenant_id, name)))


@routes.delete("/providers/{name}")
async def delete_provider(caller: Caller, name: ProviderName) -> dict[str, str]:
    """Its models go back to the operator's provider of that name, if there is one."""
    _refuse_tools(caller)
    async with caller.database.transaction() as conn:
        await tenant_providers.remove(conn, caller.tenant_id, name)
    await caller.services.runtime.models.refresh()
    return {"message": f"The provider {name} was deleted."}


def _refuse_tools(caller: Scope) -> None:
    if caller.tool:
        raise Forbidden("A tool's `client` cannot change where the tenant's prompts are sent.")

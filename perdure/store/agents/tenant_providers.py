"""Reads and writes the providers that tenants bring, whose keys are encrypted."""

from datetime import datetime

from pydantic import Field
from sqlalchemy import delete, select
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.base import Record, now
from perdure.domain.errors import Invalid, NotFound
from perdure.settings import ProviderLimits
from perdure.store.db import notifications
from perdure.store.db.database import Connection, columns, load
from perdure.store.db.schema import tenant_providers

TOPIC = "providers"  # Of the notification that one has changed.
MAX_PER_TENANT = 50


class TenantProvider(Record):
    """A tenant's own account with a provider."""

    tenant_id: str
    name: str
    sealed_key: bytes
    base_url: str | None
    limits: ProviderLimits | None
    updated_at: datetime = Field(default_factory=now)


async def save(conn: Connection, provider: TenantProvider) -> None:
    others = [each for each in await every(conn, tenant_id=provider.tenant_id) if each.name != provider.name]
    if len(others) >= MAX_PER_TENANT:
        raise Invalid(f"A tenant can have {MAX_PER_TENANT} providers of its own.")
    row = insert(tenant_providers).values(dict(provider))
    await conn.execute(row.on_conflict_do_update(index_elements=["tenant_id", "name"], set_=dict(provider)))
    notifications.announce(conn, TOPIC)


async def every(conn: Connection, **only: str) -> list[TenantProvider]:
    query = select(*columns(tenant_providers, TenantProvider)).filter_by(**only).order_by(tenant_providers.c.name)
    return [load(TenantProvider, row) for row in await conn.execute(query)]


async def get(conn: Connection, tenant_id: str, name: str) -> TenantProvider:
    for provider in await every(conn, tenant_id=tenant_id, name=name):
        return provider
    raise NotFound(f"This tenant has no provider {name} of its own.")


async def remove(conn: Connection, tenant_id: str, name: str) -> None:
    await get(conn, tenant_id, name)
    await conn.execute(delete(tenant_providers).filter_by(tenant_id=tenant_id, name=name))
    notifications.announce(conn, TOPIC)

"""API keys. Only a hash is stored, and a fast one will do, since a key is 256 random bits."""

import re
import secrets
from datetime import datetime
from hashlib import sha256

from sqlalchemy import func, select, update
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.base import Record, now
from perdure.domain.errors import Invalid, NotFound
from perdure.domain.ids import new_id
from perdure.store.database import Connection, columns, load
from perdure.store.schema import api_keys, tenants

MADE_HERE = re.compile(r"perdure-[0-9a-f]{64}")
_TENANT = re.compile(r"[a-z0-9][a-z0-9_-]{0,62}")


class ApiKey(Record):
    """An API key, less its secret."""

    id: str
    tenant_id: str
    name: str | None
    hint: str  # Its last characters, by which its holder can tell it from others.
    created_at: datetime
    revoked_at: datetime | None = None


def hashed(secret: str) -> str:
    return sha256(secret.encode()).hexdigest()


async def create(conn: Connection, tenant_id: str, name: str | None) -> tuple[ApiKey, str]:
    """Makes the tenant too, if it is new. The secret cannot be had again."""
    if not _TENANT.fullmatch(tenant_id):
        raise Invalid("A tenant's name has up to 63 lower-case letters, digits, `-` and `_`.")
    secret = f"perdure-{secrets.token_hex(32)}"
    key = ApiKey(id=new_id("key"), tenant_id=tenant_id, name=name, hint=secret[-4:], created_at=now())
    await conn.execute(insert(tenants).values(id=tenant_id).on_conflict_do_nothing())
    await conn.execute(insert(api_keys).values(**dict(key), hash=hashed(secret)))
    return key, secret


async def every(conn: Connection) -> list[ApiKey]:
    rows = await conn.execute(select(*columns(api_keys, ApiKey)).order_by(api_keys.c.created_at))
    return [load(ApiKey, row) for row in rows]


async def revoke(conn: Connection, key_id: str) -> None:
    revoked = update(api_keys).filter_by(id=key_id).values(revoked_at=func.coalesce(api_keys.c.revoked_at, now()))
    if not (await conn.execute(revoked)).rowcount:
        raise NotFound(f"There is no key with the id {key_id}. `perdure keys list` shows them all.")


async def ever_made(conn: Connection) -> bool:
    """Whether any key has been made. Revoked keys count, so that revoking the last one does not open the server."""
    return await conn.scalar(select(api_keys.c.id).limit(1)) is not None


async def tenant_of(conn: Connection, key_hash: str) -> str | None:
    tenant_id: str | None = await conn.scalar(select(api_keys.c.tenant_id).filter_by(hash=key_hash, revoked_at=None))
    return tenant_id

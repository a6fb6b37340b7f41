"""API keys. Only a hash is stored, and a fast one will do, since a key is 256 random bits."""

import json
import re
import secrets
from collections.abc import Collection
from datetime import datetime, timedelta
from enum import StrEnum
from hashlib import sha256
from typing import Any

from pydantic import Field
from sqlalchemy import delete, func, select, update
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.actors import Actor
from perdure.domain.base import Json, Record, now
from perdure.domain.errors import Invalid, NotFound
from perdure.domain.ids import digest, new_id
from perdure.domain.key_scopes import KeyScope
from perdure.domain.runs.limits import Budget
from perdure.domain.runs.requesters import Allowance, Requester
from perdure.store.db.database import Connection, columns, load
from perdure.store.db.schema import api_keys, talk_spending, tenants
from perdure.store.runs import holds

MADE_HERE = re.compile(r"perdure-(read-|talk-|scoped-)?[0-9a-f]{64}")
DEFAULT_SECONDS, LONGEST_SECONDS = 3600, 365 * 24 * 3600
TALK_TOKENS_PER_DAY = 5_000_000
EXPIRED_KEPT = timedelta(days=1)  # So that its holder is told why it is refused.
_TENANT = re.compile(r"[a-z0-9][a-z0-9_-]{0,62}")


class KeyAccess(StrEnum):
    """What a key may do within its tenant."""

    FULL = "full"
    READ = "read"
    TALK = "talk"  # To one agent, and nothing else.
    SCOPED = "scoped"  # What its scopes allow.

    @classmethod
    def of(cls, scopes: Collection[KeyScope]) -> "KeyAccess":
        return cls.READ if set(scopes) == {KeyScope.READ} else cls.SCOPED


class ApiKey(Record):
    """An API key, less its secret."""

    id: str
    tenant_id: str
    name: str | None
    hint: str  # Its last characters, by which its holder can tell it from others.
    created_at: datetime
    revoked_at: datetime | None = None
    access: KeyAccess = KeyAccess.FULL
    agent_id: str | None = None
    expires_at: datetime | None = None
    requester: Requester | None = None  # Of every turn that a talk key asks for.
    tokens_per_day: int = TALK_TOKENS_PER_DAY  # Of a talk key. 0 is no limit.
    budget: Budget | None = None  # Of a talk key.
    scopes: list[KeyScope] = Field(default_factory=list)
    groups: list[str] = Field(default_factory=list)  # For the rules of approvals.

    def allows(self, scope: KeyScope) -> bool:
        is_reading = (self.access, scope) == (KeyAccess.READ, KeyScope.READ)
        return self.access is KeyAccess.FULL or is_reading or scope in self.scopes

    @property
    def actor(self) -> Actor:
        return Actor(id=self.id, groups=self.groups, is_proven=True, may_approve=self.allows(KeyScope.APPROVE))

    def shown(self) -> Json:
        """Without what it carries for its turns."""
        limit = self.tokens_per_day if self.access is KeyAccess.TALK else None
        return self.model_dump(mode="json", exclude={"requester"}) | {"tokens_per_day": limit}

    @property
    def customer(self) -> str:
        """Who holds a talk key: its sender or, if it has none, its context. An import of its agent changes nothing."""
        requester = self.requester or Requester()
        return digest("customer", requester.sender or json.dumps(requester.context or {}, sort_keys=True))[:32]

    @property
    def allowance(self) -> Allowance:
        sender = self.requester.sender if self.requester else None
        return Allowance(
            holder=digest(self.agent_id, sender)[:32],
            tokens_per_day=self.tokens_per_day,
            key_id=self.id,
            customer=self.customer,
            budget=self.budget,
        )


def hashed(secret: str) -> str:
    # Narrow keys are stored with this mark.
    mark = "narrow-" if (made := MADE_HERE.fullmatch(secret)) and made[1] else ""
    return mark + sha256(secret.encode()).hexdigest()


async def create(
    conn: Connection, tenant_id: str, name: str | None, access: KeyAccess, **limits: Any
) -> tuple[ApiKey, str]:
    """Makes the tenant too, if it is new. The secret cannot be had again."""
    if not _TENANT.fullmatch(tenant_id):
        raise Invalid("A tenant's name has up to 63 lower-case letters, digits, `-` and `_`.")
    secret = f"perdure-{'' if access is KeyAccess.FULL else f'{access}-'}{secrets.token_hex(32)}"
    key = ApiKey(
        id=new_id("key"), tenant_id=tenant_id, name=name, hint=secret[-4:], created_at=now(), access=access, **limits
    )
    await conn.execute(insert(tenants).values(id=tenant_id).on_conflict_do_nothing())
    await conn.execute(insert(api_keys).values(**dict(key), hash=hashed(secret)))
    return key, secret


async def every(conn: Connection) -> list[ApiKey]:
    rows = await conn.execute(select(*columns(api_keys, ApiKey)).order_by(api_keys.c.created_at))
    return [load(ApiKey, row) for row in rows]


async def revoke(conn: Connection, key_id: str, narrow_of_tenant: str | None = None) -> str:
    """Returns the key's tenant."""
    revoked = update(api_keys).filter_by(id=key_id)
    if narrow_of_tenant:
        revoked = revoked.where(api_keys.c.tenant_id == narrow_of_tenant, api_keys.c.access != KeyAccess.FULL)
    revoked = revoked.values(revoked_at=func.coalesce(api_keys.c.revoked_at, now()), requester=None)
    if not (tenant_id := await conn.scalar(revoked.returning(api_keys.c.tenant_id))):
        raise NotFound(f"There is no key with the id {key_id}. `perdure keys list` shows them all.")
    await holds.release_budgets(conn, tenant_id)  # The runs that wait for its budget then fail.
    return str(tenant_id)


async def forget_old(conn: Connection) -> None:
    """Drops past days' counts, what expired keys carry, and later the keys.

    One key always stays, or the server would need none.
    """
    await conn.execute(update(api_keys).where(api_keys.c.expires_at < now()).values(requester=None))
    await conn.execute(delete(talk_spending).where(talk_spending.c.day < now().date()))
    spared = select(func.min(api_keys.c.id)).scalar_subquery()
    await conn.execute(delete(api_keys).where(api_keys.c.expires_at < now() - EXPIRED_KEPT, api_keys.c.id != spared))


async def ever_made(conn: Connection) -> bool:
    """Whether any key has been made. Revoked keys count, so that revoking the last one does not open the server."""
    return await conn.scalar(select(api_keys.c.id).limit(1)) is not None


async def is_tenant(conn: Connection, name: str) -> bool:
    return bool(_TENANT.fullmatch(name) and await conn.scalar(select(tenants.c.id).filter_by(id=name)))


async def find(conn: Connection, key_hash: str) -> ApiKey | None:
    row = (await conn.execute(select(*columns(api_keys, ApiKey)).filter_by(hash=key_hash, revoked_at=None))).first()
    return load(ApiKey, row) if row else None


async def with_id(conn: Connection, key_id: str | None) -> ApiKey | None:
    row = (await conn.execute(select(*columns(api_keys, ApiKey)).filter_by(id=key_id))).first()
    return load(ApiKey, row) if row else None


async def set_budget(conn: Connection, tenant_id: str, key_id: str, budget: Budget | None) -> ApiKey:
    changed = update(api_keys).filter_by(id=key_id, tenant_id=tenant_id, access=KeyAccess.TALK).values(budget=budget)
    if not (row := (await conn.execute(changed.returning(*columns(api_keys, ApiKey)))).first()):
        raise NotFound(f"There is no talk key with the id {key_id}.")
    return load(ApiKey, row)

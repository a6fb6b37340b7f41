"""On whose behalf a request is made."""

import time
from dataclasses import dataclass
from hmac import compare_digest

from cachetools import TTLCache
from fastapi import HTTPException, Request

from perdure.api import claims
from perdure.api.oidc import IdentityProvider
from perdure.domain import actors
from perdure.domain.actors import Actor
from perdure.domain.base import now
from perdure.domain.hosts import is_loopback
from perdure.domain.ids import DEFAULT_TENANT
from perdure.settings import Settings
from perdure.store.agents import keys
from perdure.store.agents.keys import ApiKey, KeyAccess
from perdure.store.db.database import Database

TRUSTED_SECONDS = 1  # How long an answer from Postgres is used. Making or revoking a key takes effect within this.


@dataclass(frozen=True)
class Identity:
    """Who makes a request, and in which tenant."""

    tenant_id: str
    actor: Actor
    narrow_key: ApiKey | None = None  # Unless it may do everything there.


class Access:
    """Finds out whose a request's key or token is."""

    def __init__(self, settings: Settings, database: Database) -> None:
        self._database = database
        static = settings.api_key.get_secret_value() if settings.api_key else ""
        # Clients read the same variable. A stored key in it must keep its own tenant, and stay revoked.
        self._static_hash = keys.hashed(static) if static and not keys.MADE_HERE.fullmatch(static) else ""
        self._keyless_until = 0.0
        self._is_keyed = bool(settings.api_key or settings.oidc_issuer)
        self._settings = settings
        self.provider = IdentityProvider(settings) if settings.oidc_issuer else None
        self._known: TTLCache[str, ApiKey] = TTLCache(10_000, TRUSTED_SECONDS)

    async def identify(self, request: Request, *, may_create: bool = True) -> Identity:
        """A customer's token may create their agent."""
        if not await self.needs_key():
            if request.headers.get("origin", "*") not in set(self._settings.allowed_origins) - {"*"}:
                _refuse_strangers(request)
            return Identity(DEFAULT_TENANT, actors.LOCAL)
        offered = request.headers.get("authorization", "").partition(" ")[2].strip()
        if compare_digest(hashed := keys.hashed(offered), self._static_hash):
            return Identity(DEFAULT_TENANT, actors.STATIC_KEY)
        if (key := self._known.get(hashed)) is None:
            key = self._known[hashed] = await self._key_behind(offered, may_create)
        if key.expires_at and key.expires_at <= now():
            raise HTTPException(401, "This API key has expired.")
        return Identity(key.tenant_id, key.actor, None if key.access is KeyAccess.FULL else key)

    async def _key_behind(self, offered: str, may_create: bool) -> ApiKey:
        if self.provider and offered.count(".") == 2:
            said = await self.provider.claims(offered)
            return await claims.key_for(said, self._settings, self._database, may_create=may_create)
        async with self._database.connection() as conn:
            if key := await keys.find(conn, keys.hashed(offered)):
                return key
        also = ", or a JWT from its identity provider," if self.provider else ""
        raise HTTPException(401, f"This server needs one of its API keys{also} as a bearer token.")

    async def needs_key(self) -> bool:
        if not self._is_keyed and time.monotonic() > self._keyless_until:
            async with self._database.connection() as conn:
                self._is_keyed = await keys.ever_made(conn) or self._is_keyed
            self._keyless_until = time.monotonic() + TRUSTED_SECONDS
        return self._is_keyed


def _refuse_strangers(request: Request) -> None:
    """Refuses a request from another site's page, on a server with no key.

    With no key, being local is the only credential, and a web page in a local browser must not borrow it.
    """
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    from_another_page = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
    if (
        not is_loopback(request.url.hostname or "")
        or from_another_page
        or (origin and origin.partition("://")[2] != host)
    ):
        raise HTTPException(403, "Without an API key, this server answers only local programs and its own pages.")

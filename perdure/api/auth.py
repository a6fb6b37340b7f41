"""On whose behalf a request is made."""

import time
from hmac import compare_digest

from cachetools import TTLCache
from fastapi import HTTPException, Request

from perdure.domain.base import now
from perdure.domain.hosts import is_loopback
from perdure.domain.ids import DEFAULT_TENANT
from perdure.settings import Settings
from perdure.store.agents import keys
from perdure.store.agents.keys import ApiKey, KeyAccess
from perdure.store.db.database import Database

TRUSTED_SECONDS = 1  # How long an answer from Postgres is used. Making or revoking a key takes effect within this.


class Access:
    """Finds the tenant that a request's key belongs to."""

    def __init__(self, settings: Settings, database: Database) -> None:
        self._database = database
        static = settings.api_key.get_secret_value() if settings.api_key else ""
        # Clients read the same variable. A stored key in it must keep its own tenant, and stay revoked.
        self._static_hash = keys.hashed(static) if static and not keys.MADE_HERE.fullmatch(static) else ""
        self._keyless_until = 0.0
        self._is_keyed = bool(settings.api_key)
        self._origins = settings.allowed_origins
        self._known: TTLCache[str, ApiKey] = TTLCache(10_000, TRUSTED_SECONDS)

    async def identify(self, request: Request) -> tuple[str, ApiKey | None]:
        """The request's tenant, and its key if that is a narrow one."""
        if not await self.needs_key():
            if request.headers.get("origin", "*") not in set(self._origins) - {"*"}:
                _refuse_strangers(request)
            return DEFAULT_TENANT, None
        offered = keys.hashed(request.headers.get("authorization", "").partition(" ")[2].strip())
        if compare_digest(offered, self._static_hash):
            return DEFAULT_TENANT, None
        if (key := self._known.get(offered)) is None:
            async with self._database.connection() as conn:
                key = await keys.find(conn, offered)
            if key is None:
                raise HTTPException(401, "This server needs one of its API keys as a bearer token.")
            self._known[offered] = key
        if key.expires_at and key.expires_at <= now():
            raise HTTPException(401, "This API key has expired.")
        return key.tenant_id, None if key.access is KeyAccess.FULL else key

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

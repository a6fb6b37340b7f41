"""On whose behalf a request is made."""

import time
from hmac import compare_digest

from fastapi import HTTPException, Request

from perdure.domain.hosts import is_loopback
from perdure.domain.ids import DEFAULT_TENANT
from perdure.settings import Settings
from perdure.store import keys
from perdure.store.database import Database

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
        self._known: dict[str, tuple[str, float]] = {}

    async def tenant_of(self, request: Request) -> str:
        if not await self._needs_key():
            _refuse_strangers(request)
            return DEFAULT_TENANT
        offered = keys.hashed(request.headers.get("authorization", "").partition(" ")[2].strip())
        if compare_digest(offered, self._static_hash):
            return DEFAULT_TENANT
        if (known := self._known.get(offered)) and known[1] > time.monotonic():
            return known[0]
        async with self._database.connection() as conn:
            tenant_id = await keys.tenant_of(conn, offered)
        if tenant_id is None:
            raise HTTPException(401, "This server needs one of its API keys as a bearer token.")
        self._known[offered] = tenant_id, time.monotonic() + TRUSTED_SECONDS
        return tenant_id

    async def _needs_key(self) -> bool:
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

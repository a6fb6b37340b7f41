"""An OpenID Connect provider: where it signs people in, and whether a token is one of its own."""

import asyncio
import time
from dataclasses import dataclass
from urllib.parse import quote_plus

import httpx2
import jwt
from fastapi import HTTPException

from perdure.domain.base import Json
from perdure.domain.hosts import is_loopback
from perdure.logs import log
from perdure.settings import Settings
from perdure.tools.network import certificates

KEYS_SECONDS = 300  # How long a key that the provider has withdrawn is still taken.
QUIET_SECONDS = 5  # Between two fetches, so that made-up tokens cannot flood the provider.
CLOCK_SKEW_SECONDS = 30
_FETCH_SECONDS = 5
# None with a shared secret: the provider's public key could be passed off as one.
_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]
_UNUSABLE = (httpx2.HTTPError, httpx2.InvalidURL, jwt.PyJWTError, ValueError, LookupError, TypeError, AttributeError)


@dataclass(frozen=True)
class _Published:
    configuration: Json
    keys: list[jwt.PyJWK]

    def key(self, key_id: str | None) -> jwt.PyJWK | None:
        """A provider with one key need not name it."""
        if key_id is None and len(self.keys) == 1:
            return self.keys[0]
        return next((key for key in self.keys if key.key_id == key_id), None)


class IdentityProvider:
    """Keeps what it last fetched while the provider is down, so that its outage signs nobody out."""

    def __init__(self, settings: Settings) -> None:
        assert settings.oidc_issuer
        self._issuer = settings.oidc_issuer
        self._settings = settings
        self._published: _Published | None = None
        self._asked_at = float("-inf")
        self._fetching = asyncio.Lock()

    async def claims(self, token: str) -> Json:
        """What a token says, once its signature, issuer, audience and time have been checked."""
        try:
            key_id = jwt.get_unverified_header(token).get("kid")
            published = await self._current(KEYS_SECONDS)
            if not published.key(key_id):
                published = await self._current(QUIET_SECONDS)  # The provider may have rotated its keys.
            if not (key := published.key(key_id)):
                raise HTTPException(401, "This token is signed with a key that the identity provider does not have.")
            return jwt.decode(
                token,
                key.key,
                algorithms=_ALGORITHMS,
                audience=self._settings.oidc_audience,
                issuer=published.configuration["issuer"],
                leeway=CLOCK_SKEW_SECONDS,
                options={"require": ["exp", "iss", "aud"]},
            )
        except (jwt.PyJWTError, TypeError) as error:  # The latter is for a key that does not suit the algorithm.
            raise HTTPException(401, f"This token was refused: {error}.") from None

    async def sign_in_url(self) -> str:
        """Without what the page adds: its address, its state and its challenge."""
        endpoint = (await self._current(KEYS_SECONDS)).configuration["authorization_endpoint"]
        fixed = {"client_id": self._settings.oidc_client_id, "response_type": "code"}
        return str(httpx2.URL(endpoint).copy_merge_params({"scope": "openid", **self._parameters, **fixed}))

    async def token_for(self, code: str, code_verifier: str, redirect_uri: str) -> str:
        """Trades the code that a person has come back with."""
        endpoint = (await self._current(KEYS_SECONDS)).configuration["token_endpoint"]
        client_id, secret = self._settings.oidc_client_id or "", self._settings.oidc_client_secret
        form = {"grant_type": "authorization_code", "code": code, "code_verifier": code_verifier}
        form |= {"redirect_uri": redirect_uri, "client_id": client_id}
        if resource := self._parameters.get("resource"):
            form["resource"] = resource
        # OAuth has both parts form-encoded before they go into the header.
        credentials = (quote_plus(client_id), quote_plus(secret.get_secret_value())) if secret else None
        try:
            async with self._client(credentials) as http:
                answer = (await http.post(endpoint, data=form)).json()
            if "error" in answer:
                raise HTTPException(400, f"The identity provider refused the sign-in: {str(answer['error'])[:100]}.")
            return str(answer["id_token" if self._settings.oidc_audience == client_id else "access_token"])
        except _UNUSABLE as error:
            raise HTTPException(503, f"The identity provider gave no token ({type(error).__name__}).") from None

    @property
    def _parameters(self) -> dict[str, str]:
        return self._settings.oidc_sign_in_parameters

    async def _current(self, oldest_seconds: float) -> _Published:
        def is_due() -> bool:
            return time.monotonic() - self._asked_at > (oldest_seconds if self._published else QUIET_SECONDS)

        if is_due():
            async with self._fetching:
                if is_due():
                    await self._refresh()
        if not self._published:
            raise HTTPException(503, "The identity provider cannot be used. The server's log says why.")
        return self._published

    async def _refresh(self) -> None:
        try:
            async with self._client() as http:
                found = await http.get(f"{self._issuer}/.well-known/openid-configuration")
                configuration = found.raise_for_status().json()
                if configuration["issuer"].rstrip("/") != self._issuer:
                    raise ValueError(f"it calls itself {configuration['issuer']}")
                keys = jwt.PyJWKSet.from_dict((await http.get(configuration["jwks_uri"])).raise_for_status().json())
            self._published = _Published(configuration, [key for key in keys.keys if key.public_key_use != "enc"])
        except _UNUSABLE as error:
            log.warning("could not read the keys of PERDURE_OIDC_ISSUER", cause=f"{type(error).__name__}: {error}")
        self._asked_at = time.monotonic()

    def _client(self, credentials: tuple[str, str] | None = None) -> httpx2.AsyncClient:
        uses_proxy = not is_loopback(httpx2.URL(self._issuer).host)
        return httpx2.AsyncClient(auth=credentials, verify=certificates(), timeout=_FETCH_SECONDS, trust_env=uses_proxy)

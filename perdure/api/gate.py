"""Who may come in, and the cleaning of what they bring."""

from collections.abc import AsyncGenerator, Callable, Coroutine
from hmac import compare_digest
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.routing import APIRoute

from perdure.api.services import TENANT_KEY
from perdure.domain.text import parse_json
from perdure.settings import is_loopback

OPEN_PATHS = ("/v1/health/",)


def router(tag: str) -> APIRouter:
    return APIRouter(prefix="/v1", tags=[tag], route_class=_GatedRoute)


class _CleanRequest(Request):
    async def stream(self) -> AsyncGenerator[bytes, None]:
        # Starlette's own limit answers in plain text, and does not say what the limit is.
        settings, size = self.app.state.services.runtime.settings, 0
        limit = (
            settings.max_upload_bytes
            if self.scope["path"].endswith(("/upload", "/agents/import"))
            else settings.max_body_bytes
        )
        too_large = HTTPException(413, f"The request body is over the limit of {limit} bytes.")
        async for chunk in super().stream():
            if (size := size + len(chunk)) > limit:
                raise too_large
            yield chunk

    async def json(self) -> Any:
        try:
            return parse_json(await self.body())
        except ValueError as error:
            raise HTTPException(422, f"The request body is not usable JSON: {error}") from None


class _GatedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def gated(request: Request) -> Response:
            _admit(request)
            if "\0" in request.scope["path"] or b"%00" in request.scope["query_string"]:
                raise HTTPException(422, "The URL contains U+0000.")
            return await handle(_CleanRequest(request.scope, request.receive))

        return gated


def _admit(request: Request) -> None:
    if request.scope["path"] in OPEN_PATHS or TENANT_KEY in request.scope:
        return
    if key := request.app.state.services.runtime.settings.api_key:
        offered = request.headers.get("authorization", "").partition(" ")[2]
        if not compare_digest(offered.encode(), key.get_secret_value().encode()):
            raise HTTPException(401, "This server needs its API key as a bearer token.")
        return
    # With no key, being local is the only credential, and a web page in a local browser must not borrow it.
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    if not is_loopback(request.url.hostname or "") or (origin and origin.partition("://")[2] != host):
        raise HTTPException(403, "Without PERDURE_API_KEY, this server answers only local programs and its own pages.")

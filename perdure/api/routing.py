"""Who may come in, and the cleaning of what they bring."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.routing import APIRoute
from opentelemetry.trace import SpanKind

from perdure import metrics, tracing
from perdure.api import agent_keys, errors, narrow_keys, tool_access
from perdure.api.dependencies import NARROW_KEY, TENANT_KEY, TOOL_KEY
from perdure.domain.text import parse_json

OPEN_PATHS = ("/v1/health/", "/ready", "/v1/callbacks/")  # A callback's URL holds a token of its own.
_SMALL_BODY = 100_000


def router(tag: str, prefix: str = "/v1") -> APIRouter:
    return APIRouter(prefix=prefix, tags=[tag], route_class=_GatedRoute)


class _CleanRequest(Request):
    async def stream(self) -> AsyncGenerator[bytes, None]:
        # Starlette's own limit answers in plain text, and does not say what the limit is.
        settings, size = self.app.state.services.runtime.settings, 0
        larger = {"/upload": settings.max_upload_bytes, "/agents/import": settings.max_import_bytes}
        limit = next(
            (most for end, most in larger.items() if self.scope["path"].endswith(end)), settings.max_body_bytes
        )
        too_large = HTTPException(413, f"The request body is over the limit of {limit} bytes.")
        if (declared := self.headers.get("content-length", "")).isdecimal() and int(declared) > limit * 2:
            raise too_large  # At once. A smaller one is read first, so that its sender gets to see the answer.
        async for chunk in super().stream():
            if (size := size + len(chunk)) > limit:
                raise too_large
            yield chunk

    async def json(self) -> Any:
        try:
            body = await self.body()
            parsed = parse_json(body) if len(body) < _SMALL_BODY else await asyncio.to_thread(parse_json, body)
        except ValueError as error:
            raise HTTPException(422, f"The request body is not usable JSON: {error}") from None
        if key := self.scope.get(NARROW_KEY):
            narrow_keys.check_body(key, self.scope["route"].path, parsed)
        return await agent_keys.resolve_in_body(self, parsed)


async def _admit(request: Request, route: str) -> None:
    if TENANT_KEY not in request.scope:
        access = request.app.state.services.access
        request.scope[TENANT_KEY], request.scope[NARROW_KEY] = await access.identify(request)
    if key := request.scope.get(NARROW_KEY):
        narrow_keys.check_route(key, route, request.query_params)
    if "\0" in request.scope["path"] or b"%00" in request.scope["query_string"]:
        raise HTTPException(422, "The URL contains U+0000.")
    await agent_keys.resolve_in_url(request)
    if tool := request.scope.get(TOOL_KEY):
        tool_access.check(tool, route, request)


class _GatedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def admitted(request: Request) -> Response:
            if not self.path.startswith(OPEN_PATHS):
                await _admit(request, f"{request.method} {self.path}")
            return await handle(_CleanRequest(request.scope, request.receive))

        async def observed(request: Request) -> Response:
            route, started = f"{request.method} {self.path}", time.monotonic()
            tracing.follow(request.headers.get("traceparent"))
            with tracing.span(route, {"http.route": self.path}, SpanKind.SERVER) as span:
                try:
                    response = await admitted(request)
                except Exception as error:  # noqa: BLE001
                    response = await errors.answer(request, error)
                span.set_attribute("http.response.status_code", response.status_code)
            metrics.REQUESTS.labels(route, response.status_code).observe(time.monotonic() - started)
            return response

        return observed

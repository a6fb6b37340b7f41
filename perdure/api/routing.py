"""Who may come in, and the cleaning of what they bring."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.routing import APIRoute
from opentelemetry.trace import SpanKind

from perdure import metrics, tracing
from perdure.api import agent_keys, audit_trail, errors, narrow_keys, tool_access
from perdure.api.auth import Identity
from perdure.api.dependencies import IDENTITY_KEY, TOOL_KEY, scope_of
from perdure.domain.actors import CALLBACK
from perdure.domain.text import parse_json

OPEN_PATHS = ("/v1/health/", "/ready", "/v1/sign-in", "/v1/callbacks/")  # A callback's URL has a token of its own.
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
        if (identity := self.scope.get(IDENTITY_KEY)) and identity.narrow_key:
            narrow_keys.check_body(identity.narrow_key, self.scope["route"].path, parsed)
        parsed = await agent_keys.resolve_in_body(self, parsed)
        audit_trail.note_body(self, parsed)
        return parsed


async def _identify(request: Request) -> Identity:
    if IDENTITY_KEY not in request.scope:
        request.scope[IDENTITY_KEY] = await request.app.state.services.access.identify(request)
    return scope_of(request).identity


async def _admit(request: Request, route: str, identity: Identity) -> None:
    audit_trail.note_url(request, route)
    if identity.narrow_key:
        narrow_keys.check_route(identity.narrow_key, route, request.query_params)
    if "\0" in request.scope["path"] or b"%00" in request.scope["query_string"]:
        raise HTTPException(422, "The URL contains U+0000.")
    await agent_keys.resolve_in_url(request)
    if tool := request.scope.get(TOOL_KEY):
        tool_access.check(tool, route, request)


class _GatedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def admitted(request: Request, route: str) -> Response:
            identity = None if self.path.startswith(OPEN_PATHS) else await _identify(request)
            tenant_id, actor = (identity.tenant_id, identity.actor) if identity else (None, CALLBACK)
            async with audit_trail.recording(request, route, tenant_id, actor):
                if identity:
                    await _admit(request, route, identity)
                request = _CleanRequest(request.scope, request.receive)
                audit_trail.note_url(request, route)  # Again, with the ids that `key:` stood for.
                response = await handle(request)
                audit_trail.note_answer(request, response)
                return response

        async def observed(request: Request) -> Response:
            route, started = f"{request.method} {self.path}", time.monotonic()
            tracing.follow(request.headers.get("traceparent"))
            with tracing.span(
                route, {"http.request.method": request.method, "http.route": self.path}, SpanKind.SERVER
            ) as span:
                try:
                    response = await admitted(request, route)
                except Exception as error:  # noqa: BLE001
                    response = await errors.answer(request, error)
                span.set_attribute("http.response.status_code", response.status_code)
            metrics.REQUESTS.labels(route, response.status_code).observe(time.monotonic() - started)
            return response

        return observed

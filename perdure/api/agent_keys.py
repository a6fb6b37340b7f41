"""Lets `key:<key>` stand for an agent's id, in any path, query or body. Routes only ever see the id."""

import re
from typing import Any
from urllib.parse import quote, unquote, urlencode

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from perdure.api.dependencies import MISSING_KEY, scope_of
from perdure.domain.errors import NotFound
from perdure.domain.ids import KEY_PREFIX, new_id
from perdure.domain.key_scopes import KeyScope
from perdure.store.agents import leftovers

_FIELDS = ("agent_id", "agent_ids")
_SENDING = re.compile(r"^/v1/agents/.*/messages(/stream|/async)?$")
_IN_PATH = re.compile(r"(/v1/(?:agents|conversations)/)key(?::|%3[Aa])([^/]*)(.*)")


def keep_keys_whole(app: ASGIApp) -> ASGIApp:
    """Leaves a key in a path quoted, so that a slash in it does not end its segment."""

    async def routed(scope: Scope, receive: Receive, send: Send) -> None:
        if found := _IN_PATH.fullmatch(scope.get("raw_path", b"").decode(errors="replace")):
            start, key, rest = map(unquote, found.groups())
            scope["path"] = f"{start}{KEY_PREFIX}{quote(key, safe='')}{rest}"
        await app(scope, receive, send)

    return routed


async def resolve_in_url(request: Request) -> None:
    for name, value in (in_path := request.scope.get("path_params", {})).items():
        if name in ("agent_id", "conversation_id") and value.startswith(KEY_PREFIX):
            in_path[name] = await _resolved_in_path(request, unquote(value))
    if b"=key" in request.scope["query_string"]:
        pairs = request.query_params.multi_items()
        query = [(name, await _resolved(request, value) if name in _FIELDS else value) for name, value in pairs]
        request.scope["query_string"] = urlencode(query).encode()


async def resolve_in_body(request: Request, body: Any) -> Any:
    if isinstance(body, dict) and isinstance(named := body.get("agent_id"), str):
        body["agent_id"] = await _resolved(request, named)
    return body


async def _resolved(request: Request, id_or_key: str) -> str:
    return await scope_of(request).agent_id(id_or_key)


async def _resolved_in_path(request: Request, named: str) -> str:
    """A purge can name a deleted agent by the key that it had, and a send can name one that it is to create."""
    try:
        return await _resolved(request, named)
    except NotFound:
        if request.method == "POST" and _SENDING.search(request.url.path) and scope_of(request).may(KeyScope.SEND):
            request.scope[MISSING_KEY] = named
            return new_id("agent")  # Of nobody, until the route has read the body.
        if request.method == "DELETE" and "purge" in request.query_params:
            scope = scope_of(request)
            async with scope.database.connection() as conn:
                if agent_id := await leftovers.last_with_key(conn, scope.tenant_id, named.removeprefix(KEY_PREFIX)):
                    return agent_id
        raise

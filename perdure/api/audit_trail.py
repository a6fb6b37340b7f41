"""Which requests go in the audit log, and what it keeps of each. No route needs a line for that."""

import re
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import cache
from ipaddress import ip_address
from typing import Any, get_args, get_type_hints

from fastapi import Request, Response
from pydantic import BaseModel
from pydantic_core import from_json

from perdure.domain.actors import Actor
from perdure.store.agents import audit
from perdure.store.agents.audit import Entry

_READS = re.compile(r"GET .*|POST /v1/(messages|passages)/search|POST /v1/(runs|conversations)/\{\w+\}/stream")
_ALWAYS = re.compile(r"GET (.*/export|/v1/webhooks/secret)")
_NEVER = re.compile(r"GET (/metrics|/ready|/v1/health/|/v1/keys/current)|\w+ /v1/sign-in")
_NAMED = re.compile(r"/(\w+)s/\{name\}")
_LARGEST_READ_ANSWER = 1_000_000


def recording(request: Request, route: str, tenant_id: str | None, actor: Actor) -> AbstractAsyncContextManager[None]:
    runtime = request.app.state.services.runtime
    is_plain_read = _READS.fullmatch(route) and not _ALWAYS.fullmatch(route)
    if _NEVER.fullmatch(route) or (is_plain_read and not runtime.settings.audit_reads):
        return nullcontext()
    entry = Entry(tenant_id=tenant_id, actor=actor.id, action=route.replace(":path}", "}"), address=_address(request))
    return audit.recording(runtime.database, entry)


def note_url(request: Request, route: str) -> None:
    audit.note(
        *request.path_params.values(), *request.query_params.values(), fields=_known(request, request.query_params)
    )
    if named := _NAMED.search(route):
        audit.note_name(named[1], request.path_params["name"])


def note_body(request: Request, body: Any) -> None:
    if isinstance(body, dict):
        single = [value for name, value in body.items() if name.endswith("_id")]
        lists = [value for name, value in body.items() if name.endswith("_ids") and isinstance(value, list)]
        audit.note(
            *single, *(each for values in lists for each in values[: audit.MAX_IDS]), fields=_known(request, body)
        )


def note_answer(request: Request, response: Response) -> None:
    """Adds the id of what the request has made."""
    body = getattr(response, "body", b"")
    if request.method != "GET" and response.media_type == "application/json" and len(body) < _LARGEST_READ_ANSWER:
        answer = from_json(bytes(body) or b"null")
        for made in answer if isinstance(answer, list) else [answer]:
            if isinstance(made, dict):
                audit.note(made.get("id"), *(made.get("agent_ids") or ()))


def _known(request: Request, names: Iterable[str]) -> list[str]:
    """A name that the route does not have may be any text."""
    declared = _fields_of(request.scope["route"].endpoint)
    return [name for name in names if name in declared]


@cache
def _fields_of(endpoint: Callable[..., Any]) -> frozenset[str]:
    hints = get_type_hints(endpoint)
    hints.pop("return", None)
    kinds = [kind for hint in hints.values() for kind in (hint, *get_args(hint))]
    shapes = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)]
    return frozenset([*hints, *(name for shape in shapes for name in shape.model_fields)])


def _address(request: Request) -> str | None:
    """A proxy's header may hold any text."""
    with suppress(ValueError):
        return str(ip_address(request.client.host.partition("%")[0])) if request.client else None
    return None

"""What a key may do that only reads, or only talks to one agent. Whatever is not listed here is refused."""

import re
from collections.abc import Iterable
from typing import Any

from fastapi import HTTPException

from perdure.store.agents.keys import ApiKey, KeyAccess

_RESUME = r"POST /v1/(runs|conversations)/\{\w+\}/stream"
_ROUTES = {
    KeyAccess.READ: re.compile(rf"GET (?!/v1/webhooks/secret).*|POST /v1/(messages|passages)/search|{_RESUME}"),
    KeyAccess.TALK: re.compile(
        r"(GET|POST) /v1/(agents|conversations)/\{\w+\}/messages"
        r"|POST /v1/agents/\{agent_id\}/messages/(stream|async)"
        r"|GET /v1/agents/\{agent_id\}/events"
        r"|GET /v1/messages/\{message_id\}/files/\{number\}"
        rf"|GET /v1/runs/\{{run_id\}}(/outcome|/messages)?|{_RESUME}"
    ),
}
_REFUSALS = {
    KeyAccess.READ: "This API key can only read.",
    KeyAccess.TALK: "This API key can only send its agent messages, and read the replies.",
}
# A talk key's holder is a customer, who must not say who they are, instruct the agent or answer its approvals.
_TALK_FIELDS = {
    *("agent_id", "conversation_id", "messages", "input", "streaming", "stream_tokens", "background", "include_pings"),
    *("limit", "after", "before", "order", "order_by", "run_id", "otid", "starting_after", "wait_seconds"),
    *("through_approvals", "files", "since", "until", "if_busy", "stream"),
}
_TALK_MESSAGE_FIELDS = {"type", "role", "content", "otid", "files"}


def check_route(key: ApiKey, route: str, query: Iterable[str]) -> None:
    if not _ROUTES[key.access].fullmatch(route):
        raise HTTPException(403, _REFUSALS[key.access])
    if key.access is KeyAccess.TALK:
        _refuse_others(query, _TALK_FIELDS)


def check_body(key: ApiKey, body: Any) -> None:
    if key.access is not KeyAccess.TALK or not isinstance(body, dict):
        return
    _refuse_others(_given(body), _TALK_FIELDS)
    for message in messages if isinstance(messages := body.get("messages"), list) else ():
        if (
            not isinstance(message, dict)
            or message.get("role") != "user"
            or message.get("type") not in (None, "message")
        ):
            raise HTTPException(403, "With this API key, `messages` can only be a user's.")
        _refuse_others(_given(message), _TALK_MESSAGE_FIELDS)


def _given(fields: dict[str, Any]) -> list[str]:
    return [name for name, value in fields.items() if value is not None]


def _refuse_others(names: Iterable[str], allowed: set[str]) -> None:
    if refused := sorted(set(names) - allowed):
        raise HTTPException(403, f"This API key cannot send `{refused[0][:100]}`.")

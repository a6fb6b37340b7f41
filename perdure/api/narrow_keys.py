"""What a key may do that has only some scopes, or only talks to one agent. Whatever is not listed here is refused."""

import re
from collections.abc import Iterable
from typing import Any

from perdure.domain.errors import Forbidden
from perdure.domain.key_scopes import KeyScope
from perdure.store.agents.keys import ApiKey, KeyAccess

_RESUME = r"POST /v1/(runs|conversations)/\{\w+\}/stream"
_OF_SCOPE = {
    KeyScope.READ: re.compile(rf"GET (?!/v1/webhooks/secret).*|POST /v1/(messages|passages)/search|{_RESUME}"),
    KeyScope.SEND: re.compile(
        r"POST /v1/agents/\{agent_id\}/messages(/stream|/async|/cancel)?"
        r"|POST /v1/conversations/(\{conversation_id\}/(messages|cancel))?"
        r"|POST /v1/agents/\{agent_id\}/ui(/\{chat_id\}/stop)?"
        r"|POST /v1/(chat/completions|responses)"
        r"|POST /v1/calls/\{idempotency_key\}/(result|progress)"
        r"|GET /v1/messages/\{message_id\}/files/\{number\}|GET /v1/keys/current"
        rf"|GET /v1/runs/\{{run_id\}}(/outcome|/messages)?|{_RESUME}"
    ),
    KeyScope.APPROVE: re.compile(r"(GET|POST) /v1/approvals/.*|GET /v1/keys/current"),
}
_OF_TALK = re.compile(
    r"(GET|POST) /v1/(agents|conversations)/\{\w+\}/messages"
    r"|POST /v1/agents/\{agent_id\}/messages/(stream|async|cancel)"
    r"|GET /v1/agents/\{agent_id\}/events"
    r"|(GET|POST) /v1/agents/\{agent_id\}/ui(/\{chat_id\}(/stream|/stop)?)?"
    r"|(GET|POST) /v1/conversations/|(GET|PATCH|DELETE) /v1/conversations/\{conversation_id\}"
    r"|POST /v1/conversations/\{conversation_id\}/cancel"
    r"|GET /v1/messages/\{message_id\}/files/\{number\}"
    r"|PATCH /v1/steps/\{step_id\}/feedback"
    r"|POST /v1/runs/\{run_id\}/regenerate"
    rf"|GET /v1/runs/\{{run_id\}}(/outcome|/messages)?|{_RESUME}"
)
# A talk key's holder is a customer, who must not say who they are, instruct the agent or answer its approvals.
_TALK_FIELDS = {
    *("agent_id", "conversation_id", "messages", "input", "streaming", "stream_tokens", "background", "include_pings"),
    *("limit", "after", "before", "order", "order_by", "run_id", "otid", "starting_after", "wait_seconds"),
    *("through_approvals", "through_late_results"),
    *("files", "since", "until", "if_busy", "stream", "run_ids", "feedback"),
    *("summary", "archived", "archive_status", "summary_search"),
}
_TALK_MESSAGE_FIELDS = {"type", "role", "content", "otid", "files"}
_TALK_RESULT_FIELDS = {"type", "tool_call_id", "tool_return", "status"}


def check_route(key: ApiKey, route: str, query: Iterable[str]) -> None:
    if key.access is KeyAccess.TALK:
        if not _OF_TALK.fullmatch(route):
            raise Forbidden("This API key can only chat with its agent.")
        _refuse_others(query, _TALK_FIELDS)
        return
    scopes = [scope for scope in KeyScope if key.allows(scope)]
    if not any(_OF_SCOPE[scope].fullmatch(route) for scope in scopes):
        raise Forbidden(f"This API key can only {' and '.join(scopes)}.")


def check_body(key: ApiKey, path: str, body: Any) -> None:
    """The AI SDK's route has a body of its own, which holds nothing that a customer may not send."""
    if key.access is not KeyAccess.TALK or not isinstance(body, dict) or path == "/v1/agents/{agent_id}/ui":
        return
    _refuse_others(_given(body), _TALK_FIELDS)
    for message in messages if isinstance(messages := body.get("messages"), list) else ():
        if isinstance(message, dict) and message.get("type") in ("approval", "tool_return"):
            _check_results(message)
        elif isinstance(message, dict) and message.get("role") == "user" and message.get("type") in (None, "message"):
            _refuse_others(_given(message), _TALK_MESSAGE_FIELDS)
        else:
            raise Forbidden("With this API key, `messages` can only be a user's, or a client tool's results.")


def _check_results(answer: dict[str, Any]) -> None:
    _refuse_others(_given(answer), {"type", "approvals", "tool_returns", "otid"})
    for results in (answer.get("approvals"), answer.get("tool_returns")):
        for result in results if isinstance(results, list) else ():
            _refuse_others(_given(result) if isinstance(result, dict) else (), _TALK_RESULT_FIELDS)


def _given(fields: dict[str, Any]) -> list[str]:
    return [name for name, value in fields.items() if value is not None]


def _refuse_others(names: Iterable[str], allowed: set[str]) -> None:
    if refused := sorted(set(names) - allowed):
        raise Forbidden(f"This API key cannot send `{refused[0][:100]}`.")

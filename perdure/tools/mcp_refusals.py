"""Tells a call that an MCP server turned away from one that it may have run. It imports the SDK, which is slow."""

import re
from contextlib import suppress

import httpx2
from mcp import MCPError
from mcp.client.oauth import OAuthError
from mcp.types import HEADER_MISMATCH, INVALID_PARAMS, METHOD_NOT_FOUND

from perdure.domain.text import parse_json

_ADVICE = {
    401: "Its credentials are missing, wrong or expired.",
    403: "Its credentials do not allow this.",
    429: "It is limiting requests.",
}
_MAY_HAVE_BEGUN = (408, 409, 499)
_MOST_BYTES = 16_384
# The TypeScript SDK has answered INVALID_PARAMS for a result that does not fit, after it ran the tool.
_ABOUT_THE_RESULT = re.compile(r"output (validation|schema)|structured content", re.IGNORECASE)


class TurnedAway(OAuthError):
    """An HTTP refusal. Of the SDK's public errors, only this base fails one request and leaves its session open."""

    def __init__(self, response: httpx2.Response, said: str) -> None:
        status = self.status = response.status_code
        wait = response.headers.get("retry-after", "")
        words = [
            f"it answered {status} {httpx2.codes.get_reason_phrase(status)}.",
            _ADVICE.get(status),
            f"Try again in {wait} seconds." if wait.isdigit() else None,
            said,
        ]
        super().__init__(" ".join(filter(None, words)))


async def raise_if_turned_away(response: httpx2.Response) -> None:
    """A hook for responses. The SDK would drop the status, and report an internal error of the server."""
    status, request = response.status_code, response.request
    if request.method != "POST" or not response.is_client_error or status in _MAY_HAVE_BEGUN:
        return
    method = parse_json(await request.aread()).get("method")
    # However its probe is refused, the SDK goes on to the older handshake.
    if method != "tools/call" and (status not in _ADVICE or method == "server/discover"):
        return
    is_json = response.headers.get("content-type", "").lower().startswith("application/json")
    body = (await response.aread())[:_MOST_BYTES].decode(errors="replace") if is_json else ""
    with suppress(ValueError, LookupError, TypeError):
        # The SDK mends the first by itself, and `did_not_run` judges the second.
        if status not in _ADVICE and parse_json(body)["error"]["code"] in (HEADER_MISMATCH, INVALID_PARAMS):
            return
    raise TurnedAway(response, body)


def did_not_run(error: Exception) -> bool:
    if isinstance(error, MCPError):
        is_refusal = error.code in (INVALID_PARAMS, METHOD_NOT_FOUND, HEADER_MISMATCH)
        return is_refusal and not _ABOUT_THE_RESULT.search(error.message)
    return isinstance(error, TurnedAway)


def is_throttled(error: Exception) -> bool:
    return isinstance(error, TurnedAway) and error.status == httpx2.codes.TOO_MANY_REQUESTS

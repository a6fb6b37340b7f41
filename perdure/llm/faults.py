"""Sorts what providers answer by what can be done about it."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from enum import Enum, auto

from perdure.domain.base import now
from perdure.domain.text import clean_text

MAX_MESSAGE_CHARS = 2_000

_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|request_too_large|(prompt|input) is too long"
    r"|maximum context length|exceeds? (the )?(available |model's )?context (size|window|limit|length)"
    r"|exceeds the maximum number of tokens",
    re.IGNORECASE,
)
_QUOTA = re.compile(r"insufficient_quota|billing_error|credit balance|spend(ing)?[ _]limit", re.IGNORECASE)
_OVER_RATE = re.compile("request too large", re.IGNORECASE)  # A 429 that no wait will cure.
_NO_IMAGES = re.compile(r"support image|images? (input )?(is|are) not supported", re.IGNORECASE)
_CONTENT = ("input", "messages", "prompt")
_REJECTED = re.compile(r"invalid_|image_|_policy")


class FaultKind(Enum):
    PASSING = auto()  # Wait, and send it again.
    OVERFLOW = auto()  # Send less.
    USELESS_REPLY = auto()  # Ask again, a few times.
    OUT_OF_TOKENS = auto()  # The reply hit its limit before it said anything.
    REJECTED = auto()  # Something in the request is unacceptable.
    QUOTA = auto()
    MISCONFIGURED = auto()  # A key, a URL, a model id or a setting is wrong.


class ProviderFault(Exception):
    def __init__(self, kind: FaultKind, message: str, status: int | None = None, retry_after: float | None = None):
        super().__init__(clean_text(message)[:MAX_MESSAGE_CHARS])
        self.kind = kind
        self.status = status
        self.retry_after = retry_after


class Silence(ProviderFault):
    """The provider said nothing until the timeout."""


def classify(body: object, status: int | None = None, headers: Mapping[str, str] | None = None) -> ProviderFault:
    """`status` is None for an error inside a stream."""
    error = body.get("error", body) if isinstance(body, dict) else body
    if isinstance(error, dict):
        label = " ".join(str(error[key]) for key in ("type", "code") if error.get(key))
        said = f"{error.get('message') or error} ({label})".removesuffix(" ()")
        if status is None and isinstance(error.get("code"), int):
            status = error["code"]
    else:
        label, said = "", str(error)
    message = f"The provider answered {status}: {said}" if status else f"The provider failed mid-reply: {said}"
    if status == 402 or _QUOTA.search(said):
        return ProviderFault(FaultKind.QUOTA, f"The account's quota is exhausted. {message}", status)
    if status == 413 or (_OVER_RATE if status == 429 else _OVERFLOW).search(said):
        return ProviderFault(FaultKind.OVERFLOW, message, status)
    parameter = error.get("param") if isinstance(error, dict) else None
    if status in (400, 422) and parameter and not str(parameter).startswith(_CONTENT):
        return ProviderFault(FaultKind.MISCONFIGURED, message, status)
    if status in (400, 422) or _NO_IMAGES.search(said) or (status is None and _REJECTED.search(label)):
        return ProviderFault(FaultKind.REJECTED, message, status)
    if status is None or status in (408, 409, 425, 429) or status >= 500:
        return ProviderFault(FaultKind.PASSING, message, status, _retry_after(headers or {}))
    return ProviderFault(FaultKind.MISCONFIGURED, message, status)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            seconds = float(headers[name]) * unit
            return seconds if math.isfinite(seconds) else None
    with suppress(KeyError, ValueError, TypeError):
        return (parsedate_to_datetime(headers["retry-after"]) - now()).total_seconds()
    return None

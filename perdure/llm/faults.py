"""Sorts what providers answer by who can mend it: the operator, the caller, the model, or time."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import NamedTuple

from perdure.domain.base import Json, now
from perdure.domain.text import clean_text, parse_json

MAX_MESSAGE_CHARS = 2_000


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


# One list for all providers, since a gateway passes on the words of whichever one it called.
_OVERFLOW = _any_of(
    r"context.(length|window|size).(has been )?exceeded|exceed_context_size|request_too_large|context.overflow",
    r"(prompt|input) (is )?too long|maximum (context|prompt) length|reduce the length of the (messages|prompt)",
    r"(exceeds?|(greater|longer) than) (the |available |model's |maximum )*(context|model) (size|window|limit|length)",
    r"exceeds the maximum number of tokens|exceeded model token limit|context window exceeds|prompt exceeds max length",
    r"input tokens exceed|when context (the )?overflows|n_keep: \d+ ?>= n_ctx|range of input length",
    r"max_(completion_)?tokens'? is too large.{0,80}input tokens",
)
_QUOTA = _any_of(
    r"insufficient.(quota|balance|credits)|billing_error|credit balance|spend(ing)?[ _]limit",
    r"exceeded_current_quota|specified (workspace )?API usage limits",
    r"billing.(hard.limit|not.active)|usage_limit_(exceeded|reached)|quota exceeded for metric.{0,200}limit: 0\b",
)
# The account or the endpoint is barred. These come under any status, or inside a stream.
_BARRED = _any_of(
    r"data_residency|unsupported_country|(user )?location is not supported|ip_not_authorized|model_not_found",
    r"account_deactivated|access_terminated|no (available|allowed) .{0,30}providers? .{0,30}(routing|selected model)",
)
_STALE_REASONING = _any_of(
    r"invalid_encrypted_content|encrypted.content.{0,200}(could not be|invalid)|item .{0,100} of type .reasoning",
    r"item with id .rs_|invalid .?(signature|data).? in .?(redacted_)?thinking|thinking\.signature",
    r"thinking.{0,40}blocks?.{0,80}(cannot be modified|bound to)|(corrupted|invalid) thought.signature",
    r"(thought|thinking).signature.{0,20}(not valid|invalid)",
)
# The provider cannot make a grammar of the response format's schema.
_UNCOMPILED = _any_of(
    r"schemas? contains? too many|compiled grammar|grammar compilation|schema.{0,40}too complex|too many states",
    r"invalid json schema in format|required for format|not supported by xgrammar|failed to parse grammar",
)
_OVER_RATE = _any_of("request too large")  # A 429 that no wait will cure.
_MODEL_SLIP = _any_of(
    r"tool_use_failed|json_validate_failed|output_parse_failed|malformed_function_call",
    r"(error parsing|failed to parse) tool call|failed to parse input at pos",
)
_KEY = _any_of(
    r"(invalid|incorrect|missing|expired|valid) (x-)?api.?key|api.?key.(is )?(not valid|invalid|expired)",
    r"authentication_error|permission_error|anthropic-workspace-id|accessDenied",
)
_CONTENT = _any_of(
    r"content.?(policy|filter|management)|_policy|moderation|flagged|invalid_prompt|high risk|content exists risk",
    r"support image|images? (input )?(is|are) not supported|(invalid|unsupported|process|download\w*|fetch\w*).image",
    r"image_|base64_image|image\.source|image: unknown format|unsupported_file|file_data|content blocks are expected",
)
_SETTING = _any_of(
    r"model_not_found|not_found_error|(invalid|unknown|not a valid).model|model.(identifier is invalid|not exist)",
    r"model\b.{0,200}(not found|does not exist|decommissioned)|unsupported.(parameter|value)|unknown.parameter",
    r"(does not|doesn't) support|(is|are) not supported|is unsupported|extra inputs are not permitted|extra_forbidden",
    r"unknown name|unrecognized request argument|invalid.(schema|function.parameters|temperature)|input_schema",
    r"\b(temperature|top_p|budget_tokens|max_tokens|reasoning.effort|tool_choice)\b|organization.{0,30}(verified|disabled)",
)
# Local servers answer these with a 500, though they never pass.
_LASTING = _any_of(
    r"\btemplate(:| error)|chat.template|jinja|raise_exception|roles must alternate|json schema conversion",
    r"requires more system memory|unable to allocate|failed to allocate|cudaMalloc failed",
    r"(unable|failed) to load model|error loading model|unknown model architecture|does not support",
)
# A complaint about the shape of a request, and the fields of the profile that avoid it.
_REMEDIES: tuple[tuple[re.Pattern[str], Json], ...] = (
    (_UNCOMPILED, {"response_format": "none"}),
    (_any_of(r"use 'max_completion_tokens'"), {"output_limit_field": "max_completion_tokens"}),
    (_any_of(r"max_completion_tokens.{0,40}(not permitted|unsupported)"), {"output_limit_field": "max_tokens"}),
    (_any_of(r"tool.choice"), {"forced_calls": False}),
    (_any_of(r"stream_options"), {"stream_options": False}),
    (_any_of(r"parallel_tool_calls"), {"parallel_calls_field": False}),
    (_any_of(r"role 'user' after role 'tool'|roles must alternate"), {"user_after_tool": False}),
    (_any_of(r"call id.{0,100}length (of )?9"), {"short_call_ids": True}),
    (_any_of(r"thought.signature"), {"call_signatures": True}),
    (
        _any_of(r"reasoning.content.{0,40}(missing|passed back)|missing .reasoning_content"),
        {"reasoning_back": "always"},
    ),
    (_any_of(r"reasoning(_content|_details)?\W.{0,20}(is unsupported|not permitted)"), {"reasoning_back": "never"}),
    (_any_of(r"thinking\.type\.enabled.{0,20}not supported"), {"thinking_types": ("adaptive",)}),
    (_any_of(r"adaptive thinking is not supported"), {"thinking_types": ("enabled",), "thinks_by_default": False}),
    (_any_of(r"cache_control.{0,20}not permitted"), {"automatic_cache": False}),
    (_any_of(r"response_format|json mode|response.?(mime )?type|output_config\.format"), {"response_format": "none"}),
    (
        _any_of(r"function_declarations|function\.parameters|schema for function|json schema conv"),
        {"schemas": "simple"},
    ),
    (_any_of(r"/v1/responses|responses api"), {"dialect": "responses"}),
)
# With no status to go by, an error's label says that the request is at fault.
_BAD_REQUEST_LABEL = re.compile(
    r"\((\w+ )?\w*(invalid_|validation|unsupported_|unknown_param|not_?found|bad_?request)", re.I
)
_CONTENT_PARAMETERS = ("input", "messages", "prompt")


class FaultKind(Enum):
    """What went wrong with a model call, by what can be done about it."""

    PASSING = auto()  # Wait, and send it again.
    OVERFLOW = auto()  # Send less.
    USELESS_REPLY = auto()  # Ask again, a few times.
    OUT_OF_TOKENS = auto()  # The reply hit its limit before it said anything.
    REJECTED = auto()  # Something that was said is unacceptable.
    UNCLEAR = auto()  # The request is unacceptable, and the provider does not say whether for its content or a setting.
    QUOTA = auto()
    MISCONFIGURED = auto()  # A key, a URL, a model id or a setting is wrong.


class ProviderFault(Exception):
    """A model call failed."""

    def __init__(self, kind: FaultKind, message: str, status: int | None = None, retry_after: float | None = None):
        super().__init__(clean_text(message)[:MAX_MESSAGE_CHARS])
        self.kind = kind
        self.status = status
        self.retry_after = retry_after
        self.remedy: Json = {}  # The fields of the profile that should avoid it.

    def add(self, advice: str) -> None:
        self.args = (f"{self} {advice}",)


class Silence(ProviderFault):
    """The provider said nothing until the timeout."""


class BadKey(ProviderFault):
    """The provider does not accept our credentials."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(FaultKind.MISCONFIGURED, message, status)


class StaleReasoning(ProviderFault):
    """The provider no longer accepts the signed or sealed reasoning of an earlier reply, as after a change of key."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(FaultKind.MISCONFIGURED, message, status)


class BrokenOff(ProviderFault):
    """The provider began a reply, and ended it unfinished. It may bill each such attempt."""

    def __init__(self, message: str) -> None:
        super().__init__(FaultKind.PASSING, message)


class _Error(NamedTuple):
    said: str
    status: int | None
    parameter: str


def classify(
    body: object,
    status: int | None = None,
    headers: Mapping[str, str] | None = None,
    overflow_wording: str | None = None,
) -> ProviderFault:
    """Turns a provider's error into a fault. `status` is None for an error inside a stream."""
    error = _read(body)
    said, status = error.said[: MAX_MESSAGE_CHARS * 2], status or error.status
    message = f"The provider answered {status}: {said}" if status else f"The provider failed mid-reply: {said}"
    if status == 402 or _QUOTA.search(said):
        return ProviderFault(FaultKind.QUOTA, f"The account's quota is exhausted. {message}", status)
    if _BARRED.search(said):
        return ProviderFault(FaultKind.MISCONFIGURED, message, status)
    if _STALE_REASONING.search(said):
        return StaleReasoning(message, status)
    overflow = (_OVER_RATE if status == 429 else _OVERFLOW).search(said)
    if status == 413 or overflow or (overflow_wording and re.search(overflow_wording, said, re.IGNORECASE)):
        return ProviderFault(FaultKind.OVERFLOW, message, status)
    kind = _kind(said, status, error.parameter)
    if kind is FaultKind.MISCONFIGURED and (status in (401, 403) or _KEY.search(said)):
        return BadKey(message, status)
    fault = ProviderFault(kind, message, status, _retry_after(headers or {}) if kind is FaultKind.PASSING else None)
    if kind in (FaultKind.MISCONFIGURED, FaultKind.UNCLEAR):
        fault.remedy = next((remedy for pattern, remedy in _REMEDIES if pattern.search(said)), {})
    return fault


def _kind(said: str, status: int | None, parameter: str) -> FaultKind:
    if _MODEL_SLIP.search(said):
        return FaultKind.USELESS_REPLY
    if _UNCOMPILED.search(said) or status == 505:
        return FaultKind.MISCONFIGURED
    if status in (408, 409, 424, 425, 429, 498, 499) or (status or 0) > 501:
        return FaultKind.PASSING
    if (
        status == 401
        or _KEY.search(said)
        or (parameter and not parameter.startswith(_CONTENT_PARAMETERS) and status != 500)
    ):
        return FaultKind.REJECTED if parameter == "url" else FaultKind.MISCONFIGURED
    if _CONTENT.search(said):
        return FaultKind.REJECTED
    if status in (400, 422) or (status is None and _BAD_REQUEST_LABEL.search(said)):
        # A complaint that points into the messages may be about what they say, however it is worded.
        in_messages = re.search(r"\b(messages|input|contents)[.\[]\d", said) and not parameter.endswith(".role")
        return FaultKind.MISCONFIGURED if _SETTING.search(said) and not in_messages else FaultKind.UNCLEAR
    if status in (None, 500):
        return FaultKind.MISCONFIGURED if _LASTING.search(said) else FaultKind.PASSING
    return FaultKind.MISCONFIGURED


def _read(body: object) -> _Error:
    """What an error says, in any of the shapes that providers give it."""
    if isinstance(body, list):
        return _read(body[0]) if len(body) == 1 else _Error("; ".join(_read(each).said for each in body), None, "")
    if not isinstance(body, dict):
        return _Error(str(body), None, "")
    if isinstance(body.get("error"), dict):
        return _read(body["error"])
    if "msg" in body and "loc" in body:  # A validation error, which would also quote the input.
        return _Error(f"{'.'.join(map(str, body['loc']))}: {body['msg']}", None, "")
    words = next((body[name] for name in ("message", "error", "detail", "Message") if body.get(name)), None)
    said = str(body) if words is None else _read(words).said
    label = " ".join(str(body[name]) for name in ("type", "code") if body.get(name))
    status = next((body[name] for name in ("code", "status_code") if body.get(name) in range(400, 600)), None)
    parameter = str(body.get("param") or "")
    if isinstance(metadata := body.get("metadata"), dict) and (raw := metadata.get("raw")):  # OpenRouter's upstream.
        with suppress(ValueError, TypeError):
            raw = parse_json(raw)
        upstream = _read(raw)
        said, parameter = f"{said}: {upstream.said}", upstream.parameter
    return _Error(f"{said} ({label})" if label else said, status, parameter)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            seconds = float(headers[name]) * unit
            return seconds if math.isfinite(seconds) else None
    with suppress(KeyError, ValueError, TypeError):
        return (parsedate_to_datetime(headers["retry-after"]) - now()).total_seconds()
    return None

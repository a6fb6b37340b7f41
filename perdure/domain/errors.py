"""Errors, sorted by who can act on them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any


class Refusal(Exception):
    """A request that its sender can correct: a 4xx for a caller, an error result for a model."""


class Invalid(Refusal):
    """The request is malformed, or asks for something that cannot be done."""


class PrivateHost(Invalid):
    """A URL leads to a private address that the operator has not allowed."""


class AnswerTooLarge(Invalid):
    """A server that a user chose has sent more than any real answer holds."""


class BadArguments(Invalid):
    """The tool was never reached, so no rule counts it as called."""


class Forbidden(Refusal):
    """Someone else may do this, but not who has asked."""


class NotFound(Refusal):
    """What the request names does not exist, or is another tenant's."""


class Conflict(Refusal):
    """The request does not fit the present state of what it names."""


class TooLate(Conflict):
    """Nobody waits for it any longer."""


class OverLimit(Refusal):
    """The same request may succeed later."""


class RunOver(Exception):
    """The run is finished, cancelled or deleted, so nothing more may be written for it."""


class Parked(Exception):
    """The run has a wait, so its workflow lets go of it until that is resolved."""


class SetupError(Exception):
    """Perdure cannot start. The message tells the operator why."""


def describe_violations(violations: Iterable[Mapping[str, Any]]) -> str:
    """Pydantic's errors as one line that names each field."""
    lines = [f"{'.'.join(map(str, violation['loc']))}: {_cause(violation)}" for violation in violations]
    return "; ".join(line.removeprefix(": ") for line in lines[:10])


def _cause(violation: Mapping[str, Any]) -> str:
    pattern = violation.get("ctx", {}).get("pattern", "")
    if kind := re.match(r"\^(\w+)-\[0-9a-f\]", pattern):
        if kind[1] == "agent":
            return "must be an id of the form agent-<uuid>, or key:<key>"
        return f"must be an id of the form {kind[1]}-<uuid>"
    return "must not be blank" if pattern == r"\S" else str(violation["msg"]).removeprefix("Value error, ")

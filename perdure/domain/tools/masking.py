"""Hides secrets in what a tool returns or prints."""

import json
from collections.abc import Mapping
from typing import Any

from perdure.domain.text import to_json_text

SHORTEST_SECRET = 4  # Hiding every "1" or "on" would shred a result, and protect nothing.


def redacted(value: Any, secrets: Mapping[str, str]) -> Any:
    # Each also as it looks inside JSON and inside a Python repr. Longest first, in case one holds another.
    spellings = {
        spelling: f"[secret {name}]"
        for name, secret in sorted(secrets.items(), key=lambda item: -len(item[1]))
        if len(secret) >= SHORTEST_SECRET and secret.lower() not in ("true", "false")
        for spelling in (secret, json.dumps(secret)[1:-1], repr(secret)[1:-1])
    }
    whole = to_json_text(value) if spellings else ""
    present = {spelling: mask for spelling, mask in spellings.items() if to_json_text(spelling)[1:-1] in whole}
    return _masked(value, present) if present else value


def _masked(value: Any, spellings: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {_masked(key, spellings): _masked(item, spellings) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, spellings) for item in value]
    text = original = str(value)
    for spelling, mask in spellings.items():
        text = text.replace(spelling, mask)
    return value if text == original else text

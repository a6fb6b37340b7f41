"""Ordinary-looking inputs whose naive handling takes from seconds to hours."""

import json

COSTLY_FORMATS = {
    "pattern": (
        {"type": "object", "patternProperties": {"^(a|aa)+$": {"type": "string"}}},
        json.dumps({"a" * 60 + "!": "x"}),
    ),
    "unique": (
        {"type": "object", "properties": {"rows": {"type": "array", "uniqueItems": True}}},
        json.dumps({"rows": [{"n": n} for n in range(6000)]}),
    ),
}
SHORT_LINES = "".join(f"{n:x}\n" for n in range(18_000))
EVERY_OTHER_LINE = "".join(f"{n:x}\n" if n % 2 else f"{n:x}!\n" for n in range(18_000))

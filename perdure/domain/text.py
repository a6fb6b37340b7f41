"""The boundary that text from callers and models crosses on its way in."""

import json
import math
import re
import unicodedata
from typing import Any

MAX_NESTING = 64
MAX_VALUES = 1_000_000
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_AS_TYPED = str.maketrans(
    {
        **dict.fromkeys("\xad\u200b\u200e\u200f\u2060\ufeff\u0640"),  # These show nothing, or only stretch a word.
        **dict.fromkeys("\u2018\u2019\u02bc\xb4", "'"),
        **dict.fromkeys("\u201c\u201d", '"'),
        **dict.fromkeys("\u2010\u2011\u2212", "-"),
        # Radicals that fonts put for common characters, and that Unicode's normal forms leave as they are.
        **dict(
            zip(
                "⻄⺠⻅⻆⻉⻋⻑⻓⻔⻘⻙⻚⻛⻜⻝⻢⻣⻤⻥⻦⻨⻩⻬⻭⻮⻯⻰⻲⻳",
                "西民见角贝车長长门青韦页风飞食马骨鬼鱼鸟麦黄齐歯齿竜龙亀龟",
                strict=True,
            )
        ),
    }
)
_TOO_DEEP = f"JSON is nested more than {MAX_NESTING} levels deep"


def clean_text(text: str) -> str:
    """Drops U+0000, which Postgres refuses, and replaces unpaired surrogates, which UTF-8 cannot encode."""
    if not text.isascii():
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text.replace("\0", "")


def clean_json(value: Any, depth: int = 0) -> Any:
    if depth > MAX_NESTING:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, str):
        return clean_text(value)
    if isinstance(value, list):
        return [clean_json(item, depth + 1) for item in value]
    if isinstance(value, dict):
        return {clean_text(key): clean_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{value} is not a JSON number")
    return value


def parse_json(source: str | bytes, most_values: int = MAX_VALUES) -> Any:
    """Parses and cleans JSON from outside. Raises ValueError with the cause."""
    text = source.decode(json.detect_encoding(source), "surrogatepass") if isinstance(source, bytes) else source
    if has_more_values(text, most_values):
        raise ValueError(f"it holds more than {most_values:,} values")
    try:
        return clean_json(json.loads(text, strict=False))
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def has_more_values(text: str, limit: int) -> bool:
    """Counts a JSON text's values without building them: each takes up to thirty times its size in memory."""

    def is_over(marks: str) -> bool:
        return sum(map(marks.count, ",[{")) > limit

    return is_over(text) and (text.count('"') - text.count('\\"') > limit * 4 or is_over(_STRING.sub("", text)))


def to_json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def as_typed(text: str) -> str:
    """The same for texts that look the same: in accents, ligatures, widths, quotes and spaces. It keeps their case."""
    return text if text.isascii() else unicodedata.normalize("NFKC", text.translate(_AS_TYPED))


def canonical(text: str) -> str:
    """The same for texts that differ only in case and spacing. Stored keys are made of it, so it must not change."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())

"""Token estimates, with OpenAI's vocabulary for every model. Reported usage corrects them."""

import gzip
from base64 import b64decode
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from itertools import accumulate, takewhile
from math import ceil

import tiktoken

# How the vocabulary expects text to be split into words. Part of its definition.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SLICE = 2_000  # Encoding a long unbroken run of characters takes more than linear time.
_COUNTED_CHARS = 400_000  # The rest of a longer text is extrapolated.


@cache
def encoding() -> tiktoken.Encoding:
    lines = gzip.decompress(files(__package__).joinpath("data/o200k_base.tiktoken.gz").read_bytes()).splitlines()
    ranks = {b64decode(token): int(rank) for token, rank in map(bytes.split, lines)}
    return tiktoken.Encoding("o200k_base", pat_str=_WORDS, mergeable_ranks=ranks, special_tokens={})


def count(text: str, share: float = 1) -> int:
    """With a `share`, only that part of a text is counted, and the rest extrapolated."""
    sample = text[: min(ceil(len(text) * share), _COUNTED_CHARS)]
    counted = sum(len(encoding().encode_ordinary(sample[at : at + _SLICE])) for at in range(0, len(sample), _SLICE))
    return counted if len(text) == len(sample) else counted * len(text) // len(sample)


def head(text: str, limit: int) -> str:
    """The start of a text, up to `limit` tokens long."""
    limit = max(limit, 0)
    for at in range(0, len(text), _SLICE):
        tokens = encoding().encode_ordinary(text[at : at + _SLICE])
        if len(tokens) > limit:
            return text[:at] + encoding().decode(tokens[:limit], errors="ignore")
        limit -= len(tokens)
    return text


def tail(text: str, limit: int) -> str:
    """The end of a text, up to `limit` tokens long, and no more than a few paragraphs."""
    tokens = encoding().encode_ordinary(text[-_SLICE:])
    return encoding().decode(tokens[-limit:], errors="ignore") if limit > 0 else ""


def whole_lines(lines: Sequence[str], limit: int) -> list[str]:
    """The first lines, as many as fit in `limit` tokens."""
    sizes = accumulate(count(line) + 1 for line in lines)
    return list(lines[: sum(1 for _ in takewhile(lambda size: size <= limit, sizes))])

"""Differences between two texts, found with a bounded amount of work."""

from collections.abc import Iterator, Sequence
from difflib import Match, SequenceMatcher
from itertools import accumulate

_COMPARISONS = 300_000  # Some tens of milliseconds. Past them, the rest shows as removed and added whole.
_MOST_LINES = 50_000


class _BoundedMatcher(SequenceMatcher[str]):
    b2j: dict[str, list[int]]

    def __init__(self, old: Sequence[str], new: Sequence[str]) -> None:
        super().__init__(None, old, new)
        self._cost_until = [0, *accumulate(1 + len(self.b2j.get(line, ())) for line in old)]
        self._left = _COMPARISONS

    def find_longest_match(self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None) -> Match:
        self._left -= self._cost_until[-1 if ahi is None else ahi] - self._cost_until[alo]
        return super().find_longest_match(alo, ahi, blo, bhi) if self._left >= 0 else Match(alo, blo, 0)


def hunks(old: Sequence[str], new: Sequence[str], context: int) -> Iterator[str]:
    """The lines of a unified diff, without its two headings."""
    start = max(_shared(old, new) - context, 0)
    end = max(_shared(old[:start:-1], new[:start:-1]) - context, 0)
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    if len(old) + len(new) > _MOST_LINES:
        groups: Sequence[Sequence[tuple[str, int, int, int, int]]] = [[("replace", 0, len(old), 0, len(new))]]
    else:
        groups = list(_BoundedMatcher(old, new).get_grouped_opcodes(context))
    for group in groups:
        first, last = group[0], group[-1]
        yield f"@@ -{_span(start + first[1], start + last[2])} +{_span(start + first[3], start + last[4])} @@"
        for kind, old_from, old_to, new_from, new_to in group:
            yield from ((" " if kind == "equal" else "-") + line for line in old[old_from:old_to])
            yield from ("+" + line for line in new[new_from:new_to] if kind != "equal")


def _shared(old: Sequence[str], new: Sequence[str]) -> int:
    return next((n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))


def _span(start: int, end: int) -> str:
    return str(end) if end - start == 1 else f"{start + (end > start)},{end - start}"

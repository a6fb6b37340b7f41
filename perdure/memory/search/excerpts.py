"""Shows the part of a long text that a question matched. Pure."""

import re
from collections import Counter

from perdure.llm import tokens
from perdure.memory.index.corpora import SEARCHED_CHARS
from perdure.memory.index.terms import terms_of

_PIECE = re.compile(r"\S.{0,159}?(?:[.!?](?=\s)|[。!?]|$)|\S.{0,159}(?=\s)|\S.{0,159}", re.MULTILINE)
_CHARS_PER_TOKEN = 3  # On the low side, so that the stretch which is chosen does fit. Japanese has fewer still.


def excerpt(text: str, question: str, room: int) -> str:
    """The whole text if it fits `room` tokens, or else the stretch with the most of the question's terms."""
    if (head := tokens.head(text, room)) == text or room < 2:
        return head
    start = _best_start(text[:SEARCHED_CHARS], set(terms_of(question)), min(room * _CHARS_PER_TOKEN, len(head)))
    return "…" + tokens.head(text[start:], room - 1) if start else head


def _best_start(text: str, asked: set[str], length: int) -> int:
    """A term counts once in a stretch, and for more the fewer of the text's sentences have it."""
    sentences = [(found.start(), found.end(), asked & terms_of(found[0]).keys()) for found in _PIECE.finditer(text)]
    matching = [each for each in sentences if each[2]]
    frequency = Counter(term for *_, terms in matching for term in terms)
    best, best_score = 0, 0.0
    for first, (start, end, terms) in enumerate(matching):
        held = set(terms)
        for _, later_end, more in (matching[at] for at in range(first + 1, len(matching))):
            if later_end - start > length:
                break
            held |= more
            end = later_end if more - terms else end
        if (score := sum(frequency[term] ** -0.5 for term in held)) > best_score + 1e-9:
            best, best_score = 0 if end <= length else start, score
    return best

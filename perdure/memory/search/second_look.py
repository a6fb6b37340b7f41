"""Reads the best messages of a search, for what the index cannot tell: where their words stand, and what else they say.

Pure. The weights are in the units of `ranking.py`.
"""

import re
from collections.abc import Collection, Sequence
from itertools import pairwise

import numpy as np

from perdure.memory.index.terms import stems_in_order
from perdure.memory.search.ranking import RARITY, Question

MESSAGES_READ, CHARS_READ = 40, 4_000
OPENING_CHARS = 200
BURIED = 4.0  # People say first what a message is about. Pasted code or a log follows, and holds many words by chance.
PHRASE, MOST_PHRASES = 1.25, 2
PARTICULARS = 2.0  # What is asked about later is mostly a name, a number or a time.

_NAME = re.compile(r"(?<=[a-z] )[A-Z][a-z]+")
_NUMBER_OR_TIME = re.compile(
    r"\d|\b(?:yesterday|today|tomorrow|last|next|ago|recently|week|weekend|month|year)\b", re.IGNORECASE
)


def corrections(texts: Sequence[str], question: Question, speakers: Collection[str]) -> list[float]:
    """What to add to each text's score."""
    if len(texts) < MESSAGES_READ or not question.weights:  # Among a few, scores lie too close for these weights.
        return [0.0] * len(texts)

    def weight_of(stems: Collection[str]) -> float:
        return float(sum(weight**RARITY for term, weight in question.weights.items() if term in stems))

    asked_pairs = set(pairwise(stems_in_order(question.text)))
    held, buried, phrases, particulars = [], [], [], []
    for text in texts:
        opening, stems = text[:OPENING_CHARS], stems_in_order(text[:CHARS_READ])
        held.append(weight_of(set(stems)))
        buried.append(held[-1] - weight_of(set(stems_in_order(opening))) if opening != text else 0)
        phrases.append(min(len(asked_pairs.intersection(pairwise(stems))), MOST_PHRASES))
        particulars.append(_has_particulars(opening, speakers))
    total = PHRASE * np.array(phrases) + PARTICULARS * np.array(particulars)
    total -= BURIED * np.array(buried) / (max(held) or 1)
    return [float(each) for each in total]


def _has_particulars(text: str, speakers: Collection[str]) -> bool:
    """A speaker's name does not count, since people greet each other by it."""
    return bool(_NUMBER_OR_TIME.search(text)) or any(name not in speakers for name in _NAME.findall(text))

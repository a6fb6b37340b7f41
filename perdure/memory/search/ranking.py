"""The one ranking, for messages, passages and files. Pure. Scores are in standard deviations of the candidates'."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import numpy as np

from perdure.memory.index.terms import EXACT

SATURATION, LENGTH_NORMALIZATION = 1.0, 0.3  # BM25's k1 and b.
BORROWED_WORDS = {-2: 0.25, -1: 0.5, 1: 0.25}  # An answer often leaves its subject to the turns around it.
BORROWED_MEANING = 0.5  # From the turn before.
MEANING = 0.8  # Against 1 for words.
SESSION = 0.4
SPEAKER = DATE = EVERY_TERM = 3.0
SUBSTANCE, FULL_LENGTH = 0.7, 30  # "Thanks!" borrows as much as any turn, and is seldom what is sought.
IDENTIFIER = 100.0


class Entry(NamedTuple):
    """A candidate, with what it is scored on."""

    id: str
    corpus_id: int
    number: int
    conversation_id: str | None
    session: int | None
    speaker: str | None
    created_at: datetime
    length: int
    counts: list[int]  # Of the question's terms.
    similarity: float | None
    allowed: bool


@dataclass(frozen=True)
class Question:
    """What the candidates are scored against."""

    weights: Mapping[str, float]
    speaker: str | None
    period: tuple[datetime, datetime] | None
    mean_length: float


def rarity(frequency: float, size: int) -> float:
    return math.log(1 + (max(size - frequency, 0) + 0.5) / (frequency + 0.5))


def scores(candidates: Sequence[Entry], around: Sequence[Entry], question: Question) -> list[float]:
    """Scores each candidate. `around` has the candidates' neighbours."""
    by_place = {(entry.corpus_id, entry.number): entry for entry in around}

    def neighbour(entry: Entry, offset: int) -> Entry | None:
        other = by_place.get((entry.corpus_id, entry.number + offset))
        return other if other and entry.session is not None and _session(other) == _session(entry) else None

    counts = np.array([entry.counts for entry in candidates], float)
    exact = (counts > 0) @ np.array([term.startswith(EXACT) for term in question.weights], float)
    for offset, share in BORROWED_WORDS.items():
        lent = [
            other.counts if (other := neighbour(entry, offset)) else [0] * len(question.weights) for entry in candidates
        ]
        counts += share * np.array(lent, float)
    lengths = np.array([entry.length for entry in candidates])
    damping = SATURATION * (1 - LENGTH_NORMALIZATION + LENGTH_NORMALIZATION * lengths / question.mean_length)
    words = counts / (counts + damping[:, None]) @ np.array([*question.weights.values()], float)
    meaning = [_in_context(entry, neighbour(entry, -1)) for entry in candidates]
    total = _standardized(words.tolist()) + MEANING * _standardized(meaning)
    total += SESSION * _standardized(_best_of_session(candidates, total.tolist()))
    return [
        score + IDENTIFIER * matched + _favour(entry, question)
        for entry, score, matched in zip(candidates, total.tolist(), exact.tolist(), strict=True)
    ]


def _session(entry: Entry) -> tuple[object, ...]:
    return (entry.id,) if entry.session is None else (entry.conversation_id, entry.session)


def _in_context(entry: Entry, before: Entry | None) -> float | None:
    if entry.similarity is None:
        return None
    borrowed = before.similarity if before and before.similarity is not None else entry.similarity
    return entry.similarity + BORROWED_MEANING * borrowed


def _best_of_session(candidates: Sequence[Entry], own: Sequence[float]) -> list[float]:
    best: dict[object, float] = {}
    for entry, score in zip(candidates, own, strict=True):
        best[_session(entry)] = max(score, best.get(_session(entry), score))
    return [best[_session(entry)] for entry in candidates]


def _favour(entry: Entry, question: Question) -> float:
    spoke = question.speaker is not None and entry.speaker == question.speaker
    in_period = question.period is not None and question.period[0] <= entry.created_at < question.period[1]
    length = FULL_LENGTH if entry.session is None else min(entry.length, FULL_LENGTH)
    complete = bool(entry.counts) and all(entry.counts) and (spoke or question.speaker is None)
    return (
        SPEAKER * spoke
        + DATE * in_period
        + EVERY_TERM * complete
        + SUBSTANCE * math.log((length + 3) / (FULL_LENGTH + 3))
    )


def _standardized(values: Sequence[float | None]) -> np.ndarray:
    """An entry that has no embedding yet counts as average."""
    known = np.array([value for value in values if value is not None])
    if not len(known) or (spread := known.std()) < 1e-9:
        return np.zeros(len(values))
    mean = known.mean()
    return np.array([0 if value is None else (value - mean) / spread for value in values])

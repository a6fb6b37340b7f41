"""The one ranking, for messages, passages and files. Pure. Scores are in standard deviations of the candidates'.

A message is embedded alone, and borrows its predecessor's similarity here. That finds as much as embedding the two
together, and an erased message leaves no trace in another's vector.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import numpy as np

from perdure.memory.index.terms import EXACT

SATURATION, LENGTH_NORMALIZATION = 1.0, 0.5  # BM25's k1 and b.
RARITY = 1.25  # An exponent, so that a long message cannot win by holding all of a question's common words.
BORROWED_WORDS = {-2: 0.35, -1: 0.35, 1: 0.35}  # An answer often leaves its subject to the turns around it.
BORROWED_MEANING = 0.25  # From the turn before.
MEANING = 1.2  # Against 1 for words.
LIKENESS, LEADERS = 0.4, 2  # What resembles the best hits is often the rest of the answer.
SESSION = 0.4
SPEAKER = 5.0
TOLD = 4.0  # An assistant repeats what it was told, at length, and would crowd out the telling.
QUOTE_TERMS = 5  # A message that has all of so many terms is what is sought, whoever wrote it.
DATE = EVERY_TERM = 3.0
SUBSTANCE, FULL_LENGTH = 1.0, 30  # "Thanks!" borrows as much as any turn, and is seldom what is sought.
IDENTIFIER = 100.0


class Entry(NamedTuple):
    """A candidate, with what it is scored on."""

    id: str
    corpus_id: int
    number: int
    conversation_id: str | None
    session: int | None
    role: str | None
    speaker: str | None
    created_at: datetime
    length: int
    counts: list[int]  # Of the question's terms.
    similarity: float | None
    allowed: bool


@dataclass(frozen=True)
class Question:
    """What the candidates are scored against."""

    text: str
    weights: Mapping[str, float]
    speaker: str | None
    period: tuple[datetime, datetime] | None
    mean_length: float
    about_the_agent: bool = False


def rarity(frequency: float, size: int) -> float:
    return math.log(1 + (max(size - frequency, 0) + 0.5) / (frequency + 0.5))


def relevance(candidates: Sequence[Entry], around: Sequence[Entry], question: Question) -> np.ndarray:
    """How well each candidate matches, in words and in meaning. `around` has the candidates' neighbours."""
    by_place = {(entry.corpus_id, entry.number): entry for entry in around}

    def neighbour(entry: Entry, offset: int) -> Entry | None:
        other = by_place.get((entry.corpus_id, entry.number + offset))
        return other if other and entry.session is not None and _session(other) == _session(entry) else None

    def densities(entries: Sequence[Entry | None]) -> np.ndarray:
        counts = np.array([entry.counts if entry else [0] * len(question.weights) for entry in entries], float)
        return np.asarray(counts / np.array([[_bulk(entry, question) if entry else 1] for entry in entries]))

    density = densities(candidates)
    for offset, share in BORROWED_WORDS.items():
        density += share * densities([neighbour(entry, offset) for entry in candidates])
    words = density / (density + SATURATION) @ np.array([*question.weights.values()], float) ** RARITY
    meaning = [_in_context(entry, neighbour(entry, -1)) for entry in candidates]
    return np.asarray(_standardized(words.tolist()) + MEANING * _standardized(meaning))


def leaders(candidates: Sequence[Entry], relevance: np.ndarray, question: Question) -> list[Entry]:
    """The best few by a first count, for the others to be compared with."""
    first = relevance + [_favour(entry, question) for entry in candidates]
    return [candidates[index] for index in np.argsort(-first, kind="stable")[:LEADERS]]


def scores(
    candidates: Sequence[Entry], relevance: np.ndarray, likeness: Sequence[float | None], question: Question
) -> list[float]:
    """The final score of each candidate. `likeness` is its similarity to the leaders."""
    total = relevance + LIKENESS * _standardized(likeness)
    total += SESSION * _standardized(_best_of_session(candidates, total.tolist()))
    return [score + _favour(entry, question) for entry, score in zip(candidates, total.tolist(), strict=True)]


def _bulk(entry: Entry, question: Question) -> float:
    """BM25's length normalization, which is 1 for an entry of the mean length."""
    return 1 - LENGTH_NORMALIZATION + LENGTH_NORMALIZATION * entry.length / question.mean_length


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
    identifiers = sum(term.startswith(EXACT) and n > 0 for term, n in zip(question.weights, entry.counts, strict=True))
    quoted = complete and len(entry.counts) >= QUOTE_TERMS
    # An assistant with a name is a party to the talk like any other.
    echo = entry.role == "assistant" and entry.speaker is None and not (question.about_the_agent or quoted)
    return (
        IDENTIFIER * identifiers
        + SPEAKER * spoke
        - TOLD * echo
        + DATE * in_period
        + EVERY_TERM * complete / max(_bulk(entry, question), 1)
        + SUBSTANCE * math.log((length + 3) / (FULL_LENGTH + 3))
    )


def _standardized(values: Sequence[float | None]) -> np.ndarray:
    """An entry that has no embedding yet counts as average."""
    known = np.array([value for value in values if value is not None])
    if not len(known) or (spread := known.std()) < 1e-9:
        return np.zeros(len(values))
    mean = known.mean()
    return np.array([0 if value is None else (value - mean) / spread for value in values])

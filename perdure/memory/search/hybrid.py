"""A search: read the question, gather candidates from each corpus, and rank them together."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from perdure.llm.embeddings import Vector
from perdure.memory.index import corpora
from perdure.memory.index.corpora import Corpus, Space
from perdure.memory.index.terms import EXACT, terms_of
from perdure.memory.search import candidates, ranking
from perdure.memory.search.candidates import Selection
from perdure.memory.search.indexer import Indexer
from perdure.memory.search.periods import period_in
from perdure.memory.search.ranking import BORROWED_WORDS, Entry, Question
from perdure.store.db.database import Connection
from perdure.store.db.paging import Condition

MAX_QUERY_CHARS = 2_000
DEPTHS = (50, 1_000)  # Candidates from each channel. Later pages go deeper, and leave the earlier ones as they were.
MAX_TERMS = 24
MAX_CORPORA = 20
# As a user asks it, as the agent asks itself, and as a third party asks. "Can you remind me" is none of them.
_ABOUT_THE_AGENT = re.compile(
    r"\b(?:(?:did|do|have|had) you|you(?:['\u2019]ve)? (?:said|told|gave|wrote|sent|\w+ed)|your"
    r"|I (?:recommended|suggested|advised|promised|explained)|the assistant)\b",
    re.IGNORECASE,
)

Mode = Literal["hybrid", "fts", "vector"]


@dataclass(frozen=True)
class Query:
    """What to search for."""

    text: str = ""  # Without one, the newest come first.
    since: datetime | None = None
    until: datetime | None = None
    limit: int = 10
    offset: int = 0
    timezone: str = "UTC"
    mode: Mode = "hybrid"
    run_id: str | None = None  # Who pays for embedding it.
    but_for: frozenset[str] = frozenset()  # Hits that have been shown. They still count in the ranking of the rest.


@dataclass(frozen=True)
class Found:
    """What a search found, best first."""

    scores: dict[str, float]  # By id, best first.
    words_only: bool = False  # An embedding model did not answer.
    question: Question | None = None  # None: the newest come first.


async def search(
    indexer: Indexer,
    keys: Sequence[str],
    query: Query,
    conditions: Sequence[Condition] = (),
    but_for: Collection[str] = (),
) -> Found:
    text, end = query.text[:MAX_QUERY_CHARS].strip(), query.offset + query.limit
    left_out = {*but_for, *query.but_for}
    async with indexer.database.connection() as conn:
        searched = await _likeliest(conn, [c for c in await corpora.with_keys(conn, keys) if c.size], text)
        selections = [await Selection(c, tuple(conditions)).between(conn, query.since, query.until) for c in searched]
        if not text:
            latest = [each for s in selections for each in await candidates.newest(conn, s, end + len(left_out))]
            ids = [found for *_, found in sorted(latest, reverse=True) if found not in left_out]
            return Found(dict.fromkeys(ids[query.offset : end], 0.0))
        serving = (
            []
            if query.mode == "fts"
            else [s[0] for s in (await corpora.spaces_of(conn, [c.key for c in searched])).values()]
        )
        speaker, text = _speaker_in(text, {name for corpus in searched for name in corpus.speakers})
        question = await _question(conn, searched, text, speaker, query)
    embedded = await indexer.embed_query(text, serving, query.run_id)
    ranked: dict[str, float] = {}
    async with indexer.database.transaction() as conn:
        # Again, since embedding the latest additions may have given a space its width, or replaced it.
        spaces = (
            (await corpora.spaces_of(conn, [c.key for c in searched])).values()
            if any(s.backlog for s in serving)
            else [[s] for s in serving]
        )
        meanings = {space.corpus_id: (space, embedded[space.model]) for space, *_ in spaces if space.model in embedded}
        for depth in DEPTHS:
            deeper, exhausted = await _ranked(conn, selections, question, meanings, depth, but_for)
            ranked |= {found: score for found, score in deeper if found not in ranked and found not in left_out}
            if exhausted or len(ranked) >= end:
                break
    words_only = any(space.model not in embedded for space in serving)
    return Found(dict([*ranked.items()][query.offset : end]), words_only, question)


async def _likeliest(conn: Connection, every: list[Corpus], text: str) -> list[Corpus]:
    """Of very many corpora, those that hold the most of the question's terms."""
    if len(every) <= MAX_CORPORA or not text:
        return every
    return await candidates.holding_most(conn, every, [*terms_of(text)][:MAX_TERMS], MAX_CORPORA)


def _speaker_in(text: str, names: Collection[str]) -> tuple[str | None, str]:
    """The one speaker that a question names, and the rest of it: people seldom say their own name."""
    patterns = {
        name: re.compile(
            rf"(?<![\w@.-])(?:(?i:{re.escape(name)})|{re.escape(_first_name(name))})(?:['\u2019]s)?(?![\w@-]|[.+]\w)"
        )
        for name in names
    }
    named = [name for name, pattern in patterns.items() if pattern.search(text)]
    if len(named) != 1:
        return None, text
    rest = patterns[named[0]].sub("", text)
    return named[0], rest if terms_of(rest) else text


def _first_name(name: str) -> str:
    return name.split()[0] if name.istitle() else name


async def _question(
    conn: Connection, searched: Sequence[Corpus], text: str, speaker: str | None, query: Query
) -> Question:
    terms, frequencies = [*terms_of(text)] if query.mode != "vector" else [], Counter[str]()
    for corpus in searched if terms else ():
        frequencies.update(await candidates.frequencies(conn, corpus, terms))
    size = sum(corpus.size for corpus in searched)
    weights = {
        term: ranking.rarity(count, size) * (2 if term.startswith(EXACT) else 1) for term, count in frequencies.items()
    }
    rarest = dict(sorted(weights.items(), key=lambda item: (-item[1], item[0]))[:MAX_TERMS])
    mean_length = sum(corpus.total_length for corpus in searched) / max(size, 1)
    period = period_in(text, query.timezone)
    return Question(text, rarest, speaker, period, max(mean_length, 1), bool(_ABOUT_THE_AGENT.search(text)))


async def _ranked(
    conn: Connection,
    selections: Sequence[Selection],
    question: Question,
    meanings: dict[int, tuple[Space, Vector]],
    depth: int,
    but_for: Collection[str],
) -> tuple[list[tuple[str, float]], bool]:
    """Ranks the candidates, and says whether going deeper would find no more."""
    chosen: list[Entry] = []
    around: list[Entry] = []
    exhausted = True
    for selection in selections:
        meaning = meanings.get(selection.corpus.id)
        by_words, by_meaning = await _channels(conn, selection, question, meaning, depth)
        exhausted &= max(len(by_words), len(by_meaning)) < depth
        numbers = {*by_words, *by_meaning}
        if question.period:
            numbers.update(
                *await _channels(conn, await selection.between(conn, *question.period), question, meaning, depth // 2)
            )
        wanted = numbers
        if selection.corpus.is_recall:
            numbers |= {n - offset for n in by_words for offset in BORROWED_WORDS} | {n + 1 for n in by_meaning}
            wanted = numbers | {n + offset for n in numbers for offset in BORROWED_WORDS}
        described = await candidates.described(conn, selection, sorted(wanted), [*question.weights], meaning)
        around += [entry for entry in described if entry.id not in but_for]
        chosen += [e for e in described if e.number in numbers and e.allowed and e.id not in but_for]
    if not chosen:
        return [], exhausted
    chosen.sort(key=lambda entry: (entry.created_at, entry.number), reverse=True)  # The newer wins a tie.
    relevance = ranking.relevance(chosen, around, question)
    spaces = {corpus_id: space for corpus_id, (space, _) in meanings.items()}
    likeness = await candidates.likeness(conn, spaces, ranking.leaders(chosen, relevance, question), chosen)
    scored = zip([entry.id for entry in chosen], ranking.scores(chosen, relevance, likeness, question), strict=True)
    return sorted(scored, key=lambda item: -item[1]), exhausted


async def _channels(
    conn: Connection, selection: Selection, question: Question, meaning: tuple[Space, Vector] | None, depth: int
) -> tuple[list[int], list[int]]:
    by_words = await candidates.by_words(conn, selection, question.weights, depth)
    return by_words, await candidates.by_meaning(conn, selection, *meaning, depth) if meaning else []

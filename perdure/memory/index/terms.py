"""Turns text into the terms that search goes by. Stored terms come from here, so a change needs them made again."""

import unicodedata
from collections import Counter
from collections.abc import Mapping

import regex
from snowballstemmer import stemmer

from perdure.domain.text import as_typed

EXACT = "="  # Marks an identifier, which is matched whole.
LONGEST_TERM = 100

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー"
_WORD = regex.compile(rf"(?V1)(?<unspaced>[{_UNSPACED}]+)|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+")
_ACCENT = regex.compile(r"(?<=[\p{Latin}\p{Greek}\p{Cyrillic}\p{Arabic}\p{Hebrew}])\p{Mn}+")
_DOTLESS_I = "\u0131"
_ARABIC_ARTICLE = regex.compile(r"^[\u0648\u0641]?(?:[\u0628\u0643]?\u0627\u0644|\u0644\u0644)(?=..)")
_CODE = regex.compile(r"[a-z0-9]++(?:[-_.+@][a-z0-9]++)*+")
_UUID = regex.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_IN_PROSE = regex.compile(r"(?:19|20)\d\d(?:-\d\d){0,2}|\d+(?:\.\d+)?[a-z]{1,4}|\d{1,2}(?:[-.]\d\d?|(?:-[a-z]+)+)")
_STOP_WORDS = frozenset(
    """a about after all also am an and any are as at be because been before being both but by can could d did didn do
    does doesn doing don during each for from had has have having he her here hers him his how i if in into is isn it
    its just ll m me more most my no nor not of off on once only or other our out over own re s same she should so some
    such t than that the their them then there these they this those through to too under until up ve very was wasn we
    were what when where which while who whom whose why will with would you your""".split()  # noqa: SIM905
)


def terms_of(text: str) -> Counter[str]:
    text = _folded(text)
    codes = [EXACT + code for code in _identifiers(text)]
    terms = Counter(term[:LONGEST_TERM] for term in (*_stems(text), *codes))
    return terms + other_forms(terms)


def stems_in_order(text: str) -> list[str]:
    """The terms of a text's words, as they follow each other."""
    return _stems(_folded(text))


def _stems(folded: str) -> list[str]:
    words, pieces = [], list[str]()
    for match in _WORD.finditer(folded):
        if run := match["unspaced"]:  # With no spaces to go by, characters and their pairs stand in for words.
            pieces += [*run, *(run[at : at + 2] for at in range(len(run) - 1))]
        elif match[0] not in _STOP_WORDS:
            words.append(match[0])
    return [*stemmer("english").stemWords(words), *pieces]


def other_forms(terms: Mapping[str, int]) -> Counter[str]:
    """Words without the Turkish dotless i, or the Arabic article and what is joined before it.

    They stand beside the words as written, so an entry that was stored without them is still found by those.
    """
    forms = Counter[str]()
    for term, count in terms.items():
        if not term.isascii() and (plain := _ARABIC_ARTICLE.sub("", term.replace(_DOTLESS_I, "i"))) != term:
            forms[stemmer("english").stemWord(plain)] += count
    return forms


def _folded(text: str) -> str:
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFKD", as_typed(text).casefold())))


def _identifiers(text: str) -> set[str]:
    """E-mail addresses, and codes with a digit in them, but not the years, dates and amounts of ordinary prose."""
    codes = {code for code in _CODE.findall(text) if len(code) > 2 and not code.isalpha()}
    marked = {code for code in codes if "@" in code or any(map(str.isdigit, code))}
    return {code for code in marked if not _IN_PROSE.fullmatch(code)} | set(_UUID.findall(text))

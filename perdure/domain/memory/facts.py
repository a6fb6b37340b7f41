"""Facts are derived from claims by a pure rule, so the order in which claims arrive does not matter."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto
from typing import Annotated

from pydantic import AfterValidator, AwareDatetime, Field

from perdure.domain.base import Record, now
from perdure.domain.ids import new_id
from perdure.domain.text import canonical


def _tidied(text: str) -> str:
    if not (text := " ".join(text.split())):
        raise ValueError("must not be empty")
    return text


Term = Annotated[str, Field(max_length=256), AfterValidator(_tidied)]
Value = Annotated[str, Field(max_length=1_000), AfterValidator(_tidied)]


def predicate_key(predicate: str) -> str:
    """Normalizes a predicate, so that `lives in`, `lives_in` and `livesIn` are one."""
    return re.sub(r"[ _-]", "", canonical(predicate))


class Statement(Record):
    """A subject, a predicate and an object."""

    id: str = Field(default_factory=lambda: new_id("fact"))
    subject: str
    predicate: str
    object: str
    valid_from: AwareDatetime
    message_id: str | None = None
    created_at: datetime = Field(default_factory=now)  # When we learned it.


class FactClaim(Statement):
    """That something has been so since `valid_from` or, if it `retracts`, no longer is."""

    retracts: bool = False
    # Whether it ends the other values. None: it dates from when every claim did, unless its predicate was `many`.
    replaces: bool | None = None


class Declared(Enum):
    """How many values a predicate has been declared to have at once."""

    NOTHING = auto()
    ONE = auto()
    MANY = auto()


class Fact(Statement):
    """A statement with the time for which it holds."""

    valid_to: datetime | None = None

    def holds_at(self, moment: datetime) -> bool:
        return self.valid_from <= moment and (self.valid_to is None or moment < self.valid_to)


@dataclass
class Spell:
    """An unbroken time in which one object held, and the claims that say so."""

    claims: list[FactClaim]
    end: datetime | None = None

    def fact(self, arrivals: Sequence[FactClaim]) -> Fact:
        """Makes the fact for this stretch of time.

        It has the id and spelling of the claim that arrived first, so a restatement changes neither.
        """
        ids = {claim.id for claim in self.claims}
        first = self.claims[0] if len(ids) == 1 else next(claim for claim in arrivals if claim.id in ids)
        return Fact(**{**dict(first), "valid_from": self.claims[0].valid_from}, valid_to=self.end)


def _replaces(claim: FactClaim, other: Spell, declared: Declared) -> bool:
    if claim.replaces or declared is Declared.ONE:
        return True
    if claim.replaces is False or declared is Declared.MANY:
        return False
    # An old claim keeps the timeline that it made, and spares a value that was meant to stand beside others.
    return all(each.replaces is not False for each in other.claims)


def timeline(arrivals: Sequence[FactClaim], declared: Declared) -> list[Spell]:
    """Derives from the claims about one subject and predicate which values held when.

    Of two claims about the same instant, the later arrival is a correction.
    """
    spells: list[Spell] = []
    current: dict[str, Spell] = {}
    for claim in sorted(arrivals, key=lambda claim: claim.valid_from):
        key = canonical(claim.object)
        if claim.retracts:
            ended = {key}
        elif claim.replaces is False and declared is not Declared.ONE:
            ended = set()
        else:
            ended = {other for other, spell in current.items() if other != key and _replaces(claim, spell, declared)}
        for other in ended & current.keys():
            current.pop(other).end = claim.valid_from
        if claim.retracts:
            continue
        if key not in current:
            spells.append(current.setdefault(key, Spell([])))
        current[key].claims.append(claim)
    return spells

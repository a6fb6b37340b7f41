"""A lasting record of each erasure that was asked for, in ids alone, so that a restored backup can repeat it."""

from collections.abc import Sequence
from datetime import datetime
from enum import StrEnum

from pydantic import Field
from sqlalchemy import select
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.base import Record, now
from perdure.domain.ids import new_id
from perdure.store.db.database import Connection
from perdure.store.db.schema.erasure_tables import erasure_log


class Erasable(StrEnum):
    """What an erasure named."""

    MESSAGE = "message"
    PASSAGE = "passage"
    FACT = "fact"
    PAST = "past"  # An agent's, before a time.
    AGENT = "agent"  # With a purge.


class Entry(Record):
    """One erasure."""

    id: str = Field(default_factory=lambda: new_id("erasure"))
    kind: Erasable
    item_id: str
    before: datetime | None = None
    keep_learned: bool = False
    created_at: datetime = Field(default_factory=now)


async def add(conn: Connection, entry: Entry) -> None:
    await conn.execute(insert(erasure_log).on_conflict_do_nothing(), dict(entry))


async def missing(conn: Connection, entries: Sequence[Entry]) -> list[Entry]:
    """Those of another database's entries that this one lacks, oldest first."""
    known = set(await conn.scalars(select(erasure_log.c.id)))
    return sorted((entry for entry in entries if entry.id not in known), key=lambda entry: entry.created_at)

"""Encrypts what is stored again, with the present secret key.

Each value is replaced by one statement, and only if it is still there. So servers work on meanwhile, and a
run that is cut short has lost nothing.
"""

import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from sqlalchemy import JSON, Column, LargeBinary, Text, cast, func, select, tuple_, update

from perdure.store.agents.secrets import SEALED_COLUMNS, Vault
from perdure.store.db.database import AnyRow, Database
from perdure.store.db.schema import api_keys, runs, waits

_WITH_REQUESTERS = (api_keys.c.requester, runs.c.requester, waits.c.payload)
# Where a requester is JSON in a text, as in a call's arguments, its quotes are escaped and this does not match.
_IN_JSON = re.compile(r'"sealed_secrets": ?"(gAAAA[\w=-]+)"')
_AT_ONCE = 500


@dataclass
class Tally:
    """What one pass has found."""

    resealed: int = 0
    current: int = 0
    unreadable: int = 0


async def reseal(database: Database, vault: Vault) -> Tally:
    """One pass. A turn may meanwhile hand its secrets to a row that it has passed, so repeat until none is resealed."""
    tally = Tally()
    for column in (*SEALED_COLUMNS, *_WITH_REQUESTERS):
        async for *place, held in _rows(database, column):
            for sealed in [held] if isinstance(held, bytes) else map(str.encode, _IN_JSON.findall(held)):
                if vault.is_current(sealed):
                    tally.current += 1
                elif vault.can_open(sealed):
                    await _replace(database, column, place, sealed, vault.seal(vault.open(sealed)))
                    tally.resealed += 1
                else:
                    tally.unreadable += 1
    return tally


async def _rows(database: Database, column: Column[Any]) -> AsyncIterator[AnyRow]:
    key = [*column.table.primary_key]
    if isinstance(column.type, LargeBinary):
        first = select(*key, column).where(column.is_not(None))
    else:
        first = select(*key, cast(column, Text).label("held")).where(cast(column, Text).contains('"gAAAA'))
    query = first
    while True:
        async with database.large_transaction() as conn:
            rows = (await conn.execute(query.order_by(*key).limit(_AT_ONCE))).all()
        if not rows:
            return
        for row in rows:
            yield row
        query = first.where(tuple_(*key) > tuple_(*rows[-1][:-1]))


async def _replace(database: Database, column: Column[Any], place: list[Any], old: bytes, new: bytes) -> None:
    row = update(column.table).where(tuple_(*column.table.primary_key) == tuple_(*place))
    if isinstance(column.type, LargeBinary):
        statement = row.where(column == old).values({column: new})
    else:
        statement = row.values({column: cast(func.replace(cast(column, Text), old.decode(), new.decode()), JSON)})
    async with database.connection() as conn:
        await conn.execute(statement)

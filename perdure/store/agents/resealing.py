"""Encrypts what is stored again, with the present secret key.

Each value is replaced by one statement, and only if it is still there. So servers work on meanwhile, and a
run that is cut short has lost nothing.
"""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from sqlalchemy import JSON, Column, ColumnElement, LargeBinary, Text, cast, func, select, tuple_, update
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.errors import SetupError
from perdure.store.agents.secrets import SEALED_COLUMNS, Vault
from perdure.store.db.database import AnyRow, Database
from perdure.store.db.schema import api_keys, runs, secret_key_marks, waits

# Each column that may hold a requester, and where in its JSON that is.
_REQUESTERS = (
    (api_keys.c.requester, ()),
    (runs.c.requester, ()),
    (waits.c.payload, ("requester",)),
    (waits.c.payload, ("deferral", "requester")),
)
_AT_ONCE = 500


@dataclass
class Tally:
    """What one pass has found."""

    resealed: int = 0
    current: int = 0
    unreadable: int = 0


async def note_key(database: Database, vault: Vault) -> None:
    """Records that a server seals with a new key."""
    if mark := vault.new_key_mark:
        async with database.connection() as conn:
            await conn.execute(insert(secret_key_marks).values(id=mark).on_conflict_do_nothing())


async def require_key_in_use(database: Database, vault: Vault) -> None:
    """Resealing with a mistyped key would lock every server out of every secret."""
    async with database.connection() as conn:
        marks = list(await conn.scalars(select(secret_key_marks.c.id)))
    if vault.new_key_mark not in (None, *marks):
        raise SetupError(
            "No server has started with this PERDURE_SECRET_KEY, so nothing was resealed. "
            "Check it for a typing error, or deploy it first."
        )


async def reseal(database: Database, vault: Vault) -> Tally:
    """One pass. A turn may meanwhile hand its secrets to a row that it has passed, so repeat until none is resealed."""
    tally = Tally()
    places: list[tuple[Column[Any], ColumnElement[Any]]] = [(column, column) for column in SEALED_COLUMNS]
    places += [(column, column[(*path, "sealed_secrets")].as_string()) for column, path in _REQUESTERS]
    for column, value in places:
        async for *place, held in _rows(database, column, value):
            if vault.is_current(sealed := held if isinstance(held, bytes) else held.encode()):
                tally.current += 1
            elif vault.can_open(sealed):
                await _replace(database, column, place, sealed, vault.seal(vault.open(sealed)))
                tally.resealed += 1
            else:
                tally.unreadable += 1
    return tally


async def _rows(database: Database, column: Column[Any], value: ColumnElement[Any]) -> AsyncIterator[AnyRow]:
    key = [*column.table.primary_key]
    first = select(*key, value).where(value.is_not(None))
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

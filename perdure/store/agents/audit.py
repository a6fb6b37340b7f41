"""The audit log: who did what, when and from where. It holds ids and names of fields, and nothing that was said.

A way in wraps its work in `recording`. The first transaction there that writes anything then writes the entry too.
A plain send has no transaction, so its one statement carries the entry: see `added_with`.
"""

import re
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from datetime import datetime, timedelta
from typing import Literal

from pydantic import Field
from sqlalchemy import CTE, bindparam, delete, func, select, update
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.exc import SQLAlchemyError

from perdure.domain.actors import Actor
from perdure.domain.base import Record, given, now
from perdure.domain.errors import Forbidden
from perdure.domain.ids import derived_id, id_pattern, new_id
from perdure.domain.paging import Page
from perdure.domain.runs.approvals import Approval
from perdure.store.db.database import Connection, Database, columns, load, witness
from perdure.store.db.paging import fetch_page, within
from perdure.store.db.schema import agents, audit

MAX_IDS = 100  # In one entry.
_ID = re.compile(id_pattern("[a-z_]{1,20}"))
_NAME = re.compile(r"[\w.-]{1,100}", re.ASCII)

Outcome = Literal["done", "failed", "refused"]


class Entry(Record):
    """One thing that someone did."""

    id: str = Field(default_factory=lambda: new_id("audit"))
    tenant_id: str | None = None  # By default, that of the agent which is the first of `ids`.
    actor: str
    action: str
    ids: list[str] = Field(default_factory=list)
    fields: list[str] = Field(default_factory=list)
    address: str | None = None
    outcome: Outcome = "done"
    created_at: datetime = Field(default_factory=now)


_VALUES = {name: bindparam(f"entry_{name}", type_=audit.c[name].type) for name in Entry.model_fields}
_OF_AGENT = select(agents.c.tenant_id).where(agents.c.id == bindparam("first_id")).scalar_subquery()
_TENANT = func.coalesce(_VALUES["tenant_id"], _OF_AGENT)
_ROW = select(*{**_VALUES, "tenant_id": _TENANT}.values()).where(_TENANT.is_not(None))
_ADD = insert(audit).from_select([*_VALUES], _ROW).on_conflict_do_nothing()
_HAS_WRITTEN = func.pg_current_xact_id_if_assigned().is_not(None)
_ADD_IF_CHANGED = (
    insert(audit).from_select([*_VALUES], _ROW.where(_HAS_WRITTEN)).on_conflict_do_nothing().returning(audit.c.id)
)


def added_with(change: CTE) -> CTE:
    """The part of a statement that adds an entry if `change` returns a row. Its values are from `parameters`."""
    return insert(audit).from_select([*_VALUES], _ROW.where(select(change).exists())).on_conflict_do_nothing().cte()


def parameters(entry: Entry) -> dict[str, object]:
    values = {f"entry_{name}": value for name, value in entry}
    return {**values, "first_id": entry.ids[0] if entry.ids else ""}


async def add(conn: Connection, entry: Entry) -> None:
    await conn.execute(_ADD, parameters(entry))


async def add_verdict(conn: Connection, approval: Approval, actor: Actor) -> None:
    current = _current()
    entry = Entry(
        id=derived_id("audit", approval.id),
        tenant_id=approval.tenant_id,
        actor=actor.id,
        action=f"verdict {approval.status}",
        ids=[approval.agent_id, approval.run_id, approval.id],
        fields=["arguments"] if approval.result and approval.result.arguments is not None else [],
        address=current.entry.address if current else None,
    )
    await add(conn, entry)


class Recording:
    """An entry that is still being put together."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.is_waiting = True
        self._stored: Entry | None = None

    async def write_if_changed(self, conn: Connection) -> bool:
        if is_written := await conn.scalar(_ADD_IF_CHANGED, parameters(self.entry)) is not None:
            self._stored = self.entry
        return is_written

    async def store(self, database: Database) -> None:
        if self.is_waiting:
            async with database.connection() as conn:
                await add(conn, self.entry)
            self.mark_stored(self.entry)

    def mark_stored(self, entry: Entry) -> None:
        """Says that the entry has been committed, in this form."""
        self.entry = self._stored = entry
        self.is_waiting = False

    async def end(self, database: Database, outcome: Outcome) -> None:
        """What has failed without changing anything leaves no entry."""
        is_stored, self.is_waiting = not self.is_waiting, False
        entry = self.entry.but(outcome=outcome)
        if is_stored and entry != self._stored:
            with suppress(SQLAlchemyError):  # The change has its entry, and its caller must hear how it went.
                async with database.connection() as conn:
                    await conn.execute(update(audit).filter_by(id=entry.id).values(ids=entry.ids, outcome=outcome))
        elif not is_stored and outcome != "failed":
            async with database.connection() as conn:
                await add(conn, entry)


@asynccontextmanager
async def recording(database: Database, entry: Entry) -> AsyncIterator[None]:
    """Logs the work within it. If that changes nothing, as an export, it is logged before anyone gets its result."""
    token = witness.set(current := Recording(entry))
    try:
        yield
    except Exception as error:
        await current.end(database, "refused" if isinstance(error, Forbidden) else "failed")
        raise
    else:
        await current.end(database, "done")
    finally:
        current.is_waiting = False  # For tasks that were started meanwhile, and outlast it.
        witness.reset(token)


async def store_now(database: Database) -> None:
    """Comes before an effect outside the database, with which no entry can commit."""
    if current := _current():
        await current.store(database)


def note(*values: object, fields: Iterable[str] = (), tenant_id: str | None = None) -> None:
    """Adds to the entry that is being recorded, if one is. Of the values, only ids are kept."""
    if current := _current():
        ids = [value for value in values if isinstance(value, str) and _ID.fullmatch(value)]
        _extend(current, ids, [*fields])
        current.entry = current.entry.but(tenant_id=tenant_id or current.entry.tenant_id)


def note_name(kind: str, name: str) -> None:
    """For what has a name in place of an id, as a template has."""
    if (current := _current()) and _NAME.fullmatch(name):
        _extend(current, [f"{kind}:{name}"], [])


def _extend(current: Recording, ids: list[str], fields: list[str]) -> None:
    entry = current.entry
    all_ids, all_fields = [*dict.fromkeys([*entry.ids, *ids])], [*dict.fromkeys([*entry.fields, *fields])]
    current.entry = entry.but(ids=all_ids[:MAX_IDS], fields=all_fields[:MAX_IDS])


def waiting() -> Recording | None:
    """The entry that is being recorded, unless it is stored already."""
    current = _current()
    return current if current and current.is_waiting else None


def _current() -> Recording | None:
    current = witness.get()
    return current if isinstance(current, Recording) else None


class Filter(Record):
    """Which entries are wanted."""

    actor: str | None = None
    action: str | None = None  # Any part of it.
    about: list[str] = Field(default_factory=list)
    outcome: Outcome | None = None
    since: datetime | None = None
    until: datetime | None = None


async def search(conn: Connection, tenant_id: str, wanted: Filter, page: Page) -> list[Entry]:
    query = select(*columns(audit, Entry)).where(*within(audit.c.created_at, wanted.since, wanted.until))
    query = query.filter_by(tenant_id=tenant_id, **given(actor=wanted.actor, outcome=wanted.outcome))
    if wanted.action:
        query = query.where(audit.c.action.icontains(wanted.action, autoescape=True))
    if wanted.about:
        query = query.where(audit.c.ids.contains(wanted.about))
    return [load(Entry, row) for row in await fetch_page(conn, query, audit, page)]


async def forget_older_than(conn: Connection, age: timedelta) -> None:
    await conn.execute(delete(audit).where(audit.c.created_at < func.now() - age))

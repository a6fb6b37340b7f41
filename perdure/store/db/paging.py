"""Fetches one page of any table, by a cursor that survives its row's deletion."""

from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement, Select, Table, delete, func, select, tuple_
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.errors import NotFound
from perdure.domain.paging import Page
from perdure.store.db.database import AnyRow, Connection
from perdure.store.db.schema import agents, archives, tombstones

AnySelect = Select[*tuple[Any, ...]]
Condition = ColumnElement[bool]
TOMBSTONE_LIFETIME = timedelta(days=7)
_EPITAPH = ["id", "ordinal", "created_at", "tenant_id"]
_OWNERS = {"agent_id": agents, "archive_id": archives, "folder_id": archives}


async def fetch_page(
    conn: Connection, query: AnySelect, table: Table, page: Page, sort_key: ColumnElement[Any] | None = None
) -> list[AnyRow]:
    """Fetches one page of a query. With `before`, the rows just before it, so that a client can page backwards too."""
    keys = [table.c.ordinal] if sort_key is None else [sort_key, table.c.ordinal]
    for cursor, greater in ((page.after, page.ascending), (page.before, not page.ascending)):
        if cursor:
            bound = tuple_(*await _place_of(conn, table, keys, cursor, page.tenant_id))
            query = query.where(tuple_(*keys) > bound if greater else tuple_(*keys) < bound)
    backwards = bool(page.before)
    order = [key.asc() if page.ascending != backwards else key.desc() for key in keys]
    rows = list(await conn.execute(query.order_by(*order).limit(page.limit)))
    return rows[::-1] if backwards else rows


async def _place_of(conn: Connection, table: Table, keys: list[Any], cursor: str, tenant_id: str | None) -> AnyRow:
    place = (await conn.execute(select(*keys).where(table.c.id == cursor, _tenant(table) == tenant_id))).first()
    if place is None and all(key.key and key.key in tombstones.c for key in keys):
        buried = select(*(tombstones.c[key.key] for key in keys)).where(tombstones.c.id == cursor)
        place = (
            await conn.execute(buried.where(func.coalesce(tombstones.c.tenant_id, tenant_id) == tenant_id))
        ).first()
    if place is None:
        raise NotFound(f"The paging cursor {cursor} is not one of the {table.name}.")
    return place


async def delete_rows(conn: Connection, table: Table, *conditions: Condition) -> int:
    """Deletes rows, and leaves their ids usable as paging cursors."""
    gone = delete(table).where(*conditions).returning(*_epitaph(table)).cte()
    bury = insert(tombstones).from_select(_EPITAPH, select(gone)).on_conflict_do_nothing()
    return (await conn.execute(select(func.count()).select_from(gone).add_cte(bury.cte()))).scalar_one()


async def leave_tombstone(conn: Connection, table: Table, row_id: str) -> None:
    row = select(*_epitaph(table)).where(table.c.id == row_id)
    await conn.execute(insert(tombstones).from_select(_EPITAPH, row).on_conflict_do_nothing())


def _epitaph(table: Table) -> list[ColumnElement[Any]]:
    return [table.c.id, table.c.ordinal, table.c.created_at, _tenant(table).label("tenant_id")]


def _tenant(table: Table) -> ColumnElement[Any]:
    """A row's tenant, or else that of the agent or archive that it belongs to."""
    if "tenant_id" in table.c:
        return table.c.tenant_id
    owner, key = next((owner.alias(), key) for key, owner in _OWNERS.items() if key in table.c)
    return select(owner.c.tenant_id).where(owner.c.id == table.c[key]).correlate(table).scalar_subquery()


async def forget_old_tombstones(conn: Connection) -> None:
    await conn.execute(delete(tombstones).where(tombstones.c.deleted_at < func.now() - TOMBSTONE_LIFETIME))


def tagged(column: ColumnElement[Any], tags: list[str], match_all: bool) -> Condition:
    return column.bool_op("@>" if match_all else "&&")(tags)


def within(column: ColumnElement[Any], since: datetime | None, until: datetime | None) -> list[Condition]:
    """From `since`, and up to but not including `until`."""
    return [*([column >= since] if since else []), *([column < until] if until else [])]

"""The table of waits. A subject's own module adds and resolves its kind, under the conversation's lock."""

from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, ScalarSelect, and_, bindparam, delete, func, literal_column, select, update
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.sql.dml import UpdateBase

from perdure.domain.base import Json, Record, now
from perdure.domain.runs.protocol import ConversationRef
from perdure.domain.runs.schedules import Schedule
from perdure.domain.runs.waits import Blocks, Wait, WaitKind
from perdure.store.db.database import AnyRow, Connection, load
from perdure.store.db.paging import Condition
from perdure.store.db.schema import waits
from perdure.store.db.writes import Parameters, RowWrite

R = TypeVar("R", bound=Record)

_COLUMNS = [column.name for column in waits.c if column.name != "ordinal"]
WAITS = select(*(waits.c[name] for name in _COLUMNS))
PENDING = waits.c.resolved_at.is_(None)
PAUSES = PENDING & (waits.c.blocks == Blocks.CONVERSATION)


def of_kind(*kinds: WaitKind) -> Condition:
    # As literals, so that a prepared statement can use the partial indexes.
    return waits.c.kind.in_([literal_column(f"'{kind}'") for kind in kinds])


IS_APPROVAL = of_kind(WaitKind.APPROVAL, WaitKind.CLIENT)
IS_QUESTION = of_kind(WaitKind.AGENT, WaitKind.TASK)
IS_ASKED = of_kind(WaitKind.AGENT, WaitKind.TASK, WaitKind.SLEEP)
IS_DELIVERED = of_kind(WaitKind.CALLBACK, WaitKind.WORKFLOW)
IS_LATE = of_kind(WaitKind.LATE)
_late = waits.alias("late")
IS_OF_LATE_CALL = (
    select(_late.c.id)
    .where(_late.c.run_id == waits.c.run_id, _late.c.call_key == waits.c.call_key, _late.c.kind == WaitKind.LATE)
    .exists()
)


def in_messages(message_ids: Collection[str]) -> Condition:
    """Whether a wait is the approval of a call in one of these messages."""
    return and_(IS_APPROVAL, waits.c.payload["message_id"].as_string().in_(message_ids))


def is_paused(conversation_id: ColumnElement[str]) -> Condition:
    return select(waits.c.id).where(waits.c.conversation_id == conversation_id, PAUSES).exists()


def is_parked(conversation_id: ColumnElement[str]) -> Condition:
    """Whether a conversation can do nothing until a wait is resolved."""
    blocking = select(waits.c.id).where(PENDING, waits.c.blocks != Blocks.NOTHING)
    return blocking.where(waits.c.conversation_id == conversation_id).exists()


def has_late_calls(conversation_id: ColumnElement[str]) -> Condition:
    return select(waits.c.id).where(waits.c.conversation_id == conversation_id, PENDING, IS_LATE).exists()


def has_late_news(conversation_id: ColumnElement[str]) -> Condition:
    """Whether a call that was set aside may have its result by now."""
    due = select(waits.c.id).where(PENDING, IS_LATE, waits.c.due_at.is_not(None))
    return due.where(waits.c.conversation_id == conversation_id).exists()


def alarm(conversation_id: ColumnElement[str]) -> ScalarSelect[Any]:
    """When a conversation's next wait is due."""
    return select(func.min(waits.c.due_at)).where(waits.c.conversation_id == conversation_id, PENDING).scalar_subquery()


def load_wait(model: type[R], row: AnyRow) -> R:
    """Reads a row that starts with the columns of `WAITS`."""
    fields = dict(zip(_COLUMNS, row, strict=False))
    return model.model_validate(fields.pop("payload") | fields)


def _row(wait: Record) -> Json:
    fields = dict(wait)
    row = {name: fields.pop(name) for name in _COLUMNS if name in fields}
    return row | {"payload": fields}


async def add(conn: Connection, new: Sequence[Record], **columns: Any) -> None:
    """`columns` are those for which the records have no field."""
    await conn.execute(insert(waits), [_row(wait) | columns for wait in new])


def _added_or_replaced(values: Parameters) -> UpdateBase:
    row = insert(waits).values(values)
    return row.on_conflict_do_update(index_elements=["id"], set_={name: row.excluded[name] for name in values})


_PUT = RowWrite(waits, _added_or_replaced)
_ADD_ONCE = RowWrite(waits, lambda values: insert(waits).values(values).on_conflict_do_nothing())
_DROP = RowWrite(waits, lambda values: delete(waits).where(waits.c.id == values["id"]))
_GET = WAITS.where(waits.c.id == bindparam("id"))


async def put(conn: Connection, wait: Wait) -> None:
    """Adds a wait, or replaces the one with its id."""
    await conn.write_later(_PUT, **_row(wait))


async def save(conn: Connection, wait: Wait | Schedule) -> None:
    await conn.execute(update(waits).filter_by(id=wait.id).values(_row(wait)))


async def resolve(conn: Connection, wait_id: str, result: Record | Json | None) -> ConversationRef | None:
    """Gives a pending wait its result. Returns the conversation to wake, or None if it was too late."""
    resolved = update(waits).filter_by(id=wait_id).where(PENDING).values(result=result, resolved_at=now())
    row = (
        await conn.execute(
            resolved.returning(waits.c.agent_id, waits.c.conversation_id, waits.c.run_id, waits.c.call_key)
        )
    ).first()
    if row and row.call_key:
        await conn.execute(
            update(waits).filter_by(run_id=row.run_id, call_key=row.call_key).where(IS_LATE).values(due_at=now())
        )
    return load(ConversationRef, row) if row else None


async def find(conn: Connection, model: type[R], *conditions: Condition, **equal: Any) -> list[R]:
    """Oldest first."""
    rows = await conn.execute(WAITS.where(*conditions).filter_by(**equal).order_by(waits.c.ordinal))
    return [load_wait(model, row) for row in rows]


async def count(conn: Connection, *conditions: Condition, **equal: Any) -> int:
    counted = select(func.count()).select_from(waits).where(PENDING, *conditions).filter_by(**equal)
    return (await conn.execute(counted)).scalar_one()


async def get(conn: Connection, model: type[R], wait_id: str) -> R | None:
    row = (await conn.execute(_GET, {"id": wait_id})).first()
    return load_wait(model, row) if row else None


async def add_once(conn: Connection, wait: Wait) -> None:
    await conn.write_later(_ADD_ONCE, **_row(wait))


async def set_blocks(conn: Connection, run_id: str, call_key: str, blocks: Blocks) -> None:
    await conn.execute(update(waits).filter_by(run_id=run_id, call_key=call_key).values(blocks=blocks))


async def unpark(conn: Connection, run_id: str) -> None:
    """Has the run's next claim find it free, though its calls still wait."""
    of_calls = update(waits).filter_by(run_id=run_id, blocks=Blocks.RUN).where(waits.c.call_key.is_not(None))
    await conn.execute(of_calls.values(blocks=Blocks.NOTHING))


async def end_sleep(conn: Connection, conversation_id: str) -> None:
    """Has a run that waits only for time to pass look for news."""
    asleep = update(waits).filter_by(conversation_id=conversation_id, kind=WaitKind.SLEEP).where(PENDING)
    await conn.execute(asleep.values(blocks=Blocks.NOTHING))


async def drop(conn: Connection, wait_id: str) -> None:
    await conn.write_later(_DROP, id=wait_id)


async def remove(conn: Connection, *conditions: Condition, **equal: Any) -> None:
    await conn.execute(delete(waits).where(*conditions).filter_by(**equal))


async def overdue_conversations(conn: Connection, by: timedelta) -> list[ConversationRef]:
    late = select(waits.c.agent_id, waits.c.conversation_id).where(PENDING, waits.c.due_at < now() - by)
    return [load(ConversationRef, row) for row in await conn.execute(late.distinct())]

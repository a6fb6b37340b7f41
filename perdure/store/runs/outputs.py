"""Reads a finished run with all that it has made, in one statement."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Table, case, func, select
from sqlalchemy.dialects.postgresql import aggregate_order_by

from perdure.domain.errors import NotFound
from perdure.domain.runs.messages import Message
from perdure.domain.runs.runs import Run
from perdure.domain.runs.steps import Step
from perdure.store.db.database import Connection, columns, load
from perdure.store.db.schema import messages, runs, steps
from perdure.store.runs import messages as stored_messages
from perdure.store.runs.messages import MESSAGES
from perdure.store.runs.runs import GET


class Output(NamedTuple):
    """A finished run, with its messages and its steps."""

    run: Run
    messages: list[Message]
    steps: list[Step]


def _as_json(table: Table, fields: Iterable[ColumnElement[Any]], order: ColumnElement[int]) -> ColumnElement[Any]:
    rows = func.json_agg(aggregate_order_by(func.json_build_array(*fields), order))
    of_run = select(rows).where(table.c.run_id == func.coalesce(runs.c.merged_into, runs.c.id)).scalar_subquery()
    return case((runs.c.completed_at.is_not(None), of_run))


_OUTPUT = GET.add_columns(
    _as_json(messages, MESSAGES.selected_columns, messages.c.position),
    _as_json(steps, columns(steps, Step), steps.c.ordinal),
)


async def if_finished(conn: Connection, tenant_id: str, run_id: str) -> Output | None:
    row = (await conn.execute(_OUTPUT, {"id": run_id, "tenant": tenant_id})).first()
    if row is None:
        raise NotFound(f"Run {run_id} was not found.")
    if not (run := load(Run, row)).status.finished:
        return None
    if run.options.answered_by:
        return Output(run, await stored_messages.of_answered(conn, run), [])
    *_, written, taken = row
    return Output(run, [load(Message, each) for each in written or ()], [load(Step, each) for each in taken or ()])

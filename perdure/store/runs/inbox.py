"""The one way into a conversation's inbox."""

from datetime import timedelta

from psycopg.errors import ForeignKeyViolation
from sqlalchemy import Boolean, Integer, bindparam, exc, func, or_, select
from sqlalchemy.dialects.postgresql import insert

from perdure.domain.errors import OverLimit
from perdure.domain.runs.busy import IfBusy
from perdure.domain.runs.reports import Webhook
from perdure.domain.runs.runs import Run
from perdure.domain.runs.submissions import Submission
from perdure.store.agents import audit
from perdure.store.db.database import Connection, load
from perdure.store.db.schema import UNFINISHED, agents, conversations, runs, templates
from perdure.store.runs import outbox, run_listeners, waits
from perdure.store.runs.conversations import not_found
from perdure.store.runs.runs import RUNS, STORED_FIELDS
from perdure.tracing import current_traceparent

# How long after its end a run can still be joined by a client that re-sends without a key.
REJOIN_FOR = timedelta(minutes=10)

_NEW = {name: bindparam(name, type_=runs.c[name].type) for name in (*STORED_FIELDS, "input")}
_OTHERS = bindparam("others", type_=Integer)
_QUEUED = select(runs.c.id).where(runs.c.conversation_id == conversations.c.id, UNFINISHED)
_IS_BEHIND = select(templates.c.name).where(
    templates.c.tenant_id == agents.c.tenant_id,
    templates.c.name == agents.c.template,
    (templates.c.version != agents.c.template_version) | templates.c.canary.is_not(None),
)
_MAY_HAVE_DEFAULTS = (
    select(agents.c.id)
    .where(agents.c.id == conversations.c.agent_id, (agents.c.if_busy != IfBusy.QUEUE) | _IS_BEHIND.exists())
    .exists()
)
# The conversation is locked before the foreign keys lock the agent, which is the order that a delete takes them in.
_INBOX = (
    select(
        conversations.c.id,
        (_OTHERS.is_not(None) & _QUEUED.offset(_OTHERS).exists()).label("is_full"),
        (bindparam("unless_paused", type_=Boolean) & waits.is_paused(conversations.c.id)).label("is_paused"),
        (bindparam("unless_defaults", type_=Boolean) & _MAY_HAVE_DEFAULTS).label("has_defaults"),
    )
    .where(conversations.c.id == _NEW["conversation_id"], conversations.c.tenant_id == _NEW["tenant_id"])
    .with_for_update(read=True, key_share=True)
    .cte()
)
_INSERT = (
    insert(runs)
    .from_select([*_NEW], select(*_NEW.values()).where(~_INBOX.c.is_full, ~_INBOX.c.is_paused, ~_INBOX.c.has_defaults))
    .on_conflict_do_nothing()
    .returning(runs.c.id)
    .cte()
)
_SUBMIT = select(select(_INSERT).exists(), _INBOX.c.is_full, _INBOX.c.is_paused, _INBOX.c.has_defaults)
_SUBMIT_AND_LOG = _SUBMIT.add_cte(audit.added_with(_INSERT))


class Paused(Exception):
    """The conversation waits for an approval, so the run was not stored."""


class HasDefaults(Exception):
    """Its agent may have an `if_busy` of its own, so the run was not stored."""


async def submit(
    conn: Connection,
    submission: Submission,
    *,
    limit: int | None = None,
    unless_paused: bool = False,
    unless_defaults: bool = False,
    wake: bool = True,
    recording: audit.Recording | None = None,
) -> Run:
    """Queues a run. If one already has its key, it returns that, and its listeners join it.

    It is refused if the inbox holds `limit` unfinished runs. Without `wake`, the caller sees to waking the workflow.
    With a wake or listeners, it needs a transaction. Without one, `recording` is logged by the same statement.
    """
    run, key = submission.as_run(), submission.idempotency_key
    if not submission.turn_id:
        run = run.but(traceparent=current_traceparent())
    row = {name: getattr(run, name) for name in STORED_FIELDS}
    row |= {"input": [*submission.preamble, *submission.said]}
    row |= {"others": limit and limit - 1, "unless_paused": unless_paused, "unless_defaults": unless_defaults}
    statement, entry = _SUBMIT, None
    if recording:
        entry = recording.entry.but(ids=[*recording.entry.ids, run.id])
        statement, row = _SUBMIT_AND_LOG, row | audit.parameters(entry)
    await conn.flush()  # So that an earlier write's error is not taken for this one's.
    try:
        is_stored, is_full, is_paused, has_defaults = (await conn.execute(statement, row)).one()
    except (exc.NoResultFound, exc.IntegrityError) as error:
        if isinstance(error, exc.IntegrityError) and not isinstance(error.orig, ForeignKeyViolation):
            raise
        raise not_found(run.conversation_id) from None
    if is_stored:
        if recording and entry:
            recording.mark_stored(entry)
        if wake:
            await outbox.wake(conn, run.tenant_id, [submission.to], only_input=True)
        return run
    if key and (first := await with_key(conn, run.conversation_id, key)):
        return await join(conn, first, submission)
    if has_defaults:
        raise HasDefaults
    if is_full:
        raise OverLimit(f"The inbox of {run.conversation_id} is full, with {limit} unfinished runs. Try again later.")
    if is_paused:
        raise Paused
    raise not_found(run.conversation_id)


async def join(conn: Connection, first: Run, again: Submission) -> Run:
    """Has a submission that was sent again listen to its first run."""
    for listener in again.listeners:
        if not (isinstance(listener, Webhook) and listener in first.listeners):  # A workflow asks again to hear again.
            await run_listeners.listen(conn, first, listener)
    return first


async def with_key(conn: Connection, conversation_id: str, key: str) -> Run | None:
    row = (await conn.execute(RUNS.filter_by(conversation_id=conversation_id, idempotency_key=key))).first()
    return load(Run, row) if row else None


async def undelivered_duplicate(conn: Connection, submission: Submission) -> Run | None:
    """The latest identical run whose outcome reached nobody."""
    to = submission.to
    recent = select(runs.c.id).filter_by(agent_id=to.agent_id).order_by(runs.c.ordinal.desc()).limit(1000)
    twins = RUNS.where(
        runs.c.id.in_(recent),
        runs.c.tenant_id == submission.tenant_id,
        func.coalesce(runs.c.options["aside_of"].as_string(), runs.c.conversation_id) == to.conversation_id,
        runs.c.request_hash == submission.request_hash,
        runs.c.idempotency_key.is_(None),
        ~runs.c.delivered,
        or_(UNFINISHED, runs.c.completed_at > func.now() - REJOIN_FOR),
    )
    row = (await conn.execute(twins.order_by(runs.c.ordinal.desc()).limit(1))).first()
    return load(Run, row) if row else None

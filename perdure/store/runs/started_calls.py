"""Calls that have begun: the workflows that follow some of them, and the receipts of those whose results come late."""

from perdure.domain.base import now
from perdure.domain.runs.protocol import Dispatch, Following
from perdure.domain.runs.waits import Blocks, StartedCall, WaitKind, wait_id
from perdure.store.db import schema
from perdure.store.db.database import Connection
from perdure.store.db.paging import Condition
from perdure.store.runs import outbox, waits
from perdure.store.runs.outbox import Delivery, Follow, Unfollow


async def get(conn: Connection, call_key: str) -> StartedCall | None:
    return await waits.get(conn, StartedCall, wait_id(call_key))


async def follow(conn: Connection, started: StartedCall, dispatch: Dispatch | None, heartbeat_seconds: float) -> None:
    following = Following(
        agent_id=started.agent_id, call_key=started.call_key, heartbeat_seconds=heartbeat_seconds, dispatch=dispatch
    )
    await _post(conn, started, Follow(following=following))


async def unfollow(conn: Connection, started: StartedCall) -> None:
    """Cancels what still runs for a call that nobody waits for. An MCP task's workflow finds that out by itself."""
    if started.is_followed:
        await _post(conn, started, Unfollow(call_key=started.call_key))


async def _post(conn: Connection, started: StartedCall, target: Follow | Unfollow) -> None:
    # In one lane, so that a cancel cannot overtake the start.
    delivery = Delivery(tenant_id=started.tenant_id, agent_id=started.agent_id, lane=started.call_key, target=target)
    await outbox.post(conn, [delivery])


async def close(conn: Connection, started: StartedCall) -> None:
    """Removes a call's wait or, if its result was to be delivered, leaves it as a receipt."""
    if started.kind not in (WaitKind.CALLBACK, WaitKind.WORKFLOW):
        await waits.drop(conn, started.id)
        return
    if not started.resolved_at:
        await unfollow(conn, started)
        started = started.but(was_cancelled=True, resolved_at=now())
    await waits.put(conn, started.but(result=None, uploads=None, in_worker=False, blocks=Blocks.NOTHING))


async def close_all(conn: Connection, *which: Condition, **equal: str) -> None:
    is_open = waits.PENDING | schema.waits.c.result.is_not(None)
    for started in await waits.find(conn, StartedCall, waits.IS_DELIVERED, is_open, *which, **equal):
        await close(conn, started)

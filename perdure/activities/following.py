"""Stores what has come of a call that has a workflow of its own."""

from contextlib import suppress

from perdure.activities.definition import implements
from perdure.control import deliveries
from perdure.domain.base import now
from perdure.domain.errors import Invalid, NotFound, Refusal
from perdure.domain.runs import activities
from perdure.domain.runs.protocol import Remainder, Reported
from perdure.domain.runs.requesters import Requester
from perdure.runtime import Runtime
from perdure.store.runs import events
from perdure.tools.results import failure, from_worker

_LONGEST_POLL_SECONDS = 60


class FollowingActivities:
    """The `report_result` and `poll_task` activities."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._database = runtime.database

    @implements(activities.REPORT_RESULT)
    async def report_result(self, reported: Reported) -> bool:
        with suppress(NotFound):
            async with self._database.transaction() as conn:
                started, requester = await deliveries.lock(conn, reported.call_key)
                result = from_worker(reported.returned, started.task_queue)
                if started.resolved_at:
                    return False
                if result.is_pending:
                    await deliveries.expect(conn, started, None, self._runtime.settings)
                else:
                    await deliveries.resolve(conn, started, result.without(self._runtime.vault.secrets_of(requester)))
        return True

    @implements(activities.POLL_TASK)
    async def poll_task(self, call_key: str) -> Remainder:
        """Asks an MCP server how its task stands or, if nobody waits for it any longer, to cancel it."""
        with suppress(NotFound):
            return await self._poll(call_key)
        return Remainder(is_done=True)

    async def _poll(self, call_key: str) -> Remainder:
        async with self._database.transaction() as conn:
            started, requester = await deliveries.lock(conn, call_key)
        task = started.mcp_task
        assert task, "only a call with a task is polled"
        try:
            standing = await self._runtime.toolbox.ask_about_task(started, requester or Requester())
        except Refusal as refusal:  # Its server has been deleted, or its secrets are gone.
            standing = failure(f"The MCP server's task could not be followed: {refusal}")
        if started.resolved_at:
            return Remainder(is_done=True)
        async with self._database.transaction() as conn:
            started, _ = await deliveries.lock(conn, call_key)
            if not standing.is_pending:
                await deliveries.resolve(conn, started, standing)
                return Remainder(is_done=True)
            if standing.note and not started.resolved_at:
                with suppress(Invalid):
                    await events.add_progress(conn, started, standing.note)
        # Less often as it goes on, since each poll is an activity.
        least = min((now() - started.created_at).total_seconds() / 10, _LONGEST_POLL_SECONDS)
        return Remainder(pause_seconds=max((standing.mcp_task or task).poll_seconds, least))

"""One execution of an agent's workflow: what wakes it, how it waits for slow work, and when it ends."""

import asyncio
from typing import Any

from temporalio import workflow

from perdure.workflows.activity_calls import HISTORY_CEILING, start_slow
from perdure.workflows.signal_buffer import Signals

with workflow.unsafe.imports_passed_through():
    from perdure.domain.runs.activities import A, Activity, R
    from perdure.domain.runs.protocol import ConversationRef, WorkflowSettings


class Execution:
    """Wakes are counted, so that one is lost to no waiter: each compares the counts with what it last saw."""

    def __init__(self, ref: ConversationRef) -> None:
        self.signals = Signals(ref)
        self.wakes = 0
        self.wakes_for_input = 0
        self.pace: WorkflowSettings
        self.held_calls: list[asyncio.Task[Any]] = []  # Continuing as new would lose their results.
        self._ref = ref

    @property
    def alerts(self) -> int:
        """The wakes that may concern the run at work, as a cancel or a steer does."""
        return self.wakes - self.wakes_for_input

    async def run_activity(self, signature: Activity[A, R], argument: A) -> R:
        """Waits for slow work of our own, which stops by itself if its run is cancelled."""
        activity = start_slow(signature, argument, self.pace.heartbeat_seconds)
        while not activity.done():
            await self.until_done_or_woken(activity)
        return await activity

    async def until_done_or_woken(self, activity: workflow.ActivityHandle[Any]) -> None:
        wakes = self.wakes
        await workflow.wait_condition(lambda: activity.done() or self.wakes > wakes)
        if not activity.done() and workflow.info().get_current_history_length() > HISTORY_CEILING:
            await self._continue_as_new()

    async def continue_as_new_if_long(self) -> None:
        info = workflow.info()
        if info.get_current_history_length() > HISTORY_CEILING:
            await self._continue_as_new()
        if info.is_continue_as_new_suggested() or info.get_current_history_length() > self.pace.history_events:
            await self.continue_as_new_if_free()

    async def continue_as_new_if_free(self) -> None:
        if not self.held_calls:
            await self._continue_as_new()

    async def _continue_as_new(self) -> None:
        # Nothing is carried over: the next execution starts with a claim, which finds the run where it stood.
        await self.signals.all_stored()
        workflow.continue_as_new(self._ref)

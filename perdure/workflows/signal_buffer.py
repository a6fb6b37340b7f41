"""Signals from other services, on their way into Postgres.

Continue-as-new waits until all are stored. Carrying them over would put up to 256 KB each into one 2 MB payload.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate

from temporalio import workflow
from temporalio.common import RawValue

from perdure.workflows.activity_calls import locally
from perdure.workflows.trace_headers import senders_traceparent

with workflow.unsafe.imports_passed_through():
    from perdure.domain.runs import activities
    from perdure.domain.runs.protocol import ConversationRef, SignalBatch
    from perdure.domain.runs.signals import Signal
    from perdure.domain.tools.tools import CROSSING_BYTES

BATCH = 25


class Signals:
    """Holds signals in order until an activity has stored them."""

    def __init__(self, ref: ConversationRef) -> None:
        self._ref = ref
        self._unstored: list[Signal] = []
        self._received = 0

    def receive(self, name: str, arguments: Sequence[RawValue]) -> None:
        self._received += 1
        signal_id = f"{workflow.info().run_id}-{self._received}"
        signal = Signal.received(signal_id, name, [argument.payload.data for argument in arguments])
        self._unstored.append(signal.but(traceparent=senders_traceparent.get()))

    async def keep_storing(self, after_each_batch: Callable[[], None]) -> None:
        """Stores signals as they come. It runs beside the step loop, so that a slow run delays none."""
        while True:
            await workflow.wait_condition(lambda: bool(self._unstored))
            sizes = accumulate(len(signal.body.encode()) for signal in self._unstored[:BATCH])
            batch = self._unstored[: sum(size <= CROSSING_BYTES for size in sizes)]
            await locally(activities.STORE_SIGNALS, SignalBatch(thread=self._ref, signals=batch))
            del self._unstored[: len(batch)]
            after_each_batch()

    async def all_stored(self) -> None:
        """Waits until every signal is stored. An execution does so before it ends, and so hands none on."""
        while self._unstored:
            await workflow.wait_condition(lambda: not self._unstored)

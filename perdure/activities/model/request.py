"""A prompt on its way to a provider: recorded first, so that it can always be shown again."""

from collections.abc import Sequence
from dataclasses import dataclass

from structlog.contextvars import bind_contextvars

from perdure import tracing
from perdure.activities.interceptor import TryAgain
from perdure.domain.base import Json
from perdure.domain.ids import derived_id, digest
from perdure.domain.models.prompts import Snapshot
from perdure.domain.runs.messages import Message
from perdure.domain.runs.steps import Recipe, Step, StepKind
from perdure.llm import conventions
from perdure.llm.draft import Draft
from perdure.llm.faults import ProviderFault
from perdure.llm.providers import Providers
from perdure.memory.context.requests import request_body
from perdure.store.db.database import Database
from perdure.store.runs import steps
from perdure.store.runs.run_lifecycle import LockedRun, lock_run

WASTED_REPLIES = 3  # How often one prompt is sent while its answers are of no use.


@dataclass(frozen=True)
class Outgoing:
    """A recorded request that is ready to be sent."""

    step: Step
    snapshot: Snapshot
    body: Json
    background: bool
    edition: int
    traced: tracing.Attributes

    async def send(self, database: Database, providers: Providers, draft: Draft) -> None:
        async def recheck() -> None:
            """It has waited for its provider, and meanwhile the run may have ended, or something been erased."""
            async with lock_run(database, self.step.run_id) as locked:
                if locked.conversation.window.edition != self.edition:
                    raise TryAgain(0.01)

        await providers.complete(
            self.step.model,
            self.snapshot.profile,
            self.body,
            draft,
            background=self.background,
            after_a_wait=recheck,
            traced=self.traced,
        )

    def adapt_to(self, fault: ProviderFault, providers: Providers) -> bool:
        """Returns whether the provider's complaint has changed the form that the next attempt will take."""
        return providers.adapt(self.step.agent_id, self.snapshot.model, self.snapshot.profile, fault)


async def record(
    locked: LockedRun,
    kind: StepKind,
    number: int,
    earlier: Sequence[Step],
    snapshot: Snapshot,
    shown: Sequence[Message],
    recipe: Recipe,
    rendered: dict[str, Message],
) -> Outgoing:
    body = request_body(kind, snapshot, shown, recipe, locked.conversation.id, rendered)
    step = Step(
        id=derived_id("step", locked.run.id, kind, number, len(earlier)),
        tenant_id=locked.run.tenant_id,
        agent_id=locked.agent.id,
        run_id=locked.run.id,
        kind=kind,
        number=number,
        model=snapshot.model.handle,
        context_window=snapshot.context_window,
        snapshot_id=snapshot.id,
        recipe=recipe,
        request_hash=digest(body),
    )
    step = await steps.begin(locked.conn, step, earlier)
    bind_contextvars(step=step.id)
    return Outgoing(
        step,
        snapshot,
        body,
        background=not locked.run.is_awaited,
        edition=locked.conversation.window.edition,
        traced=conventions.of_prompt(locked.conversation.id, shown),
    )

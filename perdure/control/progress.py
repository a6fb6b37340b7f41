"""Folds a run's stored replies into its plan, so that no claim reads them or ends the turn on them again."""

from perdure.domain.rules.rule_machine import RuleMachine
from perdure.domain.runs.calls import Reply
from perdure.domain.runs.runs import RunKind
from perdure.store.runs import deferred_calls, steps
from perdure.store.runs.run_lifecycle import LockedRun


def machine_of(locked: LockedRun) -> RuleMachine:
    """As it was before the run's first step."""
    return locked.plan.machine(locked.agent.type.heartbeats and locked.run.kind is not RunKind.SAVE)


async def fold(locked: LockedRun, *, but_last: int = 0) -> list[Reply]:
    """Returns the replies that it has left out."""
    machine = machine_of(locked).resumed(locked.plan.progress)
    replies = await steps.replies(locked.conn, locked.run_ids, first_step=machine.replies)
    folded = replies[: max(len(replies) - but_last, 0)]
    if folded:
        if not locked.plan.progress and (deferred := await deferred_calls.of_verdict(locked.conn, locked.run)):
            machine = machine.after_verdict(deferred.call)
        await locked.change_run(plan=locked.plan.but(progress=machine.after_all(folded).progress()))
    return replies[len(folded) :]

"""A turn: one request's first run, with those that went on after its pauses and for its verdicts."""

from collections.abc import Collection
from dataclasses import dataclass

from perdure.domain.runs.approvals import Approval
from perdure.domain.runs.runs import Run


@dataclass(frozen=True)
class Turn:
    """Its runs and its approvals, each oldest first."""

    runs: list[Run]
    approvals: list[Approval]

    def latest(self, run_id: str) -> Run:
        """The last of the runs that continue this one, after a pause or as a retry, or else itself."""
        asked = next(run for run in self.runs if run.id == run_id)
        later = [run for run in self.runs if asked.served_by in run.chain[:-1]]
        return later[-1] if later else asked

    def following(self, run_ids: Collection[str]) -> set[str]:
        """These runs, and all that have come of them."""
        found = set(run_ids)
        for approval in self.approvals:
            if approval.run_id in found and approval.next_run_id:
                found.add(approval.next_run_id)
        return found

    def deferred(self, run_ids: Collection[str]) -> list[Approval]:
        """The deferred approvals that these runs asked for, or any run that has come of them."""
        askers = self.following(run_ids)
        return [each for each in self.approvals if each.deferral and each.run_id in askers]

    def late_result_runs(self, run: Run, with_verdicts: bool, elsewhere: Collection[Run]) -> list[Run]:
        """The runs after this one that late results have started, in order, each followed across its pauses.

        `elsewhere` are those of results that have joined other turns.
        """
        found = [self.latest(each.id) for each in self.runs if each.options.late_result_of and not each.merged_into]
        if with_verdicts:
            found += [verdict for each in found for verdict in self.verdict_runs(each)]
        later = (each for each in (*found, *elsewhere) if not each.status.finished or each.created_at > run.created_at)
        return sorted(later, key=lambda each: each.created_at)

    def verdict_runs(self, run: Run) -> list[Run]:
        """The runs that verdicts on its deferred calls have started, in order, each followed across its pauses."""
        started = {each.next_run_id for each in self.deferred([*run.chain, run.served_by])}
        return [self.latest(each.id) for each in self.runs if each.id in started]

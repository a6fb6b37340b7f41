"""Asks whichever worker serves the task queue whether it works on the asker's database."""

from temporalio import workflow

from perdure.workflows.activity_calls import locally

with workflow.unsafe.imports_passed_through():
    from perdure.domain.runs import activities
    from perdure.domain.runs.protocol import SAME_DATABASE_WORKFLOW


@workflow.defn(name=SAME_DATABASE_WORKFLOW)
class SameDatabaseWorkflow:
    """The asker has just stored a receipt, which no copy of its database has."""

    @workflow.run
    async def run(self, receipt_id: str) -> bool:
        return await locally(activities.HAS_RECEIPT, receipt_id)

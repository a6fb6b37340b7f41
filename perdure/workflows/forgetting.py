"""The workflow that carries out one long erasure, purge or delete."""

from temporalio import workflow

from perdure.workflows.activity_calls import start_slow

with workflow.unsafe.imports_passed_through():
    from perdure.domain.runs import activities
    from perdure.domain.runs.protocol import FORGET_WORKFLOW, Forgetting


@workflow.defn(name=FORGET_WORKFLOW)
class ForgetWorkflow:
    """Each activity finds in Postgres what is left, so this holds nothing but the id."""

    @workflow.run
    async def run(self, forgetting: Forgetting) -> None:
        while not workflow.info().is_continue_as_new_suggested():
            remainder = await start_slow(activities.FORGET_SOME, forgetting.item_id, forgetting.heartbeat_seconds)
            if remainder.is_done:
                return
            if remainder.pause_seconds:
                await workflow.sleep(remainder.pause_seconds)
        workflow.continue_as_new(forgetting)

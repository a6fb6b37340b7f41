from temporalio import workflow

from perdure.workflows.activity_calls import start_slow

with workflow.unsafe.imports_passed_through():
    from perdure.domain.protocol import INGESTION_WORKFLOW, Activity, Upload


@workflow.defn(name=INGESTION_WORKFLOW)
class IngestionWorkflow:
    @workflow.run
    async def run(self, upload: Upload) -> None:
        for stage in (Activity.READ_FILE, Activity.EMBED_FILE):
            await start_slow(stage, upload.file_id, bool, upload.heartbeat_seconds)

"""The workflow that ingests one uploaded file."""

from temporalio import workflow

from perdure.workflows.activity_calls import start_slow

with workflow.unsafe.imports_passed_through():
    from perdure.domain.runs import activities
    from perdure.domain.runs.protocol import INGESTION_WORKFLOW, Upload


@workflow.defn(name=INGESTION_WORKFLOW)
class IngestionWorkflow:
    """Reads a file, and then embeds it."""

    @workflow.run
    async def run(self, upload: Upload) -> None:
        for stage in (activities.READ_FILE, activities.EMBED_FILE):
            await start_slow(stage, upload.file_id, upload.heartbeat_seconds)

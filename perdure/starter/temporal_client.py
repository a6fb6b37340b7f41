"""How the server starts and wakes its workflows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import (
    DeleteWorkflowExecutionRequest,
    DescribeNamespaceRequest,
    DescribeTaskQueueRequest,
    DescribeTaskQueueResponse,
    SignalWorkflowExecutionRequest,
)
from temporalio.client import Client, WorkflowExecutionStatus, WorkflowFailureError
from temporalio.client import WorkflowExecution as Execution
from temporalio.common import WorkflowIDConflictPolicy, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from perdure.domain.base import Json, Record
from perdure.domain.runs.protocol import (
    AGENT_WORKFLOW,
    FOLLOW_WORKFLOW,
    FORGET_WORKFLOW,
    INGESTION_WORKFLOW,
    SAME_DATABASE_WORKFLOW,
    TOOL_WORKFLOW,
    WAKE_SIGNAL,
    ConversationRef,
    Dispatch,
    Following,
    Forgetting,
    Returned,
    Upload,
    following_id,
)
from perdure.domain.runs.reports import ReplyTo
from perdure.domain.text import to_json_text

# How long a dead worker can hold a workflow task before another takes it.
WORKFLOW_TASK_TIMEOUT = timedelta(seconds=5)
LISTING_GAP_SECONDS = 0.5  # A cluster allows 10 listings a second, to all workers and people together.


@dataclass(frozen=True)
class AgentWorkflows:
    """Temporal's client, as the API and the background loops use it."""

    client: Client
    task_queue: str

    async def wake(self, ref: ConversationRef, *, only_input: bool = False) -> None:
        """Has the workflow look in Postgres, and starts it if it is not running."""
        await self.client.start_workflow(
            AGENT_WORKFLOW,
            ref,
            id=ref.workflow_id,
            task_queue=self.task_queue,
            task_timeout=WORKFLOW_TASK_TIMEOUT,
            start_signal=WAKE_SIGNAL,
            start_signal_args=[only_input],
        )

    async def ingest(self, upload: Upload) -> None:
        await self._start_once(INGESTION_WORKFLOW, upload, upload.file_id)

    async def forget(self, forgetting: Forgetting) -> None:
        await self._start_once(FORGET_WORKFLOW, forgetting, f"forget/{forgetting.item_id}")

    async def follow(self, following: Following) -> None:
        """Starts a call's own workflow, unless it has ever been started. A poll may be started again."""
        reuse = WorkflowIDReusePolicy.REJECT_DUPLICATE if following.dispatch else WorkflowIDReusePolicy.ALLOW_DUPLICATE
        with suppress(WorkflowAlreadyStartedError):
            await self.client.start_workflow(
                FOLLOW_WORKFLOW,
                following,
                id=following_id(following.agent_id, following.call_key),
                task_queue=self.task_queue,
                task_timeout=WORKFLOW_TASK_TIMEOUT,
                id_reuse_policy=reuse,
            )

    async def unfollow(self, agent_id: str, call_key: str) -> None:
        with _unless_gone():
            await self.client.get_workflow_handle(following_id(agent_id, call_key)).cancel()

    async def is_following(self, agent_id: str, call_key: str) -> bool:
        latest = await self.latest_execution(following_id(agent_id, call_key))
        return bool(latest and latest.status is WorkflowExecutionStatus.RUNNING)

    async def _start_once(self, workflow: str, argument: Record, workflow_id: str) -> None:
        """Does nothing if it is under way."""
        await self.client.start_workflow(
            workflow,
            argument,
            id=workflow_id,
            task_queue=self.task_queue,
            task_timeout=WORKFLOW_TASK_TIMEOUT,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
        )

    async def reply(self, to: ReplyTo, body: Json, request_id: str) -> None:
        """Signals another service's workflow, once.

        Temporal drops a second signal with the same request id, which its Python client has no argument for.
        """
        request = SignalWorkflowExecutionRequest(
            namespace=self.client.namespace,
            workflow_execution=WorkflowExecution(workflow_id=to.workflow_id),
            signal_name=to.signal,
            input=await self.client.data_converter.encode_wrapper([body]),
            identity=self.client.identity,
            request_id=request_id,
        )
        await self.client.workflow_service.signal_workflow_execution(request, retry=True)

    async def call_worker_tool(self, dispatch: Dispatch, timeout: timedelta | None = None) -> Returned:  # noqa: ASYNC109
        """If the same call is under way, it waits for that."""
        returned: Returned = await self.client.execute_workflow(
            TOOL_WORKFLOW,
            dispatch,
            id=f"{dispatch.input.agent_id}/{dispatch.input.idempotency_key}",
            task_queue=self.task_queue,
            result_type=Returned,
            execution_timeout=timeout,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
        )
        return returned

    async def ping(self) -> None:
        await self.client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=self.client.namespace))

    async def workers(self) -> int:
        """How many have polled in the last few minutes."""
        return len((await self._describe_queue()).pollers)

    async def workers_lack(self, receipt_id: str) -> bool:
        """Whether a worker answers that its database has no such receipt."""
        with suppress(WorkflowFailureError):  # Those that polled lately have stopped.
            return not await self.client.execute_workflow(
                SAME_DATABASE_WORKFLOW,
                receipt_id,
                id=receipt_id,
                task_queue=self.task_queue,
                execution_timeout=WORKFLOW_TASK_TIMEOUT,
            )
        return False

    async def backlog(self) -> int:
        """About how many workflows wait for a worker."""
        return (await self._describe_queue()).stats.approximate_backlog_count

    async def _describe_queue(self) -> DescribeTaskQueueResponse:
        request = DescribeTaskQueueRequest(
            namespace=self.client.namespace,
            task_queue=TaskQueue(name=self.task_queue),
            task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
            report_stats=True,
        )
        return await self.client.workflow_service.describe_task_queue(request)

    async def missing(self, refs: Sequence[ConversationRef]) -> list[ConversationRef]:
        """Those with no running workflow."""
        ids = ", ".join(to_json_text(ref.workflow_id) for ref in refs)
        found = self.client.list_workflows(f"ExecutionStatus = 'Running' AND WorkflowId IN ({ids})")
        running = {execution.id async for execution in found}
        return [ref for ref in refs if ref.workflow_id not in running]

    async def executions_of(self, agent_ids: Sequence[str], limit: int) -> list[Execution]:
        """Some of the executions, open or closed, of these agents and their conversations and direct tool calls."""
        found: list[Execution] = []
        for batch in (agent_ids[at : at + 20] for at in range(0, len(agent_ids), 20)):
            query = " OR ".join(f"WorkflowId STARTS_WITH {to_json_text(each)}" for each in batch)
            found += [execution async for execution in self.client.list_workflows(query, limit=limit)]
        return found

    async def latest_execution(self, workflow_id: str) -> Execution | None:
        with _unless_gone():
            return await self.client.get_workflow_handle(workflow_id).describe()
        return None

    async def delete(self, execution: Execution) -> None:
        """Has Temporal end an execution and delete its history, which it does a little later."""
        named = WorkflowExecution(workflow_id=execution.id, run_id=execution.run_id)
        request = DeleteWorkflowExecutionRequest(namespace=self.client.namespace, workflow_execution=named)
        with _unless_gone():
            await self.client.workflow_service.delete_workflow_execution(request, retry=True)


@contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if error.status is not RPCStatusCode.NOT_FOUND:
            raise

"""Wires stores and providers into activities, and runs the Temporal worker."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta

from temporalio.worker import FixedSizeSlotSupplier, UnsandboxedWorkflowRunner, Worker, WorkerTuner

from perdure.activities.checks.checker import Checker
from perdure.activities.claims import ClaimActivities
from perdure.activities.compaction import CompactionActivities
from perdure.activities.drain import drain
from perdure.activities.following import FollowingActivities
from perdure.activities.forgetting import ForgettingActivities
from perdure.activities.ingestion import Ingestion
from perdure.activities.interceptor import ActivityInterceptor
from perdure.activities.model.call import ModelActivities
from perdure.activities.nexus import NexusService
from perdure.activities.runs import RunActivities
from perdure.activities.scripts import ScriptActivities
from perdure.activities.signals import SignalActivities
from perdure.activities.slots import ActivitySlots
from perdure.activities.tools import ToolActivities
from perdure.activities.watch import RunWatch
from perdure.background.outbox_sender import OutboxSender
from perdure.background.retention import Retention
from perdure.background.sweeps import Sweeps
from perdure.runtime import Runtime
from perdure.tools.python.call import CallApi
from perdure.tools.scripts import Interpreter
from perdure.workflows.agent import AgentWorkflow
from perdure.workflows.following import FollowWorkflow
from perdure.workflows.forgetting import ForgetWorkflow
from perdure.workflows.ingestion import IngestionWorkflow
from perdure.workflows.nexus_ask import NexusAskWorkflow
from perdure.workflows.same_database import SameDatabaseWorkflow
from perdure.workflows.trace_headers import TraceHeaders
from perdure.workflows.worker_tools import ToolWorkflow

WORKFLOWS = [
    AgentWorkflow,
    ToolWorkflow,
    FollowWorkflow,
    IngestionWorkflow,
    ForgetWorkflow,
    NexusAskWorkflow,
    SameDatabaseWorkflow,
]
# How long a dead worker's workflows wait before any other worker may take them.
STICKY_TIMEOUT = timedelta(seconds=2)
# With more at once, a burst makes each outlast its timeout, and then none ever finishes. The rest wait in Temporal.
WORKFLOW_TASKS = 16
LOCAL_ACTIVITIES = 100
NEXUS_TASKS = 16


@asynccontextmanager
async def running_worker(runtime: Runtime, call_api: CallApi, hurry: asyncio.Event) -> AsyncIterator[None]:
    settings, database = runtime.settings, runtime.database
    inbox, tools = RunActivities(database, settings), ToolActivities(runtime, call_api)
    watch, checker = RunWatch(database, runtime.events), Checker(runtime, call_api)
    model = ModelActivities(runtime, checker)
    claims = ClaimActivities(runtime, model, checker, watch)
    ingestion, supervision = Ingestion(database, runtime.indexer), ActivityInterceptor(watch, inbox.fail)
    nexus, signals = NexusService(runtime), SignalActivities(runtime)
    following, interpreter = FollowingActivities(runtime), Interpreter(settings)
    worker = Worker(
        runtime.workflows.client,
        task_queue=settings.task_queue,
        workflows=WORKFLOWS,
        # The sandbox would import our modules afresh for each workflow and each replay. The tests replay in it.
        workflow_runner=UnsandboxedWorkflowRunner(),
        activities=[
            claims.claim,
            claims.claim_and_step,
            claims.released_claim,
            inbox.is_live,
            inbox.reset,
            inbox.finish,
            model.call_model,
            CompactionActivities(runtime).compact,
            tools.settle_call,
            tools.fence_call,
            tools.run_tool,
            tools.ask_agents,
            tools.set_aside,
            tools.collect_call,
            ScriptActivities(database, interpreter, checker, settings).run_script,
            following.report_result,
            following.poll_task,
            signals.store_signals,
            signals.has_receipt,
            ingestion.read_file,
            ingestion.embed_file,
            ForgettingActivities(database, runtime.workflows, settings).forget_some,
            nexus.take_ask,
            nexus.cancel_ask,
            nexus.find_agent,
        ],
        nexus_service_handlers=[nexus] if settings.nexus_endpoints else [],
        interceptors=[supervision, TraceHeaders()],
        tuner=WorkerTuner.create_composite(
            workflow_supplier=FixedSizeSlotSupplier(WORKFLOW_TASKS),
            activity_supplier=ActivitySlots(settings.concurrent_activities),
            local_activity_supplier=FixedSizeSlotSupplier(LOCAL_ACTIVITIES),
            nexus_supplier=FixedSizeSlotSupplier(NEXUS_TASKS),
        ),
        max_cached_workflows=settings.cached_workflows,
        sticky_queue_schedule_to_start_timeout=STICKY_TIMEOUT,
        max_heartbeat_throttle_interval=timedelta(seconds=settings.heartbeat_seconds * 0.3),
        graceful_shutdown_timeout=timedelta(days=1),  # `drain` decides what is cut, and when.
    )
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(interpreter)
        await stack.enter_async_context(worker)
        stack.push_async_callback(drain, worker, supervision, settings.drain_seconds, hurry)
        loops = Sweeps(runtime).loops() | Retention(runtime).loops() | OutboxSender(runtime).loops()
        await stack.enter_async_context(runtime.watchdog.running(loops))
        yield

"""Refuses a start whose settings do not belong with its database."""

from temporalio.client import WorkflowExecutionStatus
from temporalio.service import RPCError

from perdure.domain.errors import SetupError
from perdure.domain.ids import new_id
from perdure.logs import log
from perdure.starter.temporal_client import AgentWorkflows
from perdure.store.agents import agents, secrets
from perdure.store.agents.secrets import Vault
from perdure.store.db.database import Database
from perdure.store.runs import signal_receipts

_AGENTS_SAMPLED = 5
_IF_A_COPY = "If this database is a copy, give it a Temporal namespace of its own."


async def check_secret_key(database: Database, vault: Vault) -> None:
    async with database.connection() as conn:
        sealed = await secrets.sample(conn)
    if sealed and not any(map(vault.can_open, sealed)):
        raise SetupError(
            "The stored secrets were sealed with another key. Set PERDURE_SECRET_KEY to that one, add it to "
            "PERDURE_OLD_SECRET_KEYS, or bring back the data folder's secret.key. "
            "If it is lost for good, run `perdure keys abandon-secret-key`."
        )
    if not all(map(vault.can_open, sealed)):
        log.warning("some stored secrets were sealed with a key that is not in PERDURE_OLD_SECRET_KEYS")


async def check_task_queue(database: Database, workflows: AgentWorkflows) -> None:
    try:
        await _check_agents_are_on_it(database, workflows)
        await _check_workers_are_ours(database, workflows)
    except RPCError as error:
        raise SetupError(f"Temporal did not answer as it should: {error}") from None


async def _check_agents_are_on_it(database: Database, workflows: AgentWorkflows) -> None:
    """A workflow stays on the queue that it began on, and its id is the same in every copy of the database."""
    async with database.connection() as conn:
        agent_ids = await agents.ids_after(conn, "", _AGENTS_SAMPLED)
    for agent_id in agent_ids:
        found = await workflows.latest_execution(agent_id)
        if found and found.status is WorkflowExecutionStatus.RUNNING and found.task_queue != workflows.task_queue:
            raise SetupError(
                f"PERDURE_TASK_QUEUE is {workflows.task_queue}, but this database's agents run on the task queue "
                f"{found.task_queue}. {_IF_A_COPY} Otherwise set it back, or move them as docs/operations.md says."
            )


async def _check_workers_are_ours(database: Database, workflows: AgentWorkflows) -> None:
    if not await workflows.workers():
        return
    async with database.connection() as conn:
        await signal_receipts.take(conn, receipt_id := new_id("check"))
    if await workflows.workers_lack(receipt_id):
        raise SetupError(
            f"The task queue {workflows.task_queue} is served by a Perdure with another database. {_IF_A_COPY} "
            "Otherwise set another PERDURE_TASK_QUEUE, or stop that one's workers first."
        )

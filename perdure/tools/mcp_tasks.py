"""MCP's extension for tasks, which its Python SDK leaves to us. Importing this loads that SDK, which is slow."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from mcp import Client
from mcp.client.extension import ClaimContext, ClientExtension, ResultClaim
from mcp_types import CallToolResult, Request, RequestParams, Result


class Task(Result):
    """How a task stands."""

    task_id: str
    status: Literal["working", "input_required", "completed", "failed", "cancelled"]
    status_message: str | None = None
    poll_interval_ms: float | None = None
    result: CallToolResult | None = None
    error: dict[str, Any] | None = None

    @property
    def poll_seconds(self) -> float:
        return min(max((self.poll_interval_ms or 1000) / 1000, 0.1), 3600)


class _Created(Task):
    result_type: Literal["task"]


class TaskCreated(Exception):
    """The server has answered a call with a task."""

    def __init__(self, task: Task) -> None:
        self.task = task


class Tasks(ClientExtension):
    """Tells servers that they may answer with a task. Postgres waits for it, and not the call."""

    identifier = "io.modelcontextprotocol/tasks"

    def claims(self) -> Sequence[ResultClaim[Any]]:
        return [ResultClaim(result_type="task", model=_Created, resolve=_hand_over)]


async def _hand_over(task: _Created, _: ClaimContext) -> CallToolResult:
    raise TaskCreated(task)


class _Named(RequestParams):
    task_id: str


class _AboutTask(Request[_Named, str]):
    name_param: ClassVar[str | None] = "taskId"


async def get(client: Client, task_id: str) -> Task:
    return await client.session.send_request(_AboutTask(method="tasks/get", params=_Named(task_id=task_id)), Task)


async def cancel(client: Client, task_id: str) -> Result:
    return await client.session.send_request(_AboutTask(method="tasks/cancel", params=_Named(task_id=task_id)), Result)

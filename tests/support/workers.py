"""A user's own Temporal worker, in the test's process."""

import asyncio
from contextlib import contextmanager
from uuid import uuid4

from anyio.from_thread import start_blocking_portal
from temporalio.client import Client
from temporalio.worker import Worker

from perdure.starter import WorkerTools


class UserService:
    """Its workflows run in Temporal's sandbox, with the default converter, as a user's do."""

    def __init__(self, portal, client, queue):
        self._portal, self._client, self._queue = portal, client, queue

    def start(self, workflow, *arguments):
        options = {"args": arguments, "id": str(uuid4()), "task_queue": self._queue}
        return self._portal.call(lambda: self._client.start_workflow(workflow.run, **options))

    def result(self, handle):
        return self._portal.call(lambda: asyncio.wait_for(handle.result(), 90))

    def cancel(self, handle):
        self._portal.call(handle.cancel)

    def run(self, workflow, *arguments):
        return self.result(self.start(workflow, *arguments))


@contextmanager
def user_service(server, *, tools=(), workflows=(), workflow_tools=(), namespace="default", task_queue=None):
    async def worker():
        client = await Client.connect(server.temporal_address, namespace=namespace)
        await served.register(server.url)
        return Worker(
            client,
            task_queue=served.task_queue,
            activities=served.activities,
            workflows=[*workflows, *served.workflows],
        )

    served = WorkerTools(task_queue or str(uuid4()), tools, workflows=workflow_tools)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(running := portal.call(worker)):
        yield UserService(portal, running.client, served.task_queue)

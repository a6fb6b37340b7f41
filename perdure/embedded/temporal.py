"""Runs Temporal's development server in the data folder."""

import asyncio
import subprocess
from datetime import timedelta

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from perdure.embedded.service import HOST, Service, free_port

# By default tasks are polled 20 times a second and spread over four partitions, which only adds latency on one machine.
_TUNING = {
    "history.transferProcessorMaxPollRPS": "1000",
    "matching.numTaskqueueReadPartitions": "1",
    "matching.numTaskqueueWritePartitions": "1",
    "system.enableActivityEagerExecution": "true",
}


class Temporal(Service):
    """Our own Temporal."""

    name = "temporal"
    namespace = "default"

    @property
    def marker(self) -> str:
        return f"--db-filename={self.folder / 'temporal.db'}"

    @property
    def address(self) -> str:
        return f"{HOST}:{self.port}"

    @property
    def ui_url(self) -> str | None:
        port = self._remembered_port(".ui-port")
        return f"http://{HOST}:{port}" if port else None

    def _new_ui_port(self) -> int:
        port = free_port(self._remembered_port(".ui-port"))
        self.folder.with_suffix(".ui-port").write_text(str(port))
        return port

    def launch(self) -> subprocess.Popen[bytes]:
        self.folder.mkdir(exist_ok=True)
        return self.spawn(
            *(self.programs / "temporal", "server", "start-dev", self.marker),
            f"--ui-port={self._new_ui_port()}",
            *(f"--ip={HOST}", f"--port={self.port}", f"--namespace={self.namespace}"),
            *("--sqlite-pragma=journal_mode=WAL", "--disable-config-file", "--disable-config-env"),
            *(f"--dynamic-config-value={name}={value}" for name, value in _TUNING.items()),
            env={"TEMPORAL_VERSION_CHECK_DISABLED": "1", "HOME": str(self.folder)},
            cwd=self.folder,
        )

    def is_ready(self) -> bool:
        return asyncio.run(self._answers())

    async def _answers(self) -> bool:
        try:
            service = (await Client.connect(self.address)).workflow_service
            await service.describe_namespace(
                DescribeNamespaceRequest(namespace=self.namespace), timeout=timedelta(seconds=2)
            )
        except RuntimeError:
            return False
        except RPCError as error:  # Another process's server may run with other namespaces, and will never have ours.
            return error.status == RPCStatusCode.NOT_FOUND and self._process is None
        return True

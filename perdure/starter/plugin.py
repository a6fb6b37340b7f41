"""Adds agents' tools to a Temporal worker that you already have."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from importlib.util import find_spec
from typing import Any

import httpx2
from temporalio.plugin import SimplePlugin
from temporalio.worker import Worker, WorkerConfig

from perdure.domain.backoff import backoff
from perdure.starter.tools import WorkerTools
from perdure.starter.types import PerdureError

_log = logging.getLogger("perdure")


class PerdurePlugin(SimplePlugin):
    """Give it to one worker, in `plugins`. The tools are served on its task queue, and registered when it starts.

    `url` and `api_key` default to PERDURE_URL and PERDURE_API_KEY. With `tracing`, if OpenTelemetry is installed and
    the worker has no tracing of Temporal's yet, it gets that. The spans go to your own tracer provider.
    """

    def __init__(
        self,
        tools: Iterable[Callable[..., Any]] = (),
        *,
        workflows: Iterable[type] = (),
        url: str | None = None,
        api_key: str | None = None,
        tracing: bool = True,
    ) -> None:
        super().__init__("perdure.PerdurePlugin")
        self._tools = WorkerTools("", tools, workflows=workflows)
        self._server = url, api_key
        self._tracing = tracing

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        task_queue = config.get("task_queue", "")
        if self._tools.task_queue not in ("", task_queue):
            raise ValueError(
                f"This PerdurePlugin serves {self._tools.task_queue}. Give it to one worker, not to a client."
            )
        self._tools.task_queue = task_queue
        config["activities"] = [*config.get("activities", ()), *self._tools.activities]
        config["workflows"] = [*dict.fromkeys([*config.get("workflows", ()), *self._tools.workflows])]
        if self._tracing and find_spec("opentelemetry") and not _is_traced(config):
            from temporalio.contrib.opentelemetry import TracingInterceptor

            config["interceptors"] = [*config.get("interceptors", ()), TracingInterceptor()]
        return config

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        """A tool that is refused stops the start. An outage of Perdure does not, since the worker has other work."""
        trying = None if await self._register() else asyncio.create_task(self._keep_trying())
        try:
            await next(worker)
        finally:
            if trying:
                trying.cancel()

    async def _register(self) -> bool:
        try:
            await self._tools.register(*self._server)
        except httpx2.HTTPError as error:
            _log.warning("The tools are not registered yet, since Perdure cannot be reached: %r", error)
            return False
        except RuntimeError as error:
            if isinstance(refusal := error.__context__, PerdureError) and (refusal.status or 0) >= 500:
                _log.warning("The tools are not registered yet. %s", error)
                return False
            raise
        return True

    async def _keep_trying(self) -> None:
        attempts = 1
        try:
            while True:
                await asyncio.sleep(backoff(attempts, first=0.5, longest=30))
                if await self._register():
                    return
                attempts += 1
        except RuntimeError:
            _log.exception("The tools are not registered.")


def _is_traced(config: WorkerConfig) -> bool:
    of_client = config["client"].config(active_config=True).get("interceptors", ())
    interceptors = [*of_client, *config.get("interceptors", ())]
    return any("opentelemetry" in kind.__module__ for each in interceptors for kind in type(each).__mro__)

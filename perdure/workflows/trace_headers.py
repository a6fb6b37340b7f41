"""Carries a trace in from signals and out to users' workers, in the header that Temporal's SDKs use for it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from temporalio import worker, workflow
from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadConverter

with workflow.unsafe.imports_passed_through():
    from perdure.domain.runs.protocol import ToolInput

_HEADER = "_tracer-data"
_LONGEST_TRACEPARENT = 200

# Of the signal that is being handled.
senders_traceparent: ContextVar[str | None] = ContextVar("senders_traceparent", default=None)


class TraceHeaders(worker.Interceptor):
    """It records no span, and adds no command to a history."""

    def workflow_interceptor_class(self, _: worker.WorkflowInterceptorClassInput) -> type["_Inbound"]:
        return _Inbound


class _Inbound(worker.WorkflowInboundInterceptor):
    def init(self, outbound: worker.WorkflowOutboundInterceptor) -> None:
        super().init(_Outbound(outbound))

    async def handle_signal(self, input: worker.HandleSignalInput) -> None:
        senders_traceparent.set(_read(input.headers))
        await super().handle_signal(input)


class _Outbound(worker.WorkflowOutboundInterceptor):
    def start_activity(self, input: worker.StartActivityInput) -> workflow.ActivityHandle[Any]:
        if input.args and isinstance(call := input.args[0], ToolInput):
            input.headers = _added(input.headers, call.traceparent)
        return super().start_activity(input)

    async def start_child_workflow(
        self, input: worker.StartChildWorkflowInput
    ) -> workflow.ChildWorkflowHandle[Any, Any]:
        if call := (input.memo or {}).get("perdure"):
            input.headers = _added(input.headers, call["traceparent"])
        return await super().start_child_workflow(input)


def _read(headers: Mapping[str, Payload]) -> str | None:
    """Anyone may have written it, and an error here would stop the agent."""
    if _HEADER in headers:
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            traceparent = json.loads(headers[_HEADER].data)["traceparent"]
            if isinstance(traceparent, str) and traceparent.isascii():
                return traceparent[:_LONGEST_TRACEPARENT]
    return None


def _added(headers: Mapping[str, Payload], traceparent: str | None) -> Mapping[str, Payload]:
    if not traceparent:
        return headers
    return {**headers, _HEADER: PayloadConverter.default.to_payload({"traceparent": traceparent})}

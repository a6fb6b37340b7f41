"""OpenTelemetry spans. A turn is one trace, on whichever workers it runs and however long it waits.

No process holds a run's span open, or that of a call which runs elsewhere. Their ids derive from the run's and the
call's, so any process can name them as a parent, and each is recorded when it has ended.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import TYPE_CHECKING

from opentelemetry import context, trace
from opentelemetry.trace import Link, NonRecordingSpan, Span, SpanContext, SpanKind, StatusCode, TraceFlags
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import AttributeValue
from structlog.contextvars import get_contextvars

from perdure.domain.base import Json
from perdure.domain.ids import digest
from perdure.domain.runs.runs import Run
from perdure.domain.text import to_json_text

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.sampling import Sampler

Attributes = Mapping[str, AttributeValue]

_tracer = trace.get_tracer("perdure")
_sampler: "Sampler | None" = None
_propagator = TraceContextTextMapPropagator()
_chosen_ids: ContextVar[SpanContext | None] = ContextVar("chosen_ids", default=None)


def configure_tracing() -> None:
    """Sets up OpenTelemetry. Nothing is recorded unless the operator names a collector."""
    if not (os.getenv("OTEL_EXPORTER_OTLP_ENDPOINT") or os.getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")):
        return
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

    class Ids(RandomIdGenerator):
        def generate_trace_id(self) -> int:
            return chosen.trace_id if (chosen := _chosen_ids.get()) else super().generate_trace_id()

        def generate_span_id(self) -> int:
            return chosen.span_id if (chosen := _chosen_ids.get()) else super().generate_span_id()

    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "perdure"}))
    provider = TracerProvider(resource=resource, id_generator=Ids())
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    global _tracer, _sampler  # Not the global provider, with which libraries would record URLs and errors' messages.
    _tracer, _sampler = provider.get_tracer("perdure"), provider.sampler


def is_on() -> bool:
    return _sampler is not None


def captures_content() -> bool:
    asked = os.getenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "").lower()
    return is_on() and asked in ("true", "span_only", "span_and_event")


@contextmanager
def span(name: str, attributes: Attributes, kind: SpanKind = SpanKind.INTERNAL) -> Iterator[Span]:
    """Records a span. Of an error it records only the type, since a message may quote a conversation."""
    ids = {f"perdure.{kind}_id": value for kind, value in get_contextvars().items()}
    with _tracer.start_as_current_span(
        name, kind=kind, attributes={**ids, **attributes}, record_exception=False, set_status_on_exception=False
    ) as current:
        try:
            yield current
        except Exception as error:
            mark_failed(current, type(error).__name__)
            raise


def mark_failed(failed: Span, kind: str) -> None:
    failed.set_status(StatusCode.ERROR, kind)
    failed.set_attribute("error.type", kind)


def tool_span(tool: str, call_key: str, arguments: Json) -> AbstractContextManager[Span]:
    content = {"gen_ai.tool.call.arguments": to_json_text(arguments)} if captures_content() else {}
    return span(f"execute_tool {tool}", {**_of_tool(tool, call_key), **content})


def _of_tool(tool: str, call_key: str) -> Attributes:
    return {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool, "gen_ai.tool.call.id": call_key}


def current_traceparent() -> str | None:
    return _as_traceparent(None)


def follow(traceparent: str | None) -> None:
    """Makes the rest of this task's spans belong to that trace, or to none."""
    context.attach(_from_traceparent(traceparent))


@contextmanager
def apart() -> Iterator[None]:
    """Runs that are stored within this begin traces of their own."""
    token = context.attach(context.Context())
    try:
        yield
    finally:
        context.detach(token)


def follow_run(run: Run) -> None:
    """Without a collector, the caller's trace is still handed on to tools."""
    context.attach(_within(_ids_of(run, run.id)) if is_on() else _from_traceparent(run.traceparent))


def traceparent_of_call(run: Run, call_key: str) -> str | None:
    return _as_traceparent(_within(_ids_of(run, call_key))) if is_on() else run.traceparent


def record_run(run: Run, served_by: Run | None = None) -> None:
    """The span of a run that has just ended. A later run of the same turn is a child of the first."""
    if not is_on():
        return
    attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.id": run.agent_id,
        "gen_ai.conversation.id": run.conversation_id,
        "perdure.run_id": run.id,
        "perdure.turn_id": run.turn_id,
        "perdure.stop_reason": str(run.stop_reason),
    }
    is_first = run.id == run.turn_id or served_by
    parent = _from_traceparent(run.traceparent) if is_first else _within(_ids_of(run, run.turn_id))
    links = [Link(_ids_of(served_by, served_by.id))] if served_by else []
    failure = run.failure.type if run.failure else None
    _record("invoke_agent", _ids_of(run, run.id), parent, attributes, run.created_at, failure, links)


def record_call(run: Run, tool: str, call_key: str, started_at: datetime, *, ok: bool) -> None:
    """The span of a call that ran elsewhere, and has just had its result."""
    attributes, parent = {**_of_tool(tool, call_key), "perdure.run_id": run.id}, _within(_ids_of(run, run.id))
    _record(
        f"execute_tool {tool}", _ids_of(run, call_key), parent, attributes, started_at, None if ok else "tool_error", []
    )


def _record(
    name: str,
    ids: SpanContext,
    parent: context.Context,
    attributes: Attributes,
    started_at: datetime,
    failure: str | None,
    links: list[Link],
) -> None:
    token = _chosen_ids.set(ids)
    try:
        start_time = int(started_at.timestamp() * 1e9)
        ended = _tracer.start_span(name, parent, attributes=attributes, links=links, start_time=start_time)
    finally:
        _chosen_ids.reset(token)
    if failure:
        mark_failed(ended, failure)
    ended.end()


def _ids_of(run: Run, named: str) -> SpanContext:
    """Those of the span of a run or a call, in a run's trace."""
    assert _sampler
    caller = _from_traceparent(run.traceparent)
    trace_id = trace.get_current_span(caller).get_span_context().trace_id or int(digest(run.turn_id)[:32], 16)
    is_sampled = _sampler.should_sample(caller, trace_id, "invoke_agent").decision.name == "RECORD_AND_SAMPLE"
    flags = TraceFlags(TraceFlags.SAMPLED if is_sampled else TraceFlags.DEFAULT)
    return SpanContext(trace_id, int(digest("span", named)[:16], 16), is_remote=False, trace_flags=flags)


def _within(ids: SpanContext) -> context.Context:
    return trace.set_span_in_context(NonRecordingSpan(ids), context.Context())


def _from_traceparent(traceparent: str | None) -> context.Context:
    return _propagator.extract({"traceparent": traceparent or ""}, context.Context())


def _as_traceparent(of: context.Context | None) -> str | None:
    carrier: dict[str, str] = {}
    _propagator.inject(carrier, of)
    return carrier.get("traceparent")

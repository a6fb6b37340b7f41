"""OpenTelemetry spans, from a request to its model calls. The link is a column of the run, so it survives a crash."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from opentelemetry import context, trace
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from structlog.contextvars import get_contextvars

_tracer = trace.get_tracer("perdure")
_propagator = TraceContextTextMapPropagator()


def configure_tracing() -> None:
    """Sets up OpenTelemetry. Nothing is recorded unless the operator names a collector."""
    if not (os.getenv("OTEL_EXPORTER_OTLP_ENDPOINT") or os.getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")):
        return
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider(resource=Resource.create({"service.name": os.getenv("OTEL_SERVICE_NAME", "perdure")}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    global _tracer  # Not the global provider, with which libraries would record URLs and errors' messages.
    _tracer = provider.get_tracer("perdure")


@contextmanager
def span(name: str, attributes: Mapping[str, str], kind: SpanKind = SpanKind.INTERNAL) -> Iterator[Span]:
    """Records a span. Of an error it records only the type, since a message may quote a conversation."""
    ids = {f"perdure.{kind}_id": value for kind, value in get_contextvars().items()}
    with _tracer.start_as_current_span(
        name, kind=kind, attributes={**ids, **attributes}, record_exception=False, set_status_on_exception=False
    ) as current:
        try:
            yield current
        except Exception as error:
            current.set_status(StatusCode.ERROR, type(error).__name__)
            raise


def current_traceparent() -> str | None:
    carrier: dict[str, str] = {}
    _propagator.inject(carrier)
    return carrier.get("traceparent")


def follow(traceparent: str | None) -> None:
    """Makes the rest of this task's spans belong to that trace, or to none."""
    context.attach(_propagator.extract({"traceparent": traceparent or ""}, context.Context()))

"""What Prometheus can scrape. No label names a tenant, an agent or a model, so the number of series is bounded."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import Counter, Gauge, Histogram

_SECONDS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600)


def _histogram(name: str, meaning: str, *labels: str) -> Histogram:
    return Histogram(f"perdure_{name}_seconds", meaning, labels, buckets=_SECONDS)


REQUESTS = _histogram("request", "Until a response begins.", "route", "status")
QUEUED = _histogram("run_queued", "From a run's acceptance until its start.")
RUNS = _histogram("run", "From a run's acceptance until its end.", "stop_reason")
ACTIVITIES = _histogram("activity", "One attempt at an activity.", "activity", "outcome")
MODEL_CALLS = _histogram("model_call", "One request to a provider.", "provider", "outcome")
THROTTLED = _histogram("throttled", "Waiting under a provider's limits.", "provider")
LOOP_LAG = _histogram("event_loop_lag", "How late the event loop ran a timer.")
LOOP_HEALTHY = Gauge("perdure_loop_healthy", "Whether a background loop's last round went well.", ("loop",))
LOOP_TROUBLES = Counter("perdure_loop_troubles", "Failed rounds, stalls and items set aside.", ("loop", "kind"))
TOKENS = Counter("perdure_tokens", "As providers report them.", ("provider", "kind"))
BUDGET_WARNINGS = Counter("perdure_budget_warnings", "Limits that have been 80% spent.", ("owner", "period"))
BACKLOG = Gauge("perdure_backlog", "What waits, in the whole deployment.", ("kind",))
OLDEST = Gauge("perdure_backlog_oldest_seconds", "How long the oldest of those has waited.", ("kind",))


@contextmanager
def timed(histogram: Histogram, label: str) -> Iterator[None]:
    """The outcome is `ok`, a provider fault's kind, or an exception's type."""
    started, outcome = time.monotonic(), "ok"
    try:
        yield
    except BaseException as error:
        outcome = getattr(getattr(error, "kind", None), "name", type(error).__name__).lower()
        raise
    finally:
        histogram.labels(label, outcome).observe(time.monotonic() - started)

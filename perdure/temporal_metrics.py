"""Temporal's native core, with its logs sent through ours and its metrics served beside ours.

The core keeps its own registry, and offers it on a port. That is on loopback, and `/metrics` passes on what it says.
"""

import logging
import socket
from contextlib import suppress
from functools import cache

import httpx2
from temporalio.runtime import LogForwardingConfig, LoggingConfig, PrometheusConfig, Runtime, TelemetryConfig

_SCRAPE_SECONDS = 2


@cache
def _address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


@cache
def temporal_runtime() -> Runtime:
    forwarded = LoggingConfig(LoggingConfig.default.filter, LogForwardingConfig(logging.getLogger("temporalio.core")))
    exporter = PrometheusConfig(_address(), counters_total_suffix=True, unit_suffix=True, durations_as_seconds=True)
    return Runtime(telemetry=TelemetryConfig(logging=forwarded, metrics=exporter))


async def scrape() -> bytes:
    with suppress(httpx2.HTTPError):
        async with httpx2.AsyncClient(timeout=_SCRAPE_SECONDS, trust_env=False, verify=False) as http:  # It has no TLS.
            return (await http.get(f"http://{_address()}/metrics")).raise_for_status().content
    return b""

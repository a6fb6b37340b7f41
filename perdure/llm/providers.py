"""Calls providers through their official SDKs, which handle transport, authentication and streaming.

Bodies go through the SDKs' raw `post`: what we hash is then exactly what is sent, and a long
window is not walked again by their per-field conversion.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import httpx2
from opentelemetry.trace import SpanKind

from perdure import metrics, tracing
from perdure.domain.base import Json
from perdure.domain.errors import NotFound
from perdure.llm import chat_completions
from perdure.llm.draft import Draft
from perdure.llm.endpoints import Endpoint, Endpoints, dialect_of
from perdure.llm.faults import FaultKind, ProviderFault, Silence, classify
from perdure.settings import Settings

CONNECT_SECONDS = 10
WAIT_SECONDS = 0.1  # For a slot. Less is only the trip to ask for one.

# Given a provider's name and whether the call is background work, waits until its limits allow one.
Slot = Callable[[str, bool], AbstractAsyncContextManager[None]]


@dataclass(frozen=True)
class _Sdk:
    module: Any  # `openai` or `anthropic`: they have the same shape, and each is slow to import.
    client: Any


class Providers:
    def __init__(self, settings: Settings, slot: Slot = lambda *_: nullcontext()) -> None:
        self._slot = slot
        self.endpoints = Endpoints(settings)
        self._timeout = httpx2.Timeout(settings.model_timeout_seconds, connect=CONNECT_SECONDS)
        self._sdks: dict[str, _Sdk] = {}
        self._loading = asyncio.Lock()

    async def complete(
        self,
        handle: str,
        body: Json,
        draft: Draft,
        *,
        background: bool,
        after_a_wait: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Streams one reply into the draft. Raises ProviderFault."""
        endpoint = self._endpoint(handle)
        attributes = {"gen_ai.provider.name": endpoint.name, "gen_ai.request.model": handle.partition("/")[2]}
        asked = time.monotonic()
        async with self._slot(endpoint.name, background):
            if after_a_wait and time.monotonic() - asked > WAIT_SECONDS:
                await after_a_wait()
            with (
                tracing.span(f"chat {handle}", attributes, SpanKind.CLIENT) as span,
                metrics.timed(metrics.MODEL_CALLS, endpoint.name),
            ):
                await self._stream(endpoint, body, draft)
                span.set_attribute("gen_ai.usage.input_tokens", draft.usage.prompt_tokens)
                span.set_attribute("gen_ai.usage.output_tokens", draft.usage.completion_tokens)
        for kind, count in vars(draft.usage).items():
            metrics.TOKENS.labels(endpoint.name, kind.removesuffix("_tokens")).inc(max(count, 0))

    async def _stream(self, endpoint: Endpoint, body: Json, draft: Draft) -> None:
        dialect = dialect_of(endpoint.name)
        async with self._calling(endpoint) as sdk:
            stream_type = sdk.module.AsyncStream[object]
            stream = await sdk.client.post(dialect.PATH, body=body, cast_to=object, stream=True, stream_cls=stream_type)
            async with stream:
                if "text/event-stream" not in (kind := stream.response.headers.get("content-type", "nothing")):
                    raise ProviderFault(FaultKind.MISCONFIGURED, f"{endpoint.name} answered with {kind}, not a stream.")
                async for event in stream:
                    dialect.read(event, draft)
        if dialect is chat_completions and draft.is_empty() and not draft.complete:
            raise ProviderFault(FaultKind.USELESS_REPLY, "The provider's answer had no choices.")

    async def embed(self, handle: str, texts: list[str], seconds: float, *, background: bool) -> list[list[float]]:
        endpoint = self._endpoint(handle)
        async with self._slot(endpoint.name, background), self._calling(endpoint) as sdk:
            answer = await sdk.client.embeddings.create(model=handle.partition("/")[2], input=texts, timeout=seconds)
            return [item.embedding for item in answer.data]

    async def list_models(self, endpoint: Endpoint, seconds: float) -> list[Json]:
        async with self._calling(endpoint) as sdk:
            path = "/v1/models?limit=1000" if endpoint.name == "anthropic" else "/models"
            answer = await sdk.client.get(path, cast_to=object, options={"timeout": seconds})
            return [entry for entry in answer["data"] if isinstance(entry["id"], str)]

    async def warm_up(self) -> None:
        for endpoint in self.endpoints.configured():
            await self._sdk(endpoint)

    async def close(self) -> None:
        for sdk in self._sdks.values():
            await sdk.client.close()

    def _endpoint(self, handle: str) -> Endpoint:
        try:
            endpoint = self.endpoints.of(handle)
        except NotFound as error:
            raise ProviderFault(FaultKind.MISCONFIGURED, str(error)) from None
        if endpoint.needs:
            raise ProviderFault(
                FaultKind.MISCONFIGURED, f"{handle} needs {endpoint.needs} in the server's environment."
            )
        return endpoint

    @asynccontextmanager
    async def _calling(self, endpoint: Endpoint) -> AsyncIterator[_Sdk]:
        """Turns whatever goes wrong into a ProviderFault."""
        sdk = await self._sdk(endpoint)
        try:
            yield sdk
        except (sdk.module.APIConnectionError, httpx2.TransportError) as error:
            cause = error.__cause__ or error
            said = f"The connection to {endpoint.name} failed ({type(cause).__name__})."
            timed_out = isinstance(error, sdk.module.APITimeoutError | httpx2.TimeoutException)
            raise (Silence if timed_out else ProviderFault)(FaultKind.PASSING, said) from None
        except sdk.module.APIStatusError as error:
            status = error.status_code if error.status_code != 200 else None
            raise classify(_without(endpoint.api_key, error.body), status, error.response.headers) from None
        except sdk.module.APIError as error:
            raise classify(_without(endpoint.api_key, error.body)) from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            said = f"{endpoint.name} sent an answer that its API does not allow ({type(error).__name__})."
            raise ProviderFault(FaultKind.USELESS_REPLY, said) from None

    async def _sdk(self, endpoint: Endpoint) -> _Sdk:
        if endpoint.name not in self._sdks:
            async with self._loading:
                if endpoint.name not in self._sdks:
                    self._sdks[endpoint.name] = await asyncio.to_thread(self._load, endpoint)
        return self._sdks[endpoint.name]

    def _load(self, endpoint: Endpoint) -> _Sdk:
        module = import_module("anthropic" if endpoint.name == "anthropic" else "openai")
        client_type = module.AsyncAnthropic if endpoint.name == "anthropic" else module.AsyncOpenAI
        # Always a key: without one the SDK would send OpenAI's, from the environment, to any endpoint.
        client = client_type(
            base_url=endpoint.url, api_key=endpoint.api_key or "none", timeout=self._timeout, max_retries=0
        )
        return _Sdk(module, client)


def _without(key: str | None, body: Any) -> Any:
    """Some servers quote the key that they refuse."""
    if isinstance(body, dict):
        return {name: _without(key, value) for name, value in body.items()}
    return body.replace(key, "[key]") if key and len(key) >= 8 and isinstance(body, str) else body

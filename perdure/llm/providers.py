"""Calls providers through their official SDKs, which handle transport, authentication and streaming.

Bodies go through the SDKs' raw `post`: what we hash is then exactly what is sent, and a long
window is not walked again by their per-field conversion.
"""

import asyncio
import json
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from copy import copy
from typing import Any
from urllib.parse import quote

import httpx2
from cachetools import LRUCache
from opentelemetry.trace import SpanKind

from perdure import metrics, tracing
from perdure.domain.base import Json
from perdure.domain.errors import AnswerTooLarge, Invalid, NotFound, PrivateHost
from perdure.domain.models.models import Model
from perdure.domain.models.profiles import Profile
from perdure.llm import conventions, prices, sdks
from perdure.llm.dialects.guided_calls import GuidedReader
from perdure.llm.dialects.requests import DIALECTS
from perdure.llm.draft import Draft
from perdure.llm.endpoints import Endpoint, Endpoints
from perdure.llm.faults import BadKey, FaultKind, ProviderFault, Silence, classify
from perdure.llm.inline_tags import TagReader, TextReader
from perdure.llm.sdks import GuardedClient, Sdk
from perdure.logs import log
from perdure.settings import Settings

CONNECT_SECONDS = 10
WAIT_SECONDS = 0.1  # For a slot. Less is only the trip to ask for one.
REMEMBERED_REMEDIES = 10_000
_EXPIRED_CERTIFICATE = 10  # OpenSSL's code. Its owner will renew it, so it is an outage like any other.

# Given an endpoint's account and whether the call is background work, waits until its limits allow one.
Slot = Callable[[str, bool], AbstractAsyncContextManager[None]]


class Providers:
    """Sends requests to any endpoint, and raises ProviderFault for whatever goes wrong."""

    def __init__(self, settings: Settings, slot: Slot = lambda *_: nullcontext()) -> None:
        self._slot = slot
        self.endpoints = Endpoints(settings)
        self.prices = prices.Prices(self.endpoints, settings.prices)
        self._settings = settings
        self._sdks: dict[str, Sdk] = {}
        self._tenants_sdks: dict[str, Sdk] = {}
        self._guarded_client: GuardedClient | None = None
        self._loading = asyncio.Lock()
        # For each agent, since an error can quote a message, and one agent's must not change another's requests.
        self._remedies: LRUCache[tuple[str, str], Json] = LRUCache(REMEMBERED_REMEDIES)

    def with_own(self, own: Iterable[Endpoint], guarded_client: GuardedClient) -> "Providers":
        """As one tenant sees them. They share the clients of the operator's endpoints."""
        changed = copy(self)
        changed.endpoints, changed._tenants_sdks = self.endpoints.with_own(own), {}
        changed._guarded_client = guarded_client
        return changed

    def profile(self, agent_id: str, model: Model) -> Profile:
        return self.endpoints.profile(model, self._remedies.get((agent_id, model.handle)))

    def adapt(self, agent_id: str, model: Model, used: Profile, fault: ProviderFault) -> bool:
        """Takes up a fault's remedy in the agent's later requests. Returns whether there was one left to try."""
        known = self._remedies.get((agent_id, model.handle), {})
        if not fault.remedy:
            return False
        if fault.remedy.keys() & known.keys():  # Another of its conversations may have met the same fault meanwhile.
            current = self.endpoints.profile(model, known)
            return current.but(**fault.remedy) == current and used.but(**fault.remedy) != used
        if self.endpoints.profile(model, known | fault.remedy) == used:
            return False
        self._remedies[agent_id, model.handle] = known | fault.remedy
        log.warning(
            "a provider refused a request's form", model=model.handle, set=self.setting_for(model.handle, fault)
        )
        return True

    def setting_for(self, handle: str, fault: ProviderFault) -> str:
        """A fault's remedy, as the operator would set it."""
        endpoint = self.endpoints.of(handle)
        return " ".join(endpoint.setting(name, value) for name, value in fault.remedy.items())

    async def complete(
        self,
        handle: str,
        profile: Profile,
        body: Json,
        draft: Draft,
        *,
        background: bool,
        after_a_wait: Callable[[], Awaitable[None]] | None = None,
        traced: tracing.Attributes | None = None,
    ) -> None:
        """Streams one reply into the draft. Raises ProviderFault."""
        endpoint = self.endpoint(handle)
        model_id, asked = handle.partition("/")[2], time.monotonic()
        attributes = {**conventions.of_request(endpoint, model_id), **(traced or {})}
        async with self._slot(endpoint.account, background):
            if after_a_wait and time.monotonic() - asked > WAIT_SECONDS:
                await after_a_wait()
            with (
                tracing.span(f"chat {model_id}", attributes, SpanKind.CLIENT) as span,
                metrics.timed(metrics.MODEL_CALLS, endpoint.label),
            ):
                try:
                    await self._stream(endpoint, profile, body, draft)
                except ProviderFault as fault:
                    raise self._with_advice(fault, handle, profile) from None
                if span.is_recording():
                    span.set_attributes(conventions.of_reply(draft))
        for kind, count in vars(draft.usage).items():
            metrics.TOKENS.labels(endpoint.label, kind.removesuffix("_tokens")).inc(max(count, 0))

    async def _stream(self, endpoint: Endpoint, profile: Profile, body: Json, draft: Draft) -> None:
        dialect, patience = DIALECTS[profile.dialect], self._settings.model_timeout_seconds
        draft.reader = _reader(profile, body)
        async with self._calling(endpoint, profile) as sdk, asyncio.timeout(patience) as deadline:
            path = _native(endpoint, dialect.PATH) if profile.dialect == "ollama" else dialect.PATH
            stream_type = sdk.module.AsyncStream[object]
            stream = await sdk.client.post(path, body=body, cast_to=object, stream=True, stream_cls=stream_type)
            async with stream:
                kind = stream.response.headers.get("content-type", "nothing")
                if "stream" not in kind and "ndjson" not in kind:
                    raise ProviderFault(FaultKind.MISCONFIGURED, f"{endpoint.name} answered with {kind}, not a stream.")
                clock, progress = asyncio.get_running_loop().time, 0
                try:
                    async for event in _json_lines(stream.response) if "ndjson" in kind else stream:
                        dialect.read(event, draft)
                        # Keep-alives do not put the deadline off. Moving it at every token would be costly.
                        if draft.progress > progress and (deadline.when() or 0) - clock() < patience * 0.99:
                            deadline.reschedule(clock() + patience)
                        progress = draft.progress
                except sdk.module.APIError:
                    # OpenRouter follows a reply that was stopped, as at its limit, with an error.
                    if not (draft.cut_off or draft.fault):
                        raise
            draft.finish()
        if profile.dialect == "chat" and draft.is_empty() and not draft.complete:
            raise ProviderFault(FaultKind.USELESS_REPLY, "The provider's answer had no choices.")

    def _with_advice(self, fault: ProviderFault, handle: str, profile: Profile) -> ProviderFault:
        if fault.remedy and profile.but(**fault.remedy) != profile:
            fault.add(f"This setting should mend it: {self.setting_for(handle, fault)}")
        elif profile.dialect == "ollama" and "memory" in str(fault):
            fault.add("Lower the agent's context_window_limit, or use a smaller model.")
        return fault

    async def embed(self, handle: str, texts: list[str], seconds: float, *, background: bool) -> list[list[float]]:
        endpoint, model_id = self.endpoint(handle), handle.partition("/")[2]
        profile, vectors = endpoint.profile(model_id), []
        for at in range(0, len(texts), profile.embedding_batch):
            async with self._slot(endpoint.account, background), self._calling(endpoint, profile) as sdk:
                batch = texts[at : at + profile.embedding_batch]
                answer = await sdk.client.embeddings.create(model=model_id, input=batch, timeout=seconds)
                vectors += [item.embedding for item in answer.data]
        return vectors

    async def list_models(self, endpoint: Endpoint, seconds: float) -> list[Json]:
        if endpoint.provider.cloud:
            return [{"id": name} for name in endpoint.options.deployments]
        async with self._calling(endpoint, Profile()) as sdk:
            path = "/v1/models?limit=1000" if endpoint.dialect == "messages" else "/models"
            answer = await sdk.client.get(path, cast_to=object, options={"timeout": seconds})
            entries = answer if isinstance(answer, list) else answer["data"] or []
            return [entry for entry in entries if isinstance(entry["id"], str)]

    async def has_model(self, endpoint: Endpoint, model_id: str, seconds: float) -> bool:
        """Asks for one model's entry. Raises ProviderFault for any answer but that or a 404."""
        prefix = "/v1/models" if endpoint.dialect == "messages" else "/models"
        try:
            async with self._calling(endpoint, Profile()) as sdk:
                await sdk.client.get(
                    f"{prefix}/{quote(model_id, safe='')}", cast_to=object, options={"timeout": seconds}
                )
        except ProviderFault as fault:
            if fault.status != 404:
                raise
            return False
        return True

    async def describe_ollama_model(self, endpoint: Endpoint, model_id: str, seconds: float) -> Json:
        async with self._calling(endpoint, Profile()) as sdk:
            path, options = _native(endpoint, "/api/show"), {"timeout": seconds}
            return dict(await sdk.client.post(path, body={"model": model_id}, cast_to=object, options=options))

    async def warm_up(self) -> None:
        await asyncio.to_thread(prices.warm_up)
        for endpoint in self.endpoints.configured():
            with suppress(ProviderFault):  # Its first call will say why.
                await self._sdk(endpoint)

    async def close(self) -> None:
        for sdk in self._sdks.values():
            await sdk.client.close()

    def endpoint(self, handle: str) -> Endpoint:
        """The endpoint, if it is ready to be called. Raises ProviderFault."""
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
    async def _calling(self, endpoint: Endpoint, profile: Profile) -> AsyncIterator[Sdk]:
        """Turns whatever goes wrong into a ProviderFault."""
        sdk = await self._sdk(endpoint)
        try:
            yield sdk
        except Exception as error:
            if fault := _fault_from(error, endpoint, profile, sdk.module):
                raise fault from None
            raise

    async def _sdk(self, endpoint: Endpoint) -> Sdk:
        loaded = self._tenants_sdks if endpoint.tenant_id else self._sdks
        if endpoint.name not in loaded:
            async with self._loading:
                if endpoint.name not in loaded:
                    timeout = httpx2.Timeout(self._settings.model_timeout_seconds, connect=CONNECT_SECONDS)
                    loaded[endpoint.name] = await asyncio.to_thread(sdks.load, endpoint, timeout, self._guarded_client)
        return loaded[endpoint.name]


def _reader(profile: Profile, body: Json) -> TextReader | None:
    if profile.guided_calls and "format" in body and "tools" in body:
        return GuidedReader([tool["function"]["name"] for tool in body["tools"]])
    return TagReader(calls="tools" in body) if profile.inline_tags else None


def _fault_from(error: Exception, endpoint: Endpoint, profile: Profile, module: Any) -> ProviderFault | None:
    cause = error.__cause__ or error
    for each in (error, cause):  # The SDKs wrap what our hooks raise.
        if isinstance(each, ProviderFault):
            return each
        if isinstance(each, Invalid):  # From the guard. A name that was not found may be found later.
            is_lasting = isinstance(each, PrivateHost | AnswerTooLarge)
            return ProviderFault(FaultKind.MISCONFIGURED if is_lasting else FaultKind.PASSING, str(each))
    if fault := sdks.sign_in_fault(endpoint, error) or sdks.sign_in_fault(endpoint, cause):
        return fault
    if isinstance(error, module.APITimeoutError | httpx2.TimeoutException | TimeoutError):
        return Silence(FaultKind.PASSING, f"{endpoint.name} said nothing for too long.")
    if isinstance(error, module.APIConnectionError | httpx2.TransportError):
        if lasting := _lasting_cause(error):
            return ProviderFault(FaultKind.MISCONFIGURED, f"{endpoint.name} cannot be reached: {lasting}")
        return ProviderFault(FaultKind.PASSING, f"The connection to {endpoint.name} failed ({type(cause).__name__}).")
    if isinstance(error, module.APIError):
        response = getattr(error, "response", None)
        status, headers = (response.status_code, response.headers) if response is not None else (200, {})
        body = _without(endpoint.secrets, error.body)
        fault = classify(body, None if status == 200 else status, headers, profile.overflow_wording)
        if isinstance(fault, BadKey) and endpoint.tenant_id:
            fault.add(f"Check the key that was given to PUT /v1/providers/{endpoint.name}.")
        elif isinstance(fault, BadKey) and not endpoint.provider.cloud:
            fault.add(f"Check {endpoint.key_variable} in the server's environment.")
        return fault
    if isinstance(error, ValueError | LookupError | TypeError | AttributeError):
        said = f"{endpoint.name} sent an answer that its API does not allow ({type(error).__name__})."
        return ProviderFault(FaultKind.USELESS_REPLY, said)
    return None


def _lasting_cause(error: BaseException) -> str | None:
    """Why a connection will fail however often it is tried, if it will."""
    if isinstance(error, ssl.SSLCertVerificationError) and error.verify_code != _EXPIRED_CERTIFICATE:
        return f"its certificate is not trusted ({error.verify_message}). Check its URL, or set SSL_CERT_FILE."
    if isinstance(error, ssl.SSLError) and error.reason == "WRONG_VERSION_NUMBER":
        return "it does not speak TLS. Its URL should start with http://."
    if isinstance(error, httpx2.ProxyError) and str(error).startswith(("403", "407")):
        return f"the proxy answered {error}."
    cause = error.__cause__ or error.__context__
    return _lasting_cause(cause) if cause else None


def _native(endpoint: Endpoint, path: str) -> str:
    """The URL of one of Ollama's own routes, which are beside its OpenAI ones."""
    return endpoint.url.removesuffix("/v1") + path


async def _json_lines(response: httpx2.Response) -> AsyncIterator[Json]:
    # Not `aiter_lines`, which also splits at characters that a JSON string may hold.
    pending = b""
    async for chunk in response.aiter_bytes():
        *lines, pending = (pending + chunk).split(b"\n")
        for line in filter(bytes.strip, lines):
            yield json.loads(line)
    if pending.strip():
        yield json.loads(pending)


def _without(secrets: list[str], body: Any) -> Any:
    """Takes credentials out of an error. Some servers quote the key that they refuse."""
    if isinstance(body, dict):
        return {name: _without(secrets, value) for name, value in body.items()}
    if isinstance(body, list):
        return [_without(secrets, value) for value in body]
    for secret in secrets if isinstance(body, str) else ():
        body = body.replace(secret, "[key]") if len(secret) >= 8 else body
    return body

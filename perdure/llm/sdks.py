"""Makes the official SDK's client for an endpoint, with that endpoint's credentials and no other's."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import httpx2

from perdure.domain.base import given
from perdure.domain.hosts import is_loopback
from perdure.llm.endpoints import Endpoint
from perdure.llm.faults import BadKey, FaultKind, ProviderFault

_ENTRA_SCOPES = {"foundry": "https://ai.azure.com/.default"}
_ENTRA_SCOPE = "https://cognitiveservices.azure.com/.default"
_SIGN_IN_MODULES = {"bedrock": "boto3", "vertex": "google.auth", "azure": "azure.identity"}
_NETWORK_ERRORS = {
    "ConnectionError",
    "TransportError",
    "ServiceRequestError",
    "ServiceResponseError",
    "HTTPClientError",
}


GuardedClient = Callable[..., httpx2.AsyncClient]  # Makes a client that reaches no private address.


@dataclass(frozen=True)
class Sdk:
    """A provider's official client, with the module that its errors come from."""

    module: Any  # `openai` or `anthropic`: they have the same shape, and each is slow to import.
    client: Any


def load(endpoint: Endpoint, timeout: httpx2.Timeout, guarded_client: GuardedClient | None = None) -> Sdk:
    """Takes seconds the first time. Raises ProviderFault."""
    vendor = "anthropic" if endpoint.dialect == "messages" else "openai"
    module, cloud, options = import_module(vendor), endpoint.provider.cloud, endpoint.options
    headers = endpoint.headers
    # Always a key: without one the SDK would send its vendor's, from the environment, to any endpoint.
    key = endpoint.api_key or "none"
    common = given(base_url=endpoint.url or None, timeout=timeout, max_retries=0, default_headers=headers)
    # A proxy cannot reach this machine's loopback, and must not be shown what was meant to stay on it.
    address = httpx2.URL(endpoint.url)
    direct = {f"all://{address.netloc.decode()}": None} if is_loopback(address.host) else {}
    hooks = {"response": [_refuse_other_hosts]}
    if endpoint.is_guarded:
        assert guarded_client, "whoever adds a tenant's endpoint gives one"
        common["http_client"] = guarded_client(event_hooks=hooks, follow_redirects=True)
    else:
        common["http_client"] = module.DefaultAsyncHttpxClient(mounts=direct, event_hooks=hooks)
    if vendor == "openai":
        client = module.AsyncOpenAI(api_key=_entra(endpoint) or key, **common)
        if not endpoint.uses_sdk_variables:
            client.organization = client.project = client.admin_api_key = None
        return Sdk(module, _with_own_headers(client, endpoint, headers))
    common["open_telemetry"] = False
    try:
        if cloud == "bedrock":
            _require("bedrock")
            client = module.AsyncAnthropicBedrock(api_key=endpoint.api_key, aws_region=options.region, **common)
        elif cloud == "vertex":
            _require("vertex")
            where = given(region=options.region, project_id=options.project)
            client = module.AsyncAnthropicVertex(access_token=endpoint.api_key, **where, **common)
        elif cloud == "foundry":
            client = module.AsyncAnthropicFoundry(api_key=key, azure_ad_token_provider=_entra(endpoint), **common)
        else:
            client = module.AsyncAnthropic(api_key=key, **common)
    except (ValueError, module.AnthropicError) as error:
        raise ProviderFault(FaultKind.MISCONFIGURED, f"{endpoint.name} is not set up: {error}") from None
    return Sdk(module, _with_own_headers(client, endpoint, headers))


def sign_in_fault(endpoint: Endpoint, error: BaseException) -> ProviderFault | None:
    """The fault that an error stands for, if a cloud's own library raised it while it looked for credentials."""
    if not type(error).__module__.startswith(("botocore", "google.auth", "azure")) and not (
        endpoint.provider.cloud and type(error) is RuntimeError
    ):
        return None
    said = f"Could not sign in to {endpoint.name}: {error}"
    if _NETWORK_ERRORS.intersection(kind.__name__ for kind in type(error).__mro__) or getattr(
        error, "retryable", False
    ):
        return ProviderFault(FaultKind.PASSING, said)
    return BadKey(said)


def _with_own_headers(client: Any, endpoint: Endpoint, headers: dict[str, str]) -> Any:
    """The SDKs add OPENAI_CUSTOM_HEADERS or ANTHROPIC_CUSTOM_HEADERS to every client, and have no option against it."""
    if not endpoint.uses_sdk_variables:
        client._custom_headers = headers
    return client


def _entra(endpoint: Endpoint) -> Callable[[], Awaitable[str]] | None:
    if not endpoint.options.entra:
        return None
    identity = _require("azure")
    scope = _ENTRA_SCOPES.get(endpoint.provider_name, _ENTRA_SCOPE)
    token = identity.get_bearer_token_provider(identity.DefaultAzureCredential(), scope)
    return lambda: asyncio.to_thread(token)


def _require(extra: str) -> Any:
    try:
        return import_module(_SIGN_IN_MODULES[extra])
    except ImportError:
        said = f'Signing in there needs a library. Install Perdure with its `{extra}` extra: pip install ".[{extra}]"'
        raise ProviderFault(FaultKind.MISCONFIGURED, said) from None


async def _refuse_other_hosts(response: httpx2.Response) -> None:
    """Stops a redirect to another server, which would be sent the endpoint's headers."""
    if response.has_redirect_location:
        here, there = response.url, response.url.join(response.headers["location"])
        if there.host != here.host or there.port not in (here.port, None):
            raise ProviderFault(FaultKind.MISCONFIGURED, f"{here.host} redirects to {there}. Use that URL instead.")

"""Which server a model handle's provider stands for, and which profile its models get."""

import json
import shlex
from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from perdure.domain.base import Json
from perdure.domain.errors import Invalid, NotFound, SetupError
from perdure.domain.models.models import Model
from perdure.domain.models.profiles import DialectName, Profile
from perdure.domain.models.providers import PROVIDERS, Provider, known_facts, provider_at
from perdure.settings import NamedEndpoint, Settings

PROXY = "openai-proxy"
OPENAI_URL, ANTHROPIC_URL = PROVIDERS["openai"].url or "", PROVIDERS["anthropic"].url or ""
_OPERATORS_ONLY = ("local", "bedrock", "vertex")
_FIXED_DIALECTS: dict[str, DialectName] = {"anthropic": "messages", "openai": "responses", "ollama": "ollama"}


@dataclass(frozen=True)
class Endpoint:
    """One server of models: its address, credentials and profile."""

    name: str
    url: str  # Empty where a cloud's SDK works it out.
    api_key: str | None = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    provider_name: str
    dialect: DialectName
    options: NamedEndpoint
    configured: bool = True  # The operator has set it up, so its models are listed.
    needs: str | None = None  # The variable without which it cannot be called.
    key_variable: str = ""
    uses_sdk_variables: bool = False  # Such as OPENAI_ORG_ID, which is meant for one endpoint and no other.
    tenant_id: str | None = None  # If it is a tenant's own, and not the operator's.
    is_guarded: bool = False  # A tenant has chosen its URL.

    @property
    def account(self) -> str:
        """Calls with the same one share their limits."""
        return f"{self.tenant_id}/{self.name}" if self.tenant_id else self.name

    @property
    def label(self) -> str:
        """For metrics, whose number of series must not grow with the tenants."""
        return "tenant" if self.tenant_id else self.name

    @property
    def provider(self) -> Provider:
        return PROVIDERS[self.provider_name]

    @property
    def overrides(self) -> Json:
        return self.options.overrides.model_dump(exclude_unset=True)

    @property
    def secrets(self) -> list[str]:
        return [*filter(None, [self.api_key]), *self.headers.values()]

    def setting(self, field: str, value: object) -> str:
        """The variable that gives a field of its profile a value, as a shell takes it."""
        path = [field] if field in ("dialect", "profile") else ["overrides", field]
        return f"{_variable(self.name, *path)}={shlex.quote(value if isinstance(value, str) else json.dumps(value))}"

    def model_behind(self, model_id: str) -> str:
        """The model's own id, where the handle has a deployment's name."""
        deployments = self.options.deployments
        return deployments.get(model_id) or deployments.get(model_id.lower().replace("-", "_"), model_id)

    def profile(self, model_id: str, learned: Json | None = None) -> Profile:
        """What is known of the model, then what was `learned` from its server, then what the operator has set."""
        known = known_facts(self.provider, self.model_behind(model_id), self.dialect)
        return Profile.model_validate({**known, **(learned or {}), **self.overrides, "dialect": self.dialect})


class Endpoints:
    """In the order in which their models are suggested."""

    def __init__(self, settings: Settings) -> None:
        named = {PROXY if name == "openai_proxy" else name: each for name, each in settings.endpoints.items()}
        local = named.pop("local", NamedEndpoint())
        if url := settings.local_model_url:
            named["local"] = local.model_copy(update={"url": url, "profile": local.profile or "llamacpp"})
        first = [*(["local"] if url else []), "anthropic", PROXY, "openai", "ollama"]
        names = dict.fromkeys([*first, *named, *(name for name, each in PROVIDERS.items() if each.has_handle)])
        variables = {name: value.get_secret_value() for name, value in settings.provider_variables.items()}
        self._by_name = {name: _endpoint(name, named.get(name), variables) for name in names}
        self._local_model = settings.model if url else None

    def with_own(self, own: Iterable[Endpoint]) -> "Endpoints":
        """A tenant's come first, and hide the operator's of the same names."""
        changed, by_name = copy(self), {endpoint.name: endpoint for endpoint in own}
        changed._by_name = by_name | self._by_name | by_name
        return changed

    def for_tenant(self, tenant_id: str, name: str, base_url: str | None) -> Endpoint:
        """An endpoint with no key yet, and none of the operator's credentials. Raises Invalid if there can be none."""
        if name in _OPERATORS_ONLY:
            raise Invalid(f"A tenant cannot have its own `{name}`, which uses the server's own machine or account.")
        if base_url:
            endpoint = replace(_at(name, base_url, NamedEndpoint(url=base_url)), is_guarded=True)
        elif (known := self._by_name.get(name)) and known.url and known.provider.cloud not in _OPERATORS_ONLY:
            if not (known.api_key or known.needs or known.options.entra):  # Any key would do, and escape its limits.
                raise Invalid(f"This server's `{name}` takes no key. Give a `base_url` of your own.")
            options = known.options.model_copy(update={"api_key": None, "headers": {}, "entra": False})
            endpoint = Endpoint(name, known.url, None, {}, known.provider_name, known.dialect, options)
        else:
            raise Invalid(f"This server knows no address for the provider `{name}`. Give a `base_url`.")
        return replace(endpoint, tenant_id=tenant_id)

    def configured(self) -> list[Endpoint]:
        return [endpoint for endpoint in self._by_name.values() if endpoint.configured]

    def of(self, handle: str) -> Endpoint:
        provider, _, model_id = handle.partition("/")
        if provider == "local" and handle != self._local_model:
            raise NotFound(
                f"The model {handle!r} was not found. A server runs a local model only if it is its PERDURE_MODEL."
            )
        if provider not in self._by_name or not model_id:
            raise NotFound(
                f"The model handle {handle!r} was not found. "
                f"A handle is <provider>/<id>, and the providers are {', '.join(self._by_name)}."
            )
        return self._by_name[provider]

    def profile(self, model: Model, learned: Json | None = None) -> Profile:
        """A model's profile, even if its endpoint is gone, so that its agent can still be looked at."""
        endpoint = self._by_name.get(model.provider)
        return endpoint.profile(model.id, model.listed | (learned or {})) if endpoint else Profile()


def _endpoint(name: str, named: NamedEndpoint | None, variables: Mapping[str, str]) -> Endpoint:
    options = named or NamedEndpoint()
    if options.url:  # It inherits no key: that one was meant for another server.
        return _at(name, options.url, options)
    home = PROVIDERS.get("openai" if name == PROXY else name) or PROVIDERS[options.profile or "generic"]
    if not home.has_handle:
        raise SetupError(f"{_variable(name, 'url')} is not set.")
    url = variables.get(home.url_variable or "")
    endpoint = _at(name, url or home.url or "", options, variables.get(home.key_variable or ""))
    signed_in = bool(endpoint.api_key or options.entra)
    if name == PROXY:
        configured, needs = url not in (None, OPENAI_URL), None if url else home.url_variable
    elif home.cloud in ("bedrock", "vertex"):  # The machine's own cloud account is not spent until the operator says.
        configured, needs = bool(named), None if named else _variable(name, "region")
    elif home.cloud:
        configured, needs = (
            bool(url) and signed_in,
            (None if signed_in else home.key_variable) if url else home.url_variable,
        )
    else:
        configured = signed_in if home.key_variable else bool(url or named)
        needs = None if signed_in or url else home.key_variable
    workspace = variables.get("ANTHROPIC_WORKSPACE_ID") if name == "anthropic" else None
    return replace(
        endpoint,
        headers=({"anthropic-workspace-id": workspace} if workspace else {}) | endpoint.headers,
        configured=configured,
        needs=needs,
        key_variable=(not options.api_key and home.key_variable) or endpoint.key_variable,
        uses_sdk_variables=name in ("anthropic", "openai", PROXY),
    )


def _at(name: str, url: str, options: NamedEndpoint, key: str | None = None) -> Endpoint:
    provider_name = options.profile or provider_at(urlsplit(url).netloc) or _by_name(name, options)
    provider = PROVIDERS[provider_name]
    usual = "chat" if name == PROXY and provider_name == "openai" else provider.dialect
    dialect = options.dialect or (None if options.profile else _FIXED_DIALECTS.get(name)) or usual
    if url and not urlsplit(url).path:
        url += provider.path
    if provider_name == "ollama" or dialect == "ollama":
        url = url.removesuffix("/v1") + "/v1"
    elif dialect == "messages" and not provider.cloud:
        url = url.removesuffix("/v1")
    key = options.api_key.get_secret_value() if options.api_key else key
    headers = {header: value.get_secret_value() for header, value in options.headers.items()}
    return Endpoint(name, url, key, headers, provider_name, dialect, options, key_variable=_variable(name, "api_key"))


def _by_name(name: str, options: NamedEndpoint) -> str:
    """A URL under a cloud's name is more likely a gateway than that cloud, so there the name says nothing."""
    return name if name in PROVIDERS and not (options.url and PROVIDERS[name].cloud) else "generic"


def _variable(name: str, *path: str) -> str:
    return "__".join(["PERDURE_ENDPOINTS", name.replace("-", "_"), *path]).upper()

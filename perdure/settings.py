"""Every setting, read from the environment. docs/configuration.md describes them."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import platformdirs
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    FilePath,
    ImportString,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict, SettingsError

from perdure.domain.errors import SetupError, describe_violations
from perdure.domain.hosts import is_loopback
from perdure.domain.ids import DEFAULT_TENANT
from perdure.domain.models.profiles import DialectName, ProfileOverrides
from perdure.domain.models.providers import PROVIDERS
from perdure.domain.tools.tools import LONGEST_WAIT_SECONDS, ClientReach

SECRET_KEY_FILE = "secret.key"
LOCAL_EMBEDDING = "local/all-MiniLM-L6-v2"
_PROVIDERS = (*(name for name, each in PROVIDERS.items() if each.has_handle), "openai-proxy", "local")


def _http_url(url: str) -> str:
    if not url.startswith(("http://", "https://")):
        raise ValueError("must start with http:// or https://")
    return url.rstrip("/")


def _safe_from_listeners(url: str) -> str:
    if url.startswith("http://") and not is_loopback(urlsplit(url).hostname or ""):
        raise ValueError("must start with https://, since whoever can change its answers can sign in as anyone")
    return url


def _with_subject(pattern: str) -> str:
    if "{subject}" not in pattern:
        raise ValueError("must hold {subject}, as in user-{subject}, or all customers would share one agent")
    return pattern


def _comma_separated(value: str | list[str]) -> list[str]:
    return value.lower().replace(",", " ").split() if isinstance(value, str) else value


def _absolute(path: Path) -> Path:
    return path.expanduser().resolve()


HttpUrl = Annotated[str, AfterValidator(_http_url)]
Folder = Annotated[Path, AfterValidator(_absolute)]


def running_as_root() -> bool:
    return hasattr(os, "geteuid") and os.geteuid() == 0


def _data_dir() -> Path:
    return Path("/var/lib/perdure") if running_as_root() else platformdirs.user_data_path("perdure")


def _cache_dir() -> Path:
    # Under root, Postgres runs as `nobody`, who cannot reach programs in root's home.
    return Path("/var/cache/perdure") if running_as_root() else platformdirs.user_cache_path("perdure")


def _fit_for_a_header(secret: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[ -~]*", text := secret.get_secret_value().strip()):
        raise ValueError("has a character that a header cannot hold, such as a curly quote or a line break")
    return SecretStr(text)


def _known_profile(name: str) -> str:
    if (plain := re.sub(r"[-_. ]", "", name.lower())) not in PROVIDERS:
        raise ValueError(f"there is no such profile. There are {', '.join(PROVIDERS)}")
    return plain


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[\w-]+", name, re.ASCII):
        raise ValueError("is not the name of a header")
    return name


def _read_provider_variables() -> dict[str, SecretStr]:
    """The variables by which each provider's own tools know its key and its URL."""
    names = [name for each in PROVIDERS.values() for name in (each.url_variable, each.key_variable) if name]
    found = {}
    for name in (*names, "ANTHROPIC_WORKSPACE_ID"):
        if value := os.environ.get(name, "").strip():
            try:
                is_url = name.endswith(("_URL", "_ENDPOINT"))
                found[name] = SecretStr(_http_url(value)) if is_url else _fit_for_a_header(SecretStr(value))
            except ValueError as error:
                raise SetupError(f"{name}: {error}") from None
    return found


HeaderValue = Annotated[SecretStr, AfterValidator(_fit_for_a_header)]


def _origin(given: str) -> str:
    """As a browser sends it."""
    if given != "*" and not re.fullmatch(r"[A-Za-z][\w+.-]*://[^/*\s]+/?", given):
        raise ValueError(f"{given!r} is no origin. Write one like https://app.example.com, or *")
    return re.sub(r"^(https://.*):443$|^(http://.*):80$", r"\1\2", given.lower().removesuffix("/"))


Origin = Annotated[str, AfterValidator(_origin)]


def _tenants_by_endpoint(given: Any) -> Any:
    """`support=acme,orders`: an endpoint with no tenant has the default one."""
    if not isinstance(given, str):
        return given
    pairs = [re.fullmatch(r"([\w-]+)(?:\s*=\s*([\w-]+))?", each) for each in _comma_separated(given)]
    if not all(pairs):
        raise ValueError("write it as ENDPOINT=TENANT, with commas between several")
    return {pair[1]: pair[2] or DEFAULT_TENANT for pair in pairs if pair}


class NamedEndpoint(BaseModel, extra="forbid"):
    """The settings of one endpoint, under `PERDURE_ENDPOINTS__<NAME>__`."""

    url: HttpUrl | None = None
    api_key: HeaderValue | None = None
    profile: Annotated[str, AfterValidator(_known_profile)] | None = None
    dialect: DialectName | None = None
    headers: dict[Annotated[str, AfterValidator(_header_name)], HeaderValue] = {}
    overrides: ProfileOverrides = ProfileOverrides()
    deployments: dict[str, str] = {}  # The model behind each name that says nothing of it.
    entra: bool = False
    region: str | None = None
    project: str | None = None


class ProviderLimits(BaseModel, extra="forbid"):
    """How hard all processes together may use one provider."""

    concurrent: PositiveInt | None = None
    per_minute: PositiveFloat | None = None


class Price(BaseModel, extra="forbid", allow_inf_nan=False):
    """US dollars for a million tokens. Cached and written tokens cost as much as other input, unless they are named."""

    input: NonNegativeFloat
    output: NonNegativeFloat
    cached_input: NonNegativeFloat | None = None
    cache_write: NonNegativeFloat | None = None


def _handle_pattern(name: str) -> str:
    if "/" not in name:
        raise ValueError("must be a handle such as anthropic/claude-sonnet-5-6, or a pattern such as ollama/*")
    return name


class Settings(BaseSettings):
    """Each field is read from `PERDURE_` and its name."""

    model_config = SettingsConfigDict(env_prefix="PERDURE_", env_nested_delimiter="__", env_ignore_empty=True)

    data_dir: Folder = Field(default_factory=_data_dir)
    cache_dir: Folder = Field(default_factory=_cache_dir)
    api_key: SecretStr | None = None
    oidc_issuer: Annotated[HttpUrl, AfterValidator(_safe_from_listeners)] | None = None
    oidc_audience: str | None = Field(None, validate_default=True)
    oidc_subject_claim: str = "sub"
    oidc_roles_claim: str = "roles"
    oidc_groups_claim: str = "groups"
    oidc_tenant_claim: str | None = None
    oidc_customer_key: Annotated[str, AfterValidator(_with_subject)] | None = None
    oidc_customer_template: str | None = None
    oidc_client_id: str | None = None
    oidc_client_secret: SecretStr | None = None
    oidc_sign_in_parameters: dict[str, str] = Field(default_factory=dict)
    audit_reads: bool = False
    audit_days: PositiveFloat | None = None
    public_url: HttpUrl | None = None
    allowed_origins: Annotated[list[Origin], NoDecode, BeforeValidator(_comma_separated)] = []
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["json", "text"] = Field(default_factory=lambda: "text" if os.isatty(2) else "json")

    database_url: SecretStr | None = None
    database_connections: PositiveInt = 16
    query_seconds: PositiveFloat = 30
    temporal_address: str | None = None
    temporal_namespace: str = "default"
    temporal_tls: bool | None = None
    temporal_tls_ca: FilePath | None = None
    temporal_tls_cert: FilePath | None = None
    temporal_tls_key: FilePath | None = None
    temporal_tls_server_name: str | None = None
    temporal_api_key: SecretStr | None = None
    temporal_codec: ImportString[Any] | None = None
    temporal_port: int | None = Field(None, ge=1, le=65535)
    temporal_ui_url: HttpUrl | None = None
    task_queue: str = "perdure"
    nexus_endpoints: Annotated[dict[str, str], NoDecode, BeforeValidator(_tenants_by_endpoint)] = {}

    model: str | None = None
    endpoints: dict[str, NamedEndpoint] = Field(default_factory=dict)
    fallback_model: str | None = None
    fallback_after_seconds: PositiveFloat = 10
    limits: dict[str, ProviderLimits] = Field(default_factory=dict)
    prices: dict[Annotated[str, AfterValidator(_handle_pattern)], Price] = Field(default_factory=dict)
    agent_tokens_per_day: PositiveInt | None = None
    budget_webhook_url: HttpUrl | None = None
    local_model_url: HttpUrl | None = None
    embedding: str = LOCAL_EMBEDDING
    _provider_variables: dict[str, SecretStr] = PrivateAttr(default_factory=_read_provider_variables)

    secret_key: SecretStr | None = None
    old_secret_keys: SecretStr | None = None
    tool_network: bool = False
    tool_client: ClientReach = ClientReach.TENANT
    tool_seconds: PositiveFloat = 180
    tool_memory_mb: PositiveInt = 1024
    tool_files_dir: Folder | None = None
    concurrent_tools: PositiveInt = 32
    bubblewrap: Path | None = None
    allow_unsandboxed_tools: bool = False
    allow_stdio_mcp: bool = False
    private_hosts: Annotated[list[str], NoDecode, BeforeValidator(_comma_separated)] = []
    mcp_connect_seconds: PositiveFloat = 20
    tool_queue_seconds: PositiveFloat = 3600
    tool_heartbeat_seconds: PositiveFloat = 30
    late_result_seconds: float = Field(45 * 24 * 3600, gt=0, le=LONGEST_WAIT_SECONDS)
    script_seconds: PositiveFloat = 30
    script_memory_mb: PositiveInt = 256
    script_calls: PositiveInt = 5_000
    approval_seconds: PositiveFloat = 7 * 24 * 3600
    approval_webhook_url: HttpUrl | None = None

    web_search: Literal["searxng", "tavily"] | None = None
    web_search_url: HttpUrl | None = Field(None, validate_default=True)
    web_search_key: HeaderValue | None = Field(None, validate_default=True)
    task_depth: PositiveInt = 2
    tasks_per_turn: PositiveInt = 20
    task_seconds: PositiveFloat = 3600

    mail_hops: PositiveInt = 10
    mail_messages: PositiveInt = 500
    mail_wait_seconds: PositiveFloat = 600
    least_wakeup_seconds: PositiveFloat = 60
    webhook_retry_seconds: PositiveFloat = 3 * 24 * 3600

    model_timeout_seconds: PositiveFloat = 600
    retry_first_seconds: PositiveFloat = 1
    retry_longest_seconds: PositiveFloat = 60
    retry_for_seconds: PositiveFloat = 24 * 3600
    prompt_cache_seconds: PositiveFloat = 300
    heartbeat_seconds: PositiveFloat = 8
    idle_seconds: PositiveFloat = 300
    history_events: PositiveInt = 1000
    wake_sweep_seconds: PositiveFloat = 5
    restore_sweep_seconds: PositiveFloat = 3600
    stall_seconds: PositiveFloat = 120
    index_seconds: PositiveFloat = 2
    ping_seconds: PositiveFloat = 15
    reload_seconds: float = Field(5, ge=1)
    drain_seconds: PositiveFloat = 60
    concurrent_activities: PositiveInt = 1000
    tenant_runs_per_second: PositiveFloat = 5
    cached_workflows: int = Field(600, ge=16)
    vector_index: bool | None = None
    vector_index_rows: PositiveInt = 20_000
    max_inbox: PositiveInt = 10_000
    max_upload_bytes: PositiveInt = 200 * 1024 * 1024
    max_import_bytes: PositiveInt = 16 * 1024**3
    max_body_bytes: PositiveInt = 32 * 1024 * 1024

    @property
    def provider_variables(self) -> dict[str, SecretStr]:
        return self._provider_variables

    @field_validator("web_search_url", "web_search_key")
    @classmethod
    def _as_the_service_needs(cls, value: object, info: ValidationInfo) -> object:
        needed = {"searxng": "web_search_url", "tavily": "web_search_key"}.get(
            service := info.data.get("web_search", "")
        )
        if not value and info.field_name == needed:
            raise ValueError(f"must be set for {service}")
        return value

    @field_validator("oidc_audience")
    @classmethod
    def _goes_with_an_issuer(cls, audience: str | None, info: ValidationInfo) -> str | None:
        if "oidc_issuer" in info.data and bool(audience) != bool(info.data["oidc_issuer"]):
            raise ValueError("and PERDURE_OIDC_ISSUER must be set together")
        return audience

    @field_validator("limits")
    @classmethod
    def _of_known_providers(cls, limits: dict[str, ProviderLimits], info: ValidationInfo) -> dict[str, ProviderLimits]:
        """A variable's name cannot hold the hyphen of `openai-proxy`."""
        known = {name.replace("-", "_"): name for name in (*_PROVIDERS, *info.data.get("endpoints", ()))}
        if unknown := [name for name in limits if name.replace("-", "_") not in known]:
            raise ValueError(f"there is no provider {unknown[0]}. There are {', '.join(known.values())}")
        return {known[name.replace("-", "_")]: each for name, each in limits.items()}


def load_settings(**overrides: Any) -> Settings:
    try:
        return Settings(**{name: value for name, value in overrides.items() if value is not None})
    except ValidationError as error:
        violations = [{**violation, "loc": [_variable(violation["loc"])]} for violation in error.errors()]
        raise SetupError(describe_violations(violations)) from None
    except SettingsError as error:
        raise SetupError(f"{error}: {error.__cause__}") from None


def unknown_variables() -> list[str]:
    """The `PERDURE_` variables that are no setting.

    Probably misspelt. They are not refused, since Kubernetes sets such names for a service called perdure.
    """
    known = {_variable((name,)) for name in (*Settings.model_fields, "url")}
    return sorted(name for name in os.environ if name.startswith("PERDURE_") and name.split("__")[0] not in known)


def _variable(location: tuple[str | int, ...]) -> str:
    name = "__".join(map(str, location))
    return name if name.isupper() else f"PERDURE_{name.upper()}"

"""Every setting, read from the environment. docs/settings.md is made from the comments and docstrings in `Settings`."""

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

    # Models
    model: str | None = None
    """The model of agents that name none, and the one that `chat` and `demo` pick. Without it, they pick the first
    that `GET /v1/models/` lists."""
    endpoints: dict[str, NamedEndpoint] = Field(default_factory=dict)
    """[An endpoint of your own](providers.md#an-endpoint-of-your-own), or changes to a provider, as
    `PERDURE_ENDPOINTS__<NAME>__URL` and the like."""
    local_model_url: HttpUrl | None = None
    """A server that answers for `local/` handles, in place of [the one that Perdure
    runs](providers.md#a-local-model)."""
    fallback_model: str | None = None
    """[For outages](operations.md#providers-limits-and-outages), if the agent has no `fallback_model`."""
    fallback_after_seconds: PositiveFloat = 10
    """How long a provider fails before a run turns to that."""
    limits: dict[str, ProviderLimits] = Field(default_factory=dict)
    """[Calls to a provider](operations.md#providers-limits-and-outages) from all processes, as
    `PERDURE_LIMITS__<PROVIDER>__CONCURRENT` and `…__PER_MINUTE`. For `openai-proxy`, write `OPENAI_PROXY`."""
    prices: dict[Annotated[str, AfterValidator(_handle_pattern)], Price] = Field(default_factory=dict)
    """[Your own prices](fleets.md#prices), as JSON, for models whose price is unknown or differs."""
    budget_webhook_url: HttpUrl | None = None
    """Is told when [a budget](on-call.md#bound-it-in-dollars-and-run-it-again) is 80% spent."""
    agent_tokens_per_day: PositiveInt | None = None
    """[The most that any agent may use](operations.md#limits-on-an-agent)."""
    embedding: str = LOCAL_EMBEDDING
    """The embedding model of agents that name none. Any provider's but Anthropic's can be used. The local one needs
    no key, is trained on English, and reads a text's first 512 tokens. See [Embeddings](providers.md#embeddings)."""

    # The data folder
    data_dir: Folder = Field(default_factory=_data_dir)
    """The local Postgres's and Temporal's data, `logs/`, and `secret.key`. By default `~/.local/share/perdure`, or
    for root `/var/lib/perdure`."""
    cache_dir: Folder = Field(default_factory=_cache_dir)
    """Downloaded programs and models, about 1 GB, which are safe to delete while nothing runs. By default
    `~/.cache/perdure`, or for root `/var/cache/perdure`."""
    temporal_port: int | None = Field(None, ge=1, le=65535)
    """The local Temporal's port, which `serve` prints. By default a free one, and from then on the same."""

    # Your own Postgres and Temporal
    database_url: SecretStr | None = None
    """A libpq URL. Give Perdure a database of its own, with pgvector 0.8 or newer and btree_gist available. It uses
    `LISTEN`, so a pooler must be in session mode. Without it, Postgres runs locally."""
    temporal_address: str | None = None
    """`host:port`. Without it, Temporal runs locally."""
    temporal_namespace: str = "default"
    """Your own workers must use the same."""
    temporal_api_key: SecretStr | None = None
    """For Temporal Cloud, which was never tried."""
    temporal_tls: bool | None = None
    """By default, it is on if there is a key or any of the next four."""
    temporal_tls_cert: FilePath | None = None
    """The PEM file of a client certificate."""
    temporal_tls_key: FilePath | None = None
    """The PEM file of its key."""
    temporal_tls_ca: FilePath | None = None
    """The PEM file of a private authority."""
    temporal_tls_server_name: str | None = None
    """The name to verify."""
    temporal_codec: ImportString[Any] | None = None
    """`module:object` of a `PayloadCodec`, to encrypt what goes to and from your own workers and workflows. Give
    them the same one."""
    temporal_ui_url: HttpUrl | None = None
    """Where the inspector links a run's workflow to. By default, the local one's."""
    api_key: SecretStr | None = None
    """A [key](operations.md#keys-and-tenants) of the default tenant. `--host` needs this or a stored one, unless it
    is loopback."""
    public_url: HttpUrl | None = None
    """The address in callback URLs. By default, where it listens. A worker that does not know it gives a path, which
    `WorkerTools` completes."""
    allowed_origins: Annotated[list[Origin], NoDecode, BeforeValidator(_comma_separated)] = []
    """The origins whose pages may call the API, separated by commas, or `*`."""
    nexus_endpoints: Annotated[dict[str, str], NoDecode, BeforeValidator(_tenants_by_endpoint)] = {}
    """[Nexus endpoints](services.md#nexus), each with its tenant: `support=acme,orders=default`."""
    task_queue: str = "perdure"
    """Deployments that share a namespace need one each. [It cannot simply be
    changed](operations.md#what-a-start-refuses)."""
    database_connections: PositiveInt = 16
    """For each process. Each uses one more to listen, and up to four for exports, imports and the like."""
    query_seconds: PositiveFloat = 30
    """How long a statement may take. A connection that stays silent past that is closed. Large work gets an hour."""

    # Identity and audit
    oidc_issuer: Annotated[HttpUrl, AfterValidator(_safe_from_listeners)] | None = None
    """Turns on [single sign-on](operations.md#single-sign-on). It needs `https`, unless it is on loopback."""
    oidc_audience: str | None = Field(None, validate_default=True)
    """What a token's `aud` must have."""
    oidc_roles_claim: str = "roles"
    """A list, or a text with spaces, as `scope` is. Here and below, a name with dots is a path, unless the token has
    a claim of that very name."""
    oidc_groups_claim: str = "groups"
    """For [the rules of approvals](rules.md#who-may-approve)."""
    oidc_subject_claim: str = "sub"
    """What names a person. Choose none that they can change. `email` needs `email_verified`."""
    oidc_tenant_claim: str | None = None
    """It must name one tenant, which `perdure keys create --tenant` has made. Without it, all are of the tenant
    `default`."""
    oidc_customer_key: Annotated[str, AfterValidator(_with_subject)] | None = None
    """The key of a customer's agent, with `{subject}` in it. Without it, a token with no role is refused."""
    oidc_customer_template: str | None = None
    """What a customer's missing agent is created from."""
    oidc_client_id: str | None = None
    """The inspector's client."""
    oidc_client_secret: SecretStr | None = None
    """Its secret, unless it is a public client."""
    oidc_sign_in_parameters: dict[str, str] = Field(default_factory=dict)
    """JSON, with what your provider needs to give a token for the audience, such as `resource`, `audience`, or
    another `scope` than `openid`."""
    audit_reads: bool = False
    """Put reads in [the audit log](operations.md#the-audit-log) too. An open inspector reads every few seconds."""
    audit_days: PositiveFloat | None = None
    """How long its entries are kept. By default, for ever."""
    old_secret_keys: SecretStr | None = None
    """Further keys that open secrets, with commas between, while you [change the
    key](operations.md#changing-the-secret-key)."""

    # Tools
    secret_key: SecretStr | None = None
    """A long random text that encrypts secrets. By default one is generated in the data folder, so set it when
    processes do not share that."""
    tool_network: bool = False
    """Whether Python tools share the host's network."""
    tool_client: ClientReach = ClientReach.TENANT
    """The furthest that a Python tool's [`client`](tools.md#safeguards) can be made to reach: `tenant`, `agent` or
    `none`."""
    tool_seconds: PositiveFloat = 180
    """The longest call of a Python or MCP tool."""
    tool_memory_mb: PositiveInt = 1024
    """The address space of each of a Python tool's processes."""
    tool_files_dir: Folder | None = None
    """Gives each agent's Python tools a lasting folder under this one, as their working directory. It outlasts the
    agent."""
    concurrent_tools: PositiveInt = 32
    """Python tools running at once in one process. More wait."""
    bubblewrap: Path | None = None
    """The path of `bwrap`. By default the system's, or else conda-forge's."""
    allow_unsandboxed_tools: bool = False
    """Where bubblewrap does not work, run Python tools anyway, with all the rights of the server's user."""
    allow_stdio_mcp: bool = False
    """Let API callers name commands to run as MCP servers, with no sandbox."""
    private_hosts: Annotated[list[str], NoDecode, BeforeValidator(_comma_separated)] = []
    """Private hosts that `fetch_webpage`, MCP and webhooks may reach: `host` or `host:port`, separated by commas, or
    `*`."""
    web_search: Literal["searxng", "tavily"] | None = None
    """[The service behind `web_search`](tools.md#searching-the-web): `searxng` or `tavily`."""
    web_search_url: HttpUrl | None = Field(None, validate_default=True)
    """Its address."""
    web_search_key: HeaderValue | None = Field(None, validate_default=True)
    """Its key."""
    task_depth: PositiveInt = 2
    """How deep [delegated tasks](tools.md#delegating) nest."""
    tasks_per_turn: PositiveInt = 20
    """How many one turn gives in all."""
    task_seconds: PositiveFloat = 3600
    """How long each may take."""
    mcp_connect_seconds: PositiveFloat = 20
    """For connecting to an MCP server, and again for listing its tools."""
    tool_queue_seconds: PositiveFloat = 3600
    """How long a call waits for one of your own workers to take it."""
    tool_heartbeat_seconds: PositiveFloat = 30
    """How long such a worker may be silent before it counts as lost."""
    late_result_seconds: float = Field(45 * 24 * 3600, gt=0, le=LONGEST_WAIT_SECONDS)
    """How long [a late result or a workflow](jobs.md) may take, unless its tool has a `timeout_seconds`."""
    script_seconds: PositiveFloat = 30
    """How long [a script's](jobs.md#scripts) own code may run."""
    script_memory_mb: PositiveInt = 256
    """The memory that it may use."""
    script_calls: PositiveInt = 5_000
    """How many calls it may make."""
    approval_seconds: PositiveFloat = 7 * 24 * 3600
    """After this, a call that waits is denied."""
    approval_webhook_url: HttpUrl | None = None
    """Is told of [each new request for approval](rules.md#hearing-of-new-requests)."""

    # Other agents and services
    mail_hops: PositiveInt = 10
    """How far [one exchange](teams.md#budgets) between agents may go."""
    mail_messages: PositiveInt = 500
    """How many messages it may have."""
    mail_wait_seconds: PositiveFloat = 600
    """How long an agent waits for other agents' replies."""
    least_wakeup_seconds: PositiveFloat = 60
    """How soon an agent may wake itself."""
    webhook_retry_seconds: PositiveFloat = 3 * 24 * 3600
    """How long a webhook is tried."""

    # Search and files
    vector_index: bool | None = None
    """Whether large agents and archives each get an HNSW index. By default they do from pgvector 0.8.4. Earlier
    versions, the local one included, have faults in building and vacuuming these."""
    vector_index_rows: PositiveInt = 20_000
    """What counts as large. Vectors of over 4,000 dimensions are always scanned."""
    max_upload_bytes: PositiveInt = 200 * 1024 * 1024
    """The largest file."""
    max_import_bytes: PositiveInt = 16 * 1024**3
    """The largest agent file. It passes through the temporary folder, which needs room for about three times its
    size."""

    # Timing and capacity
    model_timeout_seconds: PositiveFloat = 600
    """How long a provider may send nothing, or only keep-alives, before the call is retried."""
    retry_first_seconds: PositiveFloat = 1
    """The first wait after a provider's fault. Each further one is twice as long."""
    retry_longest_seconds: PositiveFloat = 60
    """The longest of those."""
    retry_for_seconds: PositiveFloat = 24 * 3600
    """How long a run waits for its provider before it fails."""
    prompt_cache_seconds: PositiveFloat = 300
    """After this long, a provider's cache counts as cold."""
    heartbeat_seconds: PositiveFloat = 8
    """How long a dead worker keeps its model calls. A cancel reaches a call within half of this."""
    drain_seconds: PositiveFloat = 60
    """[On shutdown](operations.md#deploys), how long callers and model calls get to finish. A tool is always waited
    for."""
    idle_seconds: PositiveFloat = 300
    """An agent that has been idle for this long continues as new."""
    history_events: PositiveInt = 1000
    """So does one whose history is longer than this."""
    wake_sweep_seconds: PositiveFloat = 5
    """How often unfinished runs are looked for."""
    restore_sweep_seconds: PositiveFloat = 3600
    """How often one of the workers starts missing workflows. It is also done when a worker starts."""
    index_seconds: PositiveFloat = 2
    """How often new text is indexed, and sleep-time passes that are due are started."""
    stall_seconds: PositiveFloat = 120
    """A background loop that makes no progress for this long is started again."""
    ping_seconds: PositiveFloat = 15
    """The gap between keep-alives in a stream."""
    reload_seconds: float = Field(5, ge=1)
    """How long a [chat's](customers.md) reply goes on with no page reading it, so that a reload can resume it."""
    concurrent_activities: PositiveInt = 1000
    """Model calls and tools in flight on one worker."""
    tenant_runs_per_second: PositiveFloat = 5
    """How fast a worker starts one tenant's queued runs [while it has other tenants](operations.md#fair-shares)."""
    cached_workflows: int = Field(600, ge=16)
    """Workflows that a worker keeps in memory, at about 80 KB each. Any other is replayed when it has work."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """`debug`, `info`, `warning` or `error`."""
    log_format: Literal["json", "text"] = Field(default_factory=lambda: "text" if os.isatty(2) else "json")
    """`json` or `text`. By default `json`, and on a terminal `text`."""
    max_inbox: PositiveInt = 10_000
    """[Unfinished runs](operations.md#limits-on-an-agent) in a conversation."""
    max_body_bytes: PositiveInt = 32 * 1024 * 1024
    """The largest request body."""

    _provider_variables: dict[str, SecretStr] = PrivateAttr(default_factory=_read_provider_variables)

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

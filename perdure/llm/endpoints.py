"""Which server a model handle's provider stands for."""

from dataclasses import dataclass, field

from pydantic import SecretStr

from perdure.domain.errors import Invalid, NotFound
from perdure.domain.models import Model
from perdure.llm import anthropic_messages, chat_completions, openai_responses
from perdure.llm.wire import Dialect, can_reason
from perdure.settings import Settings

OPENAI_URL = "https://api.openai.com/v1"
ANTHROPIC_URL = "https://api.anthropic.com"
OLLAMA_URL = "http://127.0.0.1:11434"


@dataclass(frozen=True)
class Endpoint:
    name: str
    url: str
    api_key: str | None = field(repr=False)
    configured: bool = True  # The operator has set it up, so its models are listed.
    needs: str | None = None  # The variable without which it cannot be called.


def dialect_of(provider: str) -> Dialect:
    dialects: dict[str, Dialect] = {"openai": openai_responses, "anthropic": anthropic_messages}
    return dialects.get(provider, chat_completions)


def check_settings(model: Model) -> None:
    if not can_reason(model) and model.settings.reasoning_effort not in (None, "none", "minimal"):
        raise Invalid(f"{model.handle} does not reason, so it takes no `reasoning_effort`.")
    for name in dialect_of(model.provider).UNSUPPORTED:
        if getattr(model.settings, name) is not None:
            raise Invalid(f"The model setting `{name}` cannot be sent to {model.provider} models.")


class Endpoints:
    """In the order in which their models are suggested."""

    def __init__(self, settings: Settings) -> None:
        openai_key, openai_url = _secret(settings.openai_api_key), settings.openai_base_url
        anthropic_key, anthropic_url = _secret(settings.anthropic_api_key), settings.anthropic_base_url
        ollama_url = (settings.ollama_base_url or OLLAMA_URL).removesuffix("/v1") + "/v1"
        proxied = openai_url not in (None, OPENAI_URL)
        endpoints = [
            _hosted("anthropic", anthropic_url, ANTHROPIC_URL, anthropic_key, "ANTHROPIC_API_KEY"),
            Endpoint("openai-proxy", openai_url or "", openai_key, proxied, None if openai_url else "OPENAI_BASE_URL"),
            _hosted("openai", openai_url, OPENAI_URL, openai_key, "OPENAI_API_KEY"),
            Endpoint("ollama", ollama_url, None, configured=bool(settings.ollama_base_url)),
            *(Endpoint(name, named.url, _secret(named.api_key)) for name, named in settings.endpoints.items()),
        ]
        if settings.local_model_url:
            endpoints.insert(0, Endpoint("local", settings.local_model_url, None))
        self._local_model = settings.model if settings.local_model_url else None
        self._by_name = {endpoint.name: endpoint for endpoint in endpoints}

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


def _hosted(name: str, url: str | None, default_url: str, key: str | None, key_variable: str) -> Endpoint:
    return Endpoint(name, url or default_url, key, configured=bool(key), needs=None if key or url else key_variable)


def _secret(secret: SecretStr | None) -> str | None:
    return secret.get_secret_value().strip() if secret else None

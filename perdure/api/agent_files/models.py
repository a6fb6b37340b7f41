"""Which models an imported agent gets. Only handles carry over: endpoints are this server's."""

from contextlib import suppress

from perdure.api.agent_files.format import StoredAgent, as_far_as_valid, some
from perdure.api.dependencies import Scope
from perdure.api.server.model_shapes import LlmConfigInput, ModelSettingsInput, with_settings
from perdure.domain.base import Json
from perdure.domain.errors import Invalid, NotFound, Refusal
from perdure.domain.models.models import Model
from perdure.llm.endpoints import ANTHROPIC_URL, OPENAI_URL
from perdure.settings import LOCAL_EMBEDDING

_PORTABLE = ("parallel_tool_calls",)
_SETTINGS = (
    "max_tokens",
    "parallel_tool_calls",
    "temperature",
    "frequency_penalty",
    "enable_reasoner",
    "max_reasoning_tokens",
    "reasoning_effort",
    "effort",
    "verbosity",
)


async def is_usable(scope: Scope, handle: str) -> bool:
    with suppress(Refusal):
        await scope.models.catalog.confirms(handle)
        endpoint = scope.models.providers.endpoints.of(handle)
        return endpoint.configured or endpoint.name != "ollama"
    return False


async def fallback(scope: Scope, named: str | None, notes: list[str], where: str) -> str | None:
    if not named or await is_usable(scope, named):
        return named
    notes.append(f"{where}: its fallback model was left out, since {named} is not set up on this server.")
    return None


async def chat_model(scope: Scope, stored: StoredAgent, override: str | None, notes: list[str]) -> Model:
    config = stored.llm_config
    named = str(
        config.get("handle") or stored.rest.get("model") or f"{config.get('model_endpoint_type')}/{config.get('model')}"
    )
    if override:
        await scope.models.catalog.confirms(override)
    handle = override or await _nearest(scope, named, stored.name, notes)
    if str(config.get("model_endpoint") or "").rstrip("/").removesuffix("/v1") not in (
        "",
        ANTHROPIC_URL,
        OPENAI_URL.removesuffix("/v1"),
    ):
        notes.append(f"{stored.name}: the model endpoint in the file was not adopted.")
    wanted, accepted = _settings(stored, notes), dict[str, object]()
    if handle != named and (foreign := sorted(wanted.keys() - set(_PORTABLE))):
        notes.append(f"{stored.name}: the settings of {named} were left out ({', '.join(foreign)}).")
        wanted = some(wanted, *_PORTABLE)
    for name, value in wanted.items():
        try:
            await with_settings(scope.models.catalog, handle, {**accepted, name: value})
            accepted[name] = value
        except Invalid as refusal:
            notes.append(f"{stored.name}: left out {name}. {refusal}")
    return await with_settings(scope.models.catalog, handle, accepted)


async def _nearest(scope: Scope, named: str, agent: str, notes: list[str]) -> str:
    if await is_usable(scope, named):
        return named
    for default in (await scope.models.catalog.chat_models())[:1]:
        notes.append(f"{agent}: {named} is not set up on this server, so it uses {default.handle}.")
        return default.handle
    try:
        scope.models.providers.endpoints.of(named)
    except NotFound:
        raise Invalid(
            f"{agent} uses {named}, which this server does not have, and it has no other model. Give `model`."
        ) from None
    notes.append(f"{agent}: {named} is not set up on this server yet.")
    return named


def _settings(stored: StoredAgent, notes: list[str]) -> Json:
    if isinstance(given := stored.rest.get("model_settings"), dict):
        known = some(given, *(name for name in ModelSettingsInput.model_fields if name != "response_format"))
        return as_far_as_valid(ModelSettingsInput, known, notes, stored.name).settings()
    unused = {"model": "-", "model_endpoint_type": "-", "context_window": 100_000}
    return as_far_as_valid(LlmConfigInput, unused | some(stored.llm_config, *_SETTINGS), notes, stored.name).settings()


def embedding(scope: Scope, config: Json, override: str | None, notes: list[str], where: str) -> str:
    if override:
        return override
    default = scope.services.runtime.settings.embedding
    named = (
        str(config.get("handle") or f"{config.get('embedding_endpoint_type')}/{config.get('embedding_model')}")
        if config
        else default
    )
    if named in (default, LOCAL_EMBEDDING):
        return named
    with suppress(NotFound):
        scope.models.embedder.check_handle(named)
        if scope.models.providers.endpoints.of(named).configured:
            return named
    notes.append(f"{where}: {named} is not set up on this server, so it embeds with {default}.")
    return default

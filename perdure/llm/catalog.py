"""Which models exist, how large their windows are, and what their servers say of them."""

import asyncio
import re
import time
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, get_args

from perdure.domain.base import Json
from perdure.domain.errors import Invalid
from perdure.domain.models.models import Effort, Model, ModelSettings
from perdure.domain.models.profiles import ThinkingType
from perdure.domain.models.providers import PROVIDERS
from perdure.llm import model_settings
from perdure.llm.dialects.common import counted
from perdure.llm.endpoints import Endpoint
from perdure.llm.faults import ProviderFault
from perdure.llm.providers import Providers

# Larger windows cost more for every turn, so an agent gets one only by asking for it.
LARGEST_DEFAULT_WINDOW = 128_000
UNKNOWN_WINDOW = 30_000
OLLAMA_WINDOW = 16_384  # It takes the memory for a whole window when it loads a model.
SMALL_MODEL = 4_000_000_000  # Parameters. Below this, its calls are guided.
LISTING_SECONDS = 3
LISTING_LIFETIME_SECONDS = 60

_SUGGESTED = {
    "anthropic": ("claude-sonnet-5-6", "claude-opus-5-6", "claude-haiku-5-5"),
    "openai": ("gpt-6.1-terra", "gpt-6.2-sol", "gpt-6-luna"),
}
_WINDOW_FIELDS = (
    ("max_input_tokens",),
    ("max_model_len",),
    ("context_length",),
    ("max_context_length",),
    ("context_window",),
    ("meta", "n_ctx"),
)
_NOT_CHAT = re.compile(r"embed|whisper|tts|dall-e|moderation|transcribe|realtime|gpt-image|rerank")


class Catalog:
    """Lists the models that endpoints offer, and turns a handle into a `Model`."""

    def __init__(self, providers: Providers, preferred: str | None) -> None:
        self._providers = providers
        self._preferred = preferred
        self._listings: dict[str, tuple[float, dict[str, Json]]] = {}
        self._silent: set[str] = set()  # The endpoints whose last listing did not come in time.

    async def resolve(self, handle: str, settings: ModelSettings, carried: ModelSettings | None = None) -> Model:
        """Accepts any id of a known provider, and refuses a setting that the model does not take.

        `carried` are an agent's settings for its last model. They fill in for `settings`, where this one takes them.
        """
        endpoint, model_id = self._providers.endpoints.of(handle), handle.partition("/")[2]
        entry = await self._entry(endpoint, endpoint.profile(model_id).model_id or model_id)
        window = _stated_window(entry) or await asyncio.to_thread(_published_window, endpoint, model_id)
        model = Model(handle=handle, window=min(window, LARGEST_DEFAULT_WINDOW), listed=_facts(endpoint, entry))
        profile, asked = self._providers.endpoints.profile(model), settings.model_dump(exclude_none=True)
        settings = (carried or ModelSettings()).but(**asked)
        for name, reason in model_settings.refusals(settings, profile).items():
            # Letta's clients send a temperature of 1 unasked, which is also what such a model uses.
            if name in asked and (name, asked[name]) != ("temperature", 1):
                raise Invalid(f"The model setting `{name}` cannot be sent to {handle}{reason}.")
        return model.but(settings=model_settings.taken(settings, profile))

    async def confirms(self, handle: str) -> bool:
        """Whether a model is known to exist. Raises a Refusal if it is known not to, or cannot be called.

        A listing may leave out aliases, so a model is refused only by a server that describes another when asked.
        """
        endpoint, model_id = self._providers.endpoints.of(handle), handle.partition("/")[2]
        if endpoint.needs:
            raise Invalid(f"This server cannot call {handle}, since {endpoint.needs} is not set.")
        if endpoint.name == "local" or model_id in await self._listing(endpoint):
            return True
        if endpoint.name in self._silent:
            return False
        self._listings.pop(endpoint.name, None)  # It may have been added since.
        if not (listing := await self._listing(endpoint)) or endpoint.provider.cloud:
            return False
        with suppress(ProviderFault):
            if model_id in listing or await self._providers.has_model(endpoint, model_id, LISTING_SECONDS):
                return True
            is_complete = all(entry.get("owned_by") == "vllm" for entry in listing.values())
            if is_complete or await self._providers.has_model(endpoint, next(iter(listing)), LISTING_SECONDS):
                near = get_close_matches(model_id, listing, 1)
                raise Invalid(f"{endpoint.name} has no model {model_id}." + (f" It has {near[0]}." if near else ""))
        return False

    async def chat_models(self) -> list[Model]:
        """The first is the one to use when the user has named none."""
        handles = [self._preferred] if self._preferred else []
        for endpoint, listing in await self._all_listings():
            if endpoint.name == "local":
                continue  # Its one model is the preferred one.
            listed = [name for name, entry in listing.items() if not _NOT_CHAT.search(name) and _calls_tools(entry)]
            suggested = [name for name in _SUGGESTED.get(endpoint.name, ()) if name in listed or not listed]
            # A server that lists nothing usually has one model, and answers to any id.
            any_id = [] if listing or endpoint.provider.has_handle else ["default"]
            handles += [f"{endpoint.name}/{model_id}" for model_id in [*suggested, *listed] or any_id]
        return [await self.resolve(handle, ModelSettings()) for handle in dict.fromkeys(handles)]

    async def embedding_handles(self) -> list[str]:
        return [
            f"{endpoint.name}/{name}"
            for endpoint, listing in await self._all_listings()
            for name, entry in listing.items()
            if "embed" in name or "embedding" in _ollama_capabilities(entry)
        ]

    async def _all_listings(self) -> list[tuple[Endpoint, dict[str, Json]]]:
        endpoints = self._providers.endpoints.configured()
        return list(zip(endpoints, await asyncio.gather(*map(self._listing, endpoints)), strict=True))

    async def _entry(self, endpoint: Endpoint, model_id: str) -> Json:
        if endpoint.dialect == "ollama":  # Asked each time: the model may just have been pulled, or be named in short.
            return await self._described(endpoint, {"id": model_id})
        listing = await self._listing(endpoint)
        only = next(iter(listing.values())) if len(listing) == 1 else {}
        # llama.cpp answers to any id with the one model that it has.
        return listing.get(model_id.removeprefix("models/"), only if only.get("owned_by") == "llamacpp" else {})

    async def _listing(self, endpoint: Endpoint) -> dict[str, Json]:
        expiry, listing = self._listings.get(endpoint.name, (0.0, {}))
        if endpoint.configured and time.monotonic() > expiry:
            asked_at = time.monotonic()
            self._silent.discard(endpoint.name)
            try:
                entries = await self._providers.list_models(endpoint, LISTING_SECONDS)
            except ProviderFault:
                entries = []  # Many servers have no such route, and an agent can be made during an outage.
                if time.monotonic() - asked_at >= LISTING_SECONDS:
                    self._silent.add(endpoint.name)
            if endpoint.dialect == "ollama":
                entries = [await self._described(endpoint, entry) for entry in entries]
            listing = {entry["id"].removeprefix("models/"): entry for entry in entries}  # Gemini's prefix.
            self._listings[endpoint.name] = (time.monotonic() + LISTING_LIFETIME_SECONDS, listing)
        return listing

    async def _described(self, endpoint: Endpoint, entry: Json) -> Json:
        """An Ollama model's entry, with what it can do and the window to ask for."""
        shown: Json = {}
        with suppress(ProviderFault):
            shown = await self._providers.describe_ollama_model(endpoint, entry["id"], LISTING_SECONDS)
        info = shown.get("model_info") or {}
        longest = counted(info, f"{info.get('general.architecture')}.context_length") or LARGEST_DEFAULT_WINDOW
        own = re.search(r"^num_ctx\s+(\d+)", shown.get("parameters") or "", re.MULTILINE)
        window = min(int(own[1]) if own else OLLAMA_WINDOW, longest)
        return {
            **entry,
            "context_length": window,
            "size": counted(info, "general.parameter_count"),
            **{name: shown.get(name) for name in ("capabilities", "parameters")},
        }


def _ollama_capabilities(entry: Json) -> list[str]:
    return found if isinstance(found := entry.get("capabilities"), list) else []


def _calls_tools(entry: Json) -> bool:
    """True unless the server says that it does not. Only Ollama's list of capabilities is complete."""
    known = _ollama_capabilities(entry) if "context_length" in entry else []
    return not known or "tools" in known


def _facts(endpoint: Endpoint, entry: Json) -> Json:
    """The fields of a profile that a model's entry in its server's listing tells."""
    capabilities = entry.get("capabilities")
    if endpoint.dialect == "ollama" and capabilities:
        facts: Json = {"images": "vision" in capabilities} | ({} if "thinking" in capabilities else {"efforts": []})
        facts |= {"guided_calls": True} if 0 < entry["size"] < SMALL_MODEL else {}
        # Ollama's own penalty falls on the tag that opens a call, since the prompt has just shown it.
        unpenalized = "repeat_penalty" not in (entry.get("parameters") or "")
        return facts | ({"extra_body": {"options": {"repeat_penalty": 1}}} if unpenalized else {})
    if endpoint.dialect == "messages" and isinstance(capabilities, dict):
        facts = {}
        if types := (capabilities.get("thinking") or {}).get("types"):
            facts["thinking_types"] = _supported(types, get_args(ThinkingType))
            if "adaptive" not in facts["thinking_types"]:
                facts["thinks_by_default"] = False
        if levels := capabilities.get("effort"):
            facts["efforts"] = _supported(levels, get_args(Effort))
        return facts
    owners = {each.owner: each.facts for each in PROVIDERS.values() if each.owner}
    facts = owners.get(entry.get("owned_by", ""), {}) if endpoint.provider_name == "generic" else {}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in facts.items()}


def _supported(capabilities: Json, names: tuple[Any, ...]) -> list[str]:
    return [name for name in names if (capabilities.get(name) or {}).get("supported")]


def _stated_window(entry: Json) -> int:
    return next(filter(None, (counted(entry, *path) for path in _WINDOW_FIELDS)), 0)


def _published_window(endpoint: Endpoint, model_id: str) -> int:
    from genai_prices.data_snapshot import get_snapshot

    try:
        _, published = get_snapshot().find_provider_model(endpoint.model_behind(model_id), None, None, None)
    except LookupError:
        published = None
    large = endpoint.name in PROVIDERS and (endpoint.provider.cloud or endpoint.provider.key_variable)
    return (published and published.context_window) or (LARGEST_DEFAULT_WINDOW if large else UNKNOWN_WINDOW)

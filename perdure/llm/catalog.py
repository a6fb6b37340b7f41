"""Which models exist, and how large their windows are."""

import asyncio
import re
import time

from perdure.domain.base import Json
from perdure.domain.models import Model, ModelSettings
from perdure.llm.endpoints import Endpoint, check_settings
from perdure.llm.faults import ProviderFault
from perdure.llm.providers import Providers
from perdure.llm.wire import counted

# Larger windows cost more for every turn, so an agent gets one only by asking for it.
LARGEST_DEFAULT_WINDOW = 128_000
UNKNOWN_WINDOW = 30_000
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
    ("context_window",),
    ("meta", "n_ctx"),
)
_NOT_CHAT = re.compile(r"embed|whisper|tts|dall-e|moderation|transcribe|realtime|gpt-image|rerank")


class Catalog:
    def __init__(self, providers: Providers, preferred: str | None) -> None:
        self._providers = providers
        self._preferred = preferred
        self._listings: dict[str, tuple[float, dict[str, Json]]] = {}

    async def resolve(self, handle: str, settings: ModelSettings) -> Model:
        """Accepts any id of a known provider."""
        endpoint, model_id = self._providers.endpoints.of(handle), handle.partition("/")[2]
        entry = (await self._listing(endpoint)).get(model_id, {})
        window = _stated_window(entry) or await asyncio.to_thread(_published_window, endpoint.name, model_id)
        model = Model(handle=handle, window=min(window, LARGEST_DEFAULT_WINDOW), settings=settings)
        check_settings(model)
        return model

    async def chat_models(self) -> list[Model]:
        """The first is the one to use when the user has named none."""
        handles = [self._preferred] if self._preferred else []
        for endpoint, listing in await self._all_listings():
            if endpoint.name == "local":
                continue  # Its one model is the preferred one.
            listed = [model_id for model_id in listing if not _NOT_CHAT.search(model_id)]
            suggested = [name for name in _SUGGESTED.get(endpoint.name, ()) if name in listed or not listed]
            # A server that lists nothing usually has one model, and answers to any id.
            handles += [f"{endpoint.name}/{model_id}" for model_id in [*suggested, *listed] or ["default"]]
        return [await self.resolve(handle, ModelSettings()) for handle in dict.fromkeys(handles)]

    async def embedding_handles(self) -> list[str]:
        listings = await self._all_listings()
        return [f"{endpoint.name}/{name}" for endpoint, listing in listings for name in listing if "embed" in name]

    async def _all_listings(self) -> list[tuple[Endpoint, dict[str, Json]]]:
        endpoints = self._providers.endpoints.configured()
        return list(zip(endpoints, await asyncio.gather(*map(self._listing, endpoints)), strict=True))

    async def _listing(self, endpoint: Endpoint) -> dict[str, Json]:
        expiry, listing = self._listings.get(endpoint.name, (0.0, {}))
        if endpoint.configured and time.monotonic() > expiry:
            try:
                listing = {entry["id"]: entry for entry in await self._providers.list_models(endpoint, LISTING_SECONDS)}
            except ProviderFault:
                listing = {}  # Many servers have no such route, and an agent can be made during an outage.
            self._listings[endpoint.name] = (time.monotonic() + LISTING_LIFETIME_SECONDS, listing)
        return listing


def _stated_window(entry: Json) -> int:
    return next(filter(None, (counted(entry, *path) for path in _WINDOW_FIELDS)), 0)


def _published_window(provider: str, model_id: str) -> int:
    from genai_prices.data_snapshot import get_snapshot

    try:
        _, published = get_snapshot().find_provider_model(model_id, None, None, None)
    except LookupError:
        published = None
    return (published and published.context_window) or (
        LARGEST_DEFAULT_WINDOW if provider in _SUGGESTED else UNKNOWN_WINDOW
    )

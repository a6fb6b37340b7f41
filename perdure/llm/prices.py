"""What a model's tokens cost in US dollars: as the operator has set, or else by the `genai-prices` package."""

from datetime import datetime
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import TYPE_CHECKING

from perdure.domain.base import now
from perdure.domain.errors import NotFound
from perdure.domain.runs.steps import Usage
from perdure.llm.endpoints import Endpoints
from perdure.settings import Price

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

# The package's names for our providers, where they differ.
_LISTED_AS = {"gemini": "google", "vertex": "google", "kimi": "moonshotai", "xai": "x-ai", "bedrock": "aws"}
_NOT_LISTED = ("ollama", "vllm", "lmstudio", "llamacpp", "generic", "foundry")


class Prices:
    """Prices calls. None means that a price is unknown."""

    def __init__(self, endpoints: Endpoints, own: dict[str, Price]) -> None:
        self._endpoints = endpoints
        self._own = own

    def cost(self, handle: str, usage: Usage, at: datetime) -> float | None:
        """The cost of one call."""
        own = self.own_cost(handle, usage)
        return self._list_price(handle, usage, at) if own is None else own

    def knows(self, handle: str) -> bool:
        return self.cost(handle, Usage(prompt_tokens=1), now()) is not None

    def own_cost(self, handle: str, usage: Usage) -> float | None:
        """The cost by the operator's prices. They have no tiers, so this can be the usage of many calls."""
        if not (patterns := [each for each in self._own if each == handle or fnmatchcase(handle, each)]):
            return None
        price = self._own[handle if handle in self._own else max(patterns, key=len)]
        fresh = max(usage.prompt_tokens - usage.cached_tokens - usage.cache_write_tokens, 0)
        parts = [
            (fresh, price.input),
            (usage.cached_tokens, price.cached_input),
            (usage.cache_write_tokens, price.cache_write),
            (usage.completion_tokens, price.output),
        ]
        return sum(tokens * (price.input if rate is None else rate) for tokens, rate in parts) / 1e6

    def _list_price(self, handle: str, usage: Usage, at: datetime) -> float | None:
        try:
            endpoint = self._endpoints.of(handle)
        except NotFound:
            return None
        provider_id = _LISTED_AS.get(endpoint.provider_name, endpoint.provider_name)
        model_id = endpoint.model_behind(handle.partition("/")[2])
        if provider_id in _NOT_LISTED or not (listed := _listed(provider_id, model_id)):
            return None
        from genai_prices import Usage as ListedUsage

        provider, model = listed
        try:
            used = ListedUsage(
                input_tokens=usage.prompt_tokens,
                output_tokens=usage.completion_tokens,
                cache_read_tokens=usage.cached_tokens,
                cache_write_tokens=usage.cache_write_tokens,
            )
            return float(model.calc_price(used, provider, genai_request_timestamp=at).total_price)
        except ValueError:  # The provider's counts contradict each other.
            return None


def warm_up() -> None:
    """Loads the package's tables, which takes a while."""
    _listed("openai", "")


@lru_cache(1_000)
def _listed(provider_id: str, model_id: str) -> "tuple[Provider, ModelInfo] | None":
    from genai_prices.data_snapshot import get_snapshot

    try:
        return get_snapshot().find_provider_model(model_id, None, provider_id, None)
    except LookupError:
        return None

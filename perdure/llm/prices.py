"""What a model's tokens cost, by the `genai-prices` package."""

from datetime import datetime

from perdure.domain.steps import Usage


def cost(handle: str, usage: Usage, at: datetime) -> float | None:
    """The list price of some usage in US dollars, if the `genai-prices` package knows the model."""
    import genai_prices

    provider, _, model_id = handle.partition("/")
    if provider not in ("openai", "anthropic"):
        return None
    used = genai_prices.Usage(
        input_tokens=usage.prompt_tokens,
        output_tokens=usage.completion_tokens,
        cache_read_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
    )
    try:
        return float(
            genai_prices.calc_price(used, model_id, provider_id=provider, genai_request_timestamp=at).total_price
        )
    except (LookupError, ValueError):
        return None

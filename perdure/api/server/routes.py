"""Routes about the server as a whole."""

from typing import Annotated, Literal

from fastapi import Query

from perdure.api import routing
from perdure.api.dependencies import Caller
from perdure.api.server.model_shapes import EmbeddingConfig, LlmConfig, provider_type
from perdure.api.shapes import Input, PageQuery
from perdure.settings import LOCAL_EMBEDDING
from perdure.store.agents import agents, secrets

routes = routing.router("server")


class ModelQuery(Input):
    provider_name: str | None = None
    provider_type: str | None = None
    provider_category: list[Literal["base", "byok"]] = ["base"]


class ModelResponse(LlmConfig):
    name: str
    display_name: str
    provider_type: str
    provider_category: Literal["base"] = "base"
    model_type: Literal["llm"] = "llm"
    max_context_window: int


class EmbeddingModelResponse(EmbeddingConfig):
    name: str
    display_name: str
    provider_name: str
    provider_type: str
    model_type: Literal["embedding"] = "embedding"


class TagQuery(PageQuery):
    order_by: Literal["name"] = "name"
    name: str | None = None
    query_text: str | None = None


@routes.get("/models/")
async def list_models(caller: Caller, query: Annotated[ModelQuery, Query()]) -> list[ModelResponse]:
    """The models of the providers that are set up, with the suggested one first. Other ids work too."""
    return [
        ModelResponse(
            **dict(LlmConfig.of(model, model.window)),
            name=model.id,
            display_name=model.id,
            provider_type=provider_type(model.provider),
            max_context_window=model.window,
        )
        for model in await caller.models.catalog.chat_models()
        if query.provider_name in (None, model.provider)
        and query.provider_type in (None, provider_type(model.provider))
        and "base" in query.provider_category
    ]


@routes.get("/models/embedding")
async def list_embedding_models(caller: Caller) -> list[EmbeddingModelResponse]:
    default, listed = caller.services.runtime.settings.embedding, await caller.models.catalog.embedding_handles()
    return [
        EmbeddingModelResponse(
            **dict(config),
            name=config.embedding_model,
            display_name=config.embedding_model,
            provider_name=config.handle.partition("/")[0],
            provider_type=config.embedding_endpoint_type,
        )
        for config in map(EmbeddingConfig.of, dict.fromkeys([default, LOCAL_EMBEDDING, *listed]))
    ]


@routes.get("/tags/")
async def list_tags(caller: Caller, query: Annotated[TagQuery, Query()]) -> list[str]:
    """The tags on agents and blocks."""
    async with caller.database.connection() as conn:
        return await agents.tags(
            conn, caller.tenant_id, query.name or query.query_text, query.page(caller.tenant_id, "asc")
        )


@routes.get("/webhooks/secret")
async def retrieve_webhook_secret(caller: Caller) -> dict[str, str]:
    """What webhooks are signed with, in the Standard Webhooks scheme."""
    async with caller.database.connection() as conn:
        return {"secret": await secrets.webhook_secret(conn, caller.services.runtime.vault, caller.tenant_id)}


@routes.post("/webhooks/secret")
async def rotate_webhook_secret(caller: Caller) -> dict[str, str]:
    """Replaces the secret. Retries of earlier webhooks are signed with the new one."""
    async with caller.database.connection() as conn:
        return {
            "secret": await secrets.webhook_secret(conn, caller.services.runtime.vault, caller.tenant_id, rotate=True)
        }

"""Letta's shapes for blocks."""

from typing import Annotated

from pydantic import BaseModel, Field

from perdure.api.shapes import MAX_INT, Document, Input, Name, PageQuery, Tags
from perdure.domain.base import Json
from perdure.domain.memory.blocks import Block
from perdure.memory.blocks import BlockFilter

MAX_BLOCK_LIMIT = 10_000_000
_DESCRIPTIONS = {"human": "What you know about the person you talk with.", "persona": "Who you are and how you behave."}
AgentCount = Annotated[int, Field(ge=0, le=MAX_INT)]


class BlockFields(Input):
    unsupported = (
        *("base_template_id", "deployment_id", "entity_id", "hidden", "is_template"),
        *("preserve_on_migration", "project_id", "template_id", "template_name"),
    )

    label: Name | None = None
    value: str | None = None
    description: str | None = Field(None, max_length=10_000)
    limit: int | None = Field(None, ge=1, le=MAX_BLOCK_LIMIT, description="In characters. 100,000 by default.")
    read_only: bool | None = None
    tags: Tags | None = None
    metadata: Document | None = None

    def changes(self) -> Json:
        return self.given(*BlockFields.model_fields)


Version = Annotated[int, Field(ge=1, lt=MAX_INT)]


class BlockUpdate(BlockFields):
    if_version: Version | None = Field(None, description="Ours. The change is refused unless the block is at this one.")


class RestoreRequest(Input):
    version: Version
    if_version: Version | None = Field(None, description="The change is refused unless it is at this one now.")


class BlockCreate(BlockFields):
    without_effect = ("id", "version")  # Of a block that was read and is sent as the model for a new one.

    label: Name
    value: str

    def block(self) -> Block:
        return Block.model_validate({"description": _DESCRIPTIONS.get(self.label), **self.changes()})


class BlockQuery(PageQuery):
    unsupported = ("identifier_keys", "identity_id", "name", "project_id", "templates_only")

    label: str | None = None
    label_search: str | None = None
    description_search: str | None = None
    value_search: str | None = None
    tags: list[str] = []
    match_all_tags: bool = False
    connected_to_agents_count_gt: AgentCount | None = None
    connected_to_agents_count_lt: AgentCount | None = None
    connected_to_agents_count_eq: list[AgentCount] = []

    def filter(self) -> BlockFilter:
        searches = self.given("label_search", "description_search", "value_search")
        return BlockFilter(
            label=self.label,
            containing={name.removesuffix("_search"): text for name, text in searches.items()},
            tags=self.tags,
            match_all_tags=self.match_all_tags,
            agents_above=self.connected_to_agents_count_gt,
            agents_below=self.connected_to_agents_count_lt,
            agents_among=self.connected_to_agents_count_eq,
        )


class BlockResponse(BaseModel):
    id: str
    label: str
    value: str
    description: str | None
    limit: int
    read_only: bool
    tags: list[str]
    metadata: Json | None
    version: int

    @classmethod
    def of(cls, block: Block) -> "BlockResponse":
        return cls(**dict(block))

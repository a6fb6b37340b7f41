"""A response format as callers write it, over REST or in a signal."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, model_validator

from perdure.domain.base import Json, at_most_bytes
from perdure.domain.models.models import ResponseFormat

MAX_TURN_SCHEMA_BYTES = 64 * 1024  # It goes into the conversation, and into each step's record.

TurnSchema = Annotated[Json, at_most_bytes(MAX_TURN_SCHEMA_BYTES)]


class AskedFormat(BaseModel, extra="forbid"):
    """`json_schema` is bare, or wrapped as `{name, schema, strict}`."""

    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: TurnSchema | None = None

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if self.type and (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("`json_schema` is required for that type, and for no other")
        return self

    def unchecked(self) -> ResponseFormat | None:
        """None is prose."""
        if self.json_schema is None:
            return ResponseFormat() if self.type == "json_object" else None
        if not isinstance(schema := self.json_schema.get("schema"), dict):
            return ResponseFormat(json_schema=self.json_schema)
        name, strict = str(self.json_schema.get("name") or "response"), self.json_schema.get("strict")
        return ResponseFormat(json_schema=schema, name=name, strict=None if strict is None else bool(strict))

"""The base of all records, and small helpers that every layer uses."""

from datetime import UTC, datetime
from typing import Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict
from pydantic_core import to_json

Json = dict[str, Any]


class Record(BaseModel):
    """An immutable value. Unknown fields are ignored, so that older code reads what newer code wrote."""

    model_config = ConfigDict(frozen=True)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


def now() -> datetime:
    return datetime.now(UTC)


def given(**fields: Any) -> Json:
    """The fields that are not None."""
    return {name: value for name, value in fields.items() if value is not None}


def at_most_bytes(limit: int) -> AfterValidator:
    """A field's limit on its size as JSON."""

    def check(value: Any) -> Any:
        if (size := len(to_json(value))) > limit:
            raise ValueError(f"takes {size:,} bytes as JSON, and the limit is {limit:,}")
        return value

    return AfterValidator(check)

"""What bounds a run: its steps, and dollars."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from perdure.domain.base import Record

DEFAULT_MAX_STEPS = 50
MOST_STEPS = 100_000

MaxSteps = Annotated[int, Field(ge=1, le=MOST_STEPS)]
Dollars = Annotated[float, Field(gt=0, le=10**9, strict=True)]


class Budget(Record, extra="forbid"):
    """US dollars, for a run with all that it causes, and for a day in UTC. With neither, there is no budget."""

    per_run: Dollars | None = None
    per_day: Dollars | None = None
    on_limit: Literal["wait", "fail"] = "fail"

    @model_validator(mode="after")
    def _has_an_amount(self) -> Self:
        if self.on_limit == "wait" and not self:
            raise ValueError("`on_limit` needs `per_run` or `per_day`")
        return self

    def __bool__(self) -> bool:
        return bool(self.per_run or self.per_day)

"""What requests' shapes share: paging, and the refusal of fields that are not served."""

from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from fastapi import Path
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, model_validator
from pydantic_core import to_json

from perdure.domain.base import Json
from perdure.domain.dates import YEARS
from perdure.domain.ids import id_pattern
from perdure.domain.paging import Page

T = TypeVar("T")
MAX_PAGE = 1_000
MAX_INT = 2**31 - 1
EVENT_STREAM: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}

AgentId = Annotated[str, Path(pattern=id_pattern("agent"))]
BlockId = Annotated[str, Path(pattern=id_pattern("block"))]
MessageId = Annotated[str, Path(pattern=id_pattern("message"))]
PassageId = Annotated[str, Path(pattern=id_pattern("passage"))]
RunId = Annotated[str, Path(pattern=id_pattern("run"))]
StepId = Annotated[str, Path(pattern=id_pattern("step"))]
ToolId = Annotated[str, Path(pattern=id_pattern("tool"))]

Name = Annotated[str, Field(min_length=1, max_length=256)]
Tags = Annotated[list[Name], Field(max_length=100), AfterValidator(lambda tags: list(dict.fromkeys(tags)))]
Order = Literal["asc", "desc"]

MAX_DOCUMENT_BYTES = 2**20
FROM_FILE = {"from_file": True}  # The context in which an agent file is checked.


def _not_too_large(value: T, info: ValidationInfo) -> T:
    """An agent file is excepted, since it may hold what was stored before there was a limit."""
    if info.context != FROM_FILE and (size := len(to_json(value))) > MAX_DOCUMENT_BYTES:
        raise ValueError(f"takes {size:,} bytes as JSON, and the limit is {MAX_DOCUMENT_BYTES:,}")
    return value


Small = Annotated[T, AfterValidator(_not_too_large)]
Document = Small[Json]


def _in_range(moment: datetime) -> datetime:
    if moment.year not in YEARS:
        raise ValueError(f"the year must be between {YEARS[0]} and {YEARS[-1]}")
    return moment


Moment = Annotated[datetime, AfterValidator(_in_range)]
UtcMoment = Annotated[Moment, AfterValidator(lambda moment: moment.replace(tzinfo=moment.tzinfo or UTC))]


class Input(BaseModel):
    """A request's body or query. Nothing is accepted and then dropped, and null means the same as absent."""

    model_config = ConfigDict(extra="forbid")

    unsupported: ClassVar[tuple[str, ...]] = ()  # Letta's fields that are refused, unless they are empty or off.
    without_effect: ClassVar[tuple[str, ...]] = ()  # Letta's fields whose value changes nothing here.

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_is_not_honoured(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if refused := [name for name in cls.unsupported if data.get(name) and data[name] != "false"]:
            raise ValueError(f"Perdure does not support {', '.join(f'`{name}`' for name in refused)}")
        dropped = (*cls.unsupported, *cls.without_effect)
        return {name: value for name, value in data.items() if value is not None and name not in dropped}

    def given(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


class Period(Input):
    since: UtcMoment | None = Field(None, description="Ours. A date or a time, in UTC unless it has a zone.")
    until: UtcMoment | None = Field(None, description="Ours. That moment itself is left out.")

    @model_validator(mode="after")
    def _runs_forward(self) -> Self:
        if self.since and self.until and self.since > self.until:
            raise ValueError("`since` is after `until`")
        return self


class PageQuery(Input):
    limit: int = Field(50, ge=1, le=MAX_PAGE)
    after: str | None = Field(None, description="An id. Only items later in the requested order are returned.")
    before: str | None = Field(None, description="An id. The items just before it are returned.")
    order: Order | None = None
    order_by: str = Field("created_at", pattern="^created_at$")

    def page(self, tenant_id: str, default: Order) -> Page:
        return Page(self.limit, (self.order or default) == "asc", self.after, self.before, tenant_id)


class LongPageQuery(PageQuery):
    limit: int = Field(100, ge=1, le=MAX_PAGE)


def order_from(ascending: bool) -> Order:
    return "asc" if ascending else "desc"

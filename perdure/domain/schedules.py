"""Messages that are sent at a set time, and when they are next due."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import Field

from perdure.domain.base import Record
from perdure.domain.errors import Invalid
from perdure.domain.ids import new_id
from perdure.domain.messages import Message
from perdure.domain.runs import RunOptions


class Schedule(Record):
    """Messages that an agent is sent once, or whenever a cron expression matches."""

    id: str = Field(default_factory=lambda: new_id("schedule"))
    tenant_id: str
    agent_id: str
    conversation_id: str
    messages: list[Message]
    options: RunOptions
    callback_url: str | None = None
    cron: str | None = None
    due_at: datetime
    by_agent: bool = False
    last_run_id: str | None = None


def next_match(cron: str, timezone: str, after: datetime) -> datetime:
    try:
        matches = (match.astimezone(UTC) for match in CronSim(cron, after.astimezone(ZoneInfo(timezone))))
        return next(match for match in matches if match > after)  # In a repeated hour, the first may be past.
    except CronSimError as error:
        raise Invalid(f"{cron!r} is not a cron expression, such as '30 8 * * MON-FRI': {error}.") from None
    except StopIteration:
        raise Invalid(f"The cron expression {cron!r} never matches.") from None

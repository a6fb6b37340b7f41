"""Messages that are sent at a set time, and when they are next due."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import AwareDatetime, Field

from perdure.domain.base import Record
from perdure.domain.errors import Invalid
from perdure.domain.ids import new_id
from perdure.domain.runs.messages import Message
from perdure.domain.runs.runs import RunOptions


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
    due_at: AwareDatetime
    by_agent: bool = False
    last_run_id: str | None = None


def next_match(cron: str, timezone: str, after: datetime) -> datetime:
    try:
        matches = _matches(cron, after.astimezone(ZoneInfo(timezone)))
        return next(match for match in matches if match > after)  # In a repeated hour, the first may be past.
    except CronSimError as error:
        raise Invalid(f"{cron!r} is not a cron expression, such as '30 8 * * MON-FRI': {error}.") from None
    except StopIteration:
        raise Invalid(f"The cron expression {cron!r} never matches.") from None


def _matches(cron: str, start: datetime) -> Iterator[datetime]:
    """Matches the minutes and the seconds apart, since cronsim allows for clock changes only with five fields."""
    expression = CronSim(cron, start)
    if len(fields := cron.split()) != 6:
        return (match.astimezone(UTC) for match in expression)
    minutes = CronSim(" ".join(fields[1:]), (start.astimezone(UTC) - timedelta(minutes=1)).astimezone(start.tzinfo))
    seconds = [timedelta(seconds=second) for second in sorted(expression.seconds)]
    return (minute.astimezone(UTC) + second for minute in minutes for second in seconds)

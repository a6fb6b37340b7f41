"""Dates and times as people and models write them. With no zone of its own, one is in the agent's."""

from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

from perdure.domain.base import now
from perdure.domain.errors import Invalid

YEARS = range(1000, 9001)  # Near the ends of the calendar, a change of time zone overflows.


def in_zone(moment: datetime, timezone: str) -> datetime:
    return moment if moment.tzinfo else moment.replace(tzinfo=ZoneInfo(timezone))


def parse_moment(written: str, timezone: str, time_of_day: time = time.min) -> datetime | None:
    """A bare date gets `time_of_day`. An empty text gives None."""
    if not (written := written.strip()):
        return None
    if written.lower() in ("today", "yesterday"):
        today = now().astimezone(ZoneInfo(timezone)).date()
        written = (today - timedelta(days=written.lower() == "yesterday")).isoformat()
    try:
        is_date = len(written) <= len("YYYY-MM-DD")
        moment = (
            datetime.combine(date.fromisoformat(written), time_of_day) if is_date else datetime.fromisoformat(written)
        )
    except ValueError:
        raise Invalid(f"{written!r} is not a date. Write YYYY-MM-DD or YYYY-MM-DDTHH:MM.") from None
    if moment.year not in YEARS:
        raise Invalid(f"The year of {written!r} must be between {YEARS[0]} and {YEARS[-1]}.")
    return in_zone(moment, timezone)

"""The day or month that a question names, if it names one in English or in ISO form."""

import re
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = "|".join(_MONTHS)
_DAY, _YEAR = r"(\d{1,2})(?:st|nd|rd|th)?", r"((?:19|20)\d\d)"
_WRITTEN = re.compile(rf"\b(?:{_DAY} (?:of )?)?({_MONTH})[a-z]{{0,6}}[.,]? (?:{_DAY},? ?)?(?:of )?{_YEAR}\b")
_ISO = re.compile(rf"\b{_YEAR}-(\d\d)(?:-(\d\d))?\b")
_RETOLD_WITHIN = timedelta(days=7)  # People speak of a day in the week that follows it.


def period_in(question: str, timezone: str) -> tuple[datetime, datetime] | None:
    if match := _WRITTEN.search(question.lower()):
        year, month, day = match[4], _MONTHS.index(match[2]) + 1, match[1] or match[3]
    elif match := _ISO.search(question):
        year, month, day = match[1], int(match[2]), match[3]
    else:
        return None
    try:
        start = datetime(int(year), month, int(day or 1), tzinfo=ZoneInfo(timezone))
    except ValueError:
        return None
    return start, start + timedelta(days=1 if day else 31) + _RETOLD_WITHIN

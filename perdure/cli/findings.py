"""The table that `perdure doctor` prints, a row at a time."""

from collections.abc import Awaitable, Callable

from perdure.cli.screen import say
from perdure.domain.errors import Refusal, SetupError
from perdure.starter.types import PerdureError


class Doubt(Exception):
    """Perdure works like this, but the operator should know."""


async def report(name: str, check: Callable[[], Awaitable[str]]) -> bool:
    """Runs a check and prints its finding. Returns whether it did not fail."""
    try:
        verdict, style, finding = "ok", "green", await check()
    except Doubt as doubt:
        verdict, style, finding = "warn", "yellow", str(doubt)
    except (SetupError, PerdureError, Refusal) as error:
        verdict, style, finding = "FAIL", "red", str(error)
    say(f"{verdict:6}", style, end="")
    say(f"{name:16}{finding}")
    return verdict != "FAIL"

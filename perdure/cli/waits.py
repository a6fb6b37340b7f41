"""Says why nothing happens, while a command waits for one of an agent's runs."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime

from perdure.cli.client import Client
from perdure.cli.screen import aside
from perdure.domain.base import Json
from perdure.starter.types import PerdureError

_LOOK_SECONDS = 2
_QUIET_SECONDS = 15  # An ordinary wait, for a model or a tool, is not worth a line before this.


def reason(client: Client, run_id: str) -> str | None:
    """A line on what a run waits for. None if it has ended, or if the server cannot say."""
    with suppress(PerdureError):
        if waits_for := client.get(f"/runs/{run_id}/standing")["waits_for"]:
            return f"Waiting for: {waits_for}"
    return None


@contextmanager
def explained(client: Client, agent_id: str, give_up_seconds: float | None = None) -> Iterator[None]:
    """Prints each new reason to standard error.

    Once a provider has failed for `give_up_seconds`, cancels the agent's runs and raises PerdureError with the cause.
    """
    watch = _Watch(client, agent_id, give_up_seconds)
    threading.Thread(target=watch.run, daemon=True).start()
    try:
        yield
    except PerdureError:
        if not watch.gave_up:
            raise
    finally:
        watch.ended.set()
    if watch.gave_up:
        raise PerdureError(watch.gave_up)


class _Watch:
    def __init__(self, client: Client, agent_id: str, give_up_seconds: float | None) -> None:
        self._client = client
        self._path = f"/agents/{agent_id}"
        self._give_up_seconds = give_up_seconds
        self._quiet_until = time.monotonic() + _QUIET_SECONDS
        self._told: str | None = None
        self.ended = threading.Event()
        self.gave_up: str | None = None

    def run(self) -> None:
        while not self.ended.wait(_LOOK_SECONDS):
            with suppress(PerdureError):  # The command's own request meets the same trouble, and reports it.
                if unfinished := self._client.get(f"{self._path}/inbox"):
                    self._look(next((run for run in unfinished if run["metadata"]["waiting"]), unfinished[0]))

    def _look(self, run: Json) -> None:
        waiting = run["metadata"]["waiting"]
        if not waiting and time.monotonic() < self._quiet_until:
            return
        note = reason(self._client, run["id"])
        if note and note != self._told and not self.ended.is_set():
            aside(note, "yellow")
        self._told = note
        if waiting and waiting["faults"] and self._give_up_seconds is not None:
            failing_for = datetime.fromisoformat(waiting["retry_at"]) - datetime.fromisoformat(waiting["since"])
            if failing_for.total_seconds() >= self._give_up_seconds:
                self.gave_up = f"The model failed {waiting['faults']} times in a row. {waiting['message']}"
                self._client.post(f"{self._path}/messages/cancel")

"""`perdure backup` and `restore`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from perdure.cli.options import DataDir
from perdure.cli.screen import say

if TYPE_CHECKING:
    from perdure.embedded.backups import Restored


def backup(file: Path, data_dir: DataDir = None) -> None:
    """Write the local data to a file. Perdure can keep running."""
    from perdure.embedded.backups import back_up
    from perdure.settings import load_settings

    back_up(settings := load_settings(data_dir=data_dir), file)
    print(f"Wrote {file}. It holds every conversation and secret, so keep it private.")
    if settings.secret_key:
        print("PERDURE_SECRET_KEY is not in it. Keep that too, or the secrets cannot be opened.")


def restore(
    file: Path,
    data_dir: DataDir = None,
    replaces: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The data folder that the backup came from, if it has moved.")
    ] = None,
    no_key: Annotated[
        bool, typer.Option("--no-key", help="The old folder is lost, and its server never had an API key.")
    ] = False,
) -> None:
    """Fill a data folder from a backup. What has since been revoked or erased stays so, if the old folder is there."""
    from perdure.embedded import backups
    from perdure.settings import load_settings

    settings = load_settings(data_dir=data_dir)
    restored = backups.restore(settings, file, replaces=replaces, lock=not no_key)
    say(f"Restored {settings.data_dir}. Its agents carry on once `perdure serve` runs there.")
    _print_outcome(restored)


def _print_outcome(restored: "Restored") -> None:
    outcome = restored.outcome
    say(f"- Agents: {outcome.agents}. API keys that work: {outcome.working_keys}.")
    say(f"- Runs that will go on: {outcome.unfinished_runs}. Schedules that are due: {outcome.due_schedules}.")
    if restored.old_folder:
        say(f"From the old data folder, {restored.old_folder}:")
        say(f"- Keys revoked again: {outcome.revoked_keys}. Newer keys brought along: {outcome.added_keys}.")
        say(f"- Erasures and purges repeated: {outcome.erasures}.")
        say(f"- Turns cancelled, because they have acted since: {outcome.stopped_turns}.")
        say(f"- Agents that were deleted without a purge, and are back: {outcome.undeleted_agents}.")
        say("All else is as it was at the backup, the agents' secrets too.")
    else:
        say(
            "The old data folder was not found, or cannot be read. So every key that was revoked after the backup "
            "works again, all that was erased after it is back, and those runs and schedules may repeat what a tool "
            "has done since. Check `perdure keys list` and erase it again, "
            "or restore anew with --replaces and that folder.",
            "yellow",
        )
    if outcome.new_key:
        say("The backup has no API key, and its server may have had one since. Every request now needs this one:")
        say(outcome.new_key)
    elif not outcome.has_keys:
        say("It has no stored API key. Unless PERDURE_API_KEY is set, it answers any program on this machine.")

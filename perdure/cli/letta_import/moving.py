"""Each agent arrives whole or not at all, so a second run goes on where the first stopped."""

import json
from collections import Counter

from perdure.cli.client import Client
from perdure.cli.letta_import import source
from perdure.cli.screen import aside, print_table, progress_bars, say
from perdure.domain.base import Json
from perdure.starter.types import PerdureError

_COUNTED = ("messages", "calls", "passages", "files", "blocks", "tools")


def move_fleet(origin: Client, target: Client | None, options: dict[str, str]) -> bool:
    """Copies a Letta server's agents.

    With no target it only counts. Returns whether everything arrived, tools aside.
    """
    fleet = source.listed(origin, "/agents/", include=["agent.managed_group"])
    helpers = {group["agent_ids"][0] for agent in fleet if (group := source.group_of(agent))}
    failures = (
        _copy(origin, target, [agent for agent in fleet if agent["id"] not in helpers], options) if target else {}
    )
    rows, complete = [], not failures
    with progress_bars() as bars:
        for agent in bars.track(fleet, description="Counting"):
            there, here = _counts(origin, agent["id"]), _counts(target, agent["id"]) if target else None
            short = there is None or (
                target is not None and (here is None or any(here[n] < there[n] for n in _COUNTED if n != "tools"))
            )
            cells = [_cell(name, there, here if target else there) for name in _COUNTED]
            rows.append([agent["id"], agent["name"], *cells, "INCOMPLETE" if short else "ok" if target else ""])
            complete &= not short
    print_table(["id", "name", *_COUNTED, ""], rows)
    for name, cause in failures.items():
        aside(f"{name}: {cause}", "red")
    if not target:
        say(f"{len(fleet)} agents would be copied. Nothing was written.")
    else:
        say(
            f"All {len(fleet)} agents are here."
            if complete
            else "Some did not arrive whole. Run this again to retry those that are missing."
        )
    return complete


def _copy(origin: Client, target: Client, fleet: list[Json], options: dict[str, str]) -> dict[str, str]:
    failures, there_already = {}, {agent["id"] for agent in target.every("/agents/")}
    form = {"keep_ids": "true", "append_copy_suffix": "false", "override_existing_tools": "false", **options}
    with progress_bars() as bars:
        for agent in bars.track([each for each in fleet if each["id"] not in there_already], description="Copying"):
            try:
                content = json.dumps(source.agent_file(origin, agent["id"])).encode()
                for note in target.request("POST", "/agents/import", files={"file": ("agent.af", content)}, form=form)[
                    "notes"
                ]:
                    aside(note)
            except PerdureError as error:
                failures[f"{agent['name']} ({agent['id']})"] = str(error)
    return failures


def _counts(server: Client, agent_id: str) -> Counter[str] | None:
    try:
        return source.counts(server, agent_id)
    except PerdureError:
        return None


def _cell(name: str, there: Counter[str] | None, here: Counter[str] | None) -> str:
    wanted, got = ("?" if each is None else each[name] for each in (there, here))
    return str(got) if got == wanted else f"{got} of {wanted}"

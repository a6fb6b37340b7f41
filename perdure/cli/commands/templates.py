"""`perdure apply` and `perdure templates ...`"""

import re
from difflib import unified_diff
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from perdure.cli.options import AgentName, ApiKey, AsJson, DataDir, Since, Url, connected
from perdure.cli.screen import aside, dollars, print_json, print_table, print_unified, say, when

if TYPE_CHECKING:
    from perdure.cli.client import Client
    from perdure.domain.base import Json

app = typer.Typer(help="Watch, promote and roll back the templates that `perdure apply` makes.", no_args_is_help=True)


def _share(written: str) -> float:
    found = re.fullmatch(r"(\d*\.?\d+) ?(%?)", written.strip())
    share = float(found[1]) / (100 if found[2] else 1) if found else None
    if share is None or share > 1 or written.strip() == "1":  # That could mean 1%, or all.
        raise typer.BadParameter("write it as a percentage up to 100%, such as 10%")
    return share


Name = Annotated[str, typer.Argument(metavar="TEMPLATE")]
Canary = Annotated[
    float | None, typer.Option(parser=_share, metavar="SHARE", help="Only for this share of the agents, such as 10%.")
]


def _route(name: str, *more: str) -> str:
    from perdure.starter.operations import path

    return path("templates", name, *more)


def apply(
    file: Annotated[Path, typer.Argument(help="A template in YAML.")],
    canary: Canary = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check it and show the difference, but change nothing.")
    ] = False,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Make a version of a template from a file, and roll it out."""
    from perdure.cli.template_files import as_yaml, load

    template, rollout = load(file), 1 if canary is None else canary
    with connected(url, api_key, data_dir) as client:
        plan = template.check(client, rollout)
        current = plan["current"]
        before = as_yaml(current["agent"]).splitlines() if current else []
        labels = (f"{template.name}@{current['version']}" if current else "nothing", str(file))
        print_unified("\n".join(unified_diff(before, as_yaml(plan["agent"]).splitlines(), *labels, lineterm="")))
        for note in plan["notes"]:
            aside(note, "yellow")
        if dry_run:
            made = "This would make version" if plan["is_new"] else "This is the same as version"
            return say(f"{made} {plan['version']}. Nothing was changed.")
        version = client.request("PUT", _route(template.name), body={"agent": template.agent, "rollout": rollout})[
            "version"
        ]
        say(f"Made version {version}." if plan["is_new"] else f"This is the same as version {version}.")
        return say(_standing(client, template.name))


def _standing(client: "Client", name: str) -> str:
    found = client.get(_route(name))
    canary = f", and {found['rollout'] * 100:g}% of them on version {found['canary']}" if found["canary"] else ""
    paused = " It is paused." if found["paused"] else ""
    return f"{name} has {found['agents']:,} agents, on version {found['version']}{canary}.{paused}"


@app.command("list")
def list_templates(as_json: AsJson = False, url: Url = None, api_key: ApiKey = None, data_dir: DataDir = None) -> None:
    """List the templates."""
    with connected(url, api_key, data_dir) as client:
        found = client.get("/templates/")
    rows: list[list[object]] = [
        [
            t["name"],
            t["version"],
            t["canary"] and f"{t['canary']} at {t['rollout'] * 100:g}%",
            t["agents"],
            when(t["changed_at"]),
        ]
        for t in found
    ]
    print_json(found) if as_json else print_table(["name", "version", "canary", "agents", "changed"], rows)


@app.command()
def show(
    name: Name,
    version: Annotated[int | None, typer.Option(min=1, help="By default, the one that its agents are on.")] = None,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Print a version as a file that `perdure apply` takes."""
    from perdure.cli.template_files import as_yaml

    with connected(url, api_key, data_dir) as client:
        found, standing = client.get(_route(name)), _standing(client, name)
        if (version := version or found["version"]) > found["latest"]:
            raise typer.BadParameter(f"the latest version is {found['latest']}", param_hint="--version")
        (shown,) = client.get(_route(name, "versions"), limit=1, before=version + 1)
    aside(f"{standing} This is version {version} of {found['latest']}, from {when(shown['created_at'])}.")
    say(as_yaml({"name": name, "agent": shown["agent"]}), end="")


@app.command("from-agent")
def from_agent(agent: AgentName, url: Url = None, api_key: ApiKey = None, data_dir: DataDir = None) -> None:
    """Print an agent's settings as a file that `perdure apply` takes."""
    from perdure.cli.template_files import as_yaml

    with connected(url, api_key, data_dir) as client:
        definition = client.get(f"/agents/{client.agent(agent)['id']}/definition")
    aside("The blocks that the agent can write are left empty, except that `persona` has its first value.")
    say(as_yaml({"agent": definition}), end="")


@app.command()
def promote(
    name: Name, canary: Canary = None, url: Url = None, api_key: ApiKey = None, data_dir: DataDir = None
) -> None:
    """Give the canary's version to all agents, or to another share."""
    with connected(url, api_key, data_dir) as client:
        client.post(_route(name, "promote"), rollout=canary)
        say(_standing(client, name))


@app.command()
def rollback(
    name: Name,
    version: Annotated[
        int | None, typer.Option(help="By default, end the canary, or else undo the last rollout.")
    ] = None,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Put all agents on an earlier version."""
    with connected(url, api_key, data_dir) as client:
        client.post(_route(name, "rollback"), version=version)
        say(_standing(client, name))


@app.command()
def pause(name: Name, url: Url = None, api_key: ApiKey = None, data_dir: DataDir = None) -> None:
    """Stop all of a template's agents before their next step. Their messages queue."""
    with connected(url, api_key, data_dir) as client:
        client.post(_route(name, "pause"))
        say(_standing(client, name))


@app.command()
def resume(name: Name, url: Url = None, api_key: ApiKey = None, data_dir: DataDir = None) -> None:
    """Have a paused template's agents go on."""
    with connected(url, api_key, data_dir) as client:
        client.post(_route(name, "resume"))
        say(_standing(client, name))


@app.command()
def compare(
    name: Name,
    since: Since = None,
    as_json: AsJson = False,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Set the canary beside the rest, since it began. Without one, every version that has run."""
    with connected(url, api_key, data_dir) as client:
        template, found = client.get(_route(name)), client.get(_route(name, "comparison"), since=since)
    if as_json:
        return print_json(found)
    heads = [_heading(each["version"], template["canary"]) for each in found]
    rows = ["runs", "failed", "steps a run", "tokens a run", "cached", "cost a run", "seconds a run"]
    table = [[*row] for row in zip(rows, *map(_figures, found), strict=True)]
    for verdict in ("passed", "retried", "blocked", "failed"):
        if any(counts := [each[f"checks_{verdict}"] for each in found]):
            table.append([f"checks {verdict}", *(f"{count:,}" for count in counts)])
    return print_table(["", *heads], table)


def _figures(sums: "Json") -> list[object]:
    if not (runs := sums["runs"]):
        return [0, *["-"] * 6]
    return [
        f"{runs:,}",
        f"{sums['failed_runs']:,} ({sums['failed_runs'] / runs:.1%})",
        f"{sums['steps'] / runs:.2f}",
        f"{(sums['prompt_tokens'] + sums['completion_tokens']) / runs:,.0f}",
        f"{sums['cached_tokens'] / max(sums['prompt_tokens'], 1):.0%}",
        dollars(sums["cost"] and sums["cost"] / runs),
        f"{sums['seconds'] / runs:.2f}",
    ]


@app.command()
def join(name: Name, agent: AgentName, url: Url = None, api_key: ApiKey = None, data_dir: DataDir = None) -> None:
    """Put an agent on a template. Its settings and tools become the template's, and what it has learned stays."""
    with connected(url, api_key, data_dir) as client:
        joined = client.request("PATCH", f"/agents/{client.agent(agent)['id']}", body={"template": name})
    say(f"{joined['id']} is on {name}, at version {joined['template_version']}.")


@app.command()
def leave(agent: AgentName, url: Url = None, api_key: ApiKey = None, data_dir: DataDir = None) -> None:
    """Take an agent off its template. It keeps the settings that it has."""
    with connected(url, api_key, data_dir) as client:
        left = client.request("PATCH", f"/agents/{client.agent(agent)['id']}", body={"template": ""})
    say(f"{left['id']} is on no template.")


@app.command()
def delete(name: Name, url: Url = None, api_key: ApiKey = None, data_dir: DataDir = None) -> None:
    """Delete a template that no agent is on, with all its versions."""
    with connected(url, api_key, data_dir) as client:
        say(client.request("DELETE", _route(name))["message"])


def _heading(version: int, canary: int | None) -> str:
    return f"version {version} (canary)" if version == canary else f"version {version}"

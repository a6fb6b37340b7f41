"""`perdure skills ...`"""

import zipfile
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from perdure.cli.options import AgentName, ApiKey, AsJson, DataDir, Url, connected
from perdure.cli.screen import print_json, print_table, say, when

if TYPE_CHECKING:
    from perdure.cli.client import Client
    from perdure.domain.base import Json

app = typer.Typer(help="Add, list, share, restore and remove an agent's skills.", no_args_is_help=True)

SkillName = Annotated[str, typer.Argument(metavar="SKILL", help="Its name.")]


@app.command()
def add(
    agent: AgentName,
    path: Annotated[Path, typer.Argument(exists=True, help="A folder with a SKILL.md, or a zip of one.")],
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Give an agent a skill, or a new version of one that it has."""
    folder = path.parent if path.name == "SKILL.md" else path
    content = _zipped(folder) if folder.is_dir() else path.read_bytes()
    with connected(url, api_key, data_dir) as client:
        route = f"/agents/{client.agent(agent)['id']}/skills/upload"
        skill = client.request("POST", route, files={"file": ("skill.zip", content)})
    say(f"{skill['name']} is at version {skill['version']}. Its id is {skill['id']}.")


def _zipped(folder: Path) -> bytes:
    from perdure.domain.errors import SetupError
    from perdure.domain.memory.skills import MAX_BYTES
    from perdure.memory.skills.checks import is_litter

    if not (folder / "SKILL.md").is_file():
        raise SetupError(f"{folder} has no SKILL.md.")
    packed, size = BytesIO(), 0
    with zipfile.ZipFile(packed, "w", strict_timestamps=False) as archive:
        for file in (each for each in sorted(folder.rglob("*")) if not is_litter(each.relative_to(folder).as_posix())):
            if not file.resolve().is_relative_to(folder.resolve()):
                raise SetupError(f"{file} is a link that leaves the skill's folder.")
            if file.is_file():
                if (size := size + file.stat().st_size) > MAX_BYTES:
                    raise SetupError(f"With {file}, the skill is over the limit of {MAX_BYTES:,} bytes.")
                archive.write(file, file.relative_to(folder))
    return packed.getvalue()


@app.command("list")
def list_skills(
    agent: AgentName, as_json: AsJson = False, url: Url = None, api_key: ApiKey = None, data_dir: DataDir = None
) -> None:
    """List an agent's skills."""
    with connected(url, api_key, data_dir) as client:
        found = client.get(f"/agents/{client.agent(agent)['id']}/skills")
    rows: list[list[object]] = [[s["id"], s["name"], s["version"], s["description"][:100]] for s in found]
    print_json(found) if as_json else print_table(["id", "name", "version", "description"], rows)


def _route(client: "Client", agent: str, name: str) -> str:
    from perdure.starter.operations import path

    return path("agents", client.agent(agent)["id"], "skills", name)


def _skill(client: "Client", agent: str, name: str) -> "Json":
    return dict(client.get(_route(client, agent, name)))


@app.command()
def share(
    agent: AgentName,
    name: SkillName,
    other: Annotated[str, typer.Argument(metavar="OTHER_AGENT")],
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Give one agent's skill to another too. Both then get each new version."""
    with connected(url, api_key, data_dir) as client:
        client.request(
            "PATCH", f"/agents/{client.agent(other)['id']}/skills/attach/{_skill(client, agent, name)['id']}"
        )
    say(f"{other} has {name}.")


@app.command()
def history(
    agent: AgentName, name: SkillName, url: Url = None, api_key: ApiKey = None, data_dir: DataDir = None
) -> None:
    """List a skill's versions."""
    with connected(url, api_key, data_dir) as client:
        found = client.get(f"/skills/{_skill(client, agent, name)['id']}/revisions")
    print_table(["version", "when", "by"], [[r["version"], when(r["created_at"]), r["author"]] for r in found])


@app.command()
def restore(
    agent: AgentName, name: SkillName, version: int, url: Url = None, api_key: ApiKey = None, data_dir: DataDir = None
) -> None:
    """Make a new version of a skill with an earlier one's files."""
    with connected(url, api_key, data_dir) as client:
        skill = client.post(f"/skills/{_skill(client, agent, name)['id']}/restore", version=version)
    say(f"{name} is at version {skill['version']}, with the files of version {version}.")


@app.command()
def remove(
    agent: AgentName, name: SkillName, url: Url = None, api_key: ApiKey = None, data_dir: DataDir = None
) -> None:
    """Take a skill from an agent. One that was its alone is deleted."""
    with connected(url, api_key, data_dir) as client:
        say(client.request("DELETE", _route(client, agent, name))["message"])

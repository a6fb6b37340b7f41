"""`perdure files ...`"""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from perdure.cli.options import ApiKey, AsJson, DataDir, Url, connected
from perdure.cli.screen import aside, plain, print_json, print_table, progress_bars, say
from perdure.domain.errors import SetupError

if TYPE_CHECKING:
    from perdure.cli.client import Client

app = typer.Typer(help="Upload files for agents to read and search.", no_args_is_help=True)

SUFFIXES = {".pdf", ".md", ".markdown", ".txt", ".rst", ".html", ".htm", ".csv", ".tsv", ".json", ".jsonl"}
SUFFIXES |= {".docx", ".xlsx", ".pptx", ".doc", ".xls", ".ppt", ".odt", ".ods", ".odp", ".rtf", ".epub", ".eml"}
_READING_SHARE = 0.3  # Of a file's bar. The rest is embedding.
Json = dict[str, Any]


@app.command()
def upload(
    paths: Annotated[list[Path], typer.Argument(exists=True, help="Files, or folders to take documents from.")],
    folder: Annotated[str | None, typer.Option(help="Its name in Perdure. By default, that of the first path.")] = None,
    agent: Annotated[str | None, typer.Option(help="An agent to attach the folder to.")] = None,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Upload documents, and wait until they are searchable. A file replaces an earlier one of its name."""
    named = list(_documents(paths))
    if not named:
        raise typer.BadParameter(f"there is no file that ends in {', '.join(sorted(SUFFIXES))}", param_hint="PATHS")
    if len(dict(named)) < len(named):
        raise typer.BadParameter(
            "two of the files have the same name; upload a folder that holds both", param_hint="PATHS"
        )
    is_named, folder = bool(folder), folder or paths[0].resolve().stem
    with connected(url, api_key, data_dir, worker=True) as client:
        agent_id = agent and client.agent(agent)["id"]
        folder_id = (client.get("/folders/", name=folder) or [client.post("/folders/", name=folder)])[0]["id"]
        users = client.get(f"/folders/{folder_id}/agents")
        if users and agent_id not in users and not is_named:
            raise SetupError(
                f"Other agents already read a folder named {folder}. "
                f"Give this one another name with --folder, or add to theirs with --folder {folder}."
            )
        if agent_id:
            client.request("PATCH", f"/agents/{agent_id}/folders/attach/{folder_id}")
        failures = _upload_all(client, folder_id, named)
    for name, cause in failures.items():
        aside(f"{name}: {cause}", "red")
    say(f"{len(named) - len(failures)} of {len(named)} files are in the folder {folder} ({folder_id}).")
    raise typer.Exit(bool(failures))


def _documents(paths: list[Path]) -> Iterator[tuple[str, Path]]:
    for path in paths:
        if not path.is_dir():
            yield path.name, path
            continue
        visible = [
            f
            for f in sorted(path.rglob("*"))
            if f.is_file() and not any(p.startswith(".") for p in f.relative_to(path).parts)
        ]
        yield from ((file.relative_to(path).as_posix(), file) for file in visible if file.suffix.lower() in SUFFIXES)
        if others := [file.name for file in visible if file.suffix.lower() not in SUFFIXES]:
            aside(f"Leaving out {len(others)} files of other kinds, such as {others[0]}.")


def _upload_all(client: "Client", folder_id: str, named: list[tuple[str, Path]]) -> dict[str, str]:
    from perdure.starter.types import PerdureError

    failures, waiting = {}, {}
    with progress_bars() as bars:
        for name, path in bars.track(named, description="Uploading"):
            try:
                with path.open("rb") as content:
                    query = {"name": name, "duplicate_handling": "replace"}
                    waiting[
                        client.request("POST", f"/folders/{folder_id}/upload", query=query, files={"file": content})[
                            "id"
                        ]
                    ] = name
            except (PerdureError, OSError) as error:
                failures[name] = str(error)
        bar, total = bars.add_task("Reading", total=len(waiting)), len(waiting)
        while waiting:
            time.sleep(0.3)
            listed = {file["id"]: file for file in client.every(f"/folders/{folder_id}/files")}
            for file_id in list(waiting):
                file = listed.get(file_id, {"processing_status": "error", "error_message": "It was deleted."})
                if file["error_message"]:
                    failures[waiting.pop(file_id)] = file["error_message"]
                elif file["processing_status"] == "completed":
                    if file["empty_pages"]:
                        aside(f"{waiting[file_id]}: {file['empty_pages']} of {file['pages']} pages have no text.")
                    del waiting[file_id]
            done = total - len(waiting) + sum(_share_done(listed[file_id]) for file_id in waiting)
            bars.update(bar, completed=done, description=plain(f"Reading {next(iter(waiting.values()), '')}")[:50])
    return failures


def _share_done(file: Json) -> float:
    read, embedded = file["pages_read"] / (file["pages"] or 1), file["chunks_embedded"] / (file["total_chunks"] or 1)
    return float(_READING_SHARE * read + (1 - _READING_SHARE) * embedded)


@app.command("list")
def list_files(as_json: AsJson = False, url: Url = None, api_key: ApiKey = None, data_dir: DataDir = None) -> None:
    """List the files of every folder."""
    with connected(url, api_key, data_dir) as client:
        found = [
            {**file, "folder": folder["name"]}
            for folder in client.every("/folders/")
            for file in client.every(f"/folders/{folder['id']}/files")
        ]
    rows: list[list[object]] = [
        [f["folder"], f["file_name"], f["processing_status"], f["total_chunks"], f["error_message"]] for f in found
    ]
    print_json(found) if as_json else print_table(["folder", "file", "status", "passages", ""], rows)

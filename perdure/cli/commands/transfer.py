"""`perdure export`, `import` and `eval`."""

from pathlib import Path
from typing import Annotated

import typer

from perdure.cli.options import AgentName, ApiKey, DataDir, Url, connected
from perdure.cli.screen import aside, say
from perdure.domain.errors import SetupError
from perdure.starter.types import PerdureError

Model = Annotated[str | None, typer.Option(help="A handle, to use instead of each agent's own.")]


def export(
    agent: AgentName,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default, standard output.")] = None,
    scrub_messages: Annotated[bool, typer.Option("--scrub-messages", help="Leave out its conversations.")] = False,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Write an agent, with all that it remembers and no secrets, as an agent file."""
    with connected(url, api_key, data_dir) as client:
        content = client.download(f"/agents/{client.agent(agent)['id']}/export", scrub_messages=scrub_messages)
    try:
        output.write_bytes(content) if output else typer.echo(content)
    except OSError as error:
        raise SetupError(f"Cannot write {output}: {error.strerror}.") from None


def import_(
    file: Annotated[Path | None, typer.Argument(exists=True, dir_okay=False, help="An agent file.")] = None,
    from_letta: Annotated[
        str | None, typer.Option(metavar="URL", help="Copy every agent of this server instead.")
    ] = None,
    letta_api_key: Annotated[
        str | None, typer.Option(envvar="LETTA_API_KEY", help="That server's key or password.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="With --from-letta: only count.")] = False,
    model: Model = None,
    embedding: Annotated[
        str | None, typer.Option(help="An embedding model to use instead of each agent's own.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="For the first agent in the file.")] = None,
    replace_tools: Annotated[
        bool, typer.Option("--replace-tools", help="Let its tools replace others of their names.")
    ] = False,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Import an agent file and print the new ids, or copy a whole Letta server."""
    if bool(file) == bool(from_letta) or (file and dry_run) or (from_letta and name):
        raise typer.BadParameter("give either FILE, which takes --name, or --from-letta, which takes --dry-run")
    options = {key: value for key, value in {"model": model, "embedding": embedding, "name": name}.items() if value}
    options["override_existing_tools"] = str(replace_tools).lower()
    if from_letta:
        from perdure.cli.client import Client
        from perdure.cli.letta_import.moving import move_fleet

        origin = Client(from_letta, letta_api_key)
        if dry_run:
            raise typer.Exit(not move_fleet(origin, None, options))
        with connected(url, api_key, data_dir) as client:
            raise typer.Exit(not move_fleet(origin, client, options))
    assert file
    with connected(url, api_key, data_dir) as client, file.open("rb") as content:
        imported = client.request(
            "POST", "/agents/import", files={"file": content}, form={"append_copy_suffix": "false", **options}
        )
    for note in imported["notes"]:
        aside(note)
    say("\n".join(imported["agent_ids"]))


def eval_(
    file: Annotated[Path, typer.Argument(help="A suite in YAML, or `memory` for the one that ships with Perdure.")],
    model: Model = None,
    template: Annotated[Path | None, typer.Option(help="A template's file, to test before it is applied.")] = None,
    junit: Annotated[Path | None, typer.Option(help="Also write the results here, as JUnit XML.")] = None,
    transcripts: Annotated[
        Path | None, typer.Option(help="Keep the transcript of each case that does not pass in this folder.")
    ] = None,
    only: Annotated[str, typer.Option(help="Run only the cases with this in their names.")] = "",
    patience: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="Give up on a case whose model has failed for this long.")
    ] = 120,
    url: Url = None,
    api_key: ApiKey = None,
    data_dir: DataDir = None,
) -> None:
    """Run golden dialogues on throwaway agents. Exits with 1 if a case fails, and 2 if the suite cannot be run."""
    from perdure.cli.client import connect
    from perdure.cli.default_model import absolute
    from perdure.cli.evals import reporting, running, suite
    from perdure.cli.screen import progress_bars

    try:
        loaded = suite.load(file if file.is_file() else suite.SHIPPED.get(str(file), file))
        if not any(only in case.name for case in loaded.cases):
            raise SetupError(f"No case has {only!r} in its name.")
        model, template = model and absolute(model), template or loaded.template
        with connect(url, api_key, data_dir, "a model", model=model) as client, progress_bars() as bars:
            start = running.agent_of_template(client, template) if template else None
            cases = [case for case in suite.cases_of(loaded, start) if only in case.name]
            verdicts = []
            for number, case in enumerate(bars.track(cases, description="Running"), 1):
                verdicts.append(running.run_case(client, case, model, patience))
                if transcripts:
                    reporting.write_transcript(verdicts[-1], number, transcripts)
        reporting.print_verdicts(verdicts)
        if junit:
            reporting.write_junit(verdicts, file.stem, junit)
    except (SetupError, PerdureError, OSError) as error:
        aside(f"Error: {error}", "red")
        raise typer.Exit(2) from None
    raise typer.Exit(2 if all(each.error for each in verdicts) else any(each.word != "pass" for each in verdicts))

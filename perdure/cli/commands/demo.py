"""A short story on the real stack. Every claim that it prints is read back from the server."""

import os
import re
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from perdure.cli import waits
from perdure.cli.client import Client, has_model, start_server
from perdure.cli.commands.chat import create_companion
from perdure.cli.screen import say
from perdure.cli.views import TurnView, print_blocks, print_diff
from perdure.domain.base import Json
from perdure.domain.errors import SetupError
from perdure.embedded.server import ServerProcess
from perdure.settings import load_settings
from perdure.testing import Answer, Call, ModelRequest, ScriptedModel

WINDOW = 4_000
LONGEST_TURN_SECONDS = 300
_NOT_THE_DEMOS = ("PERDURE_DATABASE_URL", "PERDURE_TEMPORAL_", "PERDURE_API_KEY")


def run_demo() -> None:
    with ExitStack() as stack:
        data_dir = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="perdure-demo-")))
        settings = load_settings(data_dir=data_dir).model_copy(update={"database_url": None, "temporal_address": None})
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_THE_DEMOS)}
        if not (real_model := has_model(settings)):
            scripted = stack.enter_context(ScriptedModel())
            handle = scripted.script(
                otherwise=_play, summary="The user introduced herself, and shared her garden log."
            ).handle
            environment |= {"OPENAI_BASE_URL": f"{scripted.url}/v1", "PERDURE_MODEL": handle}
        server = start_server(settings, environment)
        say(f"Starting Postgres, Temporal and Perdure in {data_dir} ...", "dim")
        client = Client(stack.enter_context(server).url, None)
        agent = create_companion(client, client.suggested_model(), name="demo", context_window_limit=WINDOW)
        if real_model:
            say(f"The model is real: {agent['model']}.")
        else:
            say("No model is configured, so the model's lines are scripted. Everything else is real.")
        _Story(server, client, agent).tell()


class _Story:
    def __init__(self, server: ServerProcess, client: Client, agent: Json) -> None:
        self._server, self._client = server, client
        self._path = f"/agents/{agent['id']}"
        self._view = TurnView(client, agent["id"])

    def tell(self) -> None:
        _heading("1. It writes down what it learns, and corrects it")
        self._say("I'm Ada, and I live in Lisbon. Today a gardener lent me a book called The Salt Orchard.")
        self._say("A correction: I have moved, and I live in Porto now.")
        _heading(f"2. Its {WINDOW:,}-token window fills up, and is compacted")
        self._fill_window()
        _heading("3. What left the window can still be found")
        self._say("Search our past messages: what was the book that the gardener lent me?")
        _heading("4. Every process is killed in the middle of a turn")
        self._crash("Please save this to your memory: my sister is called Inês.")
        _heading("What it knows now")
        print_blocks(self._client.get(self._path)["blocks"])
        say("To keep an agent of your own, run `perdure chat`.")

    def _say(self, text: str, shown: str | None = None) -> None:
        say("you> ", "bold", end="")
        say(shown or text)
        if not self._view.send(input=text):
            raise SetupError("The demo cannot go on, because that turn failed.")

    def _fill_window(self) -> None:
        for week in range(1, 9):
            log = " ".join(
                f"Bed {bed}: {bed * week % 7 + 1} litres of water, no pests, soil still damp." for bed in range(1, 41)
            )
            self._say(
                f"My garden log for week {week}. Just acknowledge it. {log}",
                f"My garden log for week {week} [{len(log):,} characters]",
            )
            context = self._client.get(f"{self._path}/context")
            say(f"  context: {context['context_window_size_current']:,} of {WINDOW:,} tokens", "dim")
            if context["summary_memory"]:
                return

    def _crash(self, text: str) -> None:
        client, before = self._client, self._blocks()
        say("you> ", "bold", end="")
        say(text)
        run = f"/runs/{client.post(f'{self._path}/messages/async', input=text)['id']}"
        self._await(lambda: self._blocks() != before or client.get(run)["completed_at"])
        if client.get(run)["completed_at"]:
            say("  The turn ended before it could be interrupted, so the kill finds the agent idle.", "yellow")
        for label, block in self._blocks().items():
            print_diff(label, before[label]["value"], block["value"])
        say(f"  kill -9: {self._server.kill()} processes of the API, the worker, Temporal and Postgres", "bold red")
        say("  Starting again. Nobody sends the message a second time ...", "dim")
        self._server.start()
        self._await(lambda: client.get(run)["completed_at"])
        replies = [m for m in client.every(f"{run}/messages") if m["message_type"] == "assistant_message"]
        self._view.show(replies)
        edits = sum(block["version"] - before[label]["version"] for label, block in self._blocks().items())
        say(f"  The run is {client.get(run)['status']}. Replies: {len(replies)}. Memory edits: {edits}.", "bold green")

    def _blocks(self) -> dict[str, Json]:
        return {block["label"]: block for block in self._client.get(self._path)["blocks"]}

    def _await(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + LONGEST_TURN_SECONDS
        with waits.explained(self._client, self._path.removeprefix("/agents/")):
            while not condition():
                if time.monotonic() > deadline:
                    raise SetupError(f"The turn did not finish within {LONGEST_TURN_SECONDS} seconds.")
                time.sleep(0.02)


def _heading(text: str) -> None:
    say(f"\n{text}", "bold underline")


def _play(request: ModelRequest) -> Answer | Call:
    """The scripted model's part. It can name the book only if the search has really found it."""
    asked = next(turn.text for turn in reversed(request.turns) if turn.role == "user")
    done = request.last.role == "tool"
    if "Lisbon" in asked:
        edit = Call("memory_insert", {"label": "human", "new_string": "Name: Ada\nLives in Lisbon"})
        return Answer("Good to meet you, Ada.", wait=0.5) if done else edit
    if "Porto" in asked:
        edit = Call("memory_replace", {"label": "human", "old_string": "Lisbon", "new_string": "Porto"})
        return Answer("Porto it is.", wait=0.5) if done else edit
    if "Search" in asked:
        if not done:
            return Call("conversation_search", {"query": "book lent by a gardener", "limit": 1})
        title = re.search(r"called ([\w ]+)", request.last.text)
        return Answer(f"It was {title[1]}." if title else "I could not find it.", wait=0.5)
    if "sister" in asked:
        edit = Call("memory_insert", {"label": "human", "new_string": "Sister: Inês"})
        return Answer("I'll remember Inês.", wait=2) if done else edit
    return Answer("Noted.", wait=0.5)

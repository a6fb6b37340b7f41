"""How client commands find a server, and talk to it."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

from perdure.cli.default_model import NO_MODEL, environment_for
from perdure.cli.screen import aside
from perdure.domain.base import Json
from perdure.domain.errors import SetupError
from perdure.domain.ids import KEY_PREFIX, id_pattern
from perdure.embedded.server import ServerProcess, announced_url, answers
from perdure.settings import Settings, load_settings
from perdure.starter import operations
from perdure.starter.http import DEFAULT_URL, Address, Http, Request
from perdure.starter.types import PerdureError


class Client:
    """The REST API as commands use it. It never retries, since a person is waiting."""

    def __init__(self, url: str, api_key: str | None) -> None:
        if not url.startswith(("http://", "https://")):
            raise SetupError(f"{url} must start with http:// or https://, as in {DEFAULT_URL}.")
        address = Address(url, api_key)
        self.url, self._http = address.root, Http(address)

    def get(self, path: str, **query: Any) -> Any:
        return self.request("GET", path, query=query)

    def post(self, path: str, **body: Any) -> Any:
        return self.request("POST", path, body=body)

    def request(self, method: str, path: str, **parts: Any) -> Any:
        """Sends a request, and returns its JSON. `parts` are the other fields of a `Request`."""
        return self._http.send(Request(method, path, **parts))

    def download(self, path: str, **query: Any) -> bytes:
        return b"".join(self.chunks(path, **query))

    def chunks(self, path: str, **query: Any) -> Iterator[bytes]:
        with self._http.open(Request("GET", path, query=query)) as response:
            yield from response.iter_bytes()

    def every(self, path: str, **query: Any) -> Iterator[Json]:
        while page := self.get(path, **query):
            yield from page
            query["after"] = page[-1]["id"]

    def stream(self, agent_id: str, **request: Any) -> Iterator[Json]:
        body = {**request, "streaming": True, "stream_tokens": True, "include_compaction_messages": True}
        return self.events(f"/agents/{agent_id}/messages", body)

    def events(self, path: str, body: Json) -> Iterator[Json]:
        return (json.loads(data) for data in self._http.events(Request("POST", path, body)) if data != "[DONE]")

    def agent(self, name_or_id: str) -> Json:
        found = [] if re.match(id_pattern("agent"), name_or_id) else self.get("/agents/", name=name_or_id)
        if not found and re.match(f"{KEY_PREFIX}|{id_pattern('agent')}", name_or_id):
            return dict(self.get(operations.path("agents", name_or_id)))
        if len(found) > 1:
            raise PerdureError(
                f"Several agents are named {name_or_id!r}. Use an id: {', '.join(a['id'] for a in found)}"
            )
        if not found:
            raise PerdureError(f"No agent is named {name_or_id!r}. `perdure agents list` shows them all.")
        return dict(found[0])

    def agent_id(self, name_or_id: str) -> str:
        """An id is taken as it is, since its agent may have been deleted."""
        return name_or_id if re.match(id_pattern("agent"), name_or_id) else str(self.agent(name_or_id)["id"])

    def suggested_model(self) -> str:
        if models := self.get("/models/"):
            return str(models[0]["handle"])
        raise PerdureError(NO_MODEL)


def has_model(settings: Settings) -> bool:
    from perdure.llm.endpoints import Endpoints

    return bool(settings.model or Endpoints(settings).configured())


def start_server(
    settings: Settings, environment: dict[str, str], port: int = 0, command: str = "serve"
) -> ServerProcess:
    from perdure.embedded.service import free_port
    from perdure.embedded.stack import install_missing

    install_missing(settings)  # Here, where its progress bars can be seen.
    return ServerProcess(settings.data_dir, free_port(port), environment, command)


@contextmanager
def connect(
    url: str | None,
    api_key: str | None,
    data_dir: Path | None,
    needs: Literal["the API", "a worker", "a model"] = "the API",
    port: int = 0,
    model: str | None = None,
) -> Iterator[Client]:
    """Uses the named server, or the running local one, or else starts one for as long as it is needed."""
    with ExitStack() as stack:
        if not url:
            settings = load_settings(data_dir=data_dir)
            url = _running_server(settings, chosen_folder=data_dir is not None)
        if not url:
            environment = {**os.environ, **(environment_for(settings, model) if needs == "a model" else {})}
            # A command that only reads starts no worker, which would take up unfinished turns without their keys.
            server = start_server(settings, environment, port, "api" if needs == "the API" else "serve")
            aside(f"Starting Perdure in {settings.data_dir} ...")
            url = stack.enter_context(server).url
        client = Client(url, api_key)
        if "version" not in client.get("/health/"):
            raise PerdureError(f"{url} is not a Perdure server.")
        yield client


def _running_server(settings: Settings, chosen_folder: bool) -> str | None:
    candidates = [announced_url(settings.data_dir), None if chosen_folder else DEFAULT_URL]
    return next((url for url in candidates if url and answers(url)), None)

"""How client commands find a server, and talk to it."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import httpx2

from perdure.cli.default_model import NO_MODEL, environment_for
from perdure.cli.screen import aside
from perdure.domain.base import Json
from perdure.domain.errors import SetupError
from perdure.domain.ids import id_pattern
from perdure.embedded.server import ServerProcess, announced_url, answers
from perdure.settings import Settings, is_loopback, load_settings

DEFAULT_URL = "http://127.0.0.1:8283"


class ServerError(SetupError):
    """The server refused a request, or could not be reached."""


class Client:
    def __init__(self, url: str, api_key: str | None) -> None:
        if not url.startswith(("http://", "https://")):
            raise SetupError(f"{url} must start with http:// or https://, as in {DEFAULT_URL}.")
        url = url.rstrip("/").removesuffix("/v1")
        headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        local = is_loopback(httpx2.URL(url).host)
        self.url = url
        self._http = httpx2.Client(
            base_url=f"{url}/v1", headers=headers, timeout=httpx2.Timeout(None, connect=10), trust_env=not local
        )

    def get(self, path: str, **query: Any) -> Any:
        return self.request("GET", path, params=query)

    def post(self, path: str, **body: Any) -> Any:
        return self.request("POST", path, json=body)

    def request(self, method: str, path: str, **options: Any) -> Any:
        with self._response(method, path, **options) as response:
            return json.loads(response.read())

    def download(self, path: str, **query: Any) -> bytes:
        with self._response("GET", path, params=query) as response:
            return response.read()

    def every(self, path: str, **query: Any) -> Iterator[Json]:
        while page := self.get(path, **query):
            yield from page
            query["after"] = page[-1]["id"]

    def stream(self, agent_id: str, **request: Any) -> Iterator[Json]:
        body = {**request, "streaming": True, "stream_tokens": True, "include_compaction_messages": True}
        return self.events(f"/agents/{agent_id}/messages", body)

    def events(self, path: str, body: Json) -> Iterator[Json]:
        with self._response("POST", path, json=body) as response:
            for event in httpx2.EventSource(response, max_event_size=None):
                if event.data != "[DONE]":
                    yield json.loads(event.data)

    def agent(self, name_or_id: str) -> Json:
        if re.match(id_pattern("agent"), name_or_id):
            return dict(self.get(f"/agents/{name_or_id}"))
        found = self.get("/agents/", name=name_or_id)
        if len(found) > 1:
            raise ServerError(
                f"Several agents are named {name_or_id!r}. Use an id: {', '.join(a['id'] for a in found)}"
            )
        if not found:
            raise ServerError(f"No agent is named {name_or_id!r}. `perdure agents list` shows them all.")
        return dict(found[0])

    def suggested_model(self) -> str:
        if models := self.get("/models/"):
            return str(models[0]["handle"])
        raise ServerError(NO_MODEL)

    @contextmanager
    def _response(self, method: str, path: str, **options: Any) -> Iterator[httpx2.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    raise ServerError(_complaint(response))
                yield response
        except (httpx2.HTTPError, json.JSONDecodeError) as error:
            raise ServerError(f"No answer from a server at {self.url}: {error}") from None


def _complaint(response: httpx2.Response) -> str:
    try:
        body = json.loads(response.read())
        detail = body.get("detail") or body["error"]
        return str(detail["message"] if isinstance(detail, dict) else detail)
    except (ValueError, LookupError, AttributeError, TypeError):
        return f"{response.url} answered {response.status_code}."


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
            raise ServerError(f"{url} is not a Perdure server.")
        yield client


def _running_server(settings: Settings, chosen_folder: bool) -> str | None:
    candidates = [announced_url(settings.data_dir), None if chosen_folder else DEFAULT_URL]
    return next((url for url in candidates if url and answers(url)), None)

"""A loopback HTTP server that speaks OpenAI's, Anthropic's and Ollama's APIs from scripts."""

import json
import re
import threading
import time
import traceback
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from os.path import commonprefix
from typing import Any, Self
from urllib.parse import unquote

import numpy as np

from perdure.domain.base import Json
from perdure.llm import tokens
from perdure.testing.apis import anthropic, chat, ollama, responses
from perdure.testing.apis.common import Counts
from perdure.testing.checks import Malformed, check_conversation, require
from perdure.testing.provider_rules import check_provider
from perdure.testing.script import Answer, Fault, ModelRequest, Script, Step

_APIS: dict[str, Any] = {
    "/v1/chat/completions": chat,
    "/v1/responses": responses,
    "/v1/messages": anthropic,
    "/api/chat": ollama,
}
_LONGEST_WAIT_SECONDS = 600


class ScriptedModel:
    """Refuses what real providers refuse, so a test that passes sends requests that they would take."""

    def __init__(self, providers: Iterable[str] = ()) -> None:
        """`providers` are those to stand in for besides `openai`, `anthropic` and `openai-proxy`."""
        self._providers = list(providers)
        self.listing: list[Json] | None = None  # What GET /models answers. None: there is no such route.
        self.embedding_fault: Fault | None = None
        self._scripts: dict[str, Script] = {}
        self._numbers = count(1)
        self._server = _HttpServer(("127.0.0.1", 0), _Handler)
        self._server.model = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    @property
    def environment(self) -> dict[str, str]:
        """Points a Perdure server at this model."""
        others = {
            f"PERDURE_ENDPOINTS__{name.upper()}__{setting}": value
            for name in self._providers
            for setting, value in {"URL": f"{self.url}/v1", "PROFILE": name, "API_KEY": "scripted"}.items()
        }
        return others | {
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": "scripted",
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": "scripted",
        }

    def script(
        self,
        *steps: Step,
        provider: str = "openai-proxy",
        otherwise: Step = "OK.",
        summary: Step = "Earlier, the user and the assistant talked.",
        window: int | None = None,
        model: str | None = None,
        like: str | None = None,
    ) -> Script:
        """A step is a text, a Call, an Answer, a Fault, or a function from the request to one of those."""
        model_id = "-".join(filter(None, [model, f"scripted-{next(self._numbers)}"]))
        self._scripts[model_id] = Script(f"{provider}/{model_id}", steps, otherwise, summary, window, like)
        return self._scripts[model_id]

    def _script_for(self, model_id: str) -> Script:
        return self._scripts.get(model_id) or Script(model_id, (), "OK.", "Earlier messages.", None)


class _HttpServer(ThreadingHTTPServer):
    model: ScriptedModel
    request_queue_size = 1024


class _Handler(BaseHTTPRequestHandler):
    server: _HttpServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def handle(self) -> None:
        with suppress(ConnectionError):  # Tests kill their clients.
            super().handle()

    def do_GET(self) -> None:
        listing = self.server.model.listing
        if listing is None or not self.path.startswith("/v1/models"):
            return self._refuse(chat, Fault(404, "Not found."))
        if not (model_id := unquote(self.path.partition("/models/")[2])):
            return self._send(200, {"object": "list", "data": listing})
        entry = next((each for each in listing if each["id"] == model_id), None)
        return self._send(200, entry) if entry else self._refuse(chat, Fault(404, "The model does not exist."))

    def do_POST(self) -> None:
        sent = self.rfile.read(size := int(self.headers["content-length"]))
        if len(sent) < size:
            raise ConnectionResetError
        body = json.loads(sent)
        if self.path == "/v1/embeddings":
            chokes = "choking" in body["model"] and len(str(body["input"])) > 200  # As llama.cpp does.
            fault = Fault(500) if chokes else self.server.model.embedding_fault
            if "gemini" in body["model"] and len(body["input"]) > 100:
                fault = Fault(400, "At most 100 requests can be in one batch.")
            return self._refuse(chat, fault) if fault else self._send(200, _embeddings(body))
        if self.path == "/api/show" and (
            listed := [m for m in self.server.model.listing or () if m["id"] == body["model"]]
        ):
            return self._send(200, listed[0])
        if not (api := _APIS.get(self.path)):
            return self._refuse(chat, Fault(404, "Not found."))
        script = self.server.model._script_for(body["model"])
        try:
            require(body.get("stream") or api is responses, "this server only streams")
            request = replace(
                api.parse(body), provider=script.like, headers={k.lower(): v for k, v in self.headers.items()}
            )
            check_conversation(request)
            check_provider(script.like, body)
            counts = _prompt_counts(script, request)
            answer = api.OVERFLOW if script.window and counts[0] > script.window else script._answer(request)
        except Exception as error:  # noqa: BLE001
            # A script's own failed assertion ends the run at once, with the traceback as its cause.
            script.refusals.append(str(error) if isinstance(error, Malformed) else traceback.format_exc())
            return self._refuse(api, Fault(400, script.refusals[-1]))
        if isinstance(answer, Fault):
            return self._refuse(api, answer)
        written = len(answer.text) + sum(len(call.arguments_text) for call in answer.calls)
        reasoning = len(answer.reasoning or "") // 4
        usage = Counts(answer.prompt_tokens or counts[0], counts[1], 1 + written // 4 + reasoning, reasoning)
        if not body.get("stream"):
            *_, completed = api.events(request, answer, usage)
            return self._send(200, completed["response"])
        return self._stream(api.events(request, answer, usage) if answer.events is None else answer.events, answer, api)

    def _refuse(self, api: Any, fault: Fault) -> None:
        self._send(fault.status, api.error(fault), **fault.headers)

    def _send(self, status: int, body: Json, **headers: str) -> None:
        content = json.dumps(body).encode()
        self._head(status, {"content-type": "application/json", "content-length": str(len(content)), **headers})
        self.wfile.write(content)

    def _head(self, status: int, headers: dict[str, str]) -> None:
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _stream(self, events: Iterable[Json], answer: Answer, api: Any) -> None:
        endless = events if isinstance(answer.events, Iterator) else ()
        frames = [_frame(event, api) for event in (() if endless else events)]
        if api is chat:
            frames.append("data: [DONE]\n\n")
        half = len(frames) // 2 if answer.stall or answer.drop else 0
        _wait(answer.wait)
        self._head(
            200,
            {
                "content-type": "application/x-ndjson" if api is ollama else "text/event-stream",
                "transfer-encoding": "chunked",
            },
        )
        self.wfile.write(_chunk(frames[:half]))
        for event in endless:
            self.wfile.write(_chunk([_frame(event, api)]))
        _wait(answer.stall)
        self.close_connection = answer.drop
        if not answer.drop:
            self.wfile.write(_chunk(frames[half:]) + b"0\r\n\r\n")


def _frame(event: Json, api: Any) -> str:
    if api is ollama:
        return f"{json.dumps(event)}\n"
    return ("" if api is chat else f"event: {event['type']}\n") + f"data: {json.dumps(event)}\n\n"


def _chunk(frames: list[str]) -> bytes:
    data = "".join(frames).encode()
    return b"%x\r\n%s\r\n" % (len(data), data) if data else b""


def _wait(until: float | threading.Event) -> None:
    if isinstance(until, threading.Event):
        until.wait(_LONGEST_WAIT_SECONDS)
    elif until:
        time.sleep(until)


def _prompt_counts(script: Script, request: ModelRequest) -> tuple[int, int]:
    """The prompt's tokens, and how many of them began the previous prompt too."""
    text = request.text
    previous = script.requests[-1].text if script.requests else ""
    shared = len(previous) if text.startswith(previous) else len(commonprefix([text, previous]))  # noqa: RUF071
    if script.window is None:
        return len(text) // 5, shared // 5  # A low guess is enough, and costs a benchmark nothing.
    total = tokens.count(text + json.dumps(request.body.get("tools", [])))
    return total, min(tokens.count(text[:shared]), total)


@lru_cache(50_000)
def _direction(word: str, width: int) -> np.ndarray:
    return np.random.default_rng(zlib.crc32(word.encode())).standard_normal(width)


def _embeddings(body: Json) -> Json:
    """Texts are close when they share words. An id that ends in a number sets the width."""
    width = int(match[0]) if (match := re.search(r"\d+$", body["model"])) else 256
    data = []
    for index, text in enumerate(body["input"]):
        words = re.findall(r"\w+", text.lower()) or [""]
        vector = np.sum([_direction(word, width) for word in words], axis=0).round(3).tolist()
        data.append({"object": "embedding", "index": index, "embedding": vector})
    return {"object": "list", "model": body["model"], "data": data, "usage": {"prompt_tokens": 0, "total_tokens": 0}}

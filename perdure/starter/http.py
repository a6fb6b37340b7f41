"""The one HTTP client, under `Perdure`, `WorkerTools` and the CLI: its address, key, errors and retries."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import httpx2

from perdure.domain.base import Json, given
from perdure.domain.hosts import is_loopback
from perdure.starter.types import PerdureError

DEFAULT_URL = "http://127.0.0.1:8283"
_UNAVAILABLE = (502, 503, 504)


@dataclass(frozen=True)
class Request:
    """One request to the REST API. Its path follows `/v1`."""

    method: str
    path: str
    body: Json | None = None
    query: Json = field(default_factory=dict)
    repeatable: bool = True  # Sending it twice does no more than sending it once.
    form: Json | None = None
    files: Json | None = None
    wants_bytes: bool = False

    def arguments(self) -> Json:
        sent = given(json=self.body, params=given(**self.query) or None, data=self.form, files=self.files)
        return {"method": self.method, "url": self.path, **sent}


@dataclass(frozen=True)
class Address:
    """Where a server is, and its key."""

    url: str
    api_key: str | None = field(repr=False)

    @classmethod
    def or_default(cls, url: str | None, api_key: str | None) -> "Address":
        """Takes what is not given from PERDURE_URL and PERDURE_API_KEY."""
        return cls(url or os.environ.get("PERDURE_URL") or DEFAULT_URL, api_key or os.environ.get("PERDURE_API_KEY"))

    @property
    def root(self) -> str:
        return self.url.rstrip("/").removesuffix("/v1")

    def options(self, read_seconds: float | None) -> Json:
        return {
            "base_url": f"{self.root}/v1",
            "headers": {"authorization": f"Bearer {self.api_key}"} if self.api_key else {},
            "timeout": httpx2.Timeout(read_seconds, connect=10),
            # A proxy cannot reach this machine's loopback.
            "mounts": {f"all://{host.netloc.decode()}": None}
            if is_loopback((host := httpx2.URL(self.url)).host)
            else {},
        }


class Backoff:
    """Says how long to wait before the next try, until the server has been unavailable for `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._failing_since: float | None = None

    def reset(self) -> None:
        self._failing_since = None

    def after(self, error: PerdureError, request: Request) -> float:
        """Returns the seconds to wait, or raises the error if the request must not be tried again."""
        self._failing_since = self._failing_since or time.monotonic()
        waited, never_sent = time.monotonic() - self._failing_since, isinstance(error.__cause__, httpx2.ConnectError)
        if error.status in (None, *_UNAVAILABLE) and waited < self._seconds and (request.repeatable or never_sent):
            return min(0.1 + waited / 2, 2)
        raise error


class Http:
    """Raises PerdureError for every failure. `send` tries again for `patience` seconds; the others do not."""

    def __init__(self, address: Address, *, patience: float = 0, read_seconds: float | None = None) -> None:
        self._client = httpx2.Client(**address.options(read_seconds))
        self._address = address
        self.patience = patience

    def close(self) -> None:
        self._client.close()

    def send(self, request: Request) -> Any:
        """Returns the answer's JSON."""
        backoff = Backoff(self.patience)
        while True:
            try:
                with self.open(request) as response:
                    content = response.read()
                    return content if request.wants_bytes else _json(response)
            except PerdureError as error:
                time.sleep(backoff.after(error, request))

    def events(self, request: Request) -> Iterator[str]:
        """Yields the data of each server-sent event."""
        with self.open(request) as response:
            for event in httpx2.EventSource(response, max_event_size=None):
                yield event.data

    @contextmanager
    def open(self, request: Request) -> Iterator[httpx2.Response]:
        with _reaching(self._address), self._client.stream(**request.arguments()) as response:
            if not response.is_success:
                response.read()
                raise _refusal(response)
            yield response


class AsyncHttp:
    """As `Http`, with every method awaited."""

    def __init__(self, address: Address, *, patience: float = 0, read_seconds: float | None = None) -> None:
        self._client = httpx2.AsyncClient(**address.options(read_seconds))
        self._address = address
        self.patience = patience

    async def aclose(self) -> None:
        await self._client.aclose()

    async def send(self, request: Request) -> Any:
        backoff = Backoff(self.patience)
        while True:
            try:
                async with self.open(request) as response:
                    content = await response.aread()
                    return content if request.wants_bytes else _json(response)
            except PerdureError as error:
                await asyncio.sleep(backoff.after(error, request))

    async def events(self, request: Request) -> AsyncGenerator[str, None]:
        async with self.open(request) as response:
            async for event in httpx2.EventSource(response, max_event_size=None):
                yield event.data

    @asynccontextmanager
    async def open(self, request: Request) -> AsyncIterator[httpx2.Response]:
        with _reaching(self._address):
            async with self._client.stream(**request.arguments()) as response:
                if not response.is_success:
                    await response.aread()
                    raise _refusal(response)
                yield response


@contextmanager
def _reaching(address: Address) -> Iterator[None]:
    try:
        yield
    except httpx2.HTTPError as error:
        raise PerdureError(f"No answer from a server at {address.root}: {error or type(error).__name__}") from error


def _json(response: httpx2.Response) -> Any:
    try:
        return response.json() if response.content else None
    except ValueError:
        raise PerdureError(f"{response.url} did not answer with JSON.", response.status_code) from None


def _refusal(response: httpx2.Response) -> PerdureError:
    said = f"{response.url} answered {response.status_code}."
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        detail = response.json().get("detail") or response.json()["error"]
        said = str(detail["message"] if isinstance(detail, dict) else detail)
    return PerdureError(said, response.status_code)

"""HTTP to addresses that users and models choose: public ones, and the private ones that the operator names."""

import asyncio
import socket
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass
from functools import cache
from ipaddress import IPv6Address, ip_address, ip_network
from typing import Any
from urllib.request import getproxies, proxy_bypass

import httpx2

from perdure.domain.errors import AnswerTooLarge, Invalid, PrivateHost

MAX_ANSWER_BYTES = 64 * 2**20  # Once it is decompressed. Libraries read most answers whole.
_NAT64 = ip_network("64:ff9b::/96")
_PRIVATE_DOMAINS = {
    *("localhost", "local", "localdomain", "internal", "intranet", "private", "corp", "home", "lan", "arpa"),
    *("svc", "consul"),
}


def is_public(address: str) -> bool:
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):  # Some carry an IPv4 address inside them.
        ip = ip.ipv4_mapped or ip.sixtofour or (ip_address(int(ip) & 0xFFFFFFFF) if ip in _NAT64 else ip)
    return ip.is_global and not ip.is_multicast


@dataclass(frozen=True)
class Route:
    """How a request gets to its host."""

    address: str | None = None  # The one that was checked. None leaves the name to be looked up again.
    proxy: str | None = None


async def checked_route(url: httpx2.URL, private_hosts: Collection[str]) -> Route:
    """Raises Invalid for a private host that the operator has not named. No private host is asked of a proxy."""
    if url.scheme not in ("http", "https") or not url.host:
        raise Invalid("The URL must start with http:// or https://.")
    if not 0 < (port := url.port or (443 if url.scheme == "https" else 80)) < 2**16:
        raise Invalid(f"{port} is not a port.")
    is_named, proxy = bool({url.host, f"{url.host}:{port}", "*"} & set(private_hosts)), _proxy_for(url)
    if is_named and not proxy:
        return Route()
    addresses = await _addresses(url, port)
    if not all(map(is_public, addresses)):
        if is_named:
            return Route()
        raise PrivateHost(
            f"{url.host} is a private address. The server's operator can add it to PERDURE_PRIVATE_HOSTS."
        )
    # Proxies allow hosts by name, and often only they can look public names up. If a name then leads the proxy to a
    # private address, no service there has its certificate. Plain HTTP has no such proof, so it goes by address.
    if proxy and (is_named or (url.scheme == "https" and (addresses or _is_public_name(url.host)))):
        return Route(proxy=proxy)
    if not addresses:
        raise Invalid(f"The host {url.host} was not found.")
    return Route(addresses[0], proxy)


def _proxy_for(url: httpx2.URL) -> str | None:
    """The one that HTTPS_PROXY, HTTP_PROXY or ALL_PROXY names, unless NO_PROXY lists the host."""
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(url.netloc.decode()):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


async def _addresses(url: httpx2.URL, port: int) -> list[str]:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(url.raw_host.decode(), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [str(entry[4][0]) for entry in sorted(found, key=lambda entry: entry[0] != socket.AF_INET)]


def _is_public_name(host: str) -> bool:
    rest, _, last = host.rstrip(".").rpartition(".")
    return bool(rest) and last[:1].isalpha() and last not in _PRIVATE_DOMAINS


certificates = cache(httpx2.create_ssl_context)  # They take as long to load as a turn.


class _BoundedBody(httpx2.AsyncByteStream):
    """An answer's decompressed body, which raises AnswerTooLarge at the limit."""

    def __init__(self, response: httpx2.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._response.aiter_bytes():
            size += len(chunk)
            if size > MAX_ANSWER_BYTES:
                raise AnswerTooLarge(f"The server's answer is over the limit of {MAX_ANSWER_BYTES // 2**20} MB.")
            yield chunk

    async def aclose(self) -> None:
        await self._response.aclose()


def _bounded(request: httpx2.Request, response: httpx2.Response) -> httpx2.Response:
    kinds = request.headers.get("accept", ""), response.headers.get("content-type", "")
    if request.method == "GET" and all("text/event-stream" in kind for kind in kinds):
        return response  # It lasts for an MCP session, and the SDK bounds each event.
    headers = response.headers.copy()
    headers.pop("content-encoding", None)
    return httpx2.Response(
        response.status_code, headers=headers, stream=_BoundedBody(response), extensions=response.extensions
    )


class _CheckedTransport(httpx2.AsyncBaseTransport):
    """Checks every request, redirects included, and sends it by the route that it checked."""

    def __init__(self, allowed: Collection[str]) -> None:
        self._allowed = allowed
        self._by_proxy: dict[str | None, httpx2.AsyncHTTPTransport] = {}

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        route = await checked_route(request.url, self._allowed)
        if route.address:
            extensions = {**request.extensions, "sni_hostname": request.url.raw_host.decode()}
            pinned = request.url.copy_with(host=route.address)
            request = httpx2.Request(
                request.method, pinned, headers=request.headers, stream=request.stream, extensions=extensions
            )
        return _bounded(request, await self._transport(route.proxy).handle_async_request(request))

    def _transport(self, proxy: str | None) -> httpx2.AsyncHTTPTransport:
        if proxy not in self._by_proxy:
            # Connections are pooled by address, and one host's certificate must not vouch for another.
            limits = httpx2.Limits(max_keepalive_connections=0)
            try:
                self._by_proxy[proxy] = httpx2.AsyncHTTPTransport(verify=certificates(), limits=limits, proxy=proxy)
            except (ValueError, ImportError, httpx2.InvalidURL):  # Its words would quote the proxy's password.
                raise Invalid(
                    "The server's proxy cannot be used. Its URL must start with http:// or https://."
                ) from None
        return self._by_proxy[proxy]

    async def aclose(self) -> None:
        for transport in self._by_proxy.values():
            await transport.aclose()


def checked_client(private_hosts: Collection[str], **options: Any) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(transport=_CheckedTransport(private_hosts), trust_env=False, **options)

"""HTTP to addresses that users and models choose: public ones, and the private ones that the operator names."""

import asyncio
import socket
from collections.abc import Collection
from functools import cache
from ipaddress import IPv6Address, ip_address, ip_network
from typing import Any

import httpx2

from perdure.domain.errors import Invalid

_NAT64 = ip_network("64:ff9b::/96")


def is_public(address: str) -> bool:
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):  # Some carry an IPv4 address inside them.
        ip = ip.ipv4_mapped or ip.sixtofour or (ip_address(int(ip) & 0xFFFFFFFF) if ip in _NAT64 else ip)
    return ip.is_global and not ip.is_multicast


async def checked_address(url: httpx2.URL, private_hosts: Collection[str]) -> str | None:
    """The public address to connect to, or None for a host that the operator has named."""
    if url.scheme not in ("http", "https") or not url.host:
        raise Invalid("The URL must start with http:// or https://.")
    if not 0 < (port := url.port or (443 if url.scheme == "https" else 80)) < 2**16:
        raise Invalid(f"{port} is not a port.")
    if {url.host, f"{url.host}:{port}", "*"} & set(private_hosts):
        return None
    try:
        found = await asyncio.get_running_loop().getaddrinfo(url.raw_host.decode(), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise Invalid(f"The host {url.host} was not found.") from None
    addresses = [str(entry[4][0]) for entry in sorted(found, key=lambda entry: entry[0] != socket.AF_INET)]
    if not all(map(is_public, addresses)):
        raise Invalid(f"{url.host} is a private address. The server's operator can add it to PERDURE_PRIVATE_HOSTS.")
    return addresses[0]


certificates = cache(httpx2.create_ssl_context)  # They take as long to load as a turn.


class _CheckedTransport(httpx2.AsyncHTTPTransport):
    """Checks every request, redirects included, and connects to the very address that it checked."""

    def __init__(self, allowed: Collection[str]) -> None:
        # Connections are pooled by address, and one host's certificate must not vouch for another.
        super().__init__(verify=certificates(), limits=httpx2.Limits(max_keepalive_connections=0))
        self._allowed = allowed

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if (address := await checked_address(request.url, self._allowed)) is None:
            return await super().handle_async_request(request)
        extensions = {**request.extensions, "sni_hostname": request.url.raw_host.decode()}
        pinned = request.url.copy_with(host=address)
        return await super().handle_async_request(
            httpx2.Request(
                request.method, pinned, headers=request.headers, stream=request.stream, extensions=extensions
            )
        )


def checked_client(private_hosts: Collection[str], **options: Any) -> httpx2.AsyncClient:
    return httpx2.AsyncClient(transport=_CheckedTransport(private_hosts), trust_env=False, **options)

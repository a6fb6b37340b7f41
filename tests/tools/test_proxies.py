"""Outbound HTTP behind a proxy. Names are looked up in a table, and all traffic stays between this file's servers."""

import asyncio
import socket
import ssl
from contextlib import suppress

import pytest
import trustme

from perdure.domain.errors import Invalid
from perdure.domain.models.profiles import Profile
from perdure.llm.draft import Draft
from perdure.llm.faults import ProviderFault
from perdure.llm.providers import Providers
from perdure.settings import Settings
from perdure.tools import network
from tests.support.raw_server import raw_server

NAMES = {"hooks.test": "127.0.0.1", "inside.test": "127.0.0.1", "127.0.0.1": "127.0.0.1"}


@pytest.fixture(autouse=True)
def no_outside(monkeypatch):
    real = socket.getaddrinfo

    def look_up(host, *arguments, **options):
        if not (address := NAMES.get(host.decode() if isinstance(host, bytes) else host)):
            raise socket.gaierror
        return real(address, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture
def receiver(monkeypatch):
    authority, theirs, ours = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("hooks.test", "inside.test", "unknown-here.test").configure_cert(theirs)
    authority.configure_trust(ours)
    monkeypatch.setattr(network, "certificates", lambda: ours)
    with raw_server(lambda _: (204, {}, b""), tls=theirs) as server:
        yield server


@pytest.fixture
def post(receiver, monkeypatch):
    """Posts as a webhook does. `post.asked` has the first line of each request that reached the proxy."""

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65_536):
                writer.write(data)
        writer.close()

    async def tunnel_to_the_receiver(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        send.asked.append(head.partition(" HTTP/")[0])
        if not head.startswith("CONNECT"):
            writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
            return writer.close()
        back, forth = await asyncio.open_connection("127.0.0.1", receiver.server_port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        return await asyncio.gather(copy(reader, forth), copy(back, writer))

    async def through_the_proxy(url, private_hosts):
        async with await asyncio.start_server(tunnel_to_the_receiver, "127.0.0.1", 0) as proxy:
            for name in ("HTTPS_PROXY", "HTTP_PROXY"):
                monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
            async with network.checked_client(private_hosts) as client:
                return (await client.post(url)).status_code

    def send(url, private_hosts=()):
        return asyncio.run(through_the_proxy(url, private_hosts))

    send.asked = []
    return send


def test_a_public_host_is_reached_through_the_proxy_unless_no_proxy_lists_it(post, receiver, monkeypatch):
    monkeypatch.setattr(network, "is_public", lambda _: True)
    port = receiver.server_port
    assert [post(f"{start}:{port}/") for start in ("https://hooks.test", "http://hooks.test")] == [204, 204]
    assert post.asked == [f"CONNECT hooks.test:{port}", f"POST http://127.0.0.1:{port}/"]
    monkeypatch.setenv("NO_PROXY", "other.test,hooks.test")
    assert (post(f"https://hooks.test:{port}/"), len(post.asked), len(receiver.requests)) == (204, 2, 2)


def test_a_name_that_only_the_proxy_can_look_up_must_prove_itself_with_a_certificate(post, receiver):
    assert post("https://unknown-here.test/") == 204
    with pytest.raises(network.httpx2.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
        post("https://impostor.test/")
    for url in ("http://unknown-here.test/", "https://wiki/", "https://wiki.internal/"):
        with pytest.raises(Invalid, match="was not found"):
            post(url)
    assert (post.asked, len(receiver.requests)) == (["CONNECT unknown-here.test:443", "CONNECT impostor.test:443"], 1)


def test_a_private_host_is_refused_or_if_allowed_reached_directly(post, receiver):
    for host in ("127.0.0.1", "inside.test"):
        with pytest.raises(Invalid, match="private address"):
            post(f"https://{host}:{receiver.server_port}/")
    assert post(f"https://inside.test:{receiver.server_port}/", ["inside.test"]) == 204
    assert (post.asked, len(receiver.requests)) == ([], 1)


@pytest.mark.parametrize("dialect", ["chat", "messages"])
def test_a_model_on_this_machine_is_not_called_through_the_proxy(monkeypatch, dialect):
    async def call(url):
        providers = Providers(Settings(endpoints={"lab": {"url": url, "dialect": dialect}}))
        with suppress(ProviderFault):
            await providers.complete("lab/any", Profile(dialect=dialect), {}, Draft(), background=False)
        await providers.close()

    with raw_server(lambda _: (502, {}, b"")) as proxy, raw_server(lambda _: (503, {}, b"")) as model:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        asyncio.run(call(model.url))
    assert (len(proxy.requests), len(model.requests)) == (0, 1)

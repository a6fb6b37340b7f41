"""A proxy that demands a client certificate, in front of a Temporal that speaks no TLS."""

import asyncio
import ssl
import threading
from contextlib import contextmanager, suppress

import trustme


@contextmanager
def mutual_tls(target, folder):
    """Yields the settings that reach `target` through it."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("temporal.test").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    context.set_alpn_protocols(["h2"])
    client = authority.issue_cert("perdure.test")
    files = {"CA": authority.cert_pem, "CERT": client.cert_chain_pems[0], "KEY": client.private_key_pem}
    for name, pem in files.items():
        pem.write_to_path(folder / name)

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65_536):
                writer.write(data)
        writer.close()

    async def forward(reader, writer):
        back, forth = await asyncio.open_connection(*target.split(":"))
        await asyncio.gather(copy(reader, forth), copy(back, writer))

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(forward, "127.0.0.1", 0, ssl=context))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield {
            "PERDURE_TEMPORAL_ADDRESS": f"127.0.0.1:{server.sockets[0].getsockname()[1]}",
            "PERDURE_TEMPORAL_TLS_SERVER_NAME": "temporal.test",
            "PERDURE_TEMPORAL_API_KEY": "ignored by a development server",
            **{f"PERDURE_TEMPORAL_TLS_{name}": str(folder / name) for name in files},
        }
    finally:
        loop.call_soon_threadsafe(server.close)

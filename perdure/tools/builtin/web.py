"""The tool that reads a web page."""

import asyncio

import httpx2

from perdure.domain.errors import Invalid
from perdure.domain.text import clean_text
from perdure.memory.file_reader import decoded, markdown_of
from perdure.tools.builtin.base import Lookup, LookupScope
from perdure.tools.network import checked_client

FETCH_SECONDS = 30
MAX_PAGE_BYTES = 2 * 2**20
_READABLE = ("text/", "json", "xml")


class FetchWebpage(Lookup):
    """Read a public web page, as Markdown."""

    name = "fetch_webpage"

    url: str

    async def find(self, scope: LookupScope) -> str:
        client = checked_client(
            scope.settings.private_hosts, follow_redirects=True, max_redirects=5, timeout=FETCH_SECONDS
        )
        try:
            async with asyncio.timeout(FETCH_SECONDS), client, client.stream("GET", self.url.strip()) as response:
                kind = response.headers.get("content-type", "text/plain")
                if not response.is_success:
                    raise Invalid(f"The page answered {response.status_code}.")
                if not any(sign in kind for sign in _READABLE):
                    raise Invalid(f"The page is {kind}, not text.")
                body = bytearray()
                async for chunk in response.aiter_bytes():
                    body += chunk
                    if len(body) > MAX_PAGE_BYTES:
                        break
        except (httpx2.HTTPError, httpx2.InvalidURL, TimeoutError) as error:
            raise Invalid(f"The page could not be fetched: {str(error) or type(error).__name__}") from None
        return clean_text(await asyncio.to_thread(_text, bytes(body), kind, response.charset_encoding))


def _text(body: bytes, kind: str, encoding: str | None) -> str:
    return markdown_of(body, encoding) if "html" in kind else decoded(body, encoding)

"""Letta's shapes for MCP servers."""

import re
from collections.abc import Mapping

from pydantic import BaseModel, Field

from perdure.api.shapes import Input, Name, Small
from perdure.domain.base import given
from perdure.domain.errors import Invalid
from perdure.domain.tools.mcp import McpConnection, McpServer, Transport
from perdure.store.agents.secrets import MASK

_REMOTE_FIELDS = ("server_url", "auth_header", "auth_token", "custom_headers")
_LOCAL_FIELDS = ("command", "args", "env")
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/@]*(?=@)|(?<==)[^&#]+")


class ConfigInput(Input):
    mcp_server_type: Transport | None = None
    server_url: str | None = Field(None, pattern="^https?://", max_length=4_000)
    auth_header: Name | None = None
    auth_token: Small[str] | None = None
    custom_headers: Small[dict[str, str]] | None = None
    command: Small[str] | None = None
    args: Small[list[str]] | None = None
    env: Small[dict[str, str]] | None = None

    def applied_to(self, old: McpConnection | None) -> McpConnection:
        transport = self.mcp_server_type or ("stdio" if self.command else old.transport if old else "streamable_http")
        if self.given(*(_REMOTE_FIELDS if transport == "stdio" else _LOCAL_FIELDS)):
            raise Invalid("A stdio server has `command`, `args` and `env`, and any other has a URL and headers.")
        # Credentials stay with the server that they were given for.
        kept = old if old and self._names(old, transport) else McpConnection(transport=transport)
        connection = kept.but(
            **given(
                url=kept.url or self.server_url, command=self.command, args=self.args, auth_header=self.auth_header
            ),
            **given(headers=_unmasked(self.custom_headers, kept.headers), env=_unmasked(self.env, kept.env)),
            **(_unmasked(self.given("auth_token"), given(auth_token=kept.auth_token)) or {}),
        )
        if not (connection.command if transport == "stdio" else connection.url):
            raise Invalid("An MCP server needs a `server_url` or, for stdio, a `command`.")
        return connection

    def _names(self, old: McpConnection, transport: Transport) -> bool:
        return (
            old.transport == transport
            and self.server_url in (None, old.url, _URL_CREDENTIALS.sub(MASK, old.url))
            and self.command in (None, old.command)
        )


def _unmasked(sent: Mapping[str, str] | None, stored: Mapping[str, str]) -> dict[str, str] | None:
    if sent is None:
        return None
    if unknown := [name for name, value in sent.items() if value == MASK and name not in stored]:
        raise Invalid(f"`{unknown[0]}` has the mask for its value. Send the real one.")
    return {name: stored[name] if value == MASK else value for name, value in sent.items()}


class ServerUpdate(Input):
    server_name: Name | None = None
    config: ConfigInput


class ServerCreate(ServerUpdate):
    server_name: Name


class ServerResponse(BaseModel):
    id: str
    server_name: str
    mcp_server_type: Transport
    server_url: str | None = None
    auth_header: str | None = None
    auth_token: Small[str] | None = None
    custom_headers: Small[dict[str, str]] | None = None
    command: Small[str] | None = None
    args: Small[list[str]] | None = None
    env: Small[dict[str, str]] | None = None

    @classmethod
    def of(cls, server: McpServer) -> "ServerResponse":
        link = server.connection
        shown = cls(id=server.id, server_name=server.name, mcp_server_type=link.transport)
        if link.transport == "stdio":
            shown.command, shown.args, shown.env = link.command, link.args, dict.fromkeys(link.env, MASK)
        else:
            shown.server_url, shown.custom_headers = (
                _URL_CREDENTIALS.sub(MASK, link.url),
                dict.fromkeys(link.headers, MASK),
            )
            shown.auth_header, shown.auth_token = link.auth_header, link.auth_token and MASK
        return shown

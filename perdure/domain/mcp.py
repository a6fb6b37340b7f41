"""How an MCP server is reached."""

from typing import Literal

from pydantic import Field

from perdure.domain.base import Record
from perdure.domain.ids import new_id

Transport = Literal["streamable_http", "sse", "stdio"]


class McpConnection(Record):
    """Stored encrypted as a whole, since any part may hold a credential."""

    transport: Transport
    url: str = ""
    auth_header: str | None = None
    auth_token: str | None = None
    headers: dict[str, str] = Field(default_factory=dict)
    command: str = ""
    args: list[str] = Field(default_factory=list)
    env: dict[str, str] = Field(default_factory=dict)

    def secrets(self) -> dict[str, str]:
        sent = {**self.headers, **({"token": self.auth_token} if self.auth_token else {})}
        # Without "Bearer" and the like, so that the credential is found on its own too.
        return {**self.env, **{name: value.rpartition(" ")[2] for name, value in sent.items()}}


class McpServer(Record):
    """A server whose tools agents can call."""

    id: str = Field(default_factory=lambda: new_id("mcp_server"))
    name: str
    connection: McpConnection
